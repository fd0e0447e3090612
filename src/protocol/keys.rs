//! API keys and signing keys, as the admin API takes and tells them.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::secret::Secret;

pub const KEYS_PATH: &str = "/api/keys";
pub const SIGNING_KEYS_PATH: &str = "/api/signing-keys";

/// What a key may do. `None` is no restriction.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KeyTerms {
    pub endpoints: Option<Vec<Arc<str>>>,
    /// Higher goes first in the queue.
    pub priority: i8,
    #[serde(flatten)]
    pub limits: KeyLimits,
    pub expires_at: Option<Timestamp>,
}

/// What one key may use at one gateway, over all endpoints.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyLimits {
    pub requests_per_minute: Option<u32>,
    pub tokens_per_minute: Option<u32>,
    pub max_concurrent: Option<u32>,
    pub max_unused_tickets: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyState {
    Active,
    Expired,
    Revoked,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct KeyStatus {
    pub name: Arc<str>,
    pub state: KeyState,
    /// It stands in the config file, and can be changed only there.
    pub in_config: bool,
    #[serde(flatten)]
    pub terms: KeyTerms,
    pub created_at: Option<Timestamp>,
    pub revoked_at: Option<Timestamp>,
    /// Only in the answer to the call that made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<Secret>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Rotation {
    /// The new key's id.
    pub kid: String,
    pub signs_from: Timestamp,
    /// When the last ticket of the earlier keys has expired, and workers stop trusting them.
    pub earlier_keys_end: Timestamp,
}
