//! Tests of a pool's membership: workers that join, fail and return, and gateways that come and go.

mod binary;
mod gateways;
mod health;
mod joining;
mod tunnels;
