//! What usher knows about one inference request, apart from its body.
//!
//! A process makes one [`RequestInfo`] for each request, where the request comes in. The choice of
//! a worker, the ticket's claims and the worker's journal (its record of requests) all read that
//! value, and the journal's reports carry it into the usage.

pub mod body;
pub mod conversation;
pub mod form;
pub mod prefix;

use std::{borrow::Cow, sync::Arc};

use http::Method;

use self::prefix::Prefix;
use crate::protocol::{
    control::{BENCHMARK, TRIAL},
    ids::TicketId,
};

/// The facts about one request that routing, tickets and accounting need.
#[derive(Debug, Clone)]
pub struct RequestInfo {
    /// The id of the request's ticket. Every attempt at a proxied request has the same one.
    pub ticket: TicketId,
    /// The name of the API key that the request counts against.
    pub key: Arc<str>,
    /// The id of the gateway that records the request's usage. A worker's own requests have
    /// [`TRIAL`] or [`BENCHMARK`] here, and it is empty for one with a sidecar's static token.
    pub issuer: Arc<str>,
    /// The way by which the request came in.
    pub flow: Flow,
    /// The HTTP method. It is POST, except at an HTTP service and on some of the routes that generate
    /// nothing.
    pub method: Method,
    /// The path that is called on the worker. It is empty for `/route/`, which does not learn it.
    pub route: Cow<'static, str>,
    /// The `model` field of the body, if there is one.
    pub model: Option<Box<str>>,
    /// The model that the request's ticket was asked for, if any.
    pub ticket_model: Option<TicketModel>,
    /// The output tokens that the request is expected to make: the `cost` that the client gave to
    /// `/route/`, or a proxied body's limit on output, or else a default. An embedding counts as 1,
    /// and any other request that generates no text as its units. It is not enforced.
    pub cost: u32,
    /// The number of sequences that the engine generates, each with `cost` tokens. It is 1 if the
    /// body has not been seen.
    pub sequences: u32,
    /// The estimated length of the prompt in tokens, or 0 if the prompt has not been seen. A call
    /// to `/route/` that names a prefix is given an assumed length.
    pub prompt_tokens: u32,
    /// The size of the body that the proxy holds in memory while the request waits.
    pub body_bytes: usize,
    /// Hashes by which routing finds a worker that has the prompt cached. Empty in a sidecar.
    pub prefix: Prefix,
}

/// The model that a client has named in its call to `/route/`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TicketModel {
    /// The model of a body that names none. It may be the endpoint's own name.
    pub name: Arc<str>,
    /// Whether the ticket opens no other model.
    pub is_only: bool,
}

/// The two ways by which a request reaches a worker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    /// The client gets a ticket from `/route/` and presents it to the worker. A request with a
    /// sidecar's static or benchmark token also counts as this.
    Ticket,
    /// The gateway sends the request for its client. The worker holds the reply back until the
    /// first output, so that the gateway can still try another worker after a failure.
    Proxy,
}

/// On whose behalf a request runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RequestKind {
    /// A client sent the request.
    Client,
    /// The worker asks its engine for one token, to show that the engine works.
    Trial,
    /// A new worker measures its engine's speed.
    Benchmark,
}

impl RequestInfo {
    /// Describes a request of which no route and no body are known.
    pub fn new(ticket: TicketId, key: Arc<str>, issuer: Arc<str>, flow: Flow, cost: u32) -> Self {
        Self {
            ticket,
            key,
            issuer,
            flow,
            method: Method::POST,
            route: Cow::Borrowed(""),
            model: None,
            ticket_model: None,
            cost,
            sequences: 1,
            prompt_tokens: 0,
            body_bytes: 0,
            prefix: Prefix::default(),
        }
    }

    /// Tells on whose behalf the request runs.
    pub fn kind(&self) -> RequestKind {
        RequestKind::of_issuer(&self.issuer)
    }

    /// Tells whether the request came through the proxy. A trial also counts as proxied.
    pub fn is_proxied(&self) -> bool {
        self.flow == Flow::Proxy
    }
}

impl RequestKind {
    /// Reads the kind from a request's `issuer`, which is how reports carry it.
    pub fn of_issuer(issuer: &str) -> Self {
        match issuer {
            TRIAL => Self::Trial,
            BENCHMARK => Self::Benchmark,
            _ => Self::Client,
        }
    }
}
