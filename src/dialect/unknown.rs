//! The fallback dialect for a route that usher knows nothing about. It reads whatever token counts
//! it can find, and never treats a reply as malformed.

use super::{Dialect, error::ReplyError, frame::Frame, opaque::Opaque, prompt, tgi::Tgi};
use crate::json::Object;

/// Reads a reply as TGI's if it can. Any other frame of a stream is taken to hold output.
#[deprecated(note = "rename:UnknownDialect")]
pub struct Unknown;

impl Dialect for Unknown {
    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        Ok(Tgi::PLAIN.decode(frame).unwrap_or_else(|_| Frame {
            has_other_output: true,
            ..counts_only(frame)
        }))
    }

    fn decode_whole(&self, body: &[u8]) -> Result<Frame, ReplyError> {
        Ok(Tgi::PLAIN
            .decode_whole(body)
            .unwrap_or_else(|_| counts_only(body)))
    }

    fn marks_its_end(&self) -> bool {
        false
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        prompt::output_limit(body)
    }
}

/// Makes a frame with only the token counts that can be found in these bytes.
fn counts_only(frame: &[u8]) -> Frame {
    Frame {
        usage: Opaque.decode(frame).unwrap_or_default().usage,
        ..Frame::default()
    }
}
