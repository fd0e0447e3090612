//! What two gateway processes say to each other.
//!
//! The two may be of different releases, and a draining process may be several releases behind. So
//! a field is never renamed, and a new one needs a default.

use std::{collections::HashMap, net::SocketAddr, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    gateway::{
        endpoints::Correction,
        vast::PyWorkerRecord,
        workers::{RelayRecord, SidecarRecord, WorkerHandle},
    },
    limits::{IndexedResponse, QuotaUse},
    protocol::{
        base_url::BaseUrl,
        ids::{TicketId, WorkerId},
        secret::Secret,
        usage::{BillingMark, UsageBatch},
    },
    slots::Loan,
    store::DrainMark,
};

/// The first message of a call.
#[derive(Serialize, Deserialize)]
pub enum Call {
    /// The caller wants to be the successor. The answers are [`Step`]s.
    TakeOver(TakeOver),
    /// The caller is draining, and [`Round`]s follow. The number tells it from other processes.
    Drain(u64),
    /// The caller is draining, and may not know the store's tables as they are now. The answer
    /// tells whether the usage has been saved.
    SaveUsage(UsageBatch),
    /// The caller was invited, and cannot start. The link is closed once that has been recorded.
    CannotStart { invitation: Secret, reason: String },
}

#[derive(Serialize, Deserialize)]
pub struct TakeOver {
    /// The secret of the invitation, if the gateway has started the caller.
    pub invitation: Option<Secret>,
    /// The addresses in the caller's config.
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    /// Whether the caller has to migrate the store, which may take long.
    pub must_migrate: bool,
    /// The caller's release of usher, for the log.
    #[serde(default)]
    pub version: String,
}

/// A predecessor's messages during a handover, in order. The successor answers the first three with
/// `null` when it has done its part.
#[derive(Serialize, Deserialize)]
pub enum Step {
    /// The sockets come with this message: the handover socket, and then those that are named.
    Sockets(Vec<Port>),
    Proceed(Preview),
    Books(Box<Books>),
    Confirmed,
    /// The handover is off, for this reason. This may come in place of any other step.
    Refused(String),
}

/// One of a gateway's two addresses.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Port {
    Public,
    Admin,
}

/// Names a worker in a way that holds in both processes. A bare engine's id does not, since by
/// default it is the engine's position in the config.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum WorkerName {
    Sidecar(WorkerId),
    Engine { endpoint: Arc<str>, url: BaseUrl },
}

impl WorkerName {
    pub fn of(worker: &WorkerHandle) -> Self {
        if worker.spec.has_sidecar {
            return Self::Sidecar(worker.spec.id.clone());
        }
        Self::Engine {
            endpoint: worker.endpoint.id.clone(),
            url: worker.spec.url.clone(),
        }
    }
}

/// What a successor has to know before it is built.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Preview {
    /// The id that the predecessor's tickets name. The successor keeps it, and so bills them.
    pub gateway_id: Option<Arc<str>>,
    pub engine_ids: Vec<(WorkerName, WorkerId)>,
    /// The bare engines that are ready, which the successor probes before it takes any request.
    pub ready_engines: Vec<WorkerName>,
    pub pyworkers: Vec<PyWorkerRecord>,
}

/// What a gateway knows only in memory, and must not forget in a handover.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Books {
    pub billing_marks: Vec<BillingMark>,
    pub sidecars: Vec<SidecarRecord>,
    pub sidecar_config_version: u64,
    /// The digest of each endpoint's join token, in hex.
    pub join_tokens: HashMap<Arc<str>, String>,
    pub relays: Vec<(WorkerName, RelayRecord)>,
    /// The processes that still have requests, including the predecessor, by their numbers.
    pub borrowers: Vec<(u64, Holdings)>,
    pub records: RequestRecords,
    /// The drains (`true`) and undoings (`false`) that the predecessor could not save.
    pub unsaved_drains: Vec<(DrainMark, bool)>,
}

/// What requests leave behind for later ones: quota use, billing corrections and stored responses.
/// It is the part of the books that a draining process still adds to.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RequestRecords {
    /// What each key with limits has used, by the key's name.
    pub quotas: HashMap<Arc<str>, QuotaUse>,
    /// How to bill the requests of resumed streams, by the endpoint's name.
    pub corrections: HashMap<Arc<str>, Vec<(TicketId, Correction)>>,
    /// Which worker has each stored response, by the endpoint's name.
    pub responses: HashMap<Arc<str>, Vec<IndexedResponse<WorkerId>>>,
    /// The bare engines that `responses` may name.
    pub engine_ids: Vec<(WorkerName, WorkerId)>,
    /// The stored responses that each bare engine's driver knows of.
    pub engine_responses: Vec<(WorkerName, Vec<IndexedResponse<u32>>)>,
}

/// What one draining process holds.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Holdings {
    /// Its slots on bare engines, by the ids that it has for them.
    pub loans: HashMap<WorkerId, (WorkerName, Loan)>,
    /// Its open requests of each key with limits.
    pub in_progress: HashMap<Arc<str>, u32>,
    /// The requests in its queues, by the endpoint's name.
    pub queued: HashMap<Arc<str>, u32>,
}

/// A draining process's half of a round.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Round {
    /// The slots that it wants, and those that it may be using, on each engine where it has requests.
    pub loans: HashMap<WorkerId, (WorkerName, Loan)>,
    /// The requests in its queues, by the endpoint's name.
    pub queued: HashMap<Arc<str>, u32>,
    pub records: RequestRecords,
    /// The reports that have reached it on connections from before the handover.
    pub reports: Vec<SidecarRecord>,
    /// The expiry and the id of each relay ticket that has reached it in the same way.
    pub tickets: Vec<(WorkerName, (u64, TicketId))>,
    /// The port of each idle connection that comes with this message.
    pub connections: Vec<Port>,
}

/// The answer to a [`Round`].
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RoundReply {
    /// The slots that the draining process may use, by its ids for the engines.
    pub granted: HashMap<WorkerId, u32>,
    pub reports: Vec<SidecarRecord>,
    /// Those of the round's tickets that had been spent already.
    pub spent_tickets: Vec<TicketId>,
}
