//! One API key, and whether it can be used now: it may have expired, been revoked or been rotated.

use std::sync::Arc;

use jiff::Timestamp;

use crate::{
    config::KeyConfig,
    protocol::{
        error::{ApiError, Cause},
        keys::{KeyState, KeyStatus},
    },
    store::{PreviousSecret, StoredKey},
};

/// An API key with the dates of its life.
#[derive(Clone)]
pub struct KeyRecord {
    pub(super) key: Arc<KeyConfig>,
    /// When the key was made. A key of the config file has no such date.
    created_at: Option<Timestamp>,
    revoked_at: Option<Timestamp>,
    previous_secret: Option<PreviousSecret>,
}

impl From<&KeyConfig> for KeyRecord {
    fn from(key: &KeyConfig) -> Self {
        Self {
            key: Arc::new(key.clone()),
            created_at: None,
            revoked_at: None,
            previous_secret: None,
        }
    }
}

impl From<StoredKey> for KeyRecord {
    fn from(stored: StoredKey) -> Self {
        Self {
            key: Arc::new(KeyConfig {
                name: stored.name,
                digest: stored.digest,
                settings: stored.settings,
            }),
            created_at: Some(stored.created_at),
            revoked_at: stored.revoked_at,
            previous_secret: stored.previous_secret,
        }
    }
}

impl KeyRecord {
    /// Describes the key for the admin API, without its secret.
    pub fn status(&self) -> KeyStatus {
        KeyStatus {
            name: self.key.name.clone(),
            state: self.state(),
            in_config: self.is_in_config(),
            settings: self.key.settings.clone(),
            created_at: self.created_at,
            revoked_at: self.revoked_at,
            previous_secret_expires_at: self.previous_secret.map(|secret| secret.expires_at),
            secret: None,
        }
    }

    /// Returns the key with the digest of its previous secret. Route keys are derived from the
    /// digest, so the holder of that secret never gets one that outlasts it.
    pub(super) fn for_previous_secret(&self) -> Option<Self> {
        let digest = self.previous_secret?.digest;
        let mut record = self.clone();
        Arc::make_mut(&mut record.key).digest = digest;
        Some(record)
    }

    /// Tells whether this record stands for a previous secret whose grace period is over.
    fn is_past_grace(&self) -> bool {
        self.previous_secret.is_some_and(|previous| {
            previous.digest == self.key.digest && previous.expires_at <= Timestamp::now()
        })
    }

    pub(super) fn is_in_config(&self) -> bool {
        self.created_at.is_none()
    }

    fn state(&self) -> KeyState {
        let expires_at = self.key.settings.expires_at;
        if self.revoked_at.is_some() {
            KeyState::Revoked
        } else if expires_at.is_some_and(|end| end <= Timestamp::now()) {
            KeyState::Expired
        } else {
            KeyState::Active
        }
    }

    pub(super) fn is_active(&self) -> bool {
        self.state() == KeyState::Active
    }

    pub(super) fn active_key(&self) -> Result<Arc<KeyConfig>, ApiError> {
        let problem = match self.state() {
            KeyState::Active if self.is_past_grace() => "was rotated, and this secret has ended",
            KeyState::Active => return Ok(self.key.clone()),
            KeyState::Expired => "has expired",
            KeyState::Revoked => "has been revoked",
        };
        let name = &self.key.name;
        Err(Cause::InvalidKey.because(format!("the API key `{name}` {problem}; ask for a new one")))
    }
}
