//! Keeps an answer off the bill if it is lost between its sidecar and the gateway.
//!
//! An answer and its report travel on different connections. So a sidecar may report a request as
//! completed, and its answer may then break on the way. The client gets an error, or the answer of
//! another worker, which is billed too. A report that comes before the end of its answer therefore
//! waits for that end. One whose answer has broken counts as failed, whenever it comes.

use std::borrow::Cow;

use foldhash::HashMap;
use hashlink::LinkedHashSet;
use parking_lot::Mutex;

use crate::{
    protocol::{
        control::{FinishedRequest, Outcome},
        ids::{TicketId, WorkerId},
    },
    routing::WorkerSpec,
};

/// The most broken answers that are remembered. A dead sidecar reports none, so the oldest make room.
const MAX_BROKEN: usize = 8192;

pub(super) type DeliveryId = (WorkerId, TicketId);

/// A finished request that waits for the end of its answer, with its worker.
type HeldReport = Box<(FinishedRequest, WorkerSpec)>;

/// The answers that one endpoint's sidecars are sending to this gateway.
#[derive(Default)]
pub struct Deliveries(Mutex<State>);

#[derive(Default)]
struct State {
    /// The answers that are on their way, each with its report if that has come.
    open: HashMap<DeliveryId, Option<HeldReport>>,
    /// The answers that have broken and have not been reported, oldest first.
    broken: LinkedHashSet<DeliveryId>,
}

impl Deliveries {
    pub(super) fn begin(&self, id: DeliveryId) {
        self.0.lock().open.insert(id, None);
    }

    /// Records the end of an answer, and returns its report if that has been waiting.
    pub(super) fn end(&self, id: &DeliveryId, is_broken: bool) -> Option<HeldReport> {
        let mut state = self.0.lock();
        if is_broken {
            state.broken.insert(id.clone());
            if state.broken.len() > MAX_BROKEN {
                state.broken.pop_front();
            }
        }
        state.open.remove(id).flatten()
    }

    /// Returns a reported request as it is to be charged, or `None` if it is charged later.
    pub(super) fn check<'a>(
        &self,
        request: &'a FinishedRequest,
        worker: &WorkerSpec,
    ) -> Option<Cow<'a, FinishedRequest>> {
        if !worker.has_sidecar
            || !matches!(request.outcome, Outcome::Completed | Outcome::Cancelled)
        {
            return Some(Cow::Borrowed(request));
        }
        let id = (worker.id.clone(), request.ticket);
        let mut state = self.0.lock();
        if let Some(report) = state.open.get_mut(&id) {
            *report = Some(Box::new((request.clone(), worker.clone())));
            return None;
        }
        let mut request = Cow::Borrowed(request);
        if state.broken.remove(&id) {
            request.to_mut().outcome = Outcome::Failed;
        }
        Some(request)
    }
}
