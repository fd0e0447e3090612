//! Follows one reply from its first byte to its end, decodes its frames and counts its tokens. A
//! *frame* is one piece of a streamed reply, or the whole of a *plain* (not streamed) one. The
//! engine's dialect (API) says how to decode it.
//!
//! Bytes arrive in reads that may end anywhere, and each engine streams in its own way. Some send
//! only the new text in each frame. Others repeat all the text so far (a *cumulative* stream), or
//! even the prompt. Status 200 does not prove success either: the engine may die in mid-reply.
//!
//! A [`Reader`] hides these differences. Each frame that it returns holds only new output. Token
//! counts are the engine's own where it gives any. Otherwise a stream counts one token for each
//! frame with output or, if that is more, for each word, and a plain reply is estimated from its
//! length. A stream is complete only if its end marker came or, in a dialect with no marker, if the
//! body ended after at least one frame.
//!
//! For example, vLLM's old server answers the prompt "Say" with the frames "Say Hi" and "Say Hi
//! all". The reader cuts the 3 bytes of the prompt from both, and from the second also the 3 bytes
//! that it has already returned. The caller gets " Hi" and " all", and an estimate of 2 output
//! tokens.
//!
//! This code runs for every token of every request, so it takes no lock and reads no clock.

use http::{HeaderMap, header::CONTENT_TYPE};

use super::{
    Dialect,
    error::ReplyError,
    frame::{FinishReason, Frame, TokenCount, Usage},
    framing::{Framing, Splitter},
    stencil::Stencil,
};
use crate::protocol::backend::StreamText;

/// What a [`Reader`] needs to know about the request whose reply it reads.
#[derive(Debug, Clone, Copy)]
pub struct ReaderOptions {
    /// Whether the request asked for a stream. In a dialect that streams server-sent events, the
    /// reply's content type takes precedence, since a server may ignore what was asked.
    pub stream: bool,
    /// The length of the prompt in bytes, which is cut from the text if the dialect repeats it.
    pub prompt_bytes: usize,
    /// Whether a frame holds only new text or all the text so far. `None` means the dialect's usual
    /// mode.
    pub stream_text: Option<StreamText>,
    /// The size of the largest frame that is accepted, in bytes.
    pub max_frame_bytes: usize,
}

/// Turns the bytes of one reply into frames, and keeps its token counts.
pub struct Reader {
    dialect: &'static dyn Dialect,
    splitter: Splitter,
    /// Decodes streamed frames, with a shortcut for those that are shaped like an earlier one.
    stencil: Stencil,
    is_streamed: bool,
    /// The bytes at the start of each frame's text that repeat the prompt.
    echoed_prompt_bytes: usize,
    /// Set if each frame repeats all the text so far.
    cumulative: Option<CumulativeText>,
    /// The latest value that the engine has given for each count.
    usage: Usage,
    /// The units of work that a plain reply has stated.
    units: Option<u32>,
    /// The number of frames that had output.
    output_frames: u32,
    /// The fewest tokens that those frames can have had.
    min_output_tokens: u32,
    /// The total length of the text that has been returned.
    text_bytes: usize,
    /// The estimated tokens of the latest frame's choices after the first.
    other_choices_tokens: u32,
    finish: Option<FinishReason>,
    has_frames: bool,
    /// Whether the end marker, or the one frame of a plain reply, has been decoded.
    has_ended: bool,
}

impl Reader {
    /// Starts to read a reply that came with these headers.
    pub fn new(dialect: &'static dyn Dialect, options: ReaderOptions, headers: &HeaderMap) -> Self {
        let has_content_type = |expected: &[u8]| {
            headers
                .get(CONTENT_TYPE)
                .is_some_and(|given| given.as_bytes().starts_with(expected))
        };
        let framing = match dialect.framing() {
            Framing::Sse if has_content_type(b"application/json") => Framing::Whole,
            Framing::Sse if has_content_type(b"text/event-stream") => Framing::Sse,
            framing if options.stream => framing,
            _ => Framing::Whole,
        };
        let is_streamed = framing != Framing::Whole;
        let stream_text = options.stream_text.unwrap_or(dialect.stream_text());
        let is_cumulative = is_streamed && stream_text == StreamText::Cumulative;
        Self {
            dialect,
            splitter: Splitter::new(framing, options.max_frame_bytes),
            stencil: Stencil::default(),
            is_streamed,
            echoed_prompt_bytes: if dialect.echoes_prompt() {
                options.prompt_bytes
            } else {
                0
            },
            cumulative: is_cumulative.then(CumulativeText::default),
            usage: dialect.usage_in_headers(headers),
            units: None,
            output_frames: 0,
            min_output_tokens: 0,
            text_bytes: 0,
            other_choices_tokens: 0,
            finish: None,
            has_frames: false,
            has_ended: false,
        }
    }

    /// Takes the next bytes of the body, or `None` at its end. After each call, call
    /// [`Self::next_frame`] until it returns `None`.
    pub fn feed(&mut self, bytes: Option<&[u8]>) {
        match bytes {
            Some(bytes) => self.splitter.feed(bytes),
            None => self.splitter.close(),
        }
    }

