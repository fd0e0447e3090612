//! Cuts a byte stream into frames. Nothing is decoded here, so a read may end anywhere, even inside a character.

use bytes::{Bytes, BytesMut};
use serde::Serialize;

use super::ReplyError;
use crate::wire::object::to_json;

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
    [b"data: ", to_json(data).as_slice(), b"\n\n"].concat().into()
}

#[derive(Debug)]
pub struct Splitter {
    framing: Framing,
    limit: usize,
    buffer: BytesMut,
    /// How much of the buffer is known to hold no line end, so that a long frame is scanned once.
    scanned: usize,
    /// The data lines of the event so far.
    event: BytesMut,
    closed: bool,
}

impl Splitter {
    pub fn new(framing: Framing, limit: usize) -> Self {
        Self { framing, limit, buffer: BytesMut::new(), scanned: 0, event: BytesMut::new(), closed: false }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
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

    pub fn next(&mut self) -> Result<Option<BytesMut>, ReplyError> {
        let frame = match self.framing {
            Framing::Sse => self.next_event(),
            Framing::Delimited => self.next_delimited(),
            Framing::Whole => (self.closed && !self.buffer.is_empty()).then(|| self.buffer.split()),
        };
        if frame.as_ref().map_or(self.event.len() + self.buffer.len(), BytesMut::len) > self.limit {
            return Err(ReplyError::TooLarge(self.limit));
        }
        Ok(frame)
    }

    fn next_event(&mut self) -> Option<BytesMut> {
        while let Some(line) = self.next_line() {
            if let Some(data) = line.strip_prefix(b"data:") {
                if !self.event.is_empty() {
                    self.event.extend_from_slice(b"\n");
                }
                self.event.extend_from_slice(data.trim_ascii());
            } else if line.trim_ascii().is_empty() && !self.event.is_empty() {
                return Some(self.event.split());
            }
        }
        (self.closed && !self.event.is_empty()).then(|| self.event.split())
    }

    fn next_delimited(&mut self) -> Option<BytesMut> {
        loop {
            let mut line = self.next_line()?;
            line.truncate(line.strip_suffix(b"\0").unwrap_or(&line).trim_ascii_end().len());
            if !line.is_empty() {
                return Some(line);
            }
        }
    }

    fn next_line(&mut self) -> Option<BytesMut> {
        let other_end = if self.framing == Framing::Delimited { b'\0' } else { b'\n' };
        let end = match memchr::memchr2(b'\n', other_end, &self.buffer[self.scanned..]) {
            Some(at) => self.scanned + at + 1,
            None if self.closed && !self.buffer.is_empty() => self.buffer.len(),
            None => {
                self.scanned = self.buffer.len();
                return None;
            }
        };
        self.scanned = 0;
        Some(self.buffer.split_to(end))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn frames(bytes: &[u8], read_size: usize, limit: usize) -> Result<Vec<BytesMut>, ReplyError> {
        let mut splitter = Splitter::new(Framing::Sse, limit);
        let mut frames = Vec::new();
        for read in bytes.chunks(read_size).map(Some).chain([None]) {
            match read {
                Some(read) => splitter.feed(read),
                None => splitter.close(),
            }
            while let Some(frame) = splitter.next()? {
                frames.push(frame);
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
        assert_eq!(frames(&b"data: 1234\n\n".repeat(50), 1000, 20).unwrap().len(), 50);
        assert_eq!(frames(&[b'x'; 50], 7, 20), Err(ReplyError::TooLarge(20)));
        assert_eq!(frames(&b"data: 1234\n".repeat(50), 7, 20), Err(ReplyError::TooLarge(20)));
    }

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn the_size_of_the_reads_changes_nothing(stream in "(data:|data: |:|\n|\r\n|é|x| ){0,40}", size in 1..9usize) {
            prop_assert_eq!(frames(stream.as_bytes(), size, 1000), frames(stream.as_bytes(), 1000, 1000));
        }
    }
}
