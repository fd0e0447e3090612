//! A fast path that decodes the text-only frames of a stream without parsing their JSON.
//!
//! Every token of every request arrives in a frame that has to be decoded, yet those of an OpenAI
//! stream usually differ only in their text. (TGI's have token ids, and never match.) So the
//! stencil keeps the bytes that stood before and after the text of an earlier frame. If a new frame
//! starts and ends with those bytes, and has one JSON string between them, that string is its text.
//! Any other frame goes to the dialect's decoder.
//!
//! For example, the frame `{"choices":[{"text":"Hi"}]}` leaves the 20 bytes `{"choices":[{"text":`
//! and the 3 bytes `}]}`. The next frame, `{"choices":[{"text":" all"}]}`, matches both, so only
//! `" all"` is parsed. A frame that adds a `finish_reason` does not match, and is decoded in
//! full.
//!
//! The stencil knows no dialect's format. It finds the text by searching the frame for it, and
//! checks the place by putting other text there and asking the dialect what that frame holds. The
//! result always equals the dialect's own, which debug builds assert.
//!
//! The stencil saves 6% to 9% of the CPU time that `usher load` spends on a token, and 3% to 4% of
//! the gateway's for a chunk, most of which is the kernel's. That was measured with and without it
//! in turns, on two cores, with OpenAI chat frames.

use super::{Dialect, error::ReplyError, frame::Frame};
use crate::json::to_json;

/// The largest frame to learn from, in bytes. Its copy takes memory for as long as the stream
/// lasts.
const MAX_FRAME_BYTES: usize = 1024;
/// Learning costs a second decode. Where no two frames are alike, it stops after this many tries.
const MAX_TRIES_WITHOUT_MATCH: u8 = 3;

/// The pattern that the frames of one stream are expected to follow.
#[derive(Default)]
pub struct Stencil {
    /// An earlier frame with its text cut out. It is empty until a frame has been learned from.
    pattern: Box<[u8]>,
    /// The offset in `pattern` at which the text stood.
    text_offset: usize,
    /// The number of frames learned from since a frame last matched.
    tries_without_match: u8,
}

impl Stencil {
    /// Decodes a frame of a stream, with the same result as `dialect.decode(bytes)`.
    pub fn decode(&mut self, dialect: &dyn Dialect, bytes: &[u8]) -> Result<Frame, ReplyError> {
        if let Some(frame) = self.try_match(bytes) {
            debug_assert_eq!(dialect.decode(bytes).as_ref(), Ok(&frame));
            self.tries_without_match = 0;
            return Ok(frame);
        }
        let frame = dialect.decode(bytes)?;
        if self.tries_without_match < MAX_TRIES_WITHOUT_MATCH
            && bytes.len() <= MAX_FRAME_BYTES
            && !frame.text.is_empty()
        {
            self.tries_without_match += 1;
            self.learn(dialect, bytes, &frame.text);
        }
        Ok(frame)
    }

    /// Returns the decoded frame if it differs from the pattern only in its text.
    fn try_match(&self, bytes: &[u8]) -> Option<Frame> {
        if self.pattern.is_empty() {
            return None;
        }
        let (before, after) = self.pattern.split_at(self.text_offset);
        let json_text = bytes.strip_prefix(before)?.strip_suffix(after)?;
        let text: String = serde_json::from_slice(json_text).ok()?;
        // A dialect may give a frame with empty text another meaning.
        if text.is_empty() {
            return None;
        }
        Some(Frame::of_text(text))
    }

    /// Makes a frame the new pattern, if it holds `text` and nothing else that the dialect reads.
    fn learn(&mut self, dialect: &dyn Dialect, bytes: &[u8], text: &str) {
        let json_text = to_json(&text);
        let Some(text_offset) = memchr::memmem::rfind(bytes, &json_text) else {
            return;
        };
        let before = &bytes[..text_offset];
        let after = &bytes[text_offset + json_text.len()..];
        // The same string may stand in another field. The place is right only if the dialect reads
        // back other text that is put there.
        let other_text = format!("{text}?");
        let test_frame = [before, &to_json(&other_text), after].concat();
        if dialect.decode(&test_frame) == Ok(Frame::of_text(other_text)) {
            self.pattern = [before, after].concat().into();
            self.text_offset = text_offset;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{dialect::openai::Chat, testing::seeded};

    /// Writes a chat frame. `content` is a JSON value, and `rest` is more fields of the choice.
    fn chunk(content: &str, rest: &str) -> Vec<u8> {
        format!(r#"{{"choices":[{{"delta":{{"content":{content}}}{rest}}}]}}"#).into()
    }

    #[test]
    fn only_a_frame_that_differs_in_its_text_alone_matches() {
        let mut stencil = Stencil::default();
        stencil.decode(&Chat, &chunk(r#""one""#, "")).unwrap();
        assert_eq!(
            stencil.try_match(&chunk(r#""\n\u00e9""#, "")),
            Some(Frame::of_text("\né".into()))
        );
        for other in [
            chunk(r#""a""#, r#","finish_reason":"stop""#),
            chunk(r#""a","reasoning":"b""#, ""),
        ] {
            assert_eq!(stencil.try_match(&other), None);
        }
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn the_stencil_reads_what_the_dialect_reads(
            frames in prop::collection::vec(
                (
                    r#"null|"(a|b|\\n|"|,){0,2}""#,
                    r#"|,"id":"[ab]"|,"index":1|,"finish_reason":"stop""#,
                ),
                0..12,
            ),
        ) {
            let mut stencil = Stencil::default();
            for (content, rest) in frames {
                let frame = chunk(&content, &rest);
                prop_assert_eq!(stencil.decode(&Chat, &frame), Chat.decode(&frame));
            }
        }
    }
}
