//! What travels between clients, gateways and sidecars.

pub mod base_url;
pub mod choice;
pub mod cluster;
pub mod control;
pub mod decision;
pub mod error;
mod excerpt;
pub mod history;
pub mod ids;
pub mod keys;
pub mod object;
pub mod prefix;
pub mod route;
pub mod scaling;
pub mod secret;
pub mod status;
mod syntax;
pub mod usage;

pub use self::excerpt::excerpt;

/// The `user-agent` of every call.
pub const AGENT: &str = concat!("usher/", env!("CARGO_PKG_VERSION"));
