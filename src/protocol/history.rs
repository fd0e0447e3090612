//! The admin API's samples of each endpoint over the last hour, which the dashboard charts.

use std::sync::Arc;

use serde::Serialize;
use utoipa::ToSchema;

use super::schema::Count;

/// The recent samples of every endpoint. A gateway keeps them in memory only.
#[derive(Debug, Serialize, ToSchema)]
pub struct History {
    /// The time between samples, in seconds.
    pub step_seconds: u64,
    /// The samples of each endpoint.
    pub endpoints: Vec<EndpointHistory>,
}

/// The recent samples of one endpoint.
#[derive(Debug, Serialize, ToSchema)]
pub struct EndpointHistory {
    /// The endpoint's name.
    pub name: Arc<str>,
    /// The samples, oldest first.
    pub samples: Vec<Sample>,
}

/// An endpoint at one moment. The rates and times cover the requests that ended since the previous
/// sample, whichever gateway sent them. The times to the first token leave out the wait in a
/// gateway's queue.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, ToSchema)]
pub struct Sample {
    /// When the sample was taken, in Unix milliseconds.
    pub unix_ms: u64,
    /// The number of requests in this gateway's queue.
    #[schema(value_type = Count)]
    pub queue_depth: u32,
    /// The number of open requests on all workers, including unused tickets.
    #[schema(value_type = Count)]
    pub in_flight: u32,
    /// The number of ready workers.
    #[schema(value_type = Count)]
    pub ready: u32,
    /// The median time to the first token, in seconds, or `null` if no streamed request ended.
    #[schema(required)]
    pub ttft_p50: Option<f32>,
    /// The 95th percentile of the time to the first token, in seconds, or `null` if no streamed
    /// request ended.
    #[schema(required)]
    pub ttft_p95: Option<f32>,
    /// The median time from a completed request reaching its worker to its end, streamed or not, in
    /// seconds, or `null` if none completed.
    #[schema(required)]
    pub duration_p50: Option<f32>,
    /// The 95th percentile of the same time.
    #[schema(required)]
    pub duration_p95: Option<f32>,
    /// The rate at which this gateway's requests failed or found no room, in requests a second.
    pub errors_per_second: f32,
    /// The rate of output, in tokens a second.
    pub tokens_per_second: f32,
    /// The rate at which requests completed, in requests a second. Failed and cancelled ones are
    /// left out.
    pub requests_per_second: f32,
    /// The price of all the endpoint's workers, in dollars per hour.
    pub price_per_hour: f32,
}
