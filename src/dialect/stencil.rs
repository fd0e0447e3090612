//! Reads a frame that differs from an earlier one only in its text, as most of a stream's do, without parsing the rest.

use super::{Dialect, Frame, ReplyError};
use crate::json::to_json;

/// It is kept for as long as the stream lasts.
const MAX_FRAME: usize = 1024;

#[derive(Default)]
pub struct Stencil {
    /// A frame's bytes without its text, which stood at `hole`.
    around: Box<[u8]>,
    hole: usize,
    /// Cuts since one last fitted. Where no two frames are alike, it soon gives up.
    wasted: u8,
}

impl Stencil {
    /// The same as the dialect's own `decode`.
    pub fn decode(&mut self, dialect: &dyn Dialect, bytes: &[u8]) -> Result<Frame, ReplyError> {
        if let Some(frame) = self.fit(bytes) {
            debug_assert_eq!(dialect.decode(bytes).as_ref(), Ok(&frame));
            self.wasted = 0;
            return Ok(frame);
        }
        let frame = dialect.decode(bytes)?;
        if self.wasted < 3 && bytes.len() <= MAX_FRAME && !frame.text.is_empty() {
            self.wasted += 1;
            self.cut(dialect, bytes, &frame.text);
        }
        Ok(frame)
    }

    fn fit(&self, bytes: &[u8]) -> Option<Frame> {
        let (before, after) =
            Some(self.around.split_at(self.hole)).filter(|_| !self.around.is_empty())?;
        let text: String =
            serde_json::from_slice(bytes.strip_prefix(before)?.strip_suffix(after)?).ok()?;
        // A dialect may take a frame with no text for something else.
        (!text.is_empty()).then(|| only(text))
    }

    /// The same letters may stand elsewhere in the frame, so the dialect has to find other text in their place.
    fn cut(&mut self, dialect: &dyn Dialect, bytes: &[u8], text: &str) {
        let (written, other) = (to_json(&text), format!("{text}?"));
        let Some(hole) = memchr::memmem::rfind(bytes, &written) else {
            return;
        };
        let (before, after) = (&bytes[..hole], &bytes[hole + written.len()..]);
        if dialect.decode(&[before, &to_json(&other), after].concat()) == Ok(only(other)) {
            (self.around, self.hole) = ([before, after].concat().into(), hole);
        }
    }
}

fn only(text: String) -> Frame {
    Frame {
        text,
        ..Frame::default()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{dialect::openai::Chat, testing::seeded};

    fn chunk(content: &str, rest: &str) -> Vec<u8> {
        format!(r#"{{"choices":[{{"delta":{{"content":{content}}}{rest}}}]}}"#).into()
    }

    #[test]
    fn only_a_frame_that_differs_in_its_text_alone_fits() {
        let mut stencil = Stencil::default();
        stencil.decode(&Chat, &chunk(r#""one""#, "")).unwrap();
        assert_eq!(
            stencil.fit(&chunk(r#""\n\u00e9""#, "")),
            Some(only("\né".into()))
        );
        for other in [
            chunk(r#""a""#, r#","finish_reason":"stop""#),
            chunk(r#""a","reasoning":"b""#, ""),
        ] {
            assert_eq!(stencil.fit(&other), None);
        }
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn it_reads_what_the_dialect_reads(
            frames in prop::collection::vec(
                (r#"null|"(a|b|\\n|"|,){0,2}""#, r#"|,"id":"[ab]"|,"index":1|,"finish_reason":"stop""#),
                0..12,
            ),
        ) {
            let mut stencil = Stencil::default();
            for (content, rest) in frames {
                prop_assert_eq!(stencil.decode(&Chat, &chunk(&content, &rest)), Chat.decode(&chunk(&content, &rest)));
            }
        }
    }
}
