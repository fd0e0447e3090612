//! The dialect (API) that oobabooga's text-generation-webui served until November 2023.
//!
//! Workers also accept request bodies in this dialect at `/generate` and `/generate_stream`, for
//! any engine, and translate them.

use std::borrow::Cow;

use http::HeaderMap;
use serde::Deserialize;

use super::{
    Dialect, GenerationRequest, Generator,
    error::{ReplyError, parse_json},
    fields::{Fields, SamplingNames},
    frame::{Frame, Usage},
    framing::Framing,
    options::{
        Feature::{self, *},
        Options,
    },
    tgi::{Tgi, serve::max_new_tokens},
};
use crate::{json::Object, protocol::error::ApiError};

/// oobabooga's dialect, by what the request is sent to.
#[derive(PartialEq)]
pub enum Ooba {
    /// The engine itself, which gives plain (not streamed) replies over HTTP, and streams over a
    /// WebSocket on another port.
    Native,
    /// A sidecar, which takes oobabooga's bodies at TGI's routes and replies in TGI's dialect.
    ViaSidecar,
}

impl Generator for Ooba {
    fn path(&self, stream: bool, model: Option<&str>) -> Cow<'static, str> {
        match self {
            Self::Native if stream => "/api/v1/stream".into(),
            Self::Native => "/api/v1/generate".into(),
            Self::ViaSidecar => Tgi::STANDARD.path(stream, model),
        }
    }

    fn encode(&self, request: &GenerationRequest, _model: Option<&str>) -> Fields {
        // The Transformers library, which oobabooga runs, refuses a temperature of 0.
        let greedy = request.options.temperature == Some(0.0);
        let options = Options {
            temperature: request.options.temperature.filter(|_| !greedy),
            ..request.options.clone()
        };
        Fields::default()
            .with("prompt", request.prompt.as_str())
            .with("max_new_tokens", request.max_tokens)
            .with("do_sample", !greedy)
            .with_sampling(
                &options,
                SamplingNames {
                    stop: "stopping_strings",
                    ignore_eos: Some("ban_eos_token"),
                    ..SamplingNames::COMMON
                },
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

    /// Claims no body. Clients that send oobabooga's bodies to `/generate` expect a reply in TGI's
    /// dialect, so they need translation even for this engine.
    fn recognizes_body(&self, _body: &Object) -> bool {
        false
    }
}

/// One message of a stream, or the one result in a plain reply.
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

    fn streams_over_websocket(&self) -> bool {
        *self == Self::Native
    }

    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        if *self == Self::ViaSidecar {
            return Tgi::STANDARD.decode(frame);
        }
        let Text { text, event } = parse_json(frame)?;
        Ok(Frame {
            text,
            is_last: event.as_deref() == Some("stream_end"),
            ..Frame::default()
        })
    }

    fn decode_plain(&self, body: &[u8]) -> Result<Frame, ReplyError> {
        #[derive(Deserialize)]
        struct Reply {
            results: [Text; 1],
        }
        if *self == Self::ViaSidecar {
            return Tgi::STANDARD.decode_plain(body);
        }
        let Reply {
            results: [Text { text, .. }],
        } = parse_json(body)?;
        Ok(Frame::of_text(text))
    }

    /// Reads the counts that a sidecar adds. oobabooga itself sends none.
    fn usage_in_headers(&self, headers: &HeaderMap) -> Usage {
        Tgi::STANDARD.usage_in_headers(headers)
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        body.peek("max_new_tokens")
    }
}

/// Parses a request body in oobabooga's dialect, so that it can be translated for any engine.
pub fn parse_request(body: &Object, stream: bool) -> Result<GenerationRequest, ApiError> {
    let number = |name| body.get::<f64>(name, "a number");
    let integer = |name| body.get::<i64>(name, "a whole number");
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
        // oobabooga's clients send a `top_k` of 0 for no limit, and a seed of -1 for a random one.
        top_k: integer("top_k")?
            .and_then(|k| k.try_into().ok())
            .filter(|&k| k > 0),
        seed: integer("seed")?.and_then(|seed| seed.try_into().ok()),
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
    Ok(GenerationRequest {
        history: Vec::new(),
        prompt,
        max_tokens: max_new_tokens(body)?,
        stream,
        options,
    })
}
