//! Keys that usher makes for itself.

use anyhow::Context;
use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};

use super::Store;
use crate::ticket::SigningSeed;

impl Store {
    /// Oldest first. The first call makes one.
    pub async fn signing_seeds(&self) -> anyhow::Result<Vec<SigningSeed>> {
        let (pool, select) = (self.pool(), || {
            sqlx::query_as("SELECT seed, signs_from FROM signing_keys ORDER BY id")
        });
        let mut rows: Vec<(String, i64)> = self.timely(select().fetch_all(&pool)).await?;
        if rows.is_empty() {
            let insert =
                sqlx::query("INSERT INTO signing_keys VALUES (1, $1, 0) ON CONFLICT DO NOTHING");
            self.timely(
                insert
                    .bind(URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>()))
                    .execute(&pool),
            )
            .await?;
            self.fold_journal().await;
            rows = self.timely(select().fetch_all(&pool)).await?;
        }
        let read = |(seed, from): (String, i64)| {
            Some(SigningSeed {
                seed: URL_SAFE_NO_PAD.decode(seed).ok()?.try_into().ok()?,
                signs_from: from.try_into().ok()?,
            })
        };
        rows.into_iter()
            .map(read)
            .collect::<Option<_>>()
            .context("a signing key is damaged")
    }

    pub async fn add_signing_seed(&self, new: &SigningSeed) -> anyhow::Result<()> {
        let insert = sqlx::query(
            "INSERT INTO signing_keys SELECT COALESCE(MAX(id), 0) + 1, $1, $2 FROM signing_keys",
        );
        self.change_keys(
            insert
                .bind(URL_SAFE_NO_PAD.encode(new.seed))
                .bind(new.signs_from.cast_signed()),
        )
        .await
        .map(drop)
    }

    /// Deletes the keys that had stopped signing by then, in Unix seconds.
    pub async fn forget_signing_seeds(&self, by: u64) -> anyhow::Result<()> {
        let delete = sqlx::query(
            "DELETE FROM signing_keys WHERE id < (SELECT MAX(id) FROM signing_keys WHERE signs_from <= $1)",
        );
        self.change_keys(delete.bind(by.cast_signed()))
            .await
            .map(drop)
    }

    /// On the first call for a name, what `make` gives becomes it.
    pub async fn secret(
        &self,
        name: &str,
        make: impl FnOnce() -> anyhow::Result<Vec<u8>>,
    ) -> anyhow::Result<Vec<u8>> {
        let pool = self.pool();
        let select = || {
            sqlx::query_scalar::<_, String>("SELECT value FROM secrets WHERE name = $1").bind(name)
        };
        if self.timely(select().fetch_optional(&pool)).await?.is_none() {
            let insert = sqlx::query(
                "INSERT INTO secrets (name, value) VALUES ($1, $2) ON CONFLICT DO NOTHING",
            );
            self.timely(
                insert
                    .bind(name)
                    .bind(URL_SAFE_NO_PAD.encode(make()?))
                    .execute(&pool),
            )
            .await?;
            self.fold_journal().await;
        }
        URL_SAFE_NO_PAD
            .decode(self.timely(select().fetch_one(&pool)).await?)
            .context("one of its keys is damaged")
    }
}
