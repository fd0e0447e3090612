//! What a gateway publishes every second for the others that share its state.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{base_url::BaseUrl, scaling::ScalingStatus};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Heartbeat {
    /// Where workers reach it.
    pub url: Option<BaseUrl>,
    /// Its config has groups, so it could lead.
    pub has_groups: bool,
    pub is_leader: bool,
    pub is_stopping: bool,
    pub endpoints: BTreeMap<Arc<str>, EndpointHeartbeat>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EndpointHeartbeat {
    /// Requests that are waiting at this gateway. The leader sees all the others in the workers' reports.
    pub waiting: u32,
    /// A request has come in the last seconds.
    pub was_asked: bool,
    /// From the leader.
    pub word: Option<LeaderStatus>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LeaderStatus {
    /// Without the launches that are ready, which every gateway has in its own pool.
    pub scaling: ScalingStatus,
    pub ready_in: Option<Duration>,
}
