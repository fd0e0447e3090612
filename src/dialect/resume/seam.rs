//! Rewrites the events of a continuation, so that they read as the rest of the stream that broke.
//!
//! This file decides which of an event's output is new to the client. The API's [`Splicer`] then
//! puts that output, the first stream's ids and the true token counts into the event.

use bytes::Bytes;
use serde_json::Value;

use super::{
    Interruption, Splicer,
    events::{data_of, split_events},
};
use crate::{
    dialect::{Dialect, Frame},
    json::to_json,
};

/// The difference between a continuation's token counts and those of the whole answer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct CountShift {
    /// The tokens of the continuation's prompt that are earlier output.
    pub replayed: u32,
    /// The output tokens that earlier workers made. This differs from `replayed` if the model wrote
    /// its text in other tokens than a tokenizer would.
    pub earlier_output: u32,
}

impl CountShift {
    /// Returns the client's prompt tokens, given the continuation's.
    pub fn prompt(self, counted: u32) -> u32 {
        counted.saturating_sub(self.replayed)
    }

    /// Returns the whole answer's output tokens, given the continuation's.
    pub fn output(self, counted: u32) -> u32 {
        counted.saturating_add(self.earlier_output)
    }
}

/// What a continuation has to write before its output is new to the client.
#[derive(Debug)]
pub enum Overlap {
    /// It has to write this end of the answer again. Usually that is empty.
    Text(String),
    /// It has to write this end of the reasoning again. Usually that is empty.
    Reasoning(String),
    /// The client has all the output, and lacks only the events that close the stream.
    Everything,
}

/// Rewrites the events of one continuation.
pub struct Seam {
    dialect: &'static dyn Dialect,
    splicer: Box<dyn Splicer>,
    shift: CountShift,
    overlap: Overlap,
    has_joined: bool,
}

impl Seam {
    pub(super) fn new(
        dialect: &'static dyn Dialect,
        splicer: Box<dyn Splicer>,
        shift: CountShift,
        overlap: Overlap,
    ) -> Self {
        Self {
            dialect,
            splicer,
            shift,
            overlap,
            has_joined: false,
        }
    }

    pub fn shift(&self) -> CountShift {
        self.shift
    }

    /// Tells whether the continuation has got past its overlap, with new output or with its end.
    pub fn has_joined(&self) -> bool {
        self.has_joined
    }

    /// Rewrites whole events, up to any that does not fit the earlier output.
    pub fn rewrite(&mut self, events: &[u8]) -> (Bytes, Option<Interruption>) {
        let mut rewritten = Vec::new();
        for event in split_events(events) {
            if let Err(interruption) = self.rewrite_event(event, &mut rewritten) {
                return (rewritten.into(), Some(interruption));
            }
        }
        (rewritten.into(), None)
    }

    fn rewrite_event(&mut self, event: &[u8], rewritten: &mut Vec<u8>) -> Result<(), Interruption> {
        let data = data_of(event).unwrap_or_default();
        // Comments and errors stay as they are.
        let Ok(mut frame) = self.dialect.decode(&data) else {
            rewritten.extend_from_slice(event);
            return Ok(());
        };
        if !self.has_joined || matches!(self.overlap, Overlap::Everything) {
            self.remove_overlap(&mut frame)?;
        }
        // OpenAI's end marker is not JSON, and has nothing to rewrite.
        let Ok(json) = serde_json::from_slice(&data) else {
            rewritten.extend_from_slice(event);
            return Ok(());
        };
        for json in self.splicer.splice(json, &frame, self.shift) {
            write_event(&json, rewritten);
        }
        Ok(())
    }

    /// Takes the output that the client already has out of a frame.
    fn remove_overlap(&mut self, frame: &mut Frame) -> Result<(), Interruption> {
        let is_ending = frame.finish.is_some() || frame.is_last;
        let (expected, written, has_moved_on) = match &mut self.overlap {
            Overlap::Everything => {
                frame.text.clear();
                frame.other_text.clear();
                self.has_joined |= is_ending;
                return Ok(());
            }
            // Reasoning in the middle of an answer is a sign of a second answer.
            Overlap::Text(_) if !frame.other_text.is_empty() => return Err(Interruption::Mismatch),
            Overlap::Text(expected) => (expected, &mut frame.text, false),
            Overlap::Reasoning(expected) => {
                (expected, &mut frame.other_text, !frame.text.is_empty())
            }
        };
        if let Some(new) = written.strip_prefix(expected.as_str()) {
            *written = new.into();
            expected.clear();
        } else if let Some(rest) = expected.strip_prefix(written.as_str()) {
            *expected = rest.into();
            written.clear();
        } else {
            return Err(Interruption::Mismatch);
        }
        self.has_joined = !written.is_empty() || has_moved_on || frame.has_tool_call || is_ending;
        if self.has_joined && !expected.is_empty() {
            self.has_joined = false;
            return Err(Interruption::Mismatch);
        }
        Ok(())
    }
}

/// Changes the token count at a JSON pointer, and returns the new count, if the event has one there.
pub fn update_count(event: &mut Value, pointer: &str, update: impl Fn(u32) -> u32) -> Option<u32> {
    let field = event.pointer_mut(pointer)?;
    let count = update(field.as_u64()?.try_into().ok()?);
    *field = count.into();
    Some(count)
}

/// Sets the value at a JSON pointer, if the event has one there that is not `null`.
pub fn replace(event: &mut Value, pointer: &str, value: impl Into<Value>) {
    if let Some(field) = event.pointer_mut(pointer).filter(|field| !field.is_null()) {
        *field = value.into();
    }
}

/// Writes a server-sent event. The APIs whose events have a `type` also give it as their name.
fn write_event(json: &Value, bytes: &mut Vec<u8>) {
    if let Some(name) = json["type"]
        .as_str()
        .filter(|name| !name.contains(['\n', '\r']))
    {
        bytes.extend([b"event: ", name.as_bytes(), b"\n"].concat());
    }
    bytes.extend([b"data: ", &to_json(json)[..], b"\n\n"].concat());
}
