//! The record of every worker that has been ordered and is not known to be gone.

use std::sync::Arc;

use anyhow::{Context, ensure};
use sqlx::{Any, any::AnyArguments, query::Query};

use super::{Store, Subject, cluster::renew};
use crate::{
    config::ProviderConfig,
    protocol::{ids::LaunchId, secret::Digest},
};

#[derive(Debug, Clone, PartialEq)]
pub struct LaunchRecord {
    pub id: LaunchId,
    pub endpoint: Arc<str>,
    pub site: ProviderConfig,
    pub revision: String,
    pub credential: Digest,
    pub price: f64,
    pub gpus: Vec<String>,
}

type Row = (String, String, String, String, String, f64, String);

impl Store {
    /// What marks everything that is launched from this state. The first call makes it.
    pub async fn owner(&self) -> anyhow::Result<String> {
        let (pool, select) = (self.pool(), || {
            sqlx::query_scalar("SELECT owner FROM identity")
        });
        if let Some(owner) = self.timely(select().fetch_optional(&pool)).await? {
            return Ok(owner);
        }
        let insert =
            sqlx::query("INSERT INTO identity (id, owner) VALUES (1, $1) ON CONFLICT DO NOTHING");
        self.timely(
            insert
                .bind(format!("{:032x}", rand::random::<u128>()))
                .execute(&pool),
        )
        .await?;
        self.fold_journal().await;
        self.timely(select().fetch_one(&pool)).await
    }

    pub async fn intents(&self) -> anyhow::Result<Vec<LaunchRecord>> {
        let select = sqlx::query_as(
            "SELECT id, endpoint, site, revision, credential, price, gpus FROM launches",
        );
        let read = |(id, endpoint, site, revision, credential, price, gpus): Row| {
            let (site, credential) = (serde_json::from_str(&site).ok()?, credential.parse().ok()?);
            let gpus = gpus.split_terminator(',').map(String::from).collect();
            Some(LaunchRecord {
                id: id.parse().ok()?,
                endpoint: endpoint.into(),
                site,
                revision,
                credential,
                price,
                gpus,
            })
        };
        let rows = self.timely(select.fetch_all(&self.pool())).await?;
        rows.into_iter()
            .map(read)
            .collect::<Option<_>>()
            .context("its list of launched workers is damaged")
    }

    /// With an `epoch`, here and below, it fails unless the lease is still in it.
    pub async fn record(
        &self,
        intent: &LaunchRecord,
        unix_seconds: i64,
        epoch: Option<i64>,
    ) -> anyhow::Result<()> {
        let insert = sqlx::query("INSERT INTO launches VALUES ($1, $2, $3, $4, $5, $6, $7, $8)")
            .bind(intent.id.as_str())
            .bind(&*intent.endpoint)
            .bind(serde_json::to_string(&intent.site)?)
            .bind(&intent.revision)
            .bind(intent.credential.hex())
            .bind(intent.price)
            .bind(intent.gpus.join(","))
            .bind(unix_seconds);
        self.change_launches(insert, epoch).await
    }

    pub async fn forget(&self, id: &LaunchId, epoch: Option<i64>) -> anyhow::Result<()> {
        self.change_launches(
            sqlx::query("DELETE FROM launches WHERE id = $1").bind(id.as_str()),
            epoch,
        )
        .await
    }

    async fn change_launches(
        &self,
        statement: Query<'_, Any, AnyArguments>,
        epoch: Option<i64>,
    ) -> anyhow::Result<()> {
        let changing = async {
            let mut change = self.begin_change(Subject::Launches).await?;
            if let Some(epoch) = epoch
                && renew(epoch).execute(&mut *change).await?.rows_affected() == 0
            {
                return Ok(false);
            }
            statement.execute(&mut *change).await?;
            self.commit(change).await.map(|()| true)
        };
        ensure!(
            self.timely(changing).await?,
            "another gateway has taken over the scaling"
        );
        Ok(())
    }
}
