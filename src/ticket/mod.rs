//! Tickets: signed, single-use rights to run one request on one worker.
//!
//! A gateway signs a ticket with a [`Signer`]. The worker checks and spends it with a
//! [`TicketVerifier`], without calling the gateway. A ticket is a compact JSON Web Signature (JWS,
//! RFC 7515) made with Ed25519 (RFC 8037), so stock JWT libraries can read it.

mod clock;
mod envelope;
mod keyring;
mod signer;
mod verifier;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::{
    clock::ForwardClock,
    envelope::{take_ticket, wrap_in_envelope},
    keyring::{Keyring, SigningSeed},
    signer::Signer,
    verifier::{TicketError, TicketVerifier},
};
use crate::{
    protocol::{ids::TicketId, service::ServiceRoute},
    request::{Flow, RequestInfo, TicketModel, body::RequestBody},
    text::excerpt,
};

/// What a ticket says, under its signature. The short names are the standard claims of a JWT.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Claims {
    /// The id of the worker that may accept the ticket (the audience). If the gateway relays the
    /// request, and so checks the ticket itself, `@` and a random suffix follow the id.
    pub aud: Arc<str>,
    /// The id of the gateway that issued the ticket.
    pub iss: Arc<str>,
    /// The name of the API key that asked for the ticket (the subject).
    pub sub: Arc<str>,
    /// The ticket's unique id.
    pub jti: TicketId,
    /// When the ticket was issued, in Unix seconds.
    pub iat: u64,
    /// The first Unix second in which the ticket is no longer valid.
    pub exp: u64,
    /// The endpoint's own name, even if the client asked for one of its `models`.
    pub endpoint: Arc<str>,
    /// The name that the client asked for, if `endpoint` serves the request under another: that of
    /// an endpoint whose split or fallback has sent it here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub split_from: Option<Arc<str>>,
    /// The model that the client asked `/route/` for, which a body that names none gets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<Arc<str>>,
    /// Whether the ticket opens no model but `model`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub only_model: bool,
    /// The only routes of an HTTP service that the ticket opens. It is set if a split or a fallback has
    /// led to a service that lists other routes than the one which the client asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) only_routes: Option<Vec<ServiceRoute>>,
    /// The name of the fallback that serves the request, if one does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fallback: Option<Arc<str>>,
    /// The output tokens that the request is expected to make. It is an estimate, and not a limit.
    pub cost: u32,
    /// The worker's price in dollars per hour, unless it has none or the endpoint hides prices.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub price: Option<f64>,
    /// Whether the gateway spends this ticket itself, for a client of its proxy.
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
        let ticket_model = self.model.clone().map(|name| TicketModel {
            name,
            is_only: self.only_model,
        });
        let key = self.sub.clone();
        RequestInfo {
            ticket_model,
            ..RequestInfo::new(self.jti, key, self.iss.clone(), flow, self.cost)
        }
    }

    /// Makes a body that names the endpoint which the client asked for name the worker's own. The
    /// client need not know of a split or a fallback, and the engine would not know that name.
    pub(crate) fn follow_split(&self, body: &mut RequestBody) {
        if let Some(asked) = &self.split_from
            && matches!(body.model(), Ok(Some(model)) if *model == **asked)
        {
            body.set_model(&self.endpoint);
        }
    }

    /// Returns the id and the price of the worker that a signed ticket names. Nothing is verified,
    /// so use the result only for display.
    pub(crate) fn peek_worker(ticket: &str) -> Option<(Arc<str>, Option<f64>)> {
        let encoded_claims = ticket.split('.').nth(1)?;
        let claims: Self = verifier::decode_part(encoded_claims).ok()?;
        // If the gateway itself checks the worker's tickets, `aud` has `@` and a random suffix
        // after the id.
        let worker = claims.aud.split('@').next()?;
        Some((excerpt(worker, 64).into(), claims.price))
    }
}
