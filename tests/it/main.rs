//! The built binary, on real sockets. Tests wait for conditions, and trust an engine's own record over usher's.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod commands;
mod faults;
mod keys;
mod layers;
mod load;
mod operations;
mod proxy;
mod route;
mod scaling;
mod sidecar;
mod support;
mod tickets;
mod tls;
mod vast;
mod workers;
