//! Tickets: signed, single-use rights to run one request on one worker.
//!
//! A ticket is a compact JWS (RFC 7515) signed with Ed25519 (RFC 8037), so stock JWT libraries read it.

mod clock;
mod envelope;
mod keyring;
mod signer;
mod verifier;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::{
    clock::ForwardClock,
    envelope::{envelope, take_ticket},
    keyring::{Keyring, SigningSeed},
    signer::Signer,
    verifier::{TicketError, TicketVerifier},
};
use crate::{
    protocol::ids::TicketId,
    request::{Flow, RequestInfo},
};

/// What a ticket says, under its signature.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Claims {
    /// The worker that may accept it.
    pub aud: Arc<str>,
    /// The gateway that issued it.
    pub iss: Arc<str>,
    /// The name of the API key that asked for it.
    pub sub: Arc<str>,
    /// Unique to this ticket.
    pub jti: TicketId,
    /// When it was issued, in Unix seconds.
    pub iat: u64,
    /// The first Unix second in which it is no longer valid.
    pub exp: u64,
    /// The endpoint that was asked for.
    pub endpoint: Arc<str>,
    /// The client's estimate of the work, in tokens.
    pub cost: u32,
    /// The worker's dollars per hour, unless it has no price or the endpoint hides it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub price: Option<f64>,
    /// The gateway spends this ticket itself, for a client of its proxy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub proxied: bool,
}

impl Claims {
    /// Describes the request that the ticket was issued for, as far as the claims tell.
    pub(crate) fn request_info(&self) -> RequestInfo {
        let flow = if self.proxied {
            Flow::Proxy
        } else {
            Flow::Ticket
        };
        RequestInfo::new(
            self.jti,
            self.sub.clone(),
            self.iss.clone(),
            flow,
            self.cost,
        )
    }

    /// The id and price of the worker that a ticket names. Nothing is verified, so this is for display only.
    pub(crate) fn worker_of(signature: &str) -> Option<(Arc<str>, Option<f64>)> {
        let claims: Self = verifier::decode(signature.split('.').nth(1)?).ok()?;
        Some((
            crate::text::excerpt(claims.aud.split('@').next()?, 64).into(),
            claims.price,
        ))
    }
}
