//! Decides whether a request may run on a worker: checks its route, and redeems its ticket.
//!
//! The ticket may be the Bearer token, or it may be in the JSON body, in one of the forms that
//! [`take_ticket`] accepts. It is taken out of the body, so the engine never sees it. Any
//! other body needs the Bearer token.

use axum::body::Body;
use bytes::Bytes;
use http::{Method, request::Parts};

use crate::{
    dialect::{auxiliary, prompt, public_api, unit_work::takes_forms},
    http::{
        request::{BodyReader, Principal, refuse_compressed},
        server::no_such_route,
    },
    json::Object,
    protocol::{
        backend::Backend,
        control::BENCHMARK,
        error::{ApiError, Cause},
        ids::TicketId,
        route::DEFAULT_COST,
        secret::Digest,
        service::{Service, check_listed},
    },
    request::{
        Flow, RequestInfo,
        body::{BodyType, RequestBody},
    },
    ticket::{Claims, TicketError, TicketVerifier, take_ticket},
};

/// The key name under which the usage of requests with the static token is recorded. No API key can
/// have this name.
const STATIC_TOKEN_KEY: &str = "(static token)";

/// Refuses a route that no backend (kind of engine) serves, or a method that the route does not
/// take. Call it first, so that no ticket is spent on such a request.
pub fn check_route(method: &Method, path: &str) -> Result<(), ApiError> {
    let methods = match auxiliary::methods_of(path) {
        Some(methods) => methods,
        None if Backend::any_serves(path) => &[Method::POST],
        None => {
            let hint =
                "workers serve /generate, /generate_stream and their engine's inference routes";
            return Err(no_such_route(path, hint));
        }
    };
    if methods.contains(method) {
        return Ok(());
    }
    let names: Vec<_> = methods.iter().map(Method::as_str).collect();
    Err(Cause::MethodNotAllowed.because(format!("{path} takes {}", names.join(" or "))))
}

/// Returns how to read the body of a request with a ticket. `service` is the worker's, if it has
/// one. A body that usher has to read is refused if it is compressed.
pub fn ticketed_body_type(
    service: Option<&Service>,
    head: &Parts,
    route: &str,
) -> Result<BodyType, ApiError> {
    if service.is_some() {
        return Ok(BodyType::for_service(head));
    }
    refuse_compressed(&head.headers)?;
    Ok(BodyType::for_engine(head, takes_forms(route)))
}

/// Reads the body of a request for a worker's `route`. A call that generates
/// nothing may have no body, which then reads as an empty object.
pub async fn read_worker_body(
    reader: &mut BodyReader,
    route: &str,
    body_type: &BodyType,
    body: Body,
    limit: usize,
) -> Result<Bytes, ApiError> {
    let bytes = reader.read(body, limit).await?;
    if bytes.is_empty() && matches!(body_type, BodyType::Json) && auxiliary::is_auxiliary(route) {
        return Ok("{}".into());
    }
    Ok(bytes)
}

/// The tickets and fixed tokens that one worker accepts.
pub struct TicketAuth {
    pub verifier: TicketVerifier,
    /// The digest of a fixed token that old clients send in the body's `token` field, in place of a
    /// ticket.
    pub static_token: Option<Digest>,
    /// The digest of the token that a sidecar's benchmark of itself sends in the `token` field.
    pub benchmark_token: Option<Digest>,
}

/// What a request's Bearer token is, as far as that is known before its body has been read.
pub struct HeaderTicket {
    /// The result of verifying the token as a ticket, or `None` if there is no token.
    verified: Option<Result<Claims, TicketError>>,
    is_unspent: bool,
}

impl HeaderTicket {
    /// Returns whose share of the memory the request's body counts against while it is read.
    pub fn principal(&self) -> Principal {
        match &self.verified {
            Some(Ok(claims)) if self.is_unspent => Principal::Key(claims.sub.clone()),
            _ => Principal::Unknown,
        }
    }
}

