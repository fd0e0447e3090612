//! The last hour of each endpoint, as the admin API tells it.

use std::sync::Arc;

use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct History {
    pub step_seconds: u64,
    pub endpoints: Vec<EndpointHistory>,
}

#[derive(Debug, Serialize)]
pub struct EndpointHistory {
    pub name: Arc<str>,
    /// Oldest first.
    pub samples: Vec<Sample>,
}

/// The rates and times are of the requests that ended since the sample before, whichever gateway sent them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Sample {
    pub unix_ms: u64,
    pub queue_depth: u32,
    pub in_flight: u32,
    pub ready: u32,
    /// Seconds. `None` if no streamed request ended.
    pub ttft_p50: Option<f32>,
    pub ttft_p95: Option<f32>,
    pub tokens_per_second: f32,
    pub requests_per_second: f32,
    pub price_per_hour: f32,
}
