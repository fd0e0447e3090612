//! Cuts a stream of server-sent events into whole events, and keeps their bytes as they are.

use std::borrow::Cow;

use bytes::{Bytes, BytesMut};

use crate::dialect::framing::{data_in_line, end_of_event};

/// Holds back the start of an event until its end has come.
#[derive(Default)]
pub struct EventBuffer {
    unfinished: BytesMut,
}

impl EventBuffer {
    /// Takes the stream's next bytes, and returns all the events that are now whole.
    pub fn push(&mut self, chunk: Bytes) -> Bytes {
        // Nearly every read is a few whole events, which pass without a copy.
        if self.unfinished.is_empty() && chunk.ends_with(b"\n\n") {
            return chunk;
        }
        // An event's blank line may have begun in the last two bytes that were held.
        let mut searched_to = self.unfinished.len().saturating_sub(2);
        self.unfinished.extend_from_slice(&chunk);
        let mut whole_bytes = 0;
        while let Some(length) = end_of_event(&self.unfinished[searched_to..]) {
            searched_to += length;
            whole_bytes = searched_to;
        }
        self.unfinished.split_to(whole_bytes).freeze()
    }

    pub fn held_bytes(&self) -> usize {
        self.unfinished.len()
    }

    /// Returns the bytes that are held, and empties the buffer.
    pub fn take(&mut self) -> Bytes {
        self.unfinished.split().freeze()
    }
}

/// Lists the events in `bytes`, each with its blank line. Any bytes after the last blank line count
/// as one more event.
pub fn split_events(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (event, rest) = bytes.split_at(end_of_event(bytes).unwrap_or(bytes.len()));
        bytes = rest;
        (!event.is_empty()).then_some(event)
    })
}

/// Returns an event's data, or `None` if it has none, like a keep-alive comment.
pub fn data_of(event: &[u8]) -> Option<Cow<'_, [u8]>> {
    let mut data: Option<Cow<[u8]>> = None;
    let mut line_start = 0;
    for line_end in memchr::memchr_iter(b'\n', event).chain([event.len()]) {
        let line = &event[line_start..line_end];
        line_start = line_end + 1;
        let Some(value) = data_in_line(line) else {
            continue;
        };
        match &mut data {
            None => data = Some(value.into()),
            Some(data) => data.to_mut().extend([b"\n", value].concat()),
        }
    }
    data.filter(|data| !data.is_empty())
}
