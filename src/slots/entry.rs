//! What a [journal](super::Journal) is told about a request, at its start and at its end.

use std::sync::Arc;

use crate::{
    protocol::{control::Outcome, ids::TicketId, models::RouteAndModel},
    request::{RequestInfo, RequestKind},
};

/// What the journal needs to know about a request in order to admit it.
#[derive(Debug, Clone)]
pub struct JournalEntry {
    pub ticket: TicketId,
    /// Name of the API key that the request counts against.
    pub key: Arc<str>,
    /// Id of the gateway that records the request's usage. See [`RequestInfo::issuer`].
    pub issuer: Arc<str>,
    /// Estimated length of the prompt, in tokens.
    pub prompt_tokens: u32,
    /// Most output tokens that the request is expected to make.
    pub output_tokens: u32,
    /// Whether the engine enforces `output_tokens` as a limit. Otherwise it is only a guess.
    pub has_output_limit: bool,
    /// Whether the engine sends the output as it is made. An unstreamed request shows no progress.
    pub streamed: bool,
    /// Whether a stream may be silent while the engine generates, as during a tool call.
    pub may_hold_output: bool,
    /// Number of sequences that the engine generates, each with up to `output_tokens`.
    pub sequences: u32,
    /// Whether the request's own content may make it slow, as a grammar or an image can.
    pub is_unusual: bool,
    /// Whether the request came through a gateway's proxy, and not on a client's ticket.
    pub proxied: bool,
    /// The size of a request that generates no text, in its route's unit. It is 0 for any other.
    pub units: u32,
    /// Whether the request is to an HTTP service, so that `units` is only its client's word.
    pub is_for_service: bool,
    /// The route and the model that the request asks for, if the route is one of the proxy's.
    pub asked: Option<RouteAndModel>,
}

impl JournalEntry {
    /// Describes a request whose body has not been parsed yet. Its output is taken to be its cost:
    /// the most output tokens that the gateway expects of it.
    pub fn of(info: &RequestInfo) -> Self {
        Self {
            ticket: info.ticket,
            key: info.key.clone(),
            issuer: info.issuer.clone(),
            prompt_tokens: 0,
            output_tokens: info.cost,
            has_output_limit: false,
            streamed: false,
            may_hold_output: false,
            sequences: 1,
            is_unusual: false,
            proxied: info.is_proxied(),
            units: 0,
            is_for_service: false,
            asked: None,
        }
    }

    /// Tells whether silence on this request means that the engine is not generating for it.
    pub(super) fn shows_progress(&self) -> bool {
        self.streamed && !self.may_hold_output
    }

    /// Returns the most output tokens that all of the request's sequences are expected to make.
    pub(super) fn total_output_tokens(&self) -> u32 {
        self.output_tokens.saturating_mul(self.sequences)
    }

    pub(super) fn kind(&self) -> RequestKind {
        RequestKind::of_issuer(&self.issuer)
    }
}

/// How a request ended.
#[derive(Debug)]
pub struct RequestEnd {
    pub outcome: Outcome,
    /// What went wrong, if the worker may be at fault.
    pub error: Option<Arc<str>>,
    /// The id under which the engine may have stored the response.
    pub response_id: Option<Box<str>>,
    /// Whether the engine has rejected the request because it lacks its route or model.
    pub is_unsupported: bool,
}

impl From<Outcome> for RequestEnd {
    fn from(outcome: Outcome) -> Self {
        Self {
            outcome,
            error: None,
            response_id: None,
            is_unsupported: false,
        }
    }
}
