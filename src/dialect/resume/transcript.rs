//! The record of what a client has been sent of one stream, from which the stream can be continued.

use serde_json::Value;

use super::Obstacle;
use crate::dialect::{FinishReason, Frame};

/// The most events that are kept from a stream's start. Every API has named its ids by then.
const MAX_OPENING_EVENTS: usize = 4;

/// Text that has no space for longer than this is not taken for one word.
pub const MAX_WORD_BYTES: usize = 40;

/// What a model has written.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Output {
    pub reasoning: String,
    /// The answer itself, which follows any reasoning.
    pub text: String,
    /// The number of events that carried this output. Each had one token or more.
    pub events: u32,
}

impl Output {
    pub fn of_text(text: &str) -> Self {
        Self {
            text: text.into(),
            ..Self::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.text.is_empty() && self.reasoning.is_empty()
    }

    /// Tells whether the model has reasoned, and has not begun its answer.
    pub fn is_in_reasoning(&self) -> bool {
        self.text.is_empty() && !self.reasoning.is_empty()
    }

    /// Returns the part that the model is writing: its reasoning or its answer.
    pub fn open_part(&self) -> &str {
        if self.is_in_reasoning() {
            &self.reasoning
        } else {
            &self.text
        }
    }

    pub fn open_part_mut(&mut self) -> &mut String {
        if self.is_in_reasoning() {
            &mut self.reasoning
        } else {
            &mut self.text
        }
    }
}

/// What a client has been sent of one stream.
#[derive(Debug, Default)]
pub struct Transcript {
    pub output: Output,
    /// The number of events that had reasoning.
    pub reasoning_events: u32,
    /// The number of all events that had data.
    pub events: u32,
    /// Why the engine has stopped generating, if it has said so.
    pub finish: Option<FinishReason>,
    /// Whether an event with token counts has followed the one that had `finish`.
    pub has_final_usage: bool,
    /// The data of the events up to the first output. They are parsed only if the stream breaks.
    opening: Vec<Box<[u8]>>,
    /// The latest events in a row whose output ends in white space.
    blank_end: BlankEnd,
}

#[derive(Debug, Default)]
struct BlankEnd {
    bytes: usize,
    events: u32,
}

impl Transcript {
    /// Adds an event, given as its data and as the frame that was decoded from that.
    pub fn record(&mut self, data: &[u8], frame: &Frame) -> Result<(), Obstacle> {
        if frame.has_tool_call {
            return Err(Obstacle::ToolCall);
        }
        if self.output.is_empty() && self.opening.len() < MAX_OPENING_EVENTS {
            self.opening.push(data.into());
        }
        self.events = self.events.saturating_add(1);
        self.has_final_usage |= self.finish.is_some() && frame.usage.output.is_some();
        self.finish = frame.finish.or(self.finish);

        let reasoning = &frame.other_text;
        if !reasoning.is_empty() {
            // A message has no place for reasoning in the middle of its answer.
            if !self.output.text.is_empty() {
                return Err(Obstacle::Reasoning);
            }
            self.output.reasoning.push_str(reasoning);
            self.reasoning_events = self.reasoning_events.saturating_add(1);
        }
        if self.output.text.is_empty() && !frame.text.is_empty() {
            self.blank_end = BlankEnd::default();
        }
        self.output.text.push_str(&frame.text);

        let added = if frame.text.is_empty() {
            reasoning
        } else {
            &frame.text
        };
        if !added.is_empty() {
            self.output.events = self.output.events.saturating_add(1);
            if added.ends_with(char::is_whitespace) {
                self.blank_end.bytes += added.len();
                self.blank_end.events = self.blank_end.events.saturating_add(1);
            } else {
                self.blank_end = BlankEnd::default();
            }
        }
        Ok(())
    }

    /// Splits the output after the last event that does not end in white space. Returns the output
    /// up to there, and the rest of its open part. An event usually ends with a whole token.
    pub fn split_off_blank_end(&self) -> (Output, String) {
        let mut kept = self.output.clone();
        kept.events = kept.events.saturating_sub(self.blank_end.events);
        let part = kept.open_part_mut();
        let rest = part.split_off(part.len() - self.blank_end.bytes);
        (kept, rest)
    }

    /// Splits the output before its last word, if that is short. Returns the output up to there,
    /// whose number of events is not known, and the rest of its open part.
    pub fn split_off_last_word(&self) -> Option<(Output, String)> {
        let part = self.output.open_part();
        let start = part.trim_end().rfind(' ')?;
        let start = part[..start].trim_end().len();
        if start == 0 || part.len() - start > MAX_WORD_BYTES {
            return None;
        }
        let mut kept = self.output.clone();
        kept.events = 0;
        let rest = kept.open_part_mut().split_off(start);
        Some((kept, rest))
    }

    /// Fails unless the output is a text that has begun and has not ended. The APIs that divide an
    /// answer into blocks can be resumed only there.
    pub fn check_is_open_text(&self) -> Result<(), Obstacle> {
        if !self.output.reasoning.is_empty() {
            return Err(Obstacle::Reasoning);
        }
        if self.output.is_empty() || self.finish.is_some() {
            return Err(Obstacle::Api);
        }
        Ok(())
    }

    /// Lists the stream's events up to its first output.
    pub fn opening_events(&self) -> impl Iterator<Item = Value> {
        self.opening
            .iter()
            .filter_map(|data| serde_json::from_slice(data).ok())
    }

    /// Returns the memory that the transcript has allocated, in bytes.
    pub fn allocated_bytes(&self) -> usize {
        let opening: usize = self.opening.iter().map(|data| data.len()).sum();
        opening + self.output.text.capacity() + self.output.reasoning.capacity()
    }
}
