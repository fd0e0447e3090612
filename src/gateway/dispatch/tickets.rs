//! Makes and signs the ticket for a slot that has been reserved.
//!
//! A ticket's claims are the signed statements in it, as in a JSON Web Token. Its audience, `aud`,
//! names who may accept it: the worker, or this gateway's relay (`/w/WORKER/…`) if the client
//! cannot call the worker itself. The answer's `signature` field holds the whole signed ticket.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use http::{HeaderMap, header::HOST};

use super::{RouteCall, placement::PlacedSlot};
use crate::{
    config::Config,
    gateway::{endpoints::Endpoint, keys::SigningKeys, workers::Registry},
    protocol::{base_url::BaseUrl, route::Ticket},
    request::RequestInfo,
    routing::WorkerSpec,
    ticket::Claims,
};

/// The shortest life of a ticket. Claims count whole seconds, so a life of one second could end a
/// millisecond after it began.
const MIN_TTL_SECONDS: u64 = 2;

/// Issues this gateway's tickets.
pub struct TicketIssuer {
    /// This gateway's URL on its own machine, without TLS.
    local_url: BaseUrl,
    signing_keys: Arc<SigningKeys>,
    registry: Arc<Registry>,
    /// How many tickets clients have been given since the start. It numbers their `request_idx`.
    issued: AtomicU64,
}

impl TicketIssuer {
    pub fn new(
        local_url: BaseUrl,
        signing_keys: Arc<SigningKeys>,
        registry: Arc<Registry>,
    ) -> Self {
        Self {
            local_url,
            signing_keys,
            registry,
            issued: AtomicU64::new(0),
        }
    }

    /// Makes the answer to `/route/`. Its URL is the worker's own, or this gateway's relay to it.
    pub(super) fn issue(
        &self,
        call: &RouteCall,
        request: &RequestInfo,
        placement: &PlacedSlot,
        config: &Config,
    ) -> Ticket {
        let PlacedSlot {
            endpoint,
            fallback,
            assignment,
        } = placement;
        let worker = &assignment.worker;
        let mut claims = self.claims(endpoint, request, worker);
        claims.fallback = fallback.clone();
        // A fallback answers in place of the engine's own name for the usual model too.
        let own_model = call
            .model
            .as_ref()
            .filter(|model| fallback.is_none() || endpoint.has_model(model));
        if own_model.is_none() && call.asked_name != &*endpoint.name {
            claims.split_from = Some(call.asked_name.into());
        }
        claims.only_model = call.opens_only_model;
        claims.model = own_model
            .or(claims.only_model.then_some(&endpoint.name))
            .cloned();
        if let Some(asked) = &call.asked_endpoint.settings().limits.service
            && let Some(serving) = &endpoint.settings().limits.service
            && !asked.lists_all_of(serving)
        {
            claims.only_routes = Some(asked.routes.clone());
        }
        let url = if worker.relayed {
            // If the worker has left in this very moment, the ticket gets an empty audience, which
            // nothing accepts.
            let handle = self.registry.get(worker.id.as_str());
            let audience = handle.and_then(|handle| handle.relay_audience().cloned());
            claims.aud = audience.unwrap_or_default();
            format!(
                "{}/w/{}",
                self.url_for_clients(config, call.headers),
                worker.id
            )
        } else {
            worker.url.to_string()
        };
        Ticket {
            url,
            endpoint: endpoint.name.to_string(),
            cost: claims.cost,
            reqnum: assignment.reqnum,
            request_idx: self.issued.fetch_add(1, Ordering::Relaxed) + 1,
            expires_at: claims.exp,
            signature: self.signing_keys.sign(&claims),
        }
    }

    /// Signs the ticket with which the proxy sends a request to a sidecar.
    pub(super) fn sign_for_sidecar(
        &self,
        endpoint: &Endpoint,
        request: &RequestInfo,
        worker: &WorkerSpec,
    ) -> String {
        self.signing_keys
            .sign(&self.claims(endpoint, request, worker))
    }

    /// Makes the claims of a ticket that the worker itself will check.
    fn claims(&self, endpoint: &Endpoint, request: &RequestInfo, worker: &WorkerSpec) -> Claims {
        let now = self.signing_keys.now_seconds();
        let settings = endpoint.settings();
        let shows_price = worker.price > 0.0 && !settings.hide_prices;
        Claims {
            aud: worker.id.as_str().into(),
            iss: request.issuer.clone(),
            sub: request.key.clone(),
            jti: request.ticket,
            iat: now,
            exp: now + settings.limits.ticket_ttl.as_secs().max(MIN_TTL_SECONDS),
            endpoint: endpoint.name.clone(),
            split_from: None,
            model: None,
            only_model: false,
            only_routes: None,
            fallback: None,
            cost: request.cost,
            price: shows_price.then_some(worker.price),
            proxied: request.is_proxied(),
        }
    }

    /// Returns the URL at which a client reaches this very gateway.
    fn url_for_clients(&self, config: &Config, headers: &HeaderMap) -> BaseUrl {
        // `advertise` comes before the `Host` header, which may name a balancer of several
        // gateways. Only the gateway that issued a relayed ticket accepts it.
        if let Some(url) = config.public_url.as_ref().or(config.advertise.as_ref()) {
            return url.clone();
        }
        let host = headers.get(HOST).and_then(|host| host.to_str().ok());
        let from_host = host.and_then(|host| format!("http://{host}").parse::<BaseUrl>().ok());
        let url = from_host.unwrap_or_else(|| self.local_url.clone());
        url.with_tls_if(config.tls.is_some())
    }
}
