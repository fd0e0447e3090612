//! One exchange on a socket. Dropping it before the reply's end closes the connection.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io::{self, IoSlice},
    mem::MaybeUninit,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use http::{HeaderMap, StatusCode};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{
    codec::{Body, Head, take_head},
    dial::Socket,
    idle::Idle,
};
use crate::{http::client::bottom_of, protocol::base_url::BaseUrl};

const READ_SIZE: usize = 16 << 10;
/// For a stream. It bounds what is held for a client that has stopped reading.
const STREAM_READ_SIZE: usize = 4 << 10;
const PIECES_A_WRITE: usize = 16;
const CLOSED_EARLY: &str = "connection closed before message completed";

pub struct Reply {
    /// `None` once the reply is over.
    socket: Option<Socket>,
    /// `None` once the request is out. A server may answer before it has read all of it.
    unsent: Option<VecDeque<Bytes>>,
    unread: Vec<u8>,
    body: Body,
    /// Where the connection goes afterwards, while it is fit for another request.
    home: Option<(Arc<Idle>, BaseUrl)>,
}

impl Reply {
    pub(super) fn to(
        request: VecDeque<Bytes>,
        socket: Socket,
        home: Option<(Arc<Idle>, BaseUrl)>,
    ) -> Self {
        Self {
            socket: Some(socket),
            unsent: Some(request),
            unread: Vec::new(),
            body: Body::UntilClose,
            home,
        }
    }

    pub(super) async fn head(&mut self) -> Result<(StatusCode, HeaderMap), String> {
        let mut seen = 0;
        while poll_fn(|context| self.poll_more(context)).await? {
            if let Some(head) =
                take_head(&mut self.unread, seen).map_err(|fault| fault.to_string())?
            {
                let Head {
                    status,
                    headers,
                    keeps_alive,
                    body,
                } = head;
                self.home.take_if(|_| !keeps_alive);
                self.body = body;
                return Ok((status, headers));
            }
            seen = self.unread.len();
        }
        Err(CLOSED_EARLY.into())
    }

    pub fn is_over(&self) -> bool {
        self.body == Body::Over
    }

    /// All of the body that has come since the last call, or `None` at its end.
    pub fn poll_read(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Bytes>, String>> {
        loop {
            // A stream is polled three times for each token, and mostly there is nothing to take.
            if !self.unread.is_empty() || self.is_over() {
                let content = self
                    .body
                    .take(&mut self.unread)
                    .map_err(|fault| fault.to_string())?;
                if self.is_over() {
                    self.hand_back();
                }
                if !content.is_empty() || self.is_over() {
                    return Poll::Ready(Ok((!content.is_empty()).then(|| content.into())));
                }
            }
            match (ready!(self.poll_more(context))?, self.body) {
                (true, _) => {}
                (false, Body::UntilClose) => (self.body, self.home) = (Body::Over, None),
                (false, _) => return Poll::Ready(Err(CLOSED_EARLY.into())),
            }
        }
    }

    /// Sends what it can, and reads once. `false` means that the server has closed the connection.
    fn poll_more(&mut self, context: &mut Context<'_>) -> Poll<Result<bool, String>> {
        let Some(socket) = &mut self.socket else {
            return Poll::Ready(Ok(false));
        };
        if let Some(Poll::Ready(sent)) = self
            .unsent
            .as_mut()
            .map(|unsent| poll_send(socket, unsent, context))
        {
            // A server that has hung up may have said why, so a failure is left for the read to find.
            self.home.take_if(|_| sent.is_err());
            self.unsent = None;
        }
        let mut space = [MaybeUninit::uninit(); READ_SIZE];
        let size = if matches!(self.body, Body::Rest(_) | Body::UntilClose) {
            READ_SIZE
        } else {
            STREAM_READ_SIZE
        };
        let mut read = ReadBuf::uninit(&mut space[..size]);
        ready!(Pin::new(socket).poll_read(context, &mut read))
            .map_err(|error| bottom_of(&error))?;
        self.unread.extend_from_slice(read.filled());
        Poll::Ready(Ok(!read.filled().is_empty()))
    }

    fn hand_back(&mut self) {
        let is_clean = self.unsent.is_none() && self.unread.is_empty();
        if let Some((socket, (idle, server))) = self
            .socket
            .take()
            .zip(self.home.take())
            .filter(|_| is_clean)
        {
            idle.keep(server, socket);
        }
    }
}

fn poll_send(
    socket: &mut Socket,
    unsent: &mut VecDeque<Bytes>,
    context: &mut Context<'_>,
) -> Poll<io::Result<()>> {
    while !unsent.is_empty() {
        let slices: [_; PIECES_A_WRITE] =
            std::array::from_fn(|at| IoSlice::new(unsent.get(at).map_or(&[], |piece| piece)));
        let slices = &slices[..unsent.len().min(PIECES_A_WRITE)];
        let mut sent = ready!(Pin::new(&mut *socket).poll_write_vectored(context, slices))?;
        if sent == 0 {
            return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
        }
        while let Some(piece) = unsent
            .front_mut()
            .filter(|piece| sent > 0 || piece.is_empty())
        {
            let part = sent.min(piece.len());
            piece.advance(part);
            sent -= part;
            unsent.pop_front_if(|piece| piece.is_empty());
        }
    }
    Pin::new(socket).poll_flush(context)
}
