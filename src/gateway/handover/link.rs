//! The Unix socket between two gateway processes, which carries JSON messages and open sockets.
//!
//! The socket is in Linux's abstract namespace. Like the port that it is named after, it belongs to
//! one network namespace, and is gone when its last process is. Anyone there can call it, so each
//! side checks that the other runs as the same user, and that it can read the same store (the
//! database), whose random id is the shared secret.

use std::{
    io::{self, ErrorKind, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    net::SocketAddr,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net as unix,
    },
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::{UnixListener, UnixStream},
};

use crate::protocol::secret::Digest;

/// The most sockets that go with one message. Linux allows 253.
pub const MAX_SOCKETS: usize = 250;
/// The largest message. The books of a large and busy gateway take some tens of megabytes.
const MAX_MESSAGE_BYTES: u64 = 1 << 30;
/// The version of the messages. Unknown fields are ignored, so only another change must raise it.
const VERSION: u32 = 1;

#[cfg(target_os = "linux")]
mod system {
    use std::{
        io,
        os::{linux::net::SocketAddrExt, unix::net::SocketAddr},
    };

    use rustix::net::RecvFlags;

    /// Keeps received sockets out of the workers that this process starts.
    pub const RECEIVE_FLAGS: RecvFlags = RecvFlags::CMSG_CLOEXEC;

    pub fn address(name: &str) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(name)
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::{io, os::unix::net::SocketAddr};

    use rustix::net::RecvFlags;

    pub const RECEIVE_FLAGS: RecvFlags = RecvFlags::empty();

    pub fn address(_name: &str) -> io::Result<SocketAddr> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "it needs Linux"))
    }
}

fn address_for(public: SocketAddr) -> io::Result<unix::SocketAddr> {
    system::address(&format!("usher/{public}"))
}

/// Returns this process's user id, as the other end of a socket sees it.
fn own_user() -> io::Result<u32> {
    Ok(UnixStream::pair()?.0.peer_cred()?.uid())
}

/// The socket at which the gateway of one public address can be called.
pub struct HandoverSocket(UnixListener);

impl HandoverSocket {
    pub fn bind(public: SocketAddr) -> io::Result<Self> {
        Self::adopt(unix::UnixListener::bind_addr(&address_for(public)?)?.into())
    }

    pub(super) fn adopt(socket: OwnedFd) -> io::Result<Self> {
        let listener = unix::UnixListener::from(socket);
        listener.set_nonblocking(true)?;
        Ok(Self(UnixListener::from_std(listener)?))
    }

    pub(super) fn duplicate(&self) -> io::Result<OwnedFd> {
        self.0.as_fd().try_clone_to_owned()
    }

    /// Waits for a call from a process of this user. Any other call is closed.
    pub(super) async fn accept(&self) -> io::Result<ProcessLink> {
        loop {
            if let Ok(link) = ProcessLink::new(self.0.accept().await?.0) {
                return Ok(link);
            }
        }
    }
}

/// One connection between two gateway processes. A call that is cancelled leaves it unusable.
pub struct ProcessLink {
    stream: UnixStream,
    /// The other process's id, which is unknown if it is in another PID namespace.
    pub peer_pid: Option<i32>,
}

/// Which end of a link a process is.
#[derive(Debug, Clone, Copy)]
pub enum LinkEnd {
    Caller,
    Callee,
}

#[derive(Serialize, Deserialize)]
struct Greeting {
    version: u32,
    nonce: String,
}

impl ProcessLink {
    /// Calls the gateway that has this public address.
    pub async fn connect(public: SocketAddr) -> io::Result<Self> {
        Self::new(UnixStream::connect_addr(&address_for(public)?.into()).await?)
    }

    fn new(stream: UnixStream) -> io::Result<Self> {
        let peer = stream.peer_cred()?;
        if peer.uid() != own_user()? {
            return Err(io::Error::new(
                ErrorKind::PermissionDenied,
                "the other process is another user's",
            ));
        }
        Ok(Self {
            stream,
            peer_pid: peer.pid().filter(|pid| *pid > 0),
        })
    }

