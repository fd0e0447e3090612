//! What a pool keeps of a worker's latest report, within bounds.

use std::{sync::Arc, time::Duration};

use super::distance::counted_round_trip;
use crate::{
    protocol::{
        control::{GatewayView, MAX_OPEN_REQUESTS, Report},
        models::ModelList,
        status::{Condition, EngineInfo, WorkerState},
    },
    text::excerpt,
};

// Text from a report is cut to these numbers of characters, so that a worker cannot bloat the
// gateway's status.
const MAX_REASON_LEN: usize = 500;
const MAX_BACKEND_LEN: usize = 50;
pub(super) const MAX_MODEL_LEN: usize = 300;
const MAX_WARNING_LEN: usize = 1000;

/// What a worker said in its latest report, apart from its requests.
#[derive(Debug)]
pub(super) struct Reported {
    /// The worker's own view of its state.
    pub condition: Condition,
    pub engine: Option<Arc<EngineInfo>>,
    pub models: ModelList,
    /// Number of requests that the worker will queue beyond its slots.
    pub max_waiting: u32,
    /// Number of requests in the engine that did not come through this worker.
    pub foreign_requests: u32,
    /// Whether gateway processes that have handed over hold all the engine's slots.
    pub is_fully_lent: bool,
    /// Whether other gateways have drained or retired the worker, or may still send it requests.
    pub other_gateways: GatewayView,
    /// The round trip to the worker, or zero if it is near.
    pub round_trip: Duration,
}

impl Default for Reported {
    fn default() -> Self {
        Self {
            condition: Condition::new(WorkerState::Starting, "it has not reported yet"),
            engine: None,
            models: ModelList::default(),
            max_waiting: 0,
            foreign_requests: 0,
            is_fully_lent: false,
            other_gateways: GatewayView::default(),
            round_trip: Duration::ZERO,
        }
    }
}

impl Reported {
    pub fn update(&mut self, report: &Report) {
        let reason = excerpt(&report.condition.reason, MAX_REASON_LEN);
        self.condition = Condition::new(report.condition.state, reason);
        self.max_waiting = report.max_waiting;
        if let Some(models) = &report.models {
            self.models = models.clone();
        }
        self.foreign_requests = report.foreign.min(MAX_OPEN_REQUESTS);
        self.is_fully_lent = report.is_fully_lent;
        self.other_gateways = report.other_gateways;
        self.round_trip = counted_round_trip(report.round_trip_ms);
        if self.engine.as_deref() != report.engine.as_ref() {
            let cut = |text: &Option<String>, limit| Some(excerpt(text.as_ref()?, limit));
            let engine = report.engine.as_ref().map(|engine| EngineInfo {
                backend: excerpt(&engine.backend, MAX_BACKEND_LEN),
                model: cut(&engine.model, MAX_MODEL_LEN),
                slots: engine.slots,
                max_model_len: engine.max_model_len,
                version: cut(&engine.version, MAX_BACKEND_LEN),
                warning: cut(&engine.warning, MAX_WARNING_LEN),
            });
            self.engine = engine.map(Arc::new);
        }
    }

    /// Returns the engine's slots, or `None` if they are not known.
    pub fn slots(&self) -> Option<u32> {
        self.engine.as_ref()?.slots
    }
}