/// A request that is allowed to run on a worker.
pub struct AuthorizedRequest {
    pub info: RequestInfo,
    /// The body without its ticket, or the reason why it could not be read. A request with a good
    /// ticket in its header and a broken body is still passed on to `EngineDriver::forward`, so
    /// that it shows in a report, which frees the slot that the gateway reserved for it.
    pub body: Result<RequestBody, ApiError>,
    /// Whether `info` has the body's model and prompt length. The proxy reads them for routing.
    pub has_body_facts: bool,
}

impl AuthorizedRequest {
    /// Completes `info` with the route that was called.
    pub fn new(mut info: RequestInfo, route: &str, body: Result<RequestBody, ApiError>) -> Self {
        info.route = route.to_owned().into();
        Self {
            info,
            body,
            has_body_facts: false,
        }
    }

    /// Applies what a ticket says about where the request was meant to go. If it does not open the
    /// request's route, the body is replaced by the refusal.
    pub fn apply_claims(&mut self, claims: &Claims) {
        if let Ok(body) = &mut self.body {
            claims.follow_split(body);
        }
        if let Some(routes) = &claims.only_routes
            && let Err(refusal) = check_listed(routes, &self.info.method, &self.info.route)
        {
            self.body = Err(refusal);
        }
    }

    /// Counts the body that `reader` has read against its key's share of the memory. If that has no
    /// room, the body is replaced by the refusal.
    pub fn keep_body(&mut self, reader: BodyReader) {
        let copies = public_api::copies_of_prompt(&self.info.route);
        if let Ok(body) = &self.body
            && let Err(refusal) = reader.keep_for(&self.info.key, body.field_names(), copies)
        {
            self.body = Err(refusal);
        }
    }

    /// Tells whether the request is sure to be answered with server-sent events, if it succeeds.
    pub fn expects_event_stream(&self) -> bool {
        let body = self.body.as_ref().ok().and_then(RequestBody::json);
        body.is_some_and(|body| public_api::expects_event_stream(&self.info.route, body))
    }

    /// Adds the body's model and prompt length to `info`, unless it has them. The estimate scans
    /// the prompt, so it is left until an engine is called: a relay to a sidecar has no use for it.
    pub fn read_body_facts(&mut self) {
        if let Ok(body) = &self.body
            && !self.has_body_facts
        {
            self.info.model = body.model().unwrap_or_default();
            self.info.prompt_tokens = body.json().map_or(0, prompt::estimate_tokens);
            self.has_body_facts = true;
        }
    }
}

/// A fixed token that is accepted in place of a ticket.
#[derive(Clone, Copy)]
enum FixedToken {
    Static,
    Benchmark,
}

impl FixedToken {
    /// Describes a request that came with this token, under a new random ticket id.
    fn request_info(self) -> RequestInfo {
        let (key, issuer) = match self {
            // The issuer is the gateway that records the usage. The sidecar fills it in when it
            // reports the request.
            Self::Static => (STATIC_TOKEN_KEY, ""),
            Self::Benchmark => (BENCHMARK, BENCHMARK),
        };
        let ticket = TicketId(rand::random());
        RequestInfo::new(
            ticket,
            key.into(),
            issuer.into(),
            Flow::Ticket,
            DEFAULT_COST,
        )
    }
}

impl TicketAuth {
    /// Verifies a request's Bearer token as a ticket, without spending it. A bad one is no reason
    /// to refuse the request yet, since the body may hold a good one.
    pub fn check_header(&self, bearer: Option<&str>, now: u64) -> HeaderTicket {
        let verified = bearer.map(|ticket| self.verifier.verify(ticket));
        HeaderTicket {
            is_unspent: matches!(&verified, Some(Ok(claims)) if self.verifier.is_unspent(claims, now)),
            verified,
        }
    }

