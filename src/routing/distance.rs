//! Keeps the slots of a far worker full.
//!
//! The gateway hears that a slot is free from a report, and its next request then has to travel to
//! the worker. That leaves the slot idle for one round trip, or for two if the report has to wait for
//! the answer to the one before. With a round trip of 0.3 s and requests of 1 s, a third of the
//! worker would be wasted.
//!
//! So a worker that looks full still takes a request if a slot should be free by the time that the
//! request gets there. This is pipelining, as in TCP. If the slot is not free yet, the request waits
//! in the sidecar's queue, so the engine never gets more than its slots.
//!
//! For example, a worker with 8 slots and a round trip of 0.3 s frees a slot every 0.125 s. It is sent
//! up to 3 × 0.3 / 0.125 = 7 requests ahead. With requests of a minute it frees a slot every 7.5 s,
//! and is sent none. Its distance then costs under 1%, and a request does better to wait for whichever
//! worker is free first.

use std::time::Duration;

use super::{
    averages::PoolAverages,
    forecast::{Forecast, NO_REQUESTS_AHEAD},
};

/// A shorter round trip counts as none. It is mostly the time that a busy gateway takes to answer.
const MIN_ROUND_TRIP_MS: u32 = 10;
/// A longer round trip counts as this, which bounds what a faulty sidecar can claim.
const MAX_ROUND_TRIP_MS: u32 = 2000;
/// How far ahead requests are sent, in round trips. A freed slot would stay idle for up to two. The
/// third covers the error of the expected wait, and requests that end in bunches.
const ROUND_TRIPS_AHEAD: f64 = 3.0;
/// If a typical request takes fewer round trips than this, idle slots would cost over 5%. One request
/// is then always sent ahead, which matters for a worker with few slots.
const ROUND_TRIPS_PER_LONG_REQUEST: f64 = 30.0;

/// Returns the round trip that routing counts for a worker that reports this one.
pub fn counted_round_trip(reported_ms: u32) -> Duration {
    if reported_ms < MIN_ROUND_TRIP_MS {
        return Duration::ZERO;
    }
    Duration::from_millis(reported_ms.min(MAX_ROUND_TRIP_MS).into())
}

/// Tells whether a request should be sent to a worker whose slots all seem to be taken.
pub fn should_send_ahead(worker: &Forecast, averages: &PoolAverages) -> bool {
    if worker.round_trip == 0.0 || worker.load.requests < worker.slots {
        return false;
    }
    if worker.wait(NO_REQUESTS_AHEAD, averages) <= ROUND_TRIPS_AHEAD * worker.round_trip {
        return true;
    }
    let batch = worker.slots.into();
    let speed = worker.speed;
    let typical_run_time = speed.run_time(averages.uncached_tokens, averages.output_tokens, batch);
    worker.load.requests == worker.slots
        && typical_run_time < ROUND_TRIPS_PER_LONG_REQUEST * worker.round_trip
}
