//! The request and the answer of `POST /route/`, where a client asks for a ticket to a worker.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use super::error::{ApiError, Cause};
use crate::json::Object;

/// The largest cost (expected output, in tokens) that a call to `/route/` may state.
pub const MAX_COST: f64 = 1e9;
/// The cost of a request that says nothing about its size, in tokens. It is also the default
/// `max_new_tokens` of a request that usher translates, where it really limits the output.
pub const DEFAULT_COST: u32 = 256;

/// The body of `POST /route/`.
pub struct RouteRequest {
    /// The name of the endpoint to route to, or of one of its `models`.
    pub endpoint: String,
    /// The API key's secret, if the client sent it in the body.
    pub api_key: Option<String>,
    /// The model that the ticket is to open, if the client has named one.
    pub model: Option<String>,
    /// The request's expected work, rounded up: its output tokens, or its units if it generates no
    /// text.
    pub cost: Option<u32>,
    /// The length of the prompt, if the client has stated it, so that the ticket leads to a worker
    /// that can hold it.
    pub prompt_tokens: Option<u32>,
    /// The only worker that the ticket may lead to, for a follow-up call to an HTTP service.
    pub worker: Option<String>,
    /// A name that the client gives to all requests whose prompts start alike, so that they can go
    /// to a worker that has that start cached.
    pub prefix: Option<String>,
    /// How the request wants to be queued.
    pub queue_options: QueueOptions,
}

/// How a request wants to be queued. It can only ask for less than its key and its endpoint allow.
#[derive(Debug, Clone, Copy, Default)]
pub struct QueueOptions {
    /// The priority to queue at, from -100 to 100, if that is lower than the key's.
    pub priority: Option<i8>,
    /// The longest wait that the gateway plans for, if that is shorter than the endpoint's limit. A
    /// worker's own queue does not enforce it.
    pub max_wait: Option<Duration>,
}

impl RouteRequest {
    /// Reads the fields from a body. An error names the field that is wrong.
    pub fn parse(body: &Object) -> Result<Self, ApiError> {
        let invalid = |message: &str| Cause::InvalidRequest.because(message);
        let Some(endpoint) = body.get("endpoint", "a string")? else {
            return Err(invalid(
                "`endpoint` is missing: name the endpoint to route to",
            ));
        };
        let cost = match body.get::<f64>("cost", "a number of tokens")? {
            None => None,
            // The ticket repeats the cost, and a whole number survives any JSON library unchanged.
            Some(cost) if (0.0..=MAX_COST).contains(&cost) => Some(cost.ceil() as u32),
            Some(_) => {
                return Err(invalid(
                    "`cost` must be between 0 and the limit of 1000000000",
                ));
            }
        };
        let max_wait = body.get::<f64>("max_wait", "a number of seconds")?;
        let priority = body.get::<i8>("priority", "a whole number from -100 to 100")?;
        let max_wait = max_wait
            .map(Duration::try_from_secs_f64)
            .transpose()
            .map_err(|_| invalid("`max_wait` must be a number of seconds, from 0 up"))?;
        let queue_options = QueueOptions {
            priority: priority.map(|priority| priority.clamp(-100, 100)),
            max_wait,
        };
        let prefix = body
            .get::<String>("prefix", "a string")?
            .filter(|name| !name.is_empty());
        Ok(Self {
            endpoint,
            api_key: body.get("api_key", "a string")?,
            // Released clients may have these fields with any value, which was ignored.
            model: body.peek("model"),
            prompt_tokens: body.peek("prompt_tokens"),
            worker: body.peek("worker"),
            cost,
            prefix,
            queue_options,
        })
    }
}

/// The right to run one request on one worker, as `/route/` hands it out.
///
/// Workers trust only `signature`. The other fields are for the client. The exception is a direct
/// ticket for a PyWorker (Vast's own sidecar), which has that program's RSA `signature` and its own
/// `reqnum`.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ticket {
    /// Where to send the request: append a route such as `/generate_stream`.
    pub url: String,
    /// The endpoint's own name, even if the client asked for one of its `models`.
    pub endpoint: String,
    /// The expected output, in tokens.
    pub cost: u32,
    /// The request's position among those that this gateway has assigned to the worker, proxied
    /// ones included, counted from 1.
    pub reqnum: u64,
    /// The ticket's position among those that this gateway has given to clients since it started,
    /// counted from 1. Vast's SDK gets an index here that stays the same across its retries.
    pub request_idx: u64,
    /// When the ticket expires, in Unix seconds.
    pub expires_at: u64,
    /// The signed ticket itself, as a compact JSON Web Signature. Send it as `Authorization:
    /// Bearer`.
    pub signature: String,
}

impl Ticket {
    /// The names of a ticket's JSON fields. A client may merge them into its request's body, and
    /// the worker then removes them.
    pub(crate) const FIELDS: [&str; 7] = [
        "url",
        "endpoint",
        "cost",
        "reqnum",
        "request_idx",
        "expires_at",
        "signature",
    ];
}

/// Leaves out the signature, since whoever reads it can spend the ticket.
impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket")
            .field("url", &self.url)
            .field("request_idx", &self.request_idx)
            .finish_non_exhaustive()
    }
}
