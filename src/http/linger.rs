//! A request's body that is read to its end even if the request is refused unread.
//!
//! Otherwise the connection would be reset: many clients, still writing, would never see the refusal, and others would
//! lose their next request.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, header::EXPECT};
use hyper::body::{Body, Frame, Incoming, SizeHint};

/// How long the rest is read and thrown away.
const LINGER: Duration = Duration::from_secs(2);

pub(super) struct Lingering {
    /// `None` once it has ended.
    rest: Option<Incoming>,
    /// A client that has asked for leave to send has sent nothing, and reading would give it that leave.
    is_unsent: bool,
}

impl Lingering {
    pub fn around(request: Request<Incoming>) -> Request<Self> {
        let is_unsent = request.headers().contains_key(EXPECT);
        request.map(|body| Self {
            rest: Some(body),
            is_unsent,
        })
    }
}

impl Body for Lingering {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.is_unsent = false;
        let Some(rest) = &mut self.rest else {
            return Poll::Ready(None);
        };
        let frame = ready!(Pin::new(rest).poll_frame(context));
        self.rest.take_if(|_| !matches!(frame, Some(Ok(_))));
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.rest
            .as_ref()
            .map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        let Some(mut rest) = self
            .rest
            .take()
            .filter(|rest| !self.is_unsent && !rest.is_end_stream())
        else {
            return;
        };
        let discard = async move {
            while let Some(Ok(_)) =
                std::future::poll_fn(|context| Pin::new(&mut rest).poll_frame(context)).await
            {
            }
        };
        // There is no runtime while the process ends.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async { tokio::time::timeout(LINGER, discard).await });
        }
    }
}
