//! Tells systemd which process is the gateway, through the socket that `NOTIFY_SOCKET` names.

use std::{
    ffi::OsStr,
    io,
    os::unix::net::{SocketAddr, UnixDatagram},
};

const SOCKET_VARIABLE: &str = "NOTIFY_SOCKET";

/// Says that the gateway is up, and that `pid` is its main process. It does nothing without systemd.
pub fn notify_ready(pid: i64) {
    let Some(socket) = std::env::var_os(SOCKET_VARIABLE) else {
        return;
    };
    if let Err(error) = send(&socket, &format!("MAINPID={pid}\nREADY=1\n")) {
        tracing::warn!("cannot tell systemd that process {pid} is the gateway: {error}");
    }
}

/// Tells whether systemd has started this process as a service that cannot change its main process.
pub fn is_bound_to_this_process() -> bool {
    let started_pid = std::env::var("SYSTEMD_EXEC_PID").ok();
    started_pid == Some(std::process::id().to_string())
        && std::env::var_os(SOCKET_VARIABLE).is_none()
}

fn send(socket: &OsStr, message: &str) -> io::Result<()> {
    let address = match socket.as_encoded_bytes().strip_prefix(b"@") {
        #[cfg(target_os = "linux")]
        Some(name) => <SocketAddr as std::os::linux::net::SocketAddrExt>::from_abstract_name(name)?,
        _ => SocketAddr::from_pathname(socket)?,
    };
    let sender = UnixDatagram::unbound()?;
    // A receiver that does not read must not hold up the gateway for long.
    sender.set_write_timeout(Some(std::time::Duration::from_secs(1)))?;
    sender.send_to_addr(message.as_bytes(), &address).map(drop)
}
