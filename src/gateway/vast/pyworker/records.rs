//! Passes the PyWorkers (Vast's own sidecars) of a gateway to its successor, which would otherwise
//! learn of an idle one only with its next status, up to 10 s later.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::messages::PyWorkerStatus;
use crate::{gateway::vast::Vast, protocol::ids::LaunchId};

/// One PyWorker. Another release may read this, so no field may be renamed.
#[derive(Serialize, Deserialize)]
pub struct PyWorkerRecord {
    endpoint: Arc<str>,
    launch: Option<LaunchId>,
    status: PyWorkerStatus,
}

impl Vast {
    /// Lists the PyWorkers that are ready.
    pub fn export_pyworkers(&self) -> Vec<PyWorkerRecord> {
        let mut records = Vec::new();
        for (endpoint, pyworkers) in &self.pyworkers {
            for worker in pyworkers.workers.lock().values() {
                if worker.is_ready() && !worker.is_removed() {
                    records.extend(worker.last_status.lock().clone().map(|status| {
                        PyWorkerRecord {
                            endpoint: endpoint.clone(),
                            launch: worker.handle.spec.launch.clone(),
                            status,
                        }
                    }));
                }
            }
        }
        records
    }

    /// Adds a predecessor's PyWorkers, as if each had just posted its status.
    pub fn import_pyworkers(&self, records: Vec<PyWorkerRecord>) {
        let context = &self.context;
        for record in records {
            let pyworkers = self.pyworkers.get(&record.endpoint);
            if let Some((pyworkers, endpoint)) =
                pyworkers.zip(context.endpoints.get(&record.endpoint))
            {
                let launch = record.launch.and_then(|id| context.launch_tokens.get(&id));
                // A worker that is refused hears the reason when it next posts its status.
                let _ = pyworkers.apply_status(context, &endpoint, &record.status, launch);
            }
        }
    }
}
