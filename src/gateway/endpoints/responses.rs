//! Remembers which worker has each stored response of OpenAI's Responses API, and which key made
//! it.
//!
//! The gateway learns an id from the reply that it proxies. It also learns from reports, which
//! covers requests with a ticket and those that other gateways sent to a sidecar.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use crate::{dialect::responses::MAX_ID_BYTES, limits::ResponseIndex, protocol::ids::WorkerId};

/// The most responses that one endpoint remembers. They take about 7 MB. All endpoints together
/// have a bound too, in `gateway/index_bounds.rs`.
const CAPACITY: usize = 100_000;

/// One endpoint's stored responses.
pub struct StoredResponses(Mutex<ResponseIndex<WorkerId>>);

impl Default for StoredResponses {
    fn default() -> Self {
        Self(Mutex::new(ResponseIndex::new(CAPACITY)))
    }
}

impl StoredResponses {
    pub fn record(&self, key: &Arc<str>, id: &str, worker: &WorkerId) {
        if id.len() <= MAX_ID_BYTES {
            self.0.lock().insert(key, id, worker.clone());
        }
    }

    /// Locks the index, so that it can be cut back, or copied from one process to another.
    pub fn index(&self) -> MutexGuard<'_, ResponseIndex<WorkerId>> {
        self.0.lock()
    }

    /// Returns the worker that has a response, if `key` made it.
    pub fn worker_of(&self, key: &str, id: &str) -> Option<WorkerId> {
        self.0.lock().get(key, id).cloned()
    }
}
