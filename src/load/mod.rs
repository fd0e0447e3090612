//! The load tester behind `usher load`. It sends requests on a schedule, through a gateway's ticket
//! flow or straight to engines, and measures the replies.
//!
//! A *run* is a series of *stages*. Each stage applies one level of load, such as 8 concurrent
//! clients or 20 requests a second, and has its own statistics. A stage starts *conversations*,
//! each of which is one or more requests (*turns*) that one client sends in order.
//!
//! A request passes through these modules:
//!
//! 1. `workload` makes its prompt, perhaps from a file that `dataset` has read.
//! 2. `arrivals` says when it is due, and `dispatch` starts it at that time.
//! 3. `conversation` hands it to `target`, which sends it and records the reply in a
//!    [`RequestSample`].
//! 4. `stats` adds up the samples, `report` presents the totals, and `checks` passes or fails them.
//!
//! Latencies count from when a request was due, not from when it was sent. Otherwise a slow server
//! would hold back the very requests that would show it to be slow (coordinated omission).

mod arrivals;
pub mod checks;
mod conversation;
pub mod dataset;
mod dispatch;
mod failure;
mod histogram;
mod plan;
mod rate_search;
mod reply;
pub mod report;
mod run;
mod sample;
mod self_monitor;
mod slo;
mod stage;
mod stats;
pub mod target;
mod timeline;
pub mod workload;

use std::time::Duration;

use self::failure::Failure;
pub use self::{
    arrivals::{ArrivalPattern, StageSpec},
    plan::LoadPlan,
    run::Runner,
    sample::RequestSample,
    slo::Slo,
    stage::StageResult,
    stats::StageStats,
};
use crate::dialect::GenerationRequest;

/// Sends requests to the server under test. [`target::LoadTarget`] does so over the network, and
/// tests put a scripted server in its place.
pub trait Sender: Send + Sync + 'static {
    /// Sends `request` and reads the whole reply. Updates `sample`, the record of the request, as
    /// the reply arrives, so that a request that is dropped halfway keeps its timings so far.
    fn send(
        &self,
        request: &GenerationRequest,
        sample: &mut RequestSample,
    ) -> impl Future<Output = Result<(), Failure>> + Send;
}

/// Receives events while a run is in progress. A warm-up calls only [`Self::progress`].
pub trait Observer: Send + Sync {
    /// Runs several times a second during a stage. `fraction_done` goes from 0 to 1.
    fn progress(&self, _stage: &str, _fraction_done: f64, _elapsed: Duration, _stats: &StageStats) {
    }

    /// Runs when a request has ended. `still_open` is the number of requests still in flight.
    fn request(&self, _stage: &str, _sample: &RequestSample, _still_open: u64) {}

    /// Runs when a stage has ended.
    fn stage(&self, _stage: &StageResult) {}
}

#[cfg(test)]
mod tests;