    /// Checks a request's ticket or fixed token, and spends the ticket. Also returns the ticket's
    /// claims, which are `None` if the request came with a fixed token.
    ///
    /// A ticket in the body takes precedence over a fixed token, and both over `in_header`. `now`
    /// is in Unix seconds, by the gateway's clock.
    pub fn authorize(
        &self,
        route: &str,
        in_header: HeaderTicket,
        body_type: BodyType,
        body: Result<Bytes, ApiError>,
        now: u64,
    ) -> Result<(AuthorizedRequest, Option<Claims>), ApiError> {
        let parsed = body.and_then(|bytes| read_body(body_type, bytes, &in_header));
        let (ticket_in_body, mut body) = match parsed {
            Ok((ticket, body)) => (ticket, Ok(body)),
            // The header may hold a ticket, which is spent even though the body is broken.
            Err(error) if in_header.verified.is_some() && error.cause != Cause::InvalidTicket => {
                (None, Err(error))
            }
            Err(error) => return Err(error),
        };

        let token = body
            .as_ref()
            .ok()
            .and_then(|body| body.json()?.peek::<String>("token"));
        let fixed_token = self.match_fixed_token(token.as_deref());
        if fixed_token.is_some()
            && let Ok(RequestBody::Json(body)) = &mut body
        {
            body.remove("token");
        }

        let ticket_in_header = in_header.verified.filter(|_| fixed_token.is_none());
        let ticket_in_body = ticket_in_body.map(|ticket| self.verifier.verify(&ticket));
        let Some(verified) = ticket_in_body.or(ticket_in_header) else {
            return match fixed_token {
                Some(fixed) => Ok((
                    AuthorizedRequest::new(fixed.request_info(), route, body),
                    None,
                )),
                None => Err(self.missing_ticket_error(token.as_deref())),
            };
        };
        let redeemed = verified.and_then(|claims| {
            self.verifier.spend((claims.exp, claims.jti), now)?;
            Ok(claims)
        });
        match redeemed {
            Ok(claims) => {
                let request = AuthorizedRequest::new(claims.request_info(), route, body);
                Ok((request, Some(claims)))
            }
            Err(error @ TicketError::TooManySpent) => {
                Err(Cause::WorkerBusy.because(error.to_string()))
            }
            Err(error) => match body {
                // The header may hold an API key, and the real ticket be in the unreadable body. So
                // the body's error is the more useful one.
                Err(body_error) => Err(body_error),
                Ok(_) => Err(Cause::InvalidTicket.because(error.to_string())),
            },
        }
    }

    /// Returns which of the worker's fixed tokens the body's `token` field is, if any.
    fn match_fixed_token(&self, token: Option<&str>) -> Option<FixedToken> {
        let matches = |digest: Option<Digest>| digest.is_some_and(|digest| digest.matches(token));
        if matches(self.benchmark_token) {
            Some(FixedToken::Benchmark)
        } else if matches(self.static_token) {
            Some(FixedToken::Static)
        } else {
            None
        }
    }

    /// Makes the refusal for a request with no ticket, given the body's `token` field.
    fn missing_ticket_error(&self, token: Option<&str>) -> ApiError {
        let message = if token.is_none() {
            "there is no ticket; get one from /route/ and send its `signature` as a Bearer token"
        } else if self.static_token.is_none() {
            "this worker takes no fixed `token`; send a ticket, or start it with --static-token"
        } else {
            "the `token` is not this worker's static token"
        };
        Cause::InvalidTicket.because(message)
    }
}

/// Parses a body, and takes any ticket out of it.
fn read_body(
    body_type: BodyType,
    bytes: Bytes,
    in_header: &HeaderTicket,
) -> Result<(Option<String>, RequestBody), ApiError> {
    let has_ticket_in_header = matches!(in_header.verified, Some(Ok(_)));
    match body_type {
        BodyType::Json => {
            let (ticket, object) = take_ticket(Object::parse(bytes)?)?;
            Ok((ticket, RequestBody::Json(object)))
        }
        // A service's body is read only if the ticket has to be in it, as Vast's SDK sends it.
        BodyType::Raw(_) if !has_ticket_in_header => {
            let (ticket, object) = take_ticket(Object::parse(bytes).unwrap_or_default())?;
            Ok((ticket, body_type.parse(object.into_bytes())?))
        }
        BodyType::Raw(_) | BodyType::Form(_) => Ok((None, body_type.parse(bytes)?)),
    }
}
