//! The handles by which a gateway's listeners are passed on, and given a predecessor's connections.

use std::net::SocketAddr;

use tokio_util::sync::CancellationToken;

use crate::http::server::ListenerHandle;

/// A gateway's two listeners.
pub struct Listeners {
    pub public_address: SocketAddr,
    pub public: ListenerHandle,
    pub admin: ListenerHandle,
    /// Cancelling this closes both listeners and the handover socket.
    pub close: CancellationToken,
}
