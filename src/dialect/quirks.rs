//! Oddities of particular engines that code outside their dialects has to allow for.

use http::StatusCode;

/// oobabooga serves HTTP on port 5000 by default, and streams on 5005.
const WEBSOCKET_PORT_OFFSET: u16 = 5;

/// Returns the port on which an engine that streams over a WebSocket is expected to do so, given
/// its HTTP port.
pub fn default_websocket_port(http_port: u16) -> Option<u16> {
    http_port.checked_add(WEBSOCKET_PORT_OFFSET)
}

/// Tells whether an error status blames the request, and not the engine.
pub fn blames_the_request(status: StatusCode) -> bool {
    // llama.cpp answers 501 to a request for something that it was not started to do.
    status.is_client_error() || status == StatusCode::NOT_IMPLEMENTED
}
