//! The server's side of the dialect (API) of Hugging Face's TGI. It parses clients' requests, and
//! writes another engine's output as TGI's replies. That output comes as [`Frame`]s, the decoded
//! pieces of the engine's reply.

use bytes::Bytes;
use http::HeaderMap;
use serde_json::{Value, json};

use super::{OUTPUT_TOKENS_HEADER, PROMPT_TOKENS_HEADER};
use crate::{
    dialect::{
        GenerationRequest,
        error::ReplyError,
        frame::{FinishReason, Frame, TokenCount},
        framing::sse_event,
        options::Options,
    },
    json::Object,
    protocol::{
        error::{ApiError, Cause},
        route::DEFAULT_COST,
    },
};

/// Parses a request body in TGI's dialect. Also returns its `return_full_text`, which asks for the
/// prompt to be repeated before the output.
pub fn parse_request(body: &Object, stream: bool) -> Result<(GenerationRequest, bool), ApiError> {
    let prompt = body.get("inputs", "a string")?.unwrap_or_default();
    let parameters = match body.child("parameters")? {
        Some(parameters) => parameters,
        None => Object::parse("{}".into())?,
    };
    let number = |name| parameters.get::<f64>(name, "a number");
    let flag = |name| {
        parameters
            .get::<bool>(name, "true or false")
            .map(Option::unwrap_or_default)
    };

    // These options cannot be translated, and ignoring one would change what the reply means.
    if let Some(name) = ["grammar", "adapter_id"]
        .into_iter()
        .find(|name| parameters.has(name))
    {
        return Err(untranslatable(name));
    }

    let mut options = Options {
        temperature: number("temperature")?,
        top_p: number("top_p")?,
        top_k: parameters
            .get("top_k", "a whole number")?
            .filter(|&k| k > 0),
        seed: parameters.get("seed", "a whole number")?,
        repetition_penalty: number("repetition_penalty")?,
        frequency_penalty: number("frequency_penalty")?,
        stop: parameters
            .get("stop", "a list of strings")?
            .unwrap_or_default(),
        ignore_eos: flag("ignore_eos_token")?,
        best_of: parameters
            .get("best_of", "a whole number")?
            .filter(|&count| count > 1),
        beam_search: false,
    };
    // TGI is greedy unless asked to sample, and other engines sample unless asked not to.
    if !flag("do_sample")? && options.top_p.is_none() && options.top_k.is_none() {
        options.temperature.get_or_insert(0.0);
    }
    let max_tokens = max_new_tokens(&parameters)?;
    Ok((
        GenerationRequest {
            history: Vec::new(),
            prompt,
            max_tokens,
            stream,
            options,
        },
        flag("return_full_text")?,
    ))
}

/// Reads the output limit from an object's `max_new_tokens`, or returns the default. The default is
/// [`DEFAULT_COST`], the output that routing expects of a request with no limit.
pub(in crate::dialect) fn max_new_tokens(fields: &Object) -> Result<u32, ApiError> {
    let limit = fields.get::<std::num::NonZeroU32>("max_new_tokens", "a whole number above 0")?;
    Ok(limit.map_or(DEFAULT_COST, Into::into))
}

/// Makes the error for an option that the engine's dialect cannot express.
pub(in crate::dialect) fn untranslatable(option: impl std::fmt::Display) -> ApiError {
    Cause::InvalidRequest.because(format!(
        "this worker's engine cannot be asked for {option} through a translated body; \
         leave it out, or use the engine's own route"
    ))
}

/// How a reply ended, and its final token counts.
#[derive(Debug, Clone, Copy)]
pub struct ReplySummary {
    pub finish: FinishReason,
    pub prompt: TokenCount,
    /// The prompt tokens that came from the prefix cache, if the engine said so.
    pub cached: Option<u32>,
    pub output: TokenCount,
}

