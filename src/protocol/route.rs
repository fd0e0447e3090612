//! `POST /route/`: the question and the answer.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use super::error::{ApiError, Cause};
use crate::json::Object;

pub const MAX_COST: f64 = 1e9;
/// The cost of a request that says nothing of its size.
pub const DEFAULT_COST: u32 = 256;

pub struct RouteRequest {
    pub endpoint: String,
    pub api_key: Option<String>,
    pub cost: u32,
    pub prefix: Option<String>,
    pub urgency: Urgency,
}

/// What a request asks of the queue. It can only ask for less than its key and its endpoint allow.
#[derive(Debug, Clone, Copy, Default)]
pub struct Urgency {
    pub priority: Option<i8>,
    pub max_wait: Option<Duration>,
}

impl RouteRequest {
    pub fn read(body: &Object) -> Result<Self, ApiError> {
        let invalid = |message: &str| Cause::InvalidRequest.because(message);
        let endpoint = body.get("endpoint", "a string")?;
        let endpoint = endpoint
            .ok_or_else(|| invalid("`endpoint` is missing: name the endpoint to route to"))?;
        let cost = match body.get::<f64>("cost", "a number of tokens")? {
            None => DEFAULT_COST,
            // A whole number survives every client's JSON library unchanged.
            Some(cost) if (0.0..=MAX_COST).contains(&cost) => cost.ceil() as u32,
            Some(_) => {
                return Err(invalid(
                    "`cost` must be between 0 and the limit of 1000000000",
                ));
            }
        };
        let max_wait = body
            .get::<f64>("max_wait", "a number of seconds")?
            .map(Duration::try_from_secs_f64)
            .transpose();
        let urgency = Urgency {
            priority: body
                .get::<i8>("priority", "a whole number from -100 to 100")?
                .map(|it| it.clamp(-100, 100)),
            max_wait: max_wait
                .map_err(|_| invalid("`max_wait` must be a number of seconds, from 0 up"))?,
        };
        let prefix = body
            .get::<String>("prefix", "a string")?
            .filter(|name| !name.is_empty());
        Ok(Self {
            endpoint,
            api_key: body.get("api_key", "a string")?,
            cost,
            prefix,
            urgency,
        })
    }
}

/// The right to run one request on one worker, as `/route/` hands it out.
///
/// Workers trust only `signature`; the other fields repeat its claims for the client.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ticket {
    /// Where to send the request: append a route such as `/generate_stream`.
    pub url: String,
    /// The endpoint that was asked for.
    pub endpoint: String,
    /// The expected work, in tokens.
    pub cost: u32,
    /// Counts this worker's tickets, from 1.
    pub reqnum: u64,
    /// Counts this gateway's tickets, from 1.
    pub request_idx: u64,
    /// When the ticket lapses, in Unix seconds.
    pub expires_at: u64,
    /// The ticket proper: a compact JWS, to send as `Authorization: Bearer`.
    pub signature: String,
}

impl Ticket {
    /// What a client adds to a request when it merges a ticket into it.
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

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket")
            .field("url", &self.url)
            .field("request_idx", &self.request_idx)
            .finish_non_exhaustive()
    }
}
