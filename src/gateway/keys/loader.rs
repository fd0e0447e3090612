//! Copies the API keys and the signing keys from the store (the database) into memory. The signing
//! keys are those that sign tickets.

use std::sync::Arc;

use tokio::sync::Mutex;

use super::{api_keys::ApiKeys, signing::SigningKeys};
use crate::store::{Store, TrackedTable};

/// Keeps the keys in memory up to date with the store, which any gateway may change.
pub struct KeyLoader {
    api_keys: Arc<ApiKeys>,
    signing_keys: Arc<SigningKeys>,
    /// Revision of the store's key tables when the keys were last loaded.
    loaded_revision: Mutex<Option<i64>>,
}

impl KeyLoader {
    pub fn new(api_keys: Arc<ApiKeys>, signing_keys: Arc<SigningKeys>) -> Self {
        Self {
            api_keys,
            signing_keys,
            loaded_revision: Mutex::default(),
        }
    }

    /// Loads all keys if any has changed since the last call.
    pub async fn load_if_changed(&self, store: &Store) -> anyhow::Result<()> {
        // The lock is held throughout, because a slow earlier load could overwrite a later one.
        let mut loaded_revision = self.loaded_revision.lock().await;
        let revision = Some(store.revision(TrackedTable::Keys).await?);
        if revision != *loaded_revision {
            self.api_keys.set_stored(store.keys().await?);
            self.signing_keys.set_seeds(&store.signing_seeds().await?)?;
            *loaded_revision = revision;
        }
        Ok(())
    }
}
