//! A frame: a decoded piece of an engine's reply, in a form that is the same for every engine's
//! API. A streamed reply has many frames, and any other reply has one.

use super::{engine_error::EngineError, error::ReplyError};

/// The data of the event with which OpenAI-style streams end.
pub(super) const DONE: &[u8] = b"[DONE]";

/// English text runs to about this many bytes a token.
const BYTES_PER_TOKEN: usize = 4;

/// What one frame adds to a reply.
#[derive(Debug, Default, PartialEq)]
pub struct Frame {
    /// The generated text. Until a `Reader` cuts it, it may repeat the prompt or earlier output.
    pub text: String,
    /// Whether the frame has output that is not in `text`: reasoning, a tool call or a special
    /// token.
    pub has_other_output: bool,
    /// The text of that other output, if it is reasoning or a delta of an API that is only
    /// forwarded. It serves to notice a model that repeats itself.
    pub other_text: String,
    /// Whether that other output is a part of a chat's tool call.
    pub has_tool_call: bool,
    /// The estimated tokens in the choices after the first, which `text` leaves out.
    pub other_choices_tokens: u32,
    /// The vocabulary id of the frame's token, if the engine gives it.
    pub token_id: Option<u32>,
    pub usage: Usage,
    /// Why generation stopped, if this frame says so.
    pub finish: Option<FinishReason>,
    /// Whether the frame is the stream's end marker.
    pub is_last: bool,
}

impl Frame {
    /// Makes a frame that holds text and nothing else.
    pub(super) fn of_text(text: String) -> Self {
        Self {
            text,
            ..Self::default()
        }
    }

    /// Makes a frame that only ends the stream.
    pub(super) fn end_marker() -> Self {
        Self {
            is_last: true,
            ..Self::default()
        }
    }

    /// Returns the fewest tokens that the frame can hold. An engine may put several in one frame, and
    /// a word takes at least one.
    pub fn min_tokens(&self) -> u32 {
        let words =
            [&self.text, &self.other_text].map(|text| text.split_ascii_whitespace().count());
        u32::from(self.has_output()).max((words[0] + words[1]) as u32)
    }

    /// Tells whether the engine generated anything for this frame. A frame with only a role, a ping
    /// or usage has no output.
    pub fn has_output(&self) -> bool {
        self.has_other_output || !self.text.is_empty()
    }
}

/// The engine's own token counts, as running totals. A count is `None` if the engine did not give
/// it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt: Option<u32>,
    /// The prompt tokens that came from the engine's prefix cache.
    pub cached: Option<u32>,
    pub output: Option<u32>,
}

impl Usage {
    /// Adds the counts of two replies. A count that either lacks is unknown in the sum.
    pub(super) fn plus(self, other: Self) -> Self {
        let sum = |left: Option<u32>, right: Option<u32>| Some(left?.saturating_add(right?));
        Self {
            prompt: sum(self.prompt, other.prompt),
            cached: sum(self.cached, other.cached),
            output: sum(self.output, other.output),
        }
    }

    /// Takes each count from `earlier` where this value lacks it. No prompt is empty, so a prompt
    /// of 0 tokens is a placeholder, which some engines send before they have counted.
    pub(super) fn or(self, earlier: Self) -> Self {
        Self {
            prompt: self.prompt.filter(|&count| count > 0).or(earlier.prompt),
            cached: self.cached.or(earlier.cached),
            output: self.output.or(earlier.output),
        }
    }
}

/// Why the engine stopped generating.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FinishReason {
    /// The reply reached the request's output limit.
    Length,
    /// The model produced its end-of-text token.
    EndOfText,
    /// The model produced one of the request's stop words.
    StopWord,
}

impl FinishReason {
    /// Parses the `finish_reason` that most engines have taken from OpenAI. Fails on a reason that
    /// means that the engine gave up. `stop` can also mean a stop word, but it and any unknown
    /// reason read as `EndOfText`.
    pub(super) fn from_openai(reason: &str) -> Result<Self, ReplyError> {
        match reason {
            "abort" | "error" => {
                let message = format!("finish_reason `{reason}`");
                Err(ReplyError::Aborted(EngineError::failure(&message)))
            }
            "length" => Ok(Self::Length),
            _ => Ok(Self::EndOfText),
        }
    }
}

/// A number of tokens, either counted by the engine or estimated by usher.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TokenCount {
    pub count: u32,
    /// Whether `count` is usher's estimate, because the engine gave none.
    pub estimated: bool,
}

impl TokenCount {
    /// Estimates the number of tokens in a text of this many bytes.
    pub fn estimate_from_bytes(bytes: usize) -> u32 {
        u32::try_from(bytes.div_ceil(BYTES_PER_TOKEN)).unwrap_or(u32::MAX)
    }

    /// Takes the engine's count if there is one, and the estimate otherwise.
    pub fn counted_or(counted: Option<u32>, estimate: u32) -> Self {
        Self {
            count: counted.unwrap_or(estimate),
            estimated: counted.is_none(),
        }
    }
}
