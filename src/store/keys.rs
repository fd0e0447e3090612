//! The API keys that are made and changed through the admin API. Keys from the config file are not
//! stored.

use std::sync::Arc;

use anyhow::Context;
use jiff::Timestamp;
use sqlx::{Any, AssertSqlSafe, any::AnyArguments, query::Query};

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
    /// The secret that the latest rotation replaced, if the key has been rotated.
    pub previous_secret: Option<PreviousSecret>,
}

/// A secret that a rotation has replaced. It goes on working for a grace period.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct PreviousSecret {
    pub digest: Digest,
    /// The end of the grace period.
    pub expires_at: Timestamp,
}

/// Selects the keys, in the order of [`StoredKey`]'s fields. `terms` holds the settings as JSON.
const SELECT: &str = "SELECT name, api_keys.digest, terms, created_at, revoked_at,
    previous_secrets.digest, expires_at
    FROM api_keys LEFT JOIN previous_secrets ON key_name = name";

/// The columns that [`SELECT`] gives.
type Row = (
    String,
    String,
    String,
    i64,
    Option<i64>,
    Option<String>,
    Option<i64>,
);

impl Store {
    /// Returns every API key in the store, including the revoked ones.
    pub async fn keys(&self) -> anyhow::Result<Vec<StoredKey>> {
        let select = sqlx::query_as(SELECT);
        let rows = self
            .with_custom_timeout(LONG_TIMEOUT, select.fetch_all(&self.pool()))
            .await?;
        rows.into_iter().map(parse_row).collect()
    }

    /// Returns the API key of this name, even if it is revoked.
    pub async fn key(&self, name: &str) -> anyhow::Result<Option<StoredKey>> {
        let select = sqlx::query_as(AssertSqlSafe(format!("{SELECT} WHERE name = $1"))).bind(name);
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

    /// Gives a key a new secret, and keeps `previous` in place of any earlier one. This is a
    /// compare-and-swap: it returns `false` if the key has been revoked, or if its secret is no
    /// longer `previous`.
    pub async fn rotate_key(
        &self,
        name: &str,
        previous: PreviousSecret,
        new_digest: Digest,
    ) -> anyhow::Result<bool> {
        let replace = sqlx::query(
            "UPDATE api_keys SET digest = $1 \
             WHERE name = $2 AND digest = $3 AND revoked_at IS NULL",
        )
        .bind(new_digest.hex())
        .bind(name)
        .bind(previous.digest.hex());
        let keep_previous = sqlx::query(
            "INSERT INTO previous_secrets VALUES ($1, $2, $3) ON CONFLICT (key_name) \
             DO UPDATE SET digest = excluded.digest, expires_at = excluded.expires_at",
        )
        .bind(name)
        .bind(previous.digest.hex())
        .bind(previous.expires_at.as_second());
        self.with_timeout(async {
            let mut change = self.begin_change(TrackedTable::Keys).await?;
            if replace.execute(&mut *change).await?.rows_affected() == 0 {
                return Ok(false);
            }
            keep_previous.execute(&mut *change).await?;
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
    let (name, digest_hex, settings_json, created_at, revoked_at, previous_hex, previous_end) = row;
    let parse = || {
        let previous_secret = match previous_hex.zip(previous_end) {
            Some((hex, end)) => Some(PreviousSecret {
                digest: hex.parse().ok()?,
                expires_at: Timestamp::from_second(end).ok()?,
            }),
            None => None,
        };
        Some(StoredKey {
            name: name.as_str().into(),
            digest: digest_hex.parse().ok()?,
            settings: serde_json::from_str(&settings_json).ok()?,
            created_at: Timestamp::from_second(created_at).ok()?,
            revoked_at: revoked_at.map(Timestamp::from_second).transpose().ok()?,
            previous_secret,
        })
    };
    parse().with_context(|| format!("the key `{name}` is damaged"))
}
