//! The server's side of TGI's dialect: reading its requests, and writing its replies for another engine's output.

use bytes::Bytes;
use serde_json::{Value, json};

use crate::{
    dialect::{Finish, Frame, Generation, Options, ReplyError, Tokens, sse_event},
    json::Object,
    protocol::{
        error::{ApiError, Cause},
        route::DEFAULT_COST,
    },
};

/// Reads a TGI body. The flag is `return_full_text`.
pub fn read(body: &Object, stream: bool) -> Result<(Generation, bool), ApiError> {
    let prompt = body.get("inputs", "a string")?.unwrap_or_default();
    let parameters = body
        .child("parameters")?
        .map_or_else(|| Object::parse("{}".into()), Ok)?;
    let number = |name| parameters.get::<f64>(name, "a number");
    let flag = |name| {
        parameters
            .get::<bool>(name, "true or false")
            .map(Option::unwrap_or_default)
    };

    // Dropping one of these would answer another question than the one that was asked.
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
        Generation {
            history: Vec::new(),
            prompt,
            max_tokens,
            stream,
            options,
        },
        flag("return_full_text")?,
    ))
}

pub(in crate::dialect) fn max_new_tokens(fields: &Object) -> Result<u32, ApiError> {
    let limit = fields.get::<std::num::NonZeroU32>("max_new_tokens", "a whole number above 0")?;
    Ok(limit.map_or(DEFAULT_COST, Into::into))
}

pub fn untranslatable(option: impl std::fmt::Display) -> ApiError {
    Cause::InvalidRequest.because(format!(
        "this worker's engine cannot be asked for {option} through a translated body; \
         leave it out, or use the engine's own route"
    ))
}

/// How a reply ended.
#[derive(Debug, Clone, Copy)]
pub struct Ending {
    pub finish: Finish,
    pub prompt: Tokens,
    pub cached: Option<u32>,
    pub output: Tokens,
}

/// Writes one reply.
#[derive(Debug)]
pub struct Writer {
    /// The last frame repeats the whole text, so it is kept, up to the size of one event.
    text: String,
    lead: usize,
    room: usize,
    limit: usize,
    frames: u32,
}

impl Writer {
    /// `lead` stands before the output in `generated_text`.
    pub fn new(lead: String, limit: usize) -> Self {
        Self {
            lead: lead.len(),
            text: lead,
            room: limit,
            limit,
            frames: 0,
        }
    }

    pub fn note(&mut self, frame: &Frame) -> Result<(), ReplyError> {
        self.room = self
            .room
            .checked_sub(frame.text.len())
            .ok_or(ReplyError::TooLarge(self.limit))?;
        self.text.push_str(&frame.text);
        Ok(())
    }

    /// Replaces the output so far.
    pub fn revise(&mut self, output: &str) {
        self.text.replace_range(self.lead.., output);
    }

    pub fn token_event(&mut self, frame: &Frame) -> Bytes {
        self.event(frame, Value::Null, Value::Null)
    }

    /// TGI's last event carries a token. Where the engine's had none, an empty special token stands in: holding a
    /// real one back until the next is known to exist would delay every token by one.
    pub fn last_event(&mut self, frame: &Frame, ending: Ending) -> Bytes {
        let text = std::mem::take(&mut self.text);
        self.event(frame, text.into(), details(ending))
    }

    pub fn whole(self, ending: Ending) -> Value {
        let mut details = details(ending);
        details["prefill"] = json!([]);
        details["tokens"] = json!([]);
        json!({"generated_text": self.text, "details": details})
    }

    fn event(&mut self, frame: &Frame, generated_text: Value, details: Value) -> Bytes {
        self.frames += 1;
        let (id, text) = (frame.token_id.unwrap_or(0), &frame.text);
        let token = json!({"id": id, "text": text, "logprob": 0.0, "special": text.is_empty()});
        sse_event(
            &json!({"index": self.frames, "token": token, "generated_text": generated_text, "details": details}),
        )
    }
}

fn details(
    Ending {
        finish,
        prompt,
        cached,
        output,
    }: Ending,
) -> Value {
    let finish_reason = match finish {
        Finish::Length => "length",
        Finish::EndOfText => "eos_token",
        Finish::StopWord => "stop_sequence",
    };
    let mut details = json!({
        "finish_reason": finish_reason, "generated_tokens": output.count, "input_length": prompt.count, "seed": null,
    });
    if let Some(cached) = cached {
        details["cached_tokens"] = cached.into();
    }
    if prompt.estimated || output.estimated {
        details["estimated"] = true.into();
    }
    details
}
