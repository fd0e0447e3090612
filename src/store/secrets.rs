//! The private keys that usher makes for itself: the keys that sign tickets, each stored as its
//! seed (the 32 private bytes of Ed25519), and other secrets, each stored under a name.
//!
//! A key is created on first use. Gateways that start together may both try, so each inserts its
//! key only if there is none, and then reads back whichever key won.

use anyhow::Context;
use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};

use super::Store;
use crate::ticket::SigningSeed;

impl Store {
    /// Returns the seeds of the keys that sign tickets, oldest first. The first call creates one.
    pub async fn signing_seeds(&self) -> anyhow::Result<Vec<SigningSeed>> {
        let pool = self.pool();
        let select = || sqlx::query_as("SELECT seed, signs_from FROM signing_keys ORDER BY id");
        let mut rows: Vec<(String, i64)> = self.with_timeout(select().fetch_all(&pool)).await?;
        if rows.is_empty() {
            let insert =
                sqlx::query("INSERT INTO signing_keys VALUES (1, $1, 0) ON CONFLICT DO NOTHING")
                    .bind(URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>()));
            self.with_timeout(insert.execute(&pool)).await?;
            self.checkpoint().await;
            rows = self.with_timeout(select().fetch_all(&pool)).await?;
        }
        let parse_row = |(seed, signs_from): (String, i64)| {
            Some(SigningSeed {
                seed: URL_SAFE_NO_PAD.decode(seed).ok()?.try_into().ok()?,
                signs_from: signs_from.try_into().ok()?,
            })
        };
        rows.into_iter()
            .map(parse_row)
            .collect::<Option<_>>()
            .context("a signing key is damaged")
    }

    /// Adds a signing key, as the newest one.
    pub async fn add_signing_seed(&self, new: &SigningSeed) -> anyhow::Result<()> {
        let insert = sqlx::query(
            "INSERT INTO signing_keys SELECT COALESCE(MAX(id), 0) + 1, $1, $2 FROM signing_keys",
        )
        .bind(URL_SAFE_NO_PAD.encode(new.seed))
        .bind(new.signs_from.cast_signed());
        self.change_keys(insert).await?;
        Ok(())
    }

    /// Deletes the signing keys that a newer key had superseded by the time `unix_seconds`.
    pub async fn remove_seeds_superseded_by(&self, unix_seconds: u64) -> anyhow::Result<()> {
        let delete = sqlx::query(
            "DELETE FROM signing_keys \
             WHERE id < (SELECT MAX(id) FROM signing_keys WHERE signs_from <= $1)",
        )
        .bind(unix_seconds.cast_signed());
        self.change_keys(delete).await?;
        Ok(())
    }

    /// Returns the secret stored under `name`. If there is none, it first stores what `create`
    /// gives. In an error, "its" refers to the database, which the caller names.
    pub async fn get_or_create_secret(
        &self,
        name: &str,
        create: impl FnOnce() -> anyhow::Result<Vec<u8>>,
    ) -> anyhow::Result<Vec<u8>> {
        let pool = self.pool();
        let select = || {
            sqlx::query_scalar::<_, String>("SELECT value FROM secrets WHERE name = $1").bind(name)
        };
        let existing = self.with_timeout(select().fetch_optional(&pool)).await?;
        if existing.is_none() {
            let insert = sqlx::query(
                "INSERT INTO secrets (name, value) VALUES ($1, $2) ON CONFLICT DO NOTHING",
            )
            .bind(name)
            .bind(URL_SAFE_NO_PAD.encode(create()?));
            self.with_timeout(insert.execute(&pool)).await?;
            self.checkpoint().await;
        }
        let encoded = self.with_timeout(select().fetch_one(&pool)).await?;
        URL_SAFE_NO_PAD
            .decode(encoded)
            .context("one of its keys is damaged")
    }
}
