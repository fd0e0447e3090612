//! The API keys that are made and changed while gateways run.

use anyhow::Context;
use jiff::Timestamp;

use super::{LONG_TIMEOUT, Store, Subject};
use crate::protocol::{keys::KeyTerms, secret::Digest};

#[derive(Debug, Clone, PartialEq)]
pub struct StoredKey {
    pub name: std::sync::Arc<str>,
    pub digest: Digest,
    pub terms: KeyTerms,
    pub created_at: Timestamp,
    pub revoked_at: Option<Timestamp>,
}

type Row = (String, String, String, i64, Option<i64>);

impl Store {
    pub async fn keys(&self) -> anyhow::Result<Vec<StoredKey>> {
        let select =
            sqlx::query_as("SELECT name, digest, terms, created_at, revoked_at FROM api_keys");
        self.within(LONG_TIMEOUT, select.fetch_all(&self.pool()))
            .await?
            .into_iter()
            .map(read)
            .collect()
    }

    pub async fn key(&self, name: &str) -> anyhow::Result<Option<StoredKey>> {
        let select = sqlx::query_as(
            "SELECT name, digest, terms, created_at, revoked_at FROM api_keys WHERE name = $1",
        );
        self.timely(select.bind(name).fetch_optional(&self.pool()))
            .await?
            .map(read)
            .transpose()
    }

    /// `false` if the name is taken.
    pub async fn add_key(&self, key: &StoredKey) -> anyhow::Result<bool> {
        let insert = sqlx::query(
            "INSERT INTO api_keys VALUES ($1, $2, $3, $4, NULL) ON CONFLICT DO NOTHING",
        );
        let insert = insert
            .bind(&*key.name)
            .bind(key.digest.hex())
            .bind(serde_json::to_string(&key.terms)?);
        self.change_keys(insert.bind(key.created_at.as_second()))
            .await
    }

    /// `false` if the key has been revoked or changed since it was read.
    pub async fn set_terms(&self, key: &StoredKey, terms: &KeyTerms) -> anyhow::Result<bool> {
        let text = serde_json::to_string(terms)?;
        self.timely(async {
            let mut change = self.begin_change(Subject::Keys).await?;
            let select = sqlx::query_scalar(
                "SELECT terms FROM api_keys WHERE name = $1 AND revoked_at IS NULL",
            );
            let current: Option<String> =
                select.bind(&*key.name).fetch_optional(&mut *change).await?;
            if current
                .and_then(|terms| serde_json::from_str(&terms).ok())
                .as_ref()
                != Some(&key.terms)
            {
                return Ok(false);
            }
            let update = sqlx::query("UPDATE api_keys SET terms = $1 WHERE name = $2");
            update
                .bind(text)
                .bind(&*key.name)
                .execute(&mut *change)
                .await?;
            self.commit(change).await.map(|()| true)
        })
        .await
    }

    pub async fn revoke_key(&self, name: &str, now: Timestamp) -> anyhow::Result<()> {
        let update = sqlx::query(
            "UPDATE api_keys SET revoked_at = $1 WHERE name = $2 AND revoked_at IS NULL",
        );
        self.change_keys(update.bind(now.as_second()).bind(name))
            .await
            .map(drop)
    }

    /// Returns whether that changed one row.
    pub(super) async fn change_keys(
        &self,
        statement: sqlx::query::Query<'_, sqlx::Any, sqlx::any::AnyArguments>,
    ) -> anyhow::Result<bool> {
        self.timely(async {
            let mut change = self.begin_change(Subject::Keys).await?;
            let has_changed = statement.execute(&mut *change).await?.rows_affected() == 1;
            self.commit(change).await.map(|()| has_changed)
        })
        .await
    }
}

fn read((name, digest, terms, created_at, revoked_at): Row) -> anyhow::Result<StoredKey> {
    let key = || {
        Some(StoredKey {
            name: name.as_str().into(),
            digest: digest.parse().ok()?,
            terms: serde_json::from_str(&terms).ok()?,
            created_at: Timestamp::from_second(created_at).ok()?,
            revoked_at: revoked_at.map(Timestamp::from_second).transpose().ok()?,
        })
    };
    key().with_context(|| format!("the key `{name}` is damaged"))
}
