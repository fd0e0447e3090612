//! Cuts a byte stream into frames. Nothing is decoded here, so a read may end anywhere, even inside a character.

use std::ops::Range;

use bytes::Bytes;
use serde::Serialize;

use super::ReplyError;
use crate::json::to_json;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    /// Server-sent events; a frame is an event's data.
    Sse,
    /// A frame ends with a NUL or a line feed, neither of which JSON holds raw.
    Delimited,
    /// The whole body is one frame.
    Whole,
}

pub fn sse_event(data: &impl Serialize) -> Bytes {
    [b"data: ", to_json(data).as_slice(), b"\n\n"]
        .concat()
        .into()
}

/// It writes over the same few bytes for every frame. With thousands of streams, fresh memory would be a cache miss.
#[derive(Debug)]
pub struct Splitter {
    framing: Framing,
    limit: usize,
    buffer: Vec<u8>,
    /// Where the next line starts.
    start: usize,
    /// How far the buffer is known to hold no line end, so that a long frame is scanned once.
    scanned: usize,
    /// The data lines of the event so far, or of the one that was last returned.
    event: Vec<u8>,
    event_is_out: bool,
    closed: bool,
}

impl Splitter {
    pub fn new(framing: Framing, limit: usize) -> Self {
        let (buffer, event) = Default::default();
        Self {
            framing,
            limit,
            buffer,
            start: 0,
            scanned: 0,
            event,
            event_is_out: false,
            closed: false,
        }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.buffer.drain(..self.start);
        self.scanned -= std::mem::take(&mut self.start);
        self.buffer.extend_from_slice(bytes);
    }

    /// No more bytes will come, so what is left counts as a frame.
    pub fn close(&mut self) {
        self.closed = true;
    }

    /// Whether the frame last returned had no proper end, and so may be only part of one.
    pub fn ran_out(&self) -> bool {
        self.closed && self.framing != Framing::Whole
    }

    pub fn next(&mut self) -> Result<Option<&[u8]>, ReplyError> {
        let frame = match self.framing {
            Framing::Sse => self.read_event().then_some(&self.event[..]),
            Framing::Delimited => self.next_delimited().map(|frame| &self.buffer[frame]),
            Framing::Whole => self.rest().map(|frame| &self.buffer[frame]),
        };
        if frame.map_or(
            self.event.len() + self.buffer.len() - self.start,
            <[u8]>::len,
        ) > self.limit
        {
            return Err(ReplyError::TooLarge(self.limit));
        }
        Ok(frame)
    }

    /// Returns whether `event` now holds a whole one.
    fn read_event(&mut self) -> bool {
        if self.event_is_out {
            self.event.clear();
        }
        self.event_is_out = loop {
            let Some(line) = self.next_line(b'\n') else {
                break self.closed && !self.event.is_empty();
            };
            if let Some(data) = self.buffer[line.clone()].strip_prefix(b"data:") {
                self.event.extend((!self.event.is_empty()).then_some(b'\n'));
                self.event.extend_from_slice(data.trim_ascii());
            } else if self.buffer[line].trim_ascii().is_empty() && !self.event.is_empty() {
                break true;
            }
        };
        self.event_is_out
    }

    fn next_delimited(&mut self) -> Option<Range<usize>> {
        loop {
            let line = self.next_line(b'\0')?;
            if !self.buffer[line.clone()].trim_ascii().is_empty() {
                return Some(line);
            }
        }
    }

    /// Up to the next line feed or `other_end`, without it.
    fn next_line(&mut self, other_end: u8) -> Option<Range<usize>> {
        let Some(at) = memchr::memchr2(b'\n', other_end, &self.buffer[self.scanned..]) else {
            self.scanned = self.buffer.len();
            return self.rest();
        };
        let line = self.start..self.scanned + at;
        (self.start, self.scanned) = (line.end + 1, line.end + 1);
        Some(line)
    }

    /// All that is left, once no more can come.
    fn rest(&mut self) -> Option<Range<usize>> {
        let rest =
            Some(self.start..self.buffer.len()).filter(|rest| self.closed && !rest.is_empty())?;
        (self.start, self.scanned) = (rest.end, rest.end);
        Some(rest)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn frames(bytes: &[u8], read_size: usize, limit: usize) -> Result<Vec<String>, ReplyError> {
        let mut splitter = Splitter::new(Framing::Sse, limit);
        let mut frames = Vec::new();
        for read in bytes.chunks(read_size).map(Some).chain([None]) {
            match read {
                Some(read) => splitter.feed(read),
                None => splitter.close(),
            }
            while let Some(frame) = splitter.next()? {
                frames.push(String::from_utf8_lossy(frame).into_owned());
            }
        }
        Ok(frames)
    }

    #[test]
    fn events_are_read_in_every_spelling() {
        let stream = b": ping\n\ndata:a\r\n\r\nevent: x\ndata: b\ndata: c\nid: 1\n\n\n\ndata: d";
        assert_eq!(frames(stream, 100, 100).unwrap(), ["a", "b\nc", "d"]);
    }

    #[test]
    fn the_limit_is_for_one_event_not_for_the_stream() {
        assert_eq!(
            frames(&b"data: 1234\n\n".repeat(50), 1000, 20)
                .unwrap()
                .len(),
            50
        );
        assert_eq!(frames(&[b'x'; 50], 7, 20), Err(ReplyError::TooLarge(20)));
        assert_eq!(
            frames(&b"data: 1234\n".repeat(50), 7, 20),
            Err(ReplyError::TooLarge(20))
        );
    }

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn the_size_of_the_reads_changes_nothing(stream in "(data:|data: |:|\n|\r\n|é|x| ){0,40}", size in 1..9usize) {
            prop_assert_eq!(frames(stream.as_bytes(), size, 1000), frames(stream.as_bytes(), 1000, 1000));
        }
    }
}
