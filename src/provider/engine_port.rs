//! Sets a TCP port aside for an engine that will bind it later.
//!
//! An engine may take minutes to bind its port. usher cannot hold the port meanwhile, since the
//! engine could then not bind it. Two things keep it free instead:
//!
//! - The port is below 32768, from where Linux gives ports to outgoing connections and to programs
//!   that ask for any port.
//! - usher's processes each *claim* their port, by binding an abstract Unix socket that is named
//!   after it. Like a port, such a name belongs to one network namespace, and is freed when its
//!   process ends.

use std::{
    io::ErrorKind,
    net::{Ipv4Addr, SocketAddr},
    ops::Range,
};

use socket2::{Domain, SockAddr, Socket, Type};

/// The ports for engines that a sidecar starts. Ray's ports end at 19999.
const SUPERVISED_PORTS: Range<u16> = 20_000..24_500;
/// The ports for containers on the host's network. They are kept apart, since no process holds the
/// claim of a running or suspended container. PyTorch's default port is 29500.
const CONTAINER_PORTS: Range<u16> = 24_500..29_000;

/// Keeps other usher processes from giving a port to their engines, until it is dropped.
pub struct PortClaim {
    pub port: u16,
    /// This is `None` on a system without abstract sockets.
    _socket: Option<Socket>,
}

/// Why an engine can have no port.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PortError {
    #[error(
        "port {0} belongs to another worker's engine on this machine; \
         put {{port}} in the group's command, and remove any `port`"
    )]
    Taken(u16),
    #[error("no port from {} to {} is free for the engine; give it a fixed one", .0.start, .0.end - 1)]
    NoneFree(Range<u16>),
}

impl PortClaim {
    /// Claims a port that the user has chosen. Whether anything listens there is left to the engine.
    pub fn fixed(port: u16) -> Result<Self, PortError> {
        let bind = || {
            let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
            socket.bind(&SockAddr::unix(format!("\0usher/engine-port/{port}"))?)?;
            Ok::<_, std::io::Error>(socket)
        };
        match bind() {
            Err(error) if error.kind() == ErrorKind::AddrInUse => Err(PortError::Taken(port)),
            result => Ok(Self {
                port,
                _socket: result.ok(),
            }),
        }
    }

    /// Claims a free port for an engine that this process starts.
    pub fn for_supervised_engine() -> Result<Self, PortError> {
        Self::any_of(SUPERVISED_PORTS, &[])
    }

    /// Claims a free port for a container. `taken` has the ports of the other containers.
    pub(super) fn for_container(taken: &[u16]) -> Result<Self, PortError> {
        Self::any_of(CONTAINER_PORTS, taken)
    }

    fn any_of(ports: Range<u16>, taken: &[u16]) -> Result<Self, PortError> {
        // A random start keeps workers from having neighbouring ports. Some engines also use the
        // ports just above their own.
        let first = rand::random_range(ports.clone());
        (first..ports.end)
            .chain(ports.start..first)
            .filter(|port| !taken.contains(port))
            .filter_map(|port| Self::fixed(port).ok())
            .find(|claim| is_unused(claim.port))
            .ok_or(PortError::NoneFree(ports))
    }
}

/// Tells whether no socket has this port on any IPv4 address. It binds, but never listens.
fn is_unused(port: u16) -> bool {
    let address = SocketAddr::from((Ipv4Addr::UNSPECIFIED, port));
    Socket::new(Domain::IPV4, Type::STREAM, None)
        .and_then(|socket| socket.bind(&address.into()))
        .is_ok()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_claimed_port_is_free_for_its_engine_and_for_no_other_worker() {
        let claim = PortClaim::for_supervised_engine().unwrap();
        let port = claim.port;
        assert_eq!(PortClaim::fixed(port).err(), Some(PortError::Taken(port)));
        assert!(PortClaim::any_of(port..port + 1, &[]).is_err());
        TcpListener::bind((Ipv4Addr::LOCALHOST, port)).unwrap();
    }

    #[test]
    fn a_port_that_is_in_use_or_belongs_to_a_container_is_passed_over() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        assert!(PortClaim::any_of(port..port + 1, &[]).is_err());

        let taken: Vec<_> = CONTAINER_PORTS.collect();
        let error = PortClaim::for_container(&taken).err();
        assert_eq!(error, Some(PortError::NoneFree(CONTAINER_PORTS)));
    }
}
