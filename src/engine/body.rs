//! A response body that cannot be mistaken for a whole one if it fails.
//!
//! SDKs raise on an error event, and simpler clients notice only a broken body, so an event stream gets both.

use std::{
    sync::LazyLock,
    task::{Poll, ready},
};

use axum::body::Body;
use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt, stream};
use memchr::memmem::Finder;

use crate::{dialect::sse_event, protocol::error::ApiError};

/// The blank line ends any event that was open. Anthropic's SDKs go by the event's name.
const ERROR_EVENT: &[u8] = b"\n\nevent: error\n";
static ERROR_FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new(ERROR_EVENT));
/// A longer line is passed on in pieces.
const MAX_HELD_LINE: usize = 64 << 10;

pub fn honest_body(
    chunks: impl Stream<Item = Result<Bytes, ApiError>> + Send + Unpin + 'static,
    is_sse: bool,
) -> Body {
    let (mut chunks, mut events) = (Some(chunks), is_sse.then(Events::default));
    let (mut failure, mut is_flushed) = (None, false);
    Body::from_stream(stream::poll_fn(move |context| {
        while let Some(source) = &mut chunks {
            let chunk = ready!(source.poll_next_unpin(context)).transpose();
            if !matches!(chunk, Ok(Some(_))) {
                (chunks, failure) = (None, chunk.as_ref().err().cloned());
            }
            let bytes = match &mut events {
                Some(events) => events.next(chunk),
                None => chunk.ok().flatten().unwrap_or_default(),
            };
            if !bytes.is_empty() {
                return Poll::Ready(Some(Ok(bytes)));
            }
        }
        // hyper drops what it has not flushed when a body fails, and flushes when one is not ready.
        if failure.is_some() && !std::mem::replace(&mut is_flushed, true) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(failure.take().map(Err))
    }))
}

#[derive(Default)]
struct Events {
    /// A line waits for its end. No client can use half of one, and an SDK would raise on that and not on the error.
    unfinished: BytesMut,
    /// A sidecar's own error event needs no second one from the gateway.
    has_told: bool,
}

impl Events {
    fn next(&mut self, chunk: Result<Option<Bytes>, ApiError>) -> Bytes {
        match chunk {
            Ok(Some(bytes)) if self.unfinished.is_empty() && bytes.ends_with(b"\n") => {
                self.has_told |= ERROR_FINDER.find(&bytes).is_some();
                bytes
            }
            Ok(Some(bytes)) => {
                let whole = memchr::memrchr2(b'\n', b'\r', &bytes)
                    .map_or(0, |at| self.unfinished.len() + at + 1);
                self.unfinished.extend_from_slice(&bytes);
                let length = self.unfinished.len();
                self.unfinished
                    .split_to(if length - whole > MAX_HELD_LINE {
                        length
                    } else {
                        whole
                    })
                    .freeze()
            }
            Ok(None) => self.unfinished.split().freeze(),
            Err(_) if self.has_told => Bytes::new(),
            Err(error) => [ERROR_EVENT, &sse_event(&error.body())].concat().into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::error::Cause;

    #[test]
    fn half_a_line_is_dropped_on_a_failure_and_kept_at_a_clean_end() {
        let text = |end| {
            let mut events = Events::default();
            let chunks =
                ["data: 1\n\nda", "ta: 2", "\n\ndata: {"].map(|text| Ok(Some(text.into())));
            String::from_utf8(
                chunks
                    .into_iter()
                    .chain([end])
                    .flat_map(|chunk| events.next(chunk))
                    .collect(),
            )
            .unwrap()
        };
        assert_eq!(text(Ok(None)), "data: 1\n\ndata: 2\n\ndata: {");
        assert!(
            text(Err(Cause::WorkerFailed.because("")))
                .starts_with("data: 1\n\ndata: 2\n\n\n\nevent: error\ndata: {")
        );
    }
}
