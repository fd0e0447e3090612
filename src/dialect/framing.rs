//! Cuts the bytes of a reply into frames, the pieces that are each decoded as one message. No text
//! is decoded here, so a read may end anywhere, even inside a character.

use std::ops::Range;

use bytes::Bytes;
use serde::Serialize;

use super::error::ReplyError;
use crate::json::to_json;

/// How a reply's body is divided into frames.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    /// The body is server-sent events, and a frame is one event's data.
    Sse,
    /// A frame ends with a NUL or a line feed. Neither occurs unescaped in compact JSON.
    Delimited,
    /// The whole body is one frame.
    Whole,
}

/// Writes a value as one server-sent event with JSON data.
pub fn sse_event(data: &impl Serialize) -> Bytes {
    [b"data: ", to_json(data).as_slice(), b"\n\n"]
        .concat()
        .into()
}

/// Returns the offset just past the first blank line, which ends a server-sent event.
pub fn end_of_event(bytes: &[u8]) -> Option<usize> {
    memchr::memchr_iter(b'\n', bytes).find_map(|at| match bytes[at + 1..] {
        [b'\n', ..] => Some(at + 2),
        [b'\r', b'\n', ..] => Some(at + 3),
        _ => None,
    })
}

/// Returns the data that one line of a server-sent event holds, if it is such a line.
pub fn data_in_line(line: &[u8]) -> Option<&[u8]> {
    // Older releases of llama.cpp send an error in a field of that name.
    let data = line
        .strip_prefix(b"data:")
        .or_else(|| line.strip_prefix(b"error:"))?;
    Some(data.trim_ascii())
}

/// Buffers the bytes of one reply, and returns them a frame at a time.
///
/// Every frame reuses the same buffers. With thousands of streams, fresh memory for each frame
/// would cost a CPU cache miss.
#[derive(Debug)]
pub struct Splitter {
    framing: Framing,
    max_frame_bytes: usize,
    buffer: Vec<u8>,
    /// The offset in `buffer` at which the next line starts. The bytes before it are consumed.
    line_start: usize,
    /// The offset in `buffer` up to which the next line is known not to end, so that a long line is
    /// scanned only once.
    scanned_to: usize,
    /// The data lines of the server-sent event that is being collected, or was last returned.
    event: Vec<u8>,
    /// Whether `event` has been returned, and so must be cleared before the next one is collected.
    event_is_complete: bool,
    /// Whether the body has ended.
    is_closed: bool,
}

impl Splitter {
    pub fn new(framing: Framing, max_frame_bytes: usize) -> Self {
        Self {
            framing,
            max_frame_bytes,
            buffer: Vec::new(),
            line_start: 0,
            scanned_to: 0,
            event: Vec::new(),
            event_is_complete: false,
            is_closed: false,
        }
    }

    /// Drops the consumed bytes, and appends the next ones of the body.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.buffer.drain(..self.line_start);
        self.scanned_to -= self.line_start;
        self.line_start = 0;
        self.buffer.extend_from_slice(bytes);
    }

    /// Marks the end of the body. Whatever is left in the buffer then counts as a frame.
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    /// Tells whether the body has ended. A frame of a stream that is returned after that had no
    /// terminator, and so may be cut off.
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Returns the next frame, or `None` if no whole frame is buffered. Fails as soon as a frame,
    /// whole or not, is larger than the limit.
    pub fn next_frame(&mut self) -> Result<Option<&[u8]>, ReplyError> {
        let frame = match self.framing {
            Framing::Sse => {
                self.collect_event();
                self.event_is_complete.then_some(&self.event[..])
            }
            Framing::Delimited => self.next_delimited().map(|range| &self.buffer[range]),
            Framing::Whole => self.take_rest().map(|range| &self.buffer[range]),
        };
        let frame_bytes = match frame {
            Some(frame) => frame.len(),
            None => self.event.len() + self.buffer.len() - self.line_start,
        };
        if frame_bytes > self.max_frame_bytes {
            return Err(ReplyError::TooLarge(self.max_frame_bytes));
        }
        Ok(frame)
    }

    /// Moves `data:` lines into `event` until a blank line completes it, or the buffer runs out.
    fn collect_event(&mut self) {
        if self.event_is_complete {
            self.event.clear();
        }
        while let Some(range) = self.next_line(b'\n') {
            let line = &self.buffer[range];
            if let Some(data) = data_in_line(line) {
                if !self.event.is_empty() {
                    self.event.push(b'\n');
                }
                self.event.extend_from_slice(data);
            } else if line.trim_ascii().is_empty() && !self.event.is_empty() {
                self.event_is_complete = true;
                return;
            }
        }
        self.event_is_complete = self.is_closed && !self.event.is_empty();
    }

    /// Consumes the next delimited frame that is not blank, and returns its range in the buffer.
    fn next_delimited(&mut self) -> Option<Range<usize>> {
        loop {
            let line = self.next_line(b'\0')?;
            if !self.buffer[line.clone()].trim_ascii().is_empty() {
                return Some(line);
            }
        }
    }

    /// Consumes a line that ends with a line feed or with `other_terminator`. Returns its range in
    /// the buffer, without the terminator.
    fn next_line(&mut self, other_terminator: u8) -> Option<Range<usize>> {
        let unscanned = &self.buffer[self.scanned_to..];
        let Some(offset) = memchr::memchr2(b'\n', other_terminator, unscanned) else {
            self.scanned_to = self.buffer.len();
            return self.take_rest();
        };
        let line = self.line_start..self.scanned_to + offset;
        self.consume_to(line.end + 1);
        Some(line)
    }

    /// Consumes all that is left if the body has ended, and returns its range in the buffer.
    fn take_rest(&mut self) -> Option<Range<usize>> {
        let rest = self.line_start..self.buffer.len();
        if !self.is_closed || rest.is_empty() {
            return None;
        }
        self.consume_to(rest.end);
        Some(rest)
    }

    fn consume_to(&mut self, offset: usize) {
        self.line_start = offset;
        self.scanned_to = offset;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    /// Splits server-sent events that arrive in reads of `read_size` bytes.
    fn frames(bytes: &[u8], read_size: usize, limit: usize) -> Result<Vec<String>, ReplyError> {
        let mut splitter = Splitter::new(Framing::Sse, limit);
        let mut frames = Vec::new();
        for read in bytes.chunks(read_size).map(Some).chain([None]) {
            match read {
                Some(read) => splitter.feed(read),
                None => splitter.close(),
            }
            while let Some(frame) = splitter.next_frame()? {
                frames.push(String::from_utf8_lossy(frame).into_owned());
            }
        }
        Ok(frames)
    }

    #[test]
    fn comments_line_endings_and_multiline_data_are_handled() {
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
        fn the_size_of_the_reads_changes_nothing(
            stream in "(data:|data: |:|\n|\r\n|é|x| ){0,40}",
            read_size in 1..9usize,
        ) {
            let stream = stream.as_bytes();
            prop_assert_eq!(frames(stream, read_size, 1000), frames(stream, 1000, 1000));
        }
    }
}
