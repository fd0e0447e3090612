//! Fuzzes how a reply's body is cut into frames, such as the events of a server-sent event (SSE)
//! stream.
//!
//! usher's `Reader` gets the body in pieces. It is compared with a simple reference implementation
//! that sees the whole body at once.
//!
//! - Both find the same frames, however the body is cut into reads.
//! - The reader returns no frame that is over its size limit, and accepts no body that ends in an
//!   unfinished line over that limit.
//! - The reader fails only if some frame takes more than the limit on the wire.

#![no_main]

use http::HeaderMap;
use usher_fuzz::{
    InputRng,
    dialect::{Dialect, Frame, Framing, Reader, ReaderOptions, ReplyError},
    json::Object,
};

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let mut rng = InputRng::new(body);
    for dialect in [
        &VerbatimDialect(Framing::Sse),
        &VerbatimDialect(Framing::Delimited),
        &VerbatimDialect(Framing::Whole),
    ] {
        let expected = reference_split(dialect.framing(), body);

        // Most of the limits lie at a boundary, where an off-by-one error would show.
        let longest_frame = expected.frames.iter().map(Vec::len).max().unwrap_or(0);
        let near_longest_frame = longest_frame.saturating_sub(1) + rng.below(3);
        let limits = [
            body.len(),
            expected.max_wire_bytes,
            near_longest_frame,
            rng.below(body.len() + 1),
        ];
        let one_read_limit = *rng.pick(&limits);
        let many_reads_limit = *rng.pick(&limits);
        let reads = rng.split_into_reads(body);

        check_reader(dialect, one_read_limit, &[body], &expected);
        check_reader(dialect, many_reads_limit, &reads, &expected);
    }
});

/// Checks a reader that accepts frames of up to `limit` bytes against the reference's result.
fn check_reader(
    dialect: &'static VerbatimDialect,
    limit: usize,
    reads: &[&[u8]],
    expected: &ReferenceSplit,
) {
    let mut frames = Vec::new();
    match read_frames(dialect, limit, reads, &mut frames) {
        Ok(()) => {
            assert_eq!(frames, expected.frames);
            assert!(
                expected.tail_bytes <= limit,
                "the reader held {} bytes under a limit of {limit}",
                expected.tail_bytes
            );
        }
        Err(error) => {
            assert_eq!(error, ReplyError::TooLarge(limit));
            assert!(
                expected.max_wire_bytes > limit,
                "the reader refused {} bytes under a limit of {limit}",
                expected.max_wire_bytes
            );
            assert!(expected.frames.starts_with(&frames));
        }
    }
    assert!(frames.iter().all(|frame| frame.len() <= limit));
}

/// A dialect (an engine's API) that accepts any frame. Each byte of a frame becomes one character
/// of its text, so the bytes can be recovered even if they are not UTF-8.
struct VerbatimDialect(Framing);

impl Dialect for VerbatimDialect {
    fn framing(&self) -> Framing {
        self.0
    }

    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        Ok(Frame {
            text: frame.iter().copied().map(char::from).collect(),
            ..Frame::default()
        })
    }

    fn output_limit(&self, _body: &Object) -> Option<u32> {
        None
    }
}

/// Passes `reads` to a reader, and appends each frame's bytes to `frames` until the first error.
fn read_frames(
    dialect: &'static VerbatimDialect,
    max_frame_bytes: usize,
    reads: &[&[u8]],
    frames: &mut Vec<Vec<u8>>,
) -> Result<(), ReplyError> {
    let options = ReaderOptions {
        stream: true,
        prompt_bytes: 0,
        stream_text: None,
        max_frame_bytes,
    };
    let mut reader = Reader::new(dialect, options, &HeaderMap::new());
    // The final `None` tells the reader that the body has ended.
    for read in reads.iter().copied().map(Some).chain([None]) {
        reader.feed(read);
        while let Some(frame) = reader.next_frame()? {
            let bytes = frame.text.chars().map(|character| character as u8);
            frames.push(bytes.collect());
        }
    }
    Ok(())
}

/// What the reference implementation finds in a body.
#[derive(Default)]
struct ReferenceSplit {
    /// The bytes of each frame that is not empty.
    frames: Vec<Vec<u8>>,
    /// The most bytes that one frame takes on the wire, with its `data:` prefixes and any comments
    /// among its lines.
    max_wire_bytes: usize,
    /// The number of bytes after the last line break, or the whole body with `Framing::Whole`.
    tail_bytes: usize,
}

/// Cuts a whole body into frames, in the simplest way.
fn reference_split(framing: Framing, body: &[u8]) -> ReferenceSplit {
    let ends_line = |&byte: &u8| match framing {
        Framing::Sse => byte == b'\n',
        Framing::Delimited => byte == b'\n' || byte == 0,
        Framing::Whole => false,
    };
    let mut split = ReferenceSplit::default();
    // The data of the SSE event that is being read. It stays empty in the other framings.
    let mut event_data = Vec::new();
    let mut wire_bytes = 0;
    for line in body.split(ends_line) {
        if event_data.is_empty() {
            wire_bytes = line.len();
        } else {
            wire_bytes += "\n".len() + line.len();
        }
        split.max_wire_bytes = split.max_wire_bytes.max(wire_bytes);
        split.tail_bytes = line.len();

        let is_blank = line.trim_ascii().is_empty();
        match framing {
            Framing::Sse => {
                if let Some(data) = line.strip_prefix(b"data:") {
                    if !event_data.is_empty() {
                        event_data.push(b'\n');
                    }
                    event_data.extend(data.trim_ascii());
                } else if is_blank {
                    split.frames.push(std::mem::take(&mut event_data));
                }
            }
            Framing::Delimited if is_blank => {}
            Framing::Delimited | Framing::Whole => split.frames.push(line.into()),
        }
    }
    // The last event needs no blank line after it.
    split.frames.push(event_data);
    split.frames.retain(|frame| !frame.is_empty());
    split
}
