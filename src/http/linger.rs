//! Reads and discards the rest of a request's body when a handler answers without reading it.
//!
//! nginx calls this a lingering close. Without it the connection would be reset: many clients that
//! are still writing would never see the refusal, and others would lose their next request.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, header::EXPECT};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::activity::Busy;

/// The longest time that is spent on discarding one body.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);

/// A request's body that discards its unread part in the background when it is dropped.
pub(super) struct LingeringBody {
    /// The unread part of the body, or `None` once the body has ended or failed.
    unread: Option<Incoming>,
    /// Whether the client sent `Expect: 100-continue` and still waits for the go-ahead. It has then
    /// sent no body, and reading would tell it to send one.
    awaits_continue: bool,
    /// Keeps the connection busy until the body has been read or discarded.
    busy: Option<Busy>,
}

impl LingeringBody {
    /// Replaces the body of `request` with a lingering one.
    pub fn wrap(request: Request<Incoming>, busy: Busy) -> Request<Self> {
        let awaits_continue = request.headers().contains_key(EXPECT);
        request.map(|body| Self {
            unread: Some(body),
            awaits_continue,
            busy: Some(busy),
        })
    }

    fn set_awaits_body(&self, awaits_body: bool) {
        if let Some(busy) = &self.busy {
            busy.set_awaits_body(awaits_body);
        }
    }
}

impl Body for LingeringBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.awaits_continue = false;
        let Some(unread) = &mut self.unread else {
            return Poll::Ready(None);
        };
        let polled = Pin::new(unread).poll_frame(context);
        self.set_awaits_body(polled.is_pending());
        let frame = ready!(polled);
        if matches!(frame, None | Some(Err(_))) {
            self.unread = None;
        }
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.unread
            .as_ref()
            .map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

impl Drop for LingeringBody {
    fn drop(&mut self) {
        self.set_awaits_body(false);
        let Some(unread) = self.unread.take() else {
            return;
        };
        if self.awaits_continue || unread.is_end_stream() {
            return;
        }
        // There is no runtime while the process ends.
        if let Ok(runtime) = tokio::runtime::Handle::try_current()
            && let Some(busy) = self.busy.take()
        {
            busy.set_awaits_body(true);
            runtime.spawn(async move {
                let _ = tokio::time::timeout(DISCARD_TIMEOUT, discard(unread)).await;
                busy.set_awaits_body(false);
            });
        }
    }
}

async fn discard(mut body: Incoming) {
    while let Some(Ok(_)) = body.frame().await {}
}
