//! The admin API's messages about API keys, and about the keys that sign tickets.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    budget::Budgets,
    schema::{KeyName, Limit, Priority, Scope},
    secret::Secret,
};

pub const KEYS_PATH: &str = "/api/keys";
/// What follows a key's path in the route that gives the key a new secret.
pub const ROTATE_SUFFIX: &str = "/rotate";
pub const SIGNING_KEYS_PATH: &str = "/api/signing-keys";

/// What an API key may do. The store keeps this as JSON.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct KeySettings {
    /// The names of the endpoints that the key may use, or `null` for all.
    #[schema(required, value_type = Scope)]
    pub endpoints: Option<Vec<Arc<str>>>,
    /// The key's priority, from -100 to 100. A higher priority goes first in the queue. A request
    /// may ask for a lower one. The default is 0.
    #[schema(required, value_type = Priority)]
    pub priority: i8,
    /// The key's limits on rate and concurrency.
    #[serde(flatten)]
    pub limits: KeyLimits,
    /// The name of the key's team, or `null` for none.
    #[schema(required)]
    pub team: Option<Arc<str>>,
    /// The key's own budgets. Those of its team hold as well.
    #[serde(flatten)]
    pub budgets: Budgets,
    /// When the key stops working, or `null` for never.
    #[schema(required, value_type = Option<String>, format = DateTime)]
    pub expires_at: Option<Timestamp>,
    /// Whether the key's requests may be sent to an endpoint's fallbacks. The default is `true`.
    #[schema(required)]
    pub allow_fallback: bool,
}

impl Default for KeySettings {
    fn default() -> Self {
        Self {
            endpoints: None,
            priority: 0,
            limits: KeyLimits::default(),
            team: None,
            budgets: Budgets::default(),
            expires_at: None,
            allow_fallback: true,
        }
    }
}

/// How much one API key may use. Each gateway applies the limits by itself, over all endpoints.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct KeyLimits {
    /// The most requests a minute at each gateway, over all endpoints, or `null` for no limit.
    #[schema(value_type = Limit)]
    pub requests_per_minute: Option<u32>,
    /// The most prompt and output tokens a minute at each gateway, over all endpoints, or `null`
    /// for no limit.
    #[schema(value_type = Limit)]
    pub tokens_per_minute: Option<u32>,
    /// The most requests open at once, over all endpoints and counting unused tickets, or `null`
    /// for no limit. Only those that run on tickets at a sidecar count at every gateway.
    #[schema(value_type = Limit)]
    pub max_concurrent: Option<u32>,
    /// The most tickets issued but not yet used at each gateway, over all endpoints, or `null` for
    /// no limit.
    #[schema(value_type = Limit)]
    pub max_unused_tickets: Option<u32>,
}

/// Whether an API key still works.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum KeyState {
    /// The key works.
    Active,
    /// The key's `expires_at` has passed.
    Expired,
    /// An operator has revoked the key, which cannot be undone.
    Revoked,
}

/// An API key, as the admin API shows it.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Key, examples(json!({
    "name": "app", "state": "active", "in_config": false, "endpoints": ["llama"], "priority": 0,
    "requests_per_minute": 600, "tokens_per_minute": null, "max_concurrent": null,
    "max_unused_tickets": null, "team": "search", "dollars_per_day": null,
    "dollars_per_month": 100, "tokens_per_day": null, "tokens_per_month": null,
    "expires_at": "2030-01-31T00:00:00Z", "allow_fallback": true,
    "created_at": "2027-01-04T09:30:00Z", "revoked_at": null, "previous_secret_expires_at": null
})))]
pub struct KeyStatus {
    /// The key's name. The name of a revoked key can never be used again.
    #[schema(value_type = KeyName)]
    pub name: Arc<str>,
    /// Whether the key still works.
    pub state: KeyState,
    /// Whether the key is defined in the config file, and can therefore be changed only there.
    pub in_config: bool,
    /// What the key may do.
    #[serde(flatten)]
    pub settings: KeySettings,
    /// When the key was made, or `null` for a key from the config file.
    #[schema(required, value_type = Option<String>, format = DateTime)]
    pub created_at: Option<Timestamp>,
    /// When the key was revoked, or `null` if it has not been.
    #[schema(required, value_type = Option<String>, format = DateTime)]
    pub revoked_at: Option<Timestamp>,
    /// When the secret that the latest rotation replaced stops or stopped working, or `null` if
    /// the key has never been rotated.
    #[schema(required, value_type = Option<String>, format = DateTime)]
    pub previous_secret_expires_at: Option<Timestamp>,
    /// The key's secret. Only the answer to the call that made or rotated the key has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = String)]
    pub secret: Option<Secret>,
}

/// The schedule of a rotation of the key that signs tickets.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Rotation {
    /// The new key's id.
    pub kid: String,
    /// When the new key starts to sign. Workers learn of the key before then.
    #[schema(value_type = String, format = DateTime)]
    pub signs_from: Timestamp,
    /// When workers stop trusting the earlier keys, whose last tickets have expired by then.
    #[schema(value_type = String, format = DateTime)]
    pub earlier_keys_end: Timestamp,
}
