//! The API keys that are made and changed through the admin API. Keys from the config file are not
//! stored.

use std::sync::Arc;

use anyhow::Context;
use jiff::Timestamp;
use sqlx::{Any, any::AnyArguments, query::Query};

use super::{LONG_TIMEOUT, Store, TrackedTable};
use crate::protocol::{keys::KeySettings, secret::Digest};

/// An API key in the store. A revoked key stays, so that its name and usage never pass to another
/// key.
#[derive(Debug, Clone, PartialEq)]
pub struct StoredKey {
    pub name: Arc<str>,
    /// The digest of the key's secret.
    pub digest: Digest,
    /// What the key may do.
    pub settings: KeySettings,
    pub created_at: Timestamp,
    pub revoked_at: Option<Timestamp>,
}

/// The columns of the `api_keys` table, in the order of [`StoredKey`]'s fields. The `terms` column
/// holds the settings as JSON.
type Row = (String, String, String, i64, Option<i64>);

impl Store {
    /// Returns every API key in the store, including the revoked ones.
    pub async fn keys(&self) -> anyhow::Result<Vec<StoredKey>> {
        let select =
            sqlx::query_as("SELECT name, digest, terms, created_at, revoked_at FROM api_keys");
        let rows = self
            .with_custom_timeout(LONG_TIMEOUT, select.fetch_all(&self.pool()))
            .await?;
        rows.into_iter().map(parse_row).collect()
    }

    /// Returns the API key of this name, even if it is revoked.
    pub async fn key(&self, name: &str) -> anyhow::Result<Option<StoredKey>> {
        let select = sqlx::query_as(
            "SELECT name, digest, terms, created_at, revoked_at FROM api_keys WHERE name = $1",
        )
        .bind(name);
        let row = self
            .with_timeout(select.fetch_optional(&self.pool()))
            .await?;
        row.map(parse_row).transpose()
    }

    /// Adds an API key. Returns `false` if its name is taken.
    pub async fn add_key(&self, key: &StoredKey) -> anyhow::Result<bool> {
        let insert = sqlx::query(
            "INSERT INTO api_keys VALUES ($1, $2, $3, $4, NULL) ON CONFLICT DO NOTHING",
        )
        .bind(&*key.name)
        .bind(key.digest.hex())
        .bind(serde_json::to_string(&key.settings)?)
        .bind(key.created_at.as_second());
        self.change_keys(insert).await
    }

    /// Replaces a key's settings. This is a compare-and-swap: it returns `false` if the key has
    /// been revoked or changed since the caller read it as `key`.
    pub async fn set_key_settings(
        &self,
        key: &StoredKey,
        settings: &KeySettings,
    ) -> anyhow::Result<bool> {
        let new_json = serde_json::to_string(settings)?;
        self.with_timeout(async {
            let mut change = self.begin_change(TrackedTable::Keys).await?;
            let current_json: Option<String> = sqlx::query_scalar(
                "SELECT terms FROM api_keys WHERE name = $1 AND revoked_at IS NULL",
            )
            .bind(&*key.name)
            .fetch_optional(&mut *change)
            .await?;
            let current = current_json.and_then(|json| serde_json::from_str(&json).ok());
            if current.as_ref() != Some(&key.settings) {
                return Ok(false);
            }
            sqlx::query("UPDATE api_keys SET terms = $1 WHERE name = $2")
                .bind(new_json)
                .bind(&*key.name)
                .execute(&mut *change)
                .await?;
            self.commit(change).await?;
            Ok(true)
        })
        .await
    }

    /// Revokes a key. A key that is already revoked keeps its first time of revocation.
    pub async fn revoke_key(&self, name: &str, now: Timestamp) -> anyhow::Result<()> {
        let update = sqlx::query(
            "UPDATE api_keys SET revoked_at = $1 WHERE name = $2 AND revoked_at IS NULL",
        )
        .bind(now.as_second())
        .bind(name);
        self.change_keys(update).await?;
        Ok(())
    }

    /// Runs a statement on the API keys or the signing keys, and raises their revision number, so
    /// that every gateway reloads them. Returns whether the statement changed exactly one row.
    pub(super) async fn change_keys(
        &self,
        statement: Query<'_, Any, AnyArguments>,
    ) -> anyhow::Result<bool> {
        self.with_timeout(async {
            let mut change = self.begin_change(TrackedTable::Keys).await?;
            let result = statement.execute(&mut *change).await?;
            self.commit(change).await?;
            Ok(result.rows_affected() == 1)
        })
        .await
    }
}

fn parse_row(row: Row) -> anyhow::Result<StoredKey> {
    let (name, digest_hex, settings_json, created_at, revoked_at) = row;
    let parse = || {
        Some(StoredKey {
            name: name.as_str().into(),
            digest: digest_hex.parse().ok()?,
            settings: serde_json::from_str(&settings_json).ok()?,
            created_at: Timestamp::from_second(created_at).ok()?,
            revoked_at: revoked_at.map(Timestamp::from_second).transpose().ok()?,
        })
    };
    parse().with_context(|| format!("the key `{name}` is damaged"))
}
