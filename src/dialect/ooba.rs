//! The API that oobabooga's text-generation-webui served until November 2023.

use std::borrow::Cow;

use http::HeaderMap;
use serde::Deserialize;

use super::{
    Dialect, Feature,
    Feature::*,
    Fields, Frame, Framing, Generation, Generator, Options, ReplyError, Usage, parse,
    tgi::{Tgi, serve::max_new_tokens},
};
use crate::{json::Object, protocol::error::ApiError};

#[derive(PartialEq)]
pub enum Ooba {
    /// Plain replies over HTTP, and streams over a WebSocket on another port.
    Native,
    /// Its bodies, sent to a sidecar, which answers in TGI's shape.
    ViaSidecar,
}

impl Generator for Ooba {
    fn path(&self, stream: bool, model: Option<&str>) -> Cow<'static, str> {
        match self {
            Self::Native => if stream {
                "/api/v1/stream"
            } else {
                "/api/v1/generate"
            }
            .into(),
            Self::ViaSidecar => Tgi::PLAIN.path(stream, model),
        }
    }

    fn encode(&self, request: &Generation, _model: Option<&str>) -> Fields {
        // Transformers refuses a temperature of 0.
        let greedy = request.options.temperature == Some(0.0);
        let options = Options {
            temperature: request.options.temperature.filter(|_| !greedy),
            ..request.options.clone()
        };
        Fields::default()
            .with("prompt", request.prompt.as_str())
            .with("max_new_tokens", request.max_tokens)
            .with("do_sample", !greedy)
            .sampling(
                &options,
                [
                    "seed",
                    "repetition_penalty",
                    "stopping_strings",
                    "ban_eos_token",
                ],
            )
            .with("num_beams", options.best_of)
    }

    fn features(&self) -> &'static [Feature] {
        &[
            Seed,
            RepetitionPenalty,
            Stop,
            IgnoreEos,
            BeamSearch,
            StreamedSearch,
        ]
    }

    /// At `/generate`, its senders expect TGI's reply even from this engine.
    fn owns(&self, _body: &Object) -> bool {
        false
    }
}

#[derive(Deserialize)]
struct Text {
    #[serde(default)]
    text: String,
    event: Option<String>,
}

impl Dialect for Ooba {
    fn framing(&self) -> Framing {
        if *self == Self::Native {
            Framing::Delimited
        } else {
            Framing::Sse
        }
    }

    fn streams_by_path(&self) -> bool {
        true
    }

    fn streams_over_socket(&self) -> bool {
        *self == Self::Native
    }

    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        if *self == Self::ViaSidecar {
            return Tgi::PLAIN.decode(frame);
        }
        let Text { text, event } = parse(frame)?;
        Ok(Frame {
            text,
            last: event.as_deref() == Some("stream_end"),
            ..Frame::default()
        })
    }

    fn decode_whole(&self, body: &[u8]) -> Result<Frame, ReplyError> {
        #[derive(Deserialize)]
        struct Reply {
            results: [Text; 1],
        }
        if *self == Self::ViaSidecar {
            return Tgi::PLAIN.decode_whole(body);
        }
        let Reply {
            results: [Text { text, .. }],
        } = parse(body)?;
        Ok(Frame {
            text,
            ..Frame::default()
        })
    }

    fn usage_in_headers(&self, headers: &HeaderMap) -> Usage {
        Tgi::PLAIN.usage_in_headers(headers)
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        body.peek("max_new_tokens")
    }
}

/// Reads one of its bodies, for a sidecar to translate.
pub fn read(body: &Object, stream: bool) -> Result<Generation, ApiError> {
    let number = |name| body.get::<f64>(name, "a number");
    let whole = |name| body.get::<i64>(name, "a whole number");
    let flag = |name| body.get::<bool>(name, "true or false");
    let beams = body
        .get("num_beams", "a whole number")?
        .filter(|&beams| beams > 1);
    let options = Options {
        temperature: if flag("do_sample")? == Some(false) {
            Some(0.0)
        } else {
            number("temperature")?
        },
        top_p: number("top_p")?,
        // Its clients send a top_k of 0 for none, and a seed of -1 for a random one.
        top_k: whole("top_k")?
            .and_then(|k| k.try_into().ok())
            .filter(|&k| k > 0),
        seed: whole("seed")?.and_then(|seed| seed.try_into().ok()),
        repetition_penalty: number("repetition_penalty")?,
        frequency_penalty: number("frequency_penalty")?,
        stop: body
            .get("stopping_strings", "a list of strings")?
            .unwrap_or_default(),
        ignore_eos: flag("ban_eos_token")?.unwrap_or_default(),
        best_of: beams,
        beam_search: beams.is_some(),
    };
    let prompt = body.get("prompt", "a string")?.unwrap_or_default();
    Ok(Generation {
        history: Vec::new(),
        prompt,
        max_tokens: max_new_tokens(body)?,
        stream,
        options,
    })
}
