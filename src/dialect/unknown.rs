//! A route of which usher knows nothing. What can be counted is counted, and no reply is wrong.

use super::{Dialect, Frame, ReplyError, opaque::Opaque, prompt, tgi::Tgi};
use crate::json::Object;

pub struct Unknown;

impl Dialect for Unknown {
    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        Ok(Tgi::PLAIN.decode(frame).unwrap_or_else(|_| Frame {
            aside: true,
            ..counts(frame)
        }))
    }

    fn decode_whole(&self, body: &[u8]) -> Result<Frame, ReplyError> {
        Ok(Tgi::PLAIN
            .decode_whole(body)
            .unwrap_or_else(|_| counts(body)))
    }

    fn marks_its_end(&self) -> bool {
        false
    }

    fn output_limit(&self, body: &Object) -> Option<u32> {
        prompt::output_limit(body)
    }
}

fn counts(frame: &[u8]) -> Frame {
    Frame {
        usage: Opaque.decode(frame).unwrap_or_default().usage,
        ..Frame::default()
    }
}
