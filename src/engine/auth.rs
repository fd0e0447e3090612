//! Lets a request in on a ticket, in any of its three forms, and takes the ticket out of it.

use bytes::Bytes;

use crate::{
    dialect::prompt,
    json::Object,
    protocol::{
        control::BENCHMARK,
        error::{ApiError, Cause},
        ids::TicketId,
        route::DEFAULT_COST,
        secret::Digest,
    },
    request::{Flow, RequestInfo},
    ticket::{Claims, TicketError, TicketVerifier, take_ticket},
};

/// The key under which requests with the static token are booked. No API key can have this name.
const STATIC_KEY: &str = "(static token)";

pub struct TicketAuth {
    pub verifier: TicketVerifier,
    /// Old clients send a fixed `token` field in place of a ticket.
    pub static_token: Option<Digest>,
    /// A sidecar's benchmark of itself sends this in the same field.
    pub benchmark_token: Option<Digest>,
}

/// A request that may enter. A ticket in the header is spent even on a broken body, so that its slot is given back.
pub struct AuthorizedRequest {
    pub info: RequestInfo,
    pub body: Result<Object, ApiError>,
}

impl AuthorizedRequest {
    /// Completes `info` with the route that was called and with what the body says of the request.
    pub fn new(mut info: RequestInfo, route: &str, body: Result<Object, ApiError>) -> Self {
        info.route = route.to_owned().into();
        if let Ok(body) = &body {
            info.model = body.peek("model");
            info.prompt_tokens = prompt::tokens(body);
        }
        Self { info, body }
    }
}

impl TicketAuth {
    /// `now` is in Unix seconds, by the gateway's clock. The claims are `None` for the static token, whose request
    /// has an empty issuer.
    pub fn admit(
        &self,
        route: &str,
        bearer: Option<&str>,
        body: Result<Bytes, ApiError>,
        now: u64,
    ) -> Result<(AuthorizedRequest, Option<Claims>), ApiError> {
        let (in_body, mut body) = match body
            .and_then(|bytes| Ok(Object::parse(bytes)?))
            .and_then(take_ticket)
        {
            Ok((signature, body)) => (signature, Ok(body)),
            Err(error) if bearer.is_some() && error.cause != Cause::InvalidTicket => {
                (None, Err(error))
            }
            Err(error) => return Err(error),
        };
        let token = body
            .as_ref()
            .ok()
            .and_then(|body| body.peek::<String>("token"));
        let [is_static, is_benchmark] = [self.static_token, self.benchmark_token]
            .map(|own| own.is_some_and(|digest| digest.matches(token.as_deref())));
        let has_static_token = is_static || is_benchmark;
        if has_static_token && let Ok(body) = &mut body {
            body.remove("token");
        }
        match in_body.as_deref().or(bearer.filter(|_| !has_static_token)).map(|s| self.verifier.redeem(s, now)) {
            Some(Ok(claims)) => Ok((AuthorizedRequest::new(claims.request_info(), route, body), Some(claims))),
Some(Err(error @ TicketError::TooManySpent)) => Err(Cause::WorkerBusy.because(error.to_string())),
            // The real ticket may be in the body that could not be read, behind a header that holds an API key.
            Some(Err(error)) => Err(body.err().unwrap_or_else(|| Cause::InvalidTicket.because(error.to_string()))),
            None if has_static_token => {
                let (key, issuer) = if is_benchmark { (BENCHMARK, BENCHMARK) } else { (STATIC_KEY, "") };
                let (ticket, key, issuer) = (TicketId(rand::random()), key.into(), issuer.into());
                Ok((AuthorizedRequest::new(RequestInfo::new(ticket, key, issuer, Flow::Ticket, DEFAULT_COST), route, body), None))
            }
            None => Err(Cause::InvalidTicket.because(match (token, self.static_token) {
                (None, _) => "there is no ticket; get one from /route/ and send its `signature` as a Bearer token",
                (Some(_), None) => "this worker takes no fixed `token`; send a ticket, or start it with --static-token",
                (Some(_), Some(_)) => "the `token` is not this worker's static token",
            })),
        }
    }
}
