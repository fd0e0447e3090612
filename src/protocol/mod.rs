//! What travels between clients, gateways and sidecars.

pub mod backend;
pub mod base_url;
pub mod cluster;
pub mod control;
pub mod decision;
pub mod error;
pub mod history;
pub mod ids;
pub mod jwks;
pub mod keys;
pub mod route;
pub mod scaling;
pub mod secret;
pub mod status;
pub mod usage;

/// The `user-agent` of every call.
pub const AGENT: &str = concat!("usher/", env!("CARGO_PKG_VERSION"));
