//! The fallback dialect (way of reading replies) for a route that usher knows nothing about. It
//! reads whatever token counts it can find, and never fails on what a reply holds, not even on an
//! error message.

use super::{
    Dialect, error::ReplyError, frame::Frame, opaque::Opaque, output_limit::likely_limit, tgi::Tgi,
};
use crate::json::Object;

/// Reads a reply as TGI's if it can. Any other frame (piece) of a stream is taken to hold output.
pub struct UnknownDialect;

impl Dialect for UnknownDialect {
    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        Ok(Tgi::STANDARD.decode(frame).unwrap_or_else(|_| Frame {
            has_other_output: true,
            ..counts_only(frame)
        }))
    }

    fn decode_plain(&self, body: &[u8]) -> Result<Frame, ReplyError> {
        Ok(Tgi::STANDARD
            .decode_plain(body)
            .unwrap_or_else(|_| counts_only(body)))
    }

    fn has_end_marker(&self) -> bool {
        false
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        likely_limit(body)
    }
}

/// Makes a frame with only the token counts that can be found in these bytes.
fn counts_only(frame: &[u8]) -> Frame {
    Frame {
        usage: Opaque.decode(frame).unwrap_or_default().usage,
        ..Frame::default()
    }
}
