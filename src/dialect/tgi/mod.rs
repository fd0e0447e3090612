//! Hugging Face's text-generation-inference.
//!
//! This file is the client's side. Sidecars also answer in this dialect for other engines: see [`serve`].

pub mod serve;

use std::borrow::Cow;

use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::Value;

use super::{
    Dialect, Feature, Feature::*, Fields, Finish, Frame, Generation, Generator, ReplyError, Usage,
    no_error, parse,
};
use crate::json::Object;

pub const PLAIN_PATH: &str = "/generate";
pub const STREAM_PATH: &str = "/generate_stream";
pub const PROMPT_TOKENS_HEADER: &str = "x-prompt-tokens";
pub const OUTPUT_TOKENS_HEADER: &str = "x-generated-tokens";

pub struct Tgi {
    pub(super) features: &'static [Feature],
}

impl Tgi {
    pub const PLAIN: Self = Self {
        features: &[Seed, RepetitionPenalty, FrequencyPenalty, Stop, BestOf],
    };
    /// With `ignore_eos_token`, as every worker serves it.
    pub const EXTENDED: Self = Self {
        features: &[
            Seed,
            RepetitionPenalty,
            FrequencyPenalty,
            Stop,
            BestOf,
            IgnoreEos,
        ],
    };
}

impl Generator for Tgi {
    fn path(&self, stream: bool, _model: Option<&str>) -> Cow<'static, str> {
        if stream { STREAM_PATH } else { PLAIN_PATH }.into()
    }

    fn encode(&self, request: &Generation, _model: Option<&str>) -> Fields {
        let options = &request.options;
        let mut parameters = Fields::default()
            .with("max_new_tokens", request.max_tokens)
            .with("details", true)
            .with("best_of", options.best_of)
            .with("seed", options.seed)
            .with("repetition_penalty", options.repetition_penalty)
            .with("frequency_penalty", options.frequency_penalty)
            .with("stop", options.stop.as_slice())
            .flag("ignore_eos_token", options.ignore_eos);
        // TGI refuses a temperature of 0 and a top_p of 1. It is greedy when no sampling field is there.
        if options.temperature != Some(0.0) {
            parameters = parameters
                .with("do_sample", true)
                .with("temperature", options.temperature)
                .with("top_p", options.top_p.filter(|&p| p < 1.0))
                .with("top_k", options.top_k);
        }
        Fields::default()
            .with("inputs", request.prompt.as_str())
            .with("parameters", parameters)
    }

    fn features(&self) -> &'static [Feature] {
        self.features
    }

    fn owns(&self, body: &Object) -> bool {
        body.has("inputs")
    }
}

#[derive(Deserialize)]
struct Reply {
    token: Option<Token>,
    generated_text: Option<String>,
    details: Option<Details>,
    error: Option<Value>,
    error_type: Option<String>,
}

#[derive(Deserialize)]
struct Token {
    id: Option<u32>,
    text: String,
    #[serde(default)]
    special: bool,
}

#[derive(Default, Deserialize)]
struct Details {
    finish_reason: Option<String>,
    generated_tokens: Option<u32>,
    input_length: Option<u32>,
    /// LoRAX's name for `input_length`.
    prompt_tokens: Option<u32>,
    /// Only a sidecar sends this.
    cached_tokens: Option<u32>,
    /// A sidecar's word that the engine behind it gave no counts.
    #[serde(default)]
    estimated: bool,
}

impl Reply {
    fn read(bytes: &[u8]) -> Result<(Self, Frame), ReplyError> {
        let mut reply: Self = parse(bytes)?;
        no_error(reply.error.take()).map_err(|error| {
            match (error, reply.error_type.as_deref()) {
                (ReplyError::Engine(why), Some("validation")) => {
                    ReplyError::Refused(StatusCode::UNPROCESSABLE_ENTITY, why)
                }
                (ReplyError::Engine(why), Some("overloaded")) => {
                    ReplyError::Refused(StatusCode::TOO_MANY_REQUESTS, why)
                }
                (error, _) => error,
            }
        })?;
        let details = reply.details.take().unwrap_or_default();
        let prompt = details.input_length.or(details.prompt_tokens);
        let usage = Usage {
            prompt,
            cached: details.cached_tokens,
            output: details.generated_tokens,
        };
        let frame = Frame {
            usage: if details.estimated {
                Usage::default()
            } else {
                usage
            },
            finish: details.finish_reason.map(|reason| match reason.as_str() {
                "length" => Finish::Length,
                "stop_sequence" => Finish::StopWord,
                _ => Finish::EndOfText,
            }),
            last: reply.generated_text.is_some(),
            ..Frame::default()
        };
        Ok((reply, frame))
    }
}

impl Dialect for Tgi {
    fn streams_by_path(&self) -> bool {
        true
    }

    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        let (reply, frame) = Reply::read(frame)?;
        let token = reply
            .token
            .ok_or_else(|| ReplyError::Malformed("it has no `token`".into()))?;
        // A sidecar sends reasoning as empty special tokens, and ends on one that stands for nothing.
        let (text, aside) = if token.special {
            (String::new(), !(frame.last && token.text.is_empty()))
        } else {
            (token.text, false)
        };
        Ok(Frame {
            text,
            aside,
            token_id: token.id,
            ..frame
        })
    }

    fn decode_whole(&self, body: &[u8]) -> Result<Frame, ReplyError> {
        let (reply, frame) = Reply::read(body)?;
        let text = reply
            .generated_text
            .ok_or_else(|| ReplyError::Malformed("it has no `generated_text`".into()))?;
        Ok(Frame { text, ..frame })
    }

    /// A plain reply has its prompt count nowhere else.
    fn usage_in_headers(&self, headers: &HeaderMap) -> Usage {
        let count = |name| headers.get(name)?.to_str().ok()?.parse().ok();
        Usage {
            prompt: count(PROMPT_TOKENS_HEADER),
            cached: None,
            output: count(OUTPUT_TOKENS_HEADER),
        }
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        body.child("parameters").ok()??.peek("max_new_tokens")
    }
}