    /// Opens the conversation, and tells whether the other process has the store with this id.
    pub async fn greet(&mut self, end: LinkEnd, store_id: &str) -> io::Result<bool> {
        let nonce = format!("{:032x}", rand::random::<u128>());
        let greeting = Greeting {
            version: VERSION,
            nonce: nonce.clone(),
        };
        self.send(&greeting).await?;
        let other: Greeting = self.receive().await?;
        if other.version != VERSION {
            let message = "the two releases are too far apart for a handover; restart instead";
            return Err(io::Error::new(ErrorKind::Unsupported, message));
        }
        let other_end = match end {
            LinkEnd::Caller => LinkEnd::Callee,
            LinkEnd::Callee => LinkEnd::Caller,
        };
        let proof = |end: LinkEnd, nonce: &str| Digest::of(&format!("{end:?} {nonce} {store_id}"));
        self.send(&proof(end, &other.nonce).hex()).await?;
        let others_proof: String = self.receive().await?;
        Ok(others_proof.parse() == Ok(proof(other_end, &nonce)))
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.send_with_sockets(message, &[]).await
    }

    /// Sends a message, and copies of up to [`MAX_SOCKETS`] sockets. On the wire that is one byte
    /// which carries the sockets, the length of the JSON, and the JSON.
    pub async fn send_with_sockets(
        &mut self,
        message: &impl Serialize,
        sockets: &[OwnedFd],
    ) -> io::Result<()> {
        let json = serde_json::to_vec(message)?;
        let sockets: Vec<_> = sockets.iter().map(AsFd::as_fd).collect();
        let send_first_byte = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_SOCKETS))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if !sockets.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&sockets)) {
                return Err(io::Error::other("too many sockets for one message"));
            }
            Ok(sendmsg(
                &self.stream,
                &[IoSlice::new(&[0])],
                &mut control,
                SendFlags::empty(),
            )?)
        };
        self.stream
            .async_io(Interest::WRITABLE, send_first_byte)
            .await?;
        self.stream.write_u64(json.len() as u64).await?;
        self.stream.write_all(&json).await
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        Ok(self.receive_with_sockets().await?.0)
    }

    /// Receives a message and its sockets. The error is `ConnectionReset` only if the other process
    /// has closed the link between two messages.
    pub async fn receive_with_sockets<T: DeserializeOwned>(
        &mut self,
    ) -> io::Result<(T, Vec<OwnedFd>)> {
        let receive_first_byte = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_SOCKETS))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let mut byte = [0];
            let buffers = &mut [IoSliceMut::new(&mut byte)];
            if recvmsg(&self.stream, buffers, &mut control, system::RECEIVE_FLAGS)?.bytes == 0 {
                return Err(ErrorKind::ConnectionReset.into());
            }
            let mut sockets = Vec::new();
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(received) = message {
                    sockets.extend(received);
                }
            }
            Ok(sockets)
        };
        let sockets = self
            .stream
            .async_io(Interest::READABLE, receive_first_byte)
            .await?;
        let json = self.read_json().await;
        let json =
            json.map_err(|error| io::Error::other(format!("a message broke off ({error})")))?;
        // serde's own error could quote a secret.
        let message = serde_json::from_slice(&json).map_err(|error| {
            io::Error::other(format!(
                "a message is unreadable at byte {}",
                error.column()
            ))
        })?;
        Ok((message, sockets))
    }

    async fn read_json(&mut self) -> io::Result<Vec<u8>> {
        let length = self.stream.read_u64().await?;
        let mut json = Vec::new();
        let mut body = (&mut self.stream).take(length.min(MAX_MESSAGE_BYTES));
        if body.read_to_end(&mut json).await? as u64 != length {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(json)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_process_that_has_the_store_is_trusted() {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let public = port.local_addr().unwrap();
        let socket = HandoverSocket::bind(public).unwrap();
        for (callers_store, is_trusted) in [("ours", true), ("another", false)] {
            let mut caller = ProcessLink::connect(public).await.unwrap();
            let mut callee = socket.accept().await.unwrap();
            let verdicts = tokio::try_join!(
                caller.greet(LinkEnd::Caller, callers_store),
                callee.greet(LinkEnd::Callee, "ours"),
            );
            assert_eq!(verdicts.unwrap(), (is_trusted, is_trusted));
        }
    }
}
