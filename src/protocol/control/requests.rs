//! What a sidecar's report says about each request: the work that an open one has left, and how a
//! finished one has ended and what was measured of it.
//!
//! These types go over the wire, so a release may add only optional fields. Where a field has
//! `#[serde(rename)]`, that older name is the one that is sent.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::protocol::{error_class::ErrorClass, ids::TicketId, models::RouteAndModel};

/// A request that is running or waiting, with the work that it has left.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OpenRequest {
    /// The id of the request's ticket.
    pub ticket: TicketId,
    /// The name of the API key that the request counts against.
    pub key: Arc<str>,
    /// The estimated number of prompt tokens that the engine has yet to prefill (read before it
    /// makes any output).
    pub prompt_left: u32,
    /// The most output tokens that the request is still expected to make.
    pub output_left: u32,
    /// Whether the request came through a gateway's proxy, and not on a client's ticket.
    #[serde(default)]
    pub proxied: bool,
    /// The number of sequences that the engine generates for it, if that is more than one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sequences: Option<u32>,
}

/// A request that has ended, in whatever way.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FinishedRequest {
    /// The request's position among this worker's finished requests, counted from 1.
    pub number: u64,
    /// The id of the request's ticket.
    pub ticket: TicketId,
    /// The name of the API key that the request counts against.
    pub key: Arc<str>,
    /// The id of the gateway that records the request's usage, or [`TRIAL`](super::TRIAL) or [`BENCHMARK`](super::BENCHMARK). A
    /// request that used the sidecar's static token has no ticket from a gateway, so the sidecar
    /// names its first `--gateway`. For a request that is billed already, it names no real gateway.
    pub issuer: Arc<str>,
    /// How the request ended.
    pub outcome: Outcome,
    /// The request's token counts and timings.
    #[serde(rename = "measure")]
    pub measurement: Measurement,
    /// What went wrong, if the worker may be to blame.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<Arc<str>>,
    /// The id under which the engine may have stored the request's response.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub response_id: Option<Box<str>>,
    /// What the request asked for, if that was one of the proxy's routes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub asked: Option<RouteAndModel>,
    /// Whether the request was rejected because the engine lacks that route or model.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_unsupported: bool,
}

/// How a request ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The engine gave a whole answer.
    Completed,
    /// The request was dropped before its end, usually because the client left.
    Cancelled,
    /// The request was rejected as the client's mistake.
    Invalid,
    /// The worker had no room or was starting or stopping, or its engine was full.
    Refused,
    /// The engine hung: it stopped making tokens for this request and for all others.
    Stalled,
    /// The request failed in any other way. An outcome from a later release also reads as this.
    #[serde(other)]
    Failed,
}

impl From<ErrorClass> for Outcome {
    fn from(class: ErrorClass) -> Self {
        match class {
            ErrorClass::Client => Self::Invalid,
            ErrorClass::Refusal => Self::Refused,
            ErrorClass::Failure => Self::Failed,
        }
    }
}

impl Outcome {
    pub const ALL: [Self; 6] = [
        Self::Completed,
        Self::Cancelled,
        Self::Invalid,
        Self::Refused,
        Self::Stalled,
        Self::Failed,
    ];

    /// Returns the outcome's name, as JSON and metric labels spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Completed => "completed",
            Self::Cancelled => "cancelled",
            Self::Invalid => "invalid",
            Self::Refused => "refused",
            Self::Stalled => "stalled",
            Self::Failed => "failed",
        }
    }
}

/// The token counts and timings of one request. Gateways use them for usage, and to learn a
/// worker's speed.
///
/// Prefill is the engine's work on a prompt, and decode is its making of output. A prefill slows
/// every other request on the engine, so several fields tell which timings were free of one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Measurement {
    /// The length of the prompt, in tokens.
    pub prompt_tokens: u32,
    /// The number of prompt tokens that came from the engine's prefix cache, if the engine said.
    pub cached_tokens: Option<u32>,
    /// The length of the output, in tokens.
    pub output_tokens: u32,
    /// Whether `prompt_tokens` is usher's estimate, because the engine gave no count.
    pub prompt_estimated: bool,
    /// Whether `output_tokens` is usher's estimate, because the engine gave no count.
    pub output_estimated: bool,
    /// The size of a request that generates no text, in its route's own unit, such as seconds of
    /// audio or images. It is 0 for any other request.
    #[serde(skip_serializing_if = "is_default")]
    pub units: u32,
    /// The request's own limit on output tokens or, if it set none, the number that it was expected
    /// to make.
    pub output_limit: u32,
    /// The number of sequences that made the output, each within `output_limit`. It is 0 from a
    /// sidecar that is too old to tell, which also leaves out the next three fields.
    pub sequences: u32,
    /// Whether this request had content that may slow an engine, such as a grammar, an image or
    /// several sequences.
    #[serde(skip_serializing_if = "is_default")]
    pub is_unusual: bool,
    /// Whether an unusual request, which may be this one, ran at any time while this one did.
    #[serde(skip_serializing_if = "is_default")]
    pub overlapped_unusual: bool,
    /// The time for which the reply stood still because the client did not read it, in
    /// microseconds.
    #[serde(skip_serializing_if = "is_default")]
    pub client_wait_us: u64,
    /// The time spent waiting for a slot, in microseconds.
    pub waited_us: u64,
    /// The time from getting a slot to the first output, in microseconds. Only a streamed request
    /// has it.
    pub first_output_us: Option<u64>,
    /// The time from getting a slot to the end, in microseconds.
    pub ran_us: u64,
    /// The mean number of requests that ran while this request did, including itself.
    #[serde(rename = "batch")]
    pub mean_batch_size: f32,
    /// Whether this request was streamed, and no other was in prefill when it started.
    #[serde(rename = "read_first")]
    pub prefill_started_alone: bool,
    /// Whether this request was streamed, and no other was in prefill from its start to its first
    /// output.
    #[serde(rename = "read_alone")]
    pub prefill_ran_alone: bool,
    /// The number of streamed tokens, after the first, that came while no request was in prefill.
    #[serde(rename = "quiet_tokens")]
    pub decode_only_tokens: u32,
    /// The time that the tokens counted in `decode_only_tokens` took, in microseconds.
    #[serde(rename = "quiet_us")]
    pub decode_only_us: u64,
}

impl Measurement {
    /// Restates a request that is measured in units as one that made a token for each unit, and
    /// did nothing else. Speed and capacity are then learned in units, by the same code.
    pub fn with_units_as_output(self) -> Self {
        if self.units == 0 {
            return self;
        }
        Self {
            prompt_tokens: 0,
            cached_tokens: None,
            output_tokens: self.units,
            // Units differ too much among themselves to show that a worker has become slow.
            overlapped_unusual: true,
            ..self
        }
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
