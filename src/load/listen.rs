//! Reads a reply into a sample.

use std::ops::ControlFlow;

use bytes::Bytes;
use tokio::time::Instant;

use super::{failure::Failure, sample::Sample};
use crate::dialect::Reader;

/// Takes in one read, the moment that it has come. Breaks when the reply is over and whole.
pub fn listen(
    read: Result<Option<Bytes>, String>,
    reader: &mut Reader,
    sample: &mut Sample,
) -> Result<ControlFlow<()>, Failure> {
    let now = Instant::now();
    let chunk =
        read.map_err(|why| Failure::new("cut stream", format!("the reply broke off ({why})")))?;
    // The clock stops at the end marker, however long the connection takes to follow.
    if !reader.has_ended() {
        sample.ended = now;
    }
    reader.feed(chunk.as_deref());
    while let Some(frame) = reader.next_frame()? {
        if frame.has_output() && reader.is_streamed() {
            sample.tick(now);
        }
        sample
            .text
            .iter_mut()
            .for_each(|text| text.push_str(&frame.text));
    }
    sample.input = reader.prompt_tokens(sample.input.tokens).into();
    (sample.cached, sample.output) = (reader.cached_tokens(), reader.output_tokens().into());
    if chunk.is_some() {
        return Ok(ControlFlow::Continue(()));
    }
    if let Some((text, answer)) = sample.text.as_mut().zip(reader.revised_text()) {
        answer.clone_into(text);
    }
    Ok(ControlFlow::Break(reader.verdict()?))
}