    /// Returns the next frame, with only its new text, or `None` if no whole frame is buffered.
    pub fn next_frame(&mut self) -> Result<Option<Frame>, ReplyError> {
        let Some(bytes) = self.splitter.next_frame()? else {
            return Ok(None);
        };
        let decoded = if self.is_streamed {
            self.stencil.decode(self.dialect, bytes)
        } else {
            self.units = self.dialect.units_in(bytes);
            self.dialect.decode_plain(bytes)
        };
        let mut frame = match decoded {
            Ok(frame) => frame,
            Err(error @ ReplyError::Malformed(_)) => {
                // If a server announces no length and then dies, a cut-off frame is the only sign.
                let is_cut_off = if self.is_streamed {
                    self.splitter.is_closed()
                } else {
                    is_truncated_json(bytes)
                };
                return Err(if is_cut_off {
                    ReplyError::Unfinished
                } else {
                    error
                });
            }
            Err(error) => return Err(error),
        };

        let prompt_end = frame.text.floor_char_boundary(self.echoed_prompt_bytes);
        frame.text.drain(..prompt_end);
        if let Some(cumulative) = &mut self.cumulative {
            cumulative.keep_only_new_text(&mut frame);
        }

        self.usage = frame.usage.or(self.usage);
        self.output_frames = self.output_frames.saturating_add(frame.has_output().into());
        self.min_output_tokens = self.min_output_tokens.saturating_add(frame.min_tokens());
        self.text_bytes += frame.text.len();
        self.other_choices_tokens = frame.other_choices_tokens;
        self.finish = frame.finish.or(self.finish);
        self.has_frames = true;
        self.has_ended |= frame.is_last || !self.is_streamed;
        Ok(Some(frame))
    }

    /// Returns the whole text of a cumulative stream, or `None` for any other reply. The latest
    /// frame is the true answer, and may differ from the returned pieces joined together.
    pub fn cumulative_text(&self) -> Option<&str> {
        self.cumulative.as_ref().map(|text| text.latest.as_str())
    }

    /// Tells whether the reply is a stream, whatever the request asked for.
    pub fn is_streamed(&self) -> bool {
        self.is_streamed
    }

    /// Tells whether the end marker, or the one frame of a plain reply, has been decoded.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Fails if the reply was cut short. Call it once the body is over and no frame has failed.
    pub fn check_complete(&self) -> Result<(), ReplyError> {
        // Even in a dialect with no end marker, a body with no frame at all is not an answer.
        let may_end_unmarked =
            self.is_streamed && !self.dialect.has_end_marker() && self.has_frames;
        if self.has_ended || may_end_unmarked {
            Ok(())
        } else {
            Err(ReplyError::Unfinished)
        }
    }

    /// Returns why generation stopped, if the engine has said so.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.finish
    }

    /// Returns the engine's count of prompt tokens, or else the caller's estimate.
    pub fn prompt_tokens(&self, estimate: u32) -> TokenCount {
        TokenCount::counted_or(self.usage.prompt, estimate)
    }

    /// Returns the prompt tokens that came from the prefix cache, if the engine has said so.
    pub fn cached_tokens(&self) -> Option<u32> {
        self.usage.cached
    }

    /// Returns the units of work that were done, such as seconds of audio, if the engine has said so.
    pub fn units(&self) -> Option<u32> {
        self.units
    }

    /// Returns the output tokens of all choices, for an engine whose count is of only one of them.
    pub fn output_tokens_of_all_choices(&self) -> TokenCount {
        let counted = self.output_tokens();
        let estimate = if self.is_streamed {
            self.output_frames
        } else if counted.estimated {
            counted.count
        } else {
            counted.count.saturating_add(self.other_choices_tokens)
        };
        TokenCount {
            count: counted.count.max(estimate),
            estimated: counted.estimated || estimate > counted.count,
        }
    }

    /// Does the same as [`Self::output_tokens`], but estimates a stream at one token for each frame.
    /// The load tester's times per token are measured between frames.
    pub fn output_tokens_by_frames(&self) -> TokenCount {
        let mut tokens = self.output_tokens();
        if tokens.estimated && self.is_streamed {
            tokens.count = self.output_frames;
        }
        tokens
    }

    /// Returns the engine's count of output tokens so far, or else an estimate.
    pub fn output_tokens(&self) -> TokenCount {
        let estimate = if self.is_streamed {
            self.min_output_tokens
        } else {
            TokenCount::estimate_from_bytes(self.text_bytes)
                .saturating_add(self.other_choices_tokens)
        };
        // Some engines give a count of 0 or 1 at the start, and the true one only at the end.
        // Others leave it at 0, which cannot be true of a reply that has output.
        let is_final = |count: u32| count > 0 && (self.has_ended || !self.is_streamed);
        let is_current = |count: &u32| is_final(*count) || *count >= self.output_frames;
        TokenCount::counted_or(self.usage.output.filter(is_current), estimate)
    }
}

/// The state of a stream in which each frame repeats all the text so far.
#[derive(Default)]
struct CumulativeText {
    /// The text of the latest frame.
    latest: String,
    /// How many bytes at the start of the text have been returned to the caller.
    returned_bytes: usize,
}

impl CumulativeText {
    /// Cuts a frame's text down to the part that has not been returned yet.
    ///
    /// A frame need not extend the one before it: the engine may trim a stop word, or complete a
    /// character of which it had only some bytes.
    fn keep_only_new_text(&mut self, frame: &mut Frame) {
        let is_only_end_marker = frame.is_last && frame.text.is_empty() && frame.finish.is_none();
        if is_only_end_marker {
            return;
        }
        let text = std::mem::take(&mut frame.text);
        // An incomplete character shows as U+FFFD, and is held back until a later frame completes
        // it.
        let stable = if frame.is_last {
            &text
        } else {
            text.trim_end_matches(char::REPLACEMENT_CHARACTER)
        };
        frame.text = stable[stable.floor_char_boundary(self.returned_bytes)..].into();
        // A token that adds only part of a character is still output.
        frame.has_other_output =
            frame.text.is_empty() && text != self.latest && text.len() >= self.latest.len();
        self.returned_bytes = stable.len().max(self.returned_bytes);
        self.latest = text;
    }
}

fn is_truncated_json(bytes: &[u8]) -> bool {
    serde_json::from_slice::<serde_json::Value>(bytes).is_err_and(|error| error.is_eof())
}
