//! Helpers that the integration tests share. A test file imports them all with
//! `use crate::support::*`.

mod client;
mod engine;
mod forwarder;
mod gateway;
mod load;
mod mock;
mod process;
mod sidecar;
mod socket;
mod sshd;
mod topology;
mod wait;

pub use serde_json::{Value, json};

pub use self::{
    client::*, engine::*, forwarder::*, gateway::*, load::*, mock::*, process::*, sidecar::*,
    socket::*, sshd::*, topology::*, wait::*,
};
