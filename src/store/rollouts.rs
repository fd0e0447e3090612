//! What the scalers keep about rollouts, in which a group's new definition replaces its old one.
//!
//! There is one document for each endpoint, with its groups' last good definitions and any halt. An
//! operator's decision about a rollout waits here too, until the gateway that scales takes it. Both
//! are JSON.
//!
//! Neither is a secret. They are rows of the `secrets` table because that is a plain table of names
//! and values, so they need no migration, and an older gateway that shares the database ignores
//! them. The JSON is in base64 only because that table's schema says that all its values are.

use anyhow::Context;
use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::Store;
use crate::protocol::scaling::RolloutAction;

/// The start of the name of an endpoint's row. The endpoint's name follows.
const VERSIONS_PREFIX: &str = "versions/";
const UPSERT: &str = "INSERT INTO secrets (name, value) VALUES ($1, $2) \
                      ON CONFLICT (name) DO UPDATE SET value = excluded.value";

/// An operator's decision that the gateway which scales has yet to carry out.
#[derive(Debug, Serialize, Deserialize)]
pub struct PendingDecision {
    /// The hash of the definition that the operator decided about.
    pub revision: String,
    pub action: RolloutAction,
}

impl Store {
    /// Returns each endpoint's name with its document. A document that cannot be read is left out,
    /// since scaling can do without it.
    pub async fn versions<T: DeserializeOwned>(&self) -> anyhow::Result<Vec<(String, T)>> {
        let select = sqlx::query_as("SELECT name, value FROM secrets WHERE name LIKE $1")
            .bind(format!("{VERSIONS_PREFIX}%"));
        let rows: Vec<(String, String)> = self.with_timeout(select.fetch_all(&self.pool())).await?;
        let documents = rows.into_iter().filter_map(|(name, value)| {
            Some((name.strip_prefix(VERSIONS_PREFIX)?.into(), decode(&value)?))
        });
        Ok(documents.collect())
    }

    /// Replaces an endpoint's document. If `epoch` is given, this fails unless the leadership lease
    /// is still in that epoch.
    pub async fn save_versions(
        &self,
        endpoint: &str,
        document: &impl Serialize,
        epoch: Option<i64>,
    ) -> anyhow::Result<()> {
        let upsert = sqlx::query(UPSERT)
            .bind(format!("{VERSIONS_PREFIX}{endpoint}"))
            .bind(encode(document)?);
        self.change_launches(upsert, epoch).await
    }

    /// Deletes an endpoint's document, with the same check of `epoch` as [`Self::save_versions`].
    pub async fn remove_versions(&self, endpoint: &str, epoch: Option<i64>) -> anyhow::Result<()> {
        let delete = sqlx::query("DELETE FROM secrets WHERE name = $1")
            .bind(format!("{VERSIONS_PREFIX}{endpoint}"));
        self.change_launches(delete, epoch).await
    }

    /// Stores a decision about a group's rollout, in place of any earlier one.
    pub async fn add_rollout_decision(
        &self,
        endpoint: &str,
        group: &str,
        decision: &PendingDecision,
    ) -> anyhow::Result<()> {
        let upsert = sqlx::query(UPSERT)
            .bind(decision_name(endpoint, group))
            .bind(encode(decision)?);
        self.with_timeout(upsert.execute(&self.pool())).await?;
        Ok(())
    }

    /// Deletes and returns the decision about a group's rollout, if there is one.
    pub async fn take_rollout_decision(
        &self,
        endpoint: &str,
        group: &str,
    ) -> anyhow::Result<Option<PendingDecision>> {
        let pool = self.pool();
        let name = decision_name(endpoint, group);
        // There is rarely a decision, and reading first spares SQLite a write lock.
        let select = sqlx::query_scalar("SELECT value FROM secrets WHERE name = $1").bind(&name);
        let value: Option<String> = self.with_timeout(select.fetch_optional(&pool)).await?;
        let Some(value) = value else {
            return Ok(None);
        };
        let delete = sqlx::query("DELETE FROM secrets WHERE name = $1 AND value = $2")
            .bind(&name)
            .bind(&value);
        self.with_timeout(delete.execute(&pool)).await?;
        Ok(decode(&value))
    }
}

fn decision_name(endpoint: &str, group: &str) -> String {
    format!("rollout-decision/{endpoint}/{group}")
}

fn encode(value: &impl Serialize) -> anyhow::Result<String> {
    let json = serde_json::to_vec(value).context("it cannot be written as JSON")?;
    Ok(URL_SAFE_NO_PAD.encode(json))
}

fn decode<T: DeserializeOwned>(value: &str) -> Option<T> {
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(value).ok()?).ok()
}
