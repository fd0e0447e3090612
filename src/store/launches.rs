//! The record of every worker that has been ordered and is not known to be gone.

use std::{
    fs::{File, OpenOptions, TryLockError},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::Arc,
};

use anyhow::Context;

use super::Store;
use crate::{
    config::Site,
    wire::{ids::LaunchId, secret::Digest},
};

#[derive(Debug, Clone, PartialEq)]
pub struct Intent {
    pub id: LaunchId,
    pub endpoint: Arc<str>,
    pub site: Site,
    pub revision: String,
    pub credential: Digest,
    pub price: f64,
    pub gpus: Vec<String>,
}

impl Store {
    /// On the first call, `fresh` becomes it.
    pub async fn owner(&mut self, fresh: &str) -> anyhow::Result<String> {
        let insert = sqlx::query("INSERT INTO identity (id, owner) VALUES (1, $1) ON CONFLICT DO NOTHING");
        insert.bind(fresh).execute(&mut self.connection).await?;
        self.fold_journal().await?;
        Ok(sqlx::query_scalar("SELECT owner FROM identity").fetch_one(&mut self.connection).await?)
    }

    pub async fn intents(&mut self) -> anyhow::Result<Vec<Intent>> {
        let select = sqlx::query_as("SELECT id, endpoint, site, revision, credential, price, gpus FROM launches");
        let rows: Vec<(String, String, String, String, String, f64, String)> =
            select.fetch_all(&mut self.connection).await?;
        let read = |(id, endpoint, site, revision, credential, price, gpus): (
            String,
            String,
            String,
            _,
            String,
            _,
            String,
        )| {
            let (site, credential) = (serde_json::from_str(&site).ok()?, credential.parse().ok()?);
            let gpus = gpus.split_terminator(',').map(String::from).collect();
            Some(Intent { id: id.parse().ok()?, endpoint: endpoint.into(), site, revision, credential, price, gpus })
        };
        rows.into_iter().map(read).collect::<Option<_>>().context("its list of launched workers is damaged")
    }

    /// It is on disk when this returns.
    pub async fn record(&mut self, intent: &Intent, unix_seconds: i64) -> anyhow::Result<()> {
        sqlx::query("INSERT INTO launches VALUES ($1, $2, $3, $4, $5, $6, $7, $8)")
            .bind(intent.id.as_str())
            .bind(&*intent.endpoint)
            .bind(serde_json::to_string(&intent.site)?)
            .bind(&intent.revision)
            .bind(intent.credential.hex())
            .bind(intent.price)
            .bind(intent.gpus.join(","))
            .bind(unix_seconds)
            .execute(&mut self.connection)
            .await?;
        self.fold_journal().await
    }

    pub async fn forget(&mut self, id: &LaunchId) -> anyhow::Result<()> {
        sqlx::query("DELETE FROM launches WHERE id = $1").bind(id.as_str()).execute(&mut self.connection).await?;
        self.fold_journal().await
    }
}

/// The right to start and stop a state's workers, for as long as the file stays open. `None` if another has it.
pub fn try_to_control(state: &Path) -> std::io::Result<Option<File>> {
    let mut path = state.canonicalize()?.into_os_string();
    path.push(".lock");
    let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
