//! The messages that clients, gateways and sidecars exchange, and the small types inside them.
//!
//! These types are wire formats, and some are also stored. Their JSON names must stay as released,
//! so a field whose Rust name differs carries `#[serde(rename)]`.

pub mod backend;
pub mod base_url;
pub mod budget;
pub mod cluster;
pub mod control;
pub mod decision;
pub mod error;
pub mod error_class;
pub mod gpu;
pub mod history;
pub mod ids;
pub mod jwks;
pub mod keys;
pub mod models;
pub mod names;
pub mod policy;
pub mod route;
pub mod scaling;
pub mod schema;
pub mod secret;
pub mod service;
pub mod status;
pub mod trouble;
pub mod usage;
mod worker_state;

/// The `User-Agent` header of usher's calls to gateways, sidecars and engines.
pub const AGENT: &str = concat!("usher/", env!("CARGO_PKG_VERSION"));