impl ReplySummary {
    /// Returns the headers of a plain (not streamed) reply. They hold only the counts that the
    /// engine itself gave.
    pub fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        for (name, tokens) in [
            (PROMPT_TOKENS_HEADER, self.prompt),
            (OUTPUT_TOKENS_HEADER, self.output),
        ] {
            if !tokens.estimated {
                headers.insert(name, tokens.count.into());
            }
        }
        headers
    }

    /// Writes TGI's `details` object.
    fn details(&self) -> Value {
        let finish_reason = match self.finish {
            FinishReason::Length => "length",
            FinishReason::EndOfText => "eos_token",
            FinishReason::StopWord => "stop_sequence",
        };
        let mut details = json!({
            "finish_reason": finish_reason,
            "generated_tokens": self.output.count,
            "input_length": self.prompt.count,
            "seed": null,
        });
        if let Some(cached) = self.cached {
            details["cached_tokens"] = cached.into();
        }
        if self.prompt.estimated || self.output.estimated {
            details["estimated"] = true.into();
        }
        details
    }
}

/// Writes one reply in TGI's dialect, as a stream of events or as a plain reply.
#[derive(Debug)]
pub struct ReplyWriter {
    /// The prefix and all the output so far. They are kept because TGI's last event repeats them.
    generated_text: String,
    /// The length of the prefix in `generated_text`.
    prefix_bytes: usize,
    /// The most bytes of output. A longer reply fails.
    max_output_bytes: usize,
    /// How much of `max_output_bytes` is still unused.
    bytes_left: usize,
    events_written: u32,
}

impl ReplyWriter {
    /// Starts a reply whose `generated_text` has `prefix` before the output.
    pub fn new(prefix: String, max_output_bytes: usize) -> Self {
        Self {
            prefix_bytes: prefix.len(),
            generated_text: prefix,
            max_output_bytes,
            bytes_left: max_output_bytes,
            events_written: 0,
        }
    }

    /// Adds a frame's text to `generated_text`. Fails if the output grows past its limit.
    pub fn append(&mut self, frame: &Frame) -> Result<(), ReplyError> {
        self.bytes_left = self
            .bytes_left
            .checked_sub(frame.text.len())
            .ok_or(ReplyError::TooLarge(self.max_output_bytes))?;
        self.generated_text.push_str(&frame.text);
        Ok(())
    }

    /// Replaces all the output so far, and keeps the prefix.
    pub fn replace_output(&mut self, output: &str) {
        self.generated_text
            .replace_range(self.prefix_bytes.., output);
    }

    /// Writes the event for a frame that is not the last.
    pub fn token_event(&mut self, frame: &Frame) -> Bytes {
        self.event(frame, Value::Null, Value::Null)
    }

    /// Writes the event that ends the stream.
    ///
    /// TGI's last event carries a token. If the engine's last frame has none, an empty special
    /// token stands in. Holding each real token back until the next one came would delay them all.
    pub fn last_event(&mut self, frame: &Frame, summary: ReplySummary) -> Bytes {
        let text = std::mem::take(&mut self.generated_text);
        self.event(frame, text.into(), summary.details())
    }

    /// Writes the body of a plain reply.
    pub fn into_plain_reply(self, summary: ReplySummary) -> Value {
        let mut details = summary.details();
        // TGI's format has these lists of single tokens, which usher does not keep.
        details["prefill"] = json!([]);
        details["tokens"] = json!([]);
        json!({"generated_text": self.generated_text, "details": details})
    }

    fn event(&mut self, frame: &Frame, generated_text: Value, details: Value) -> Bytes {
        self.events_written += 1;
        // TGI's format needs an id and a log probability, so 0 stands in for what is not known.
        let token = json!({
            "id": frame.token_id.unwrap_or(0),
            "text": frame.text,
            "logprob": 0.0,
            "special": frame.text.is_empty(),
        });
        sse_event(&json!({
            "index": self.events_written,
            "token": token,
            "generated_text": generated_text,
            "details": details,
        }))
    }
}
