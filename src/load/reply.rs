//! Records the reply to a load-test request in its [`RequestSample`] (the record of that request),
//! one network read at a time.

use bytes::Bytes;
use tokio::time::Instant;

use super::{failure::Failure, sample::RequestSample};
use crate::dialect::Reader;

/// Whether more of a reply's body is to come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReplyState {
    InProgress,
    Complete,
}

/// Parses one read of a reply's body, and updates the times, counts and text in `sample`. A `read`
/// of `Ok(None)` stands for the end of the body. Fails if the reply is broken or holds an error.
///
/// Call this as soon as the read returns, because it takes the current time as the arrival time.
pub fn record_read(
    read: Result<Option<Bytes>, String>,
    reader: &mut Reader,
    sample: &mut RequestSample,
) -> Result<ReplyState, Failure> {
    let now = Instant::now();
    // The failure "cut stream" comes from the server or the network. It is not
    // `SampleOutcome::Cut`, in which the tester drops the request.
    let chunk =
        read.map_err(|why| Failure::new("cut stream", format!("the reply broke off ({why})")))?;
    // The request ends at the stream's end marker (such as `[DONE]`), however much later the body
    // itself ends.
    if !reader.has_ended() {
        sample.ended_at = now;
    }

    reader.feed(chunk.as_deref());
    while let Some(frame) = reader.next_frame()? {
        if frame.has_output() && reader.is_streamed() {
            sample.record_frame(now);
        }
        if let Some(text) = &mut sample.text {
            text.push_str(&frame.text);
        }
    }
    sample.input = reader.prompt_tokens(sample.input.tokens).into();
    sample.cached_tokens = reader.cached_tokens();
    sample.output = reader.output_tokens_by_frames().into();
    if chunk.is_some() {
        return Ok(ReplyState::InProgress);
    }

    // Some streams repeat the whole text in each frame, and may revise it. The text of their last
    // frame replaces what was collected.
    if let Some(text) = &mut sample.text
        && let Some(final_text) = reader.cumulative_text()
    {
        final_text.clone_into(text);
    }
    reader.check_complete()?;
    Ok(ReplyState::Complete)
}
