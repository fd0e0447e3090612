//! A stream's frames are those of a plain split of all of it, however it arrives, and the limit on one holds.

#![no_main]

use http::HeaderMap;
use usher_fuzz::{
    Dice,
    dialect::{Dialect, Frame, Framing, Reader, Reading, ReplyError},
    wire::object::Object,
};

libfuzzer_sys::fuzz_target!(|stream: &[u8]| {
    let mut dice = Dice::new(stream);
    for dialect in [
        &Verbatim(Framing::Sse),
        &Verbatim(Framing::Delimited),
        &Verbatim(Framing::Whole),
    ] {
        let Split {
            frames,
            widest,
            tail,
        } = split(dialect.0, stream);
        let near_a_frame = frames
            .iter()
            .map(Vec::len)
            .max()
            .unwrap_or(0)
            .saturating_sub(1)
            + dice.below(3);
        let limits = [
            stream.len(),
            widest,
            near_a_frame,
            dice.below(stream.len() + 1),
        ];
        for (limit, reads) in [
            (*dice.pick(&limits), vec![stream]),
            (*dice.pick(&limits), dice.reads(stream)),
        ] {
            let mut found = Vec::new();
            match read(dialect, limit, &reads, &mut found) {
                Ok(()) => {
                    assert_eq!(found, frames);
                    assert!(
                        tail <= limit,
                        "it held {tail} bytes under a limit of {limit}"
                    );
                }
                Err(error) => {
                    assert_eq!(error, ReplyError::TooLarge(limit));
                    assert!(
                        widest > limit,
                        "it refused {widest} bytes under a limit of {limit}"
                    );
                    assert!(frames.starts_with(&found));
                }
            }
            assert!(found.iter().all(|frame| frame.len() <= limit));
        }
    }
});

/// Hands each frame on, a character for a byte.
struct Verbatim(Framing);

impl Dialect for Verbatim {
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

fn read(
    dialect: &'static Verbatim,
    limit: usize,
    reads: &[&[u8]],
    found: &mut Vec<Vec<u8>>,
) -> Result<(), ReplyError> {
    let reading = Reading {
        stream: true,
        prompt_bytes: 0,
        text: None,
        limit,
    };
    let mut reader = Reader::new(dialect, reading, &HeaderMap::new());
    for bytes in reads.iter().copied().map(Some).chain([None]) {
        reader.feed(bytes);
        while let Some(frame) = reader.next_frame()? {
            found.push(frame.text.chars().map(|byte| byte as u8).collect());
        }
    }
    Ok(())
}

#[derive(Default)]
struct Split {
    frames: Vec<Vec<u8>>,
    /// The most that one frame takes on the wire, with its `data:` and any comments among its lines.
    widest: usize,
    /// What follows the last line end.
    tail: usize,
}

fn split(framing: Framing, stream: &[u8]) -> Split {
    let ends_line = |&byte: &u8| match framing {
        Framing::Sse => byte == b'\n',
        Framing::Delimited => byte == b'\n' || byte == 0,
        Framing::Whole => false,
    };
    let (mut split, mut event, mut width) = (Split::default(), Vec::new(), 0);
    for line in stream.split(ends_line) {
        width = line.len() + if event.is_empty() { 0 } else { width + 1 };
        (split.widest, split.tail) = (split.widest.max(width), line.len());
        let is_blank = line.trim_ascii().is_empty();
        match (framing, line.strip_prefix(b"data:")) {
            (Framing::Sse, Some(data)) => {
                event.extend((!event.is_empty()).then_some(b'\n'));
                event.extend(data.trim_ascii());
            }
            (Framing::Sse, None) if is_blank => split.frames.push(std::mem::take(&mut event)),
            (Framing::Delimited, _) if !is_blank => split.frames.push(line.into()),
            (Framing::Whole, _) => split.frames.push(line.into()),
            _ => {}
        }
    }
    split.frames.push(event);
    split.frames.retain(|frame| !frame.is_empty());
    split
}
