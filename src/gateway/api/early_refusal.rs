//! Records a request that is refused before it has an endpoint, so that it can be looked up and
//! shows in the status too.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    clock::unix_ms,
    gateway::{Gateway, requests::RequestRecord},
    http::request::Caller,
    protocol::{error::ApiError, ids::TicketId},
    telemetry::spans::RequestSpans,
};

/// Records the refusal of a request that arrived at `arrived`. `key` is its key's name, if it has
/// shown a valid one.
pub fn record(
    gateway: &Gateway,
    caller: &Caller,
    key: Option<&Arc<str>>,
    arrived: Instant,
    error: &ApiError,
) {
    let now = Instant::now();
    let age = now - arrived;
    let mut record = RequestRecord::new(
        caller.request_id(),
        Arc::default(),
        key.cloned().unwrap_or_default(),
        arrived,
        unix_ms().saturating_sub(age.as_millis() as u64),
    );
    let decision = record.new_decision(TicketId(rand::random()), Duration::ZERO, now);
    record.push_refusal(decision, error, now);
    let summary = record.summary();
    // A stranger gets no span, or anyone could fill the collector.
    if key.is_some() {
        RequestSpans::start(age, || caller.headers()).finish(&summary, None);
    }
    gateway.early_refusals.lock().add(&record, &summary, now);
    gateway.requests.add(record, &summary);
}
