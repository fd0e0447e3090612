//! The record of every *launch* (a worker that the scaler has ordered) that is not known to be
//! gone.
//!
//! A record is written before its worker is started, and deleted only once the provider (such as
//! Docker or Kubernetes) has confirmed that the worker is gone. A gateway that crashes in between
//! therefore finds the worker again.
//!
//! Among several gateways, only the holder of the leadership lease may write these records. It
//! proves that with the lease's *epoch*, a number that rises whenever the lease changes hands.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, ensure};
use sqlx::{Any, any::AnyArguments, query::Query};

use super::{Store, TrackedTable, cluster::renew_lease_query, none_if_no_table};
use crate::{
    config::ProviderConfig,
    protocol::{ids::LaunchId, secret::Digest},
};

/// What a gateway needs in order to adopt or stop a launched worker after a restart.
#[derive(Debug, Clone, PartialEq)]
pub struct LaunchRecord {
    pub id: LaunchId,
    /// The name of the endpoint that launched the worker.
    pub endpoint: Arc<str>,
    /// The provider that runs the worker. It is stored because the worker's `[[endpoints.groups]]`
    /// table may leave the config.
    pub provider: ProviderConfig,
    /// A hash of those settings of the worker's group that a running worker cannot change, as at
    /// the launch. A worker whose revision differs from its group's is replaced.
    pub revision: String,
    /// The digest of the launch token, with which the worker joins.
    pub token_digest: Digest,
    /// The worker's price, in dollars per hour. For a rented worker, it is the most to pay until
    /// the cloud has named the true price.
    pub price: f64,
    /// The GPUs that the worker was given, each by index or UUID.
    pub gpus: Vec<String>,
}

/// The columns that are read from the `launches` table, in the order of [`LaunchRecord`]'s fields.
/// The `site` column holds the provider as JSON, and `credential` the token's digest.
type Row = (String, String, String, String, String, f64, String);

impl Store {
    /// Returns the store's random id, which the first call creates. The id of every launch holds a
    /// hash of it, so that gateways with different stores leave each other's workers alone.
    pub async fn store_id(&self) -> anyhow::Result<String> {
        if let Some(id) = self.existing_id().await? {
            return Ok(id);
        }
        let insert =
            sqlx::query("INSERT INTO identity (id, owner) VALUES (1, $1) ON CONFLICT DO NOTHING")
                .bind(format!("{:032x}", rand::random::<u128>()));
        self.with_timeout(insert.execute(&self.pool())).await?;
        self.checkpoint().await;
        // Another gateway's insert may have won, so the id is read back.
        self.existing_id().await?.context("its id has been deleted")
    }

    /// Returns the store's id without making one. The store need not have any tables yet.
    pub async fn existing_id(&self) -> anyhow::Result<Option<String>> {
        let select = sqlx::query_scalar("SELECT owner FROM identity");
        let found = async { none_if_no_table(select.fetch_optional(&self.pool()).await) };
        self.with_timeout(found).await
    }

    /// Returns the launch records of all endpoints. In an error, "its" refers to the database,
    /// which the caller names.
    pub async fn launches(&self) -> anyhow::Result<Vec<LaunchRecord>> {
        let select = sqlx::query_as(
            "SELECT id, endpoint, site, revision, credential, price, gpus FROM launches",
        );
        let rows = self.with_timeout(select.fetch_all(&self.pool())).await?;
        rows.into_iter()
            .map(parse_row)
            .collect::<Option<_>>()
            .context("its list of launched workers is damaged")
    }

    /// Returns when each recorded launch was ordered, in Unix seconds.
    pub async fn launch_times(&self) -> anyhow::Result<HashMap<LaunchId, i64>> {
        let select = sqlx::query_as("SELECT id, created_at FROM launches");
        let rows: Vec<(String, i64)> = self.with_timeout(select.fetch_all(&self.pool())).await?;
        let times = rows
            .into_iter()
            .filter_map(|(id, time)| Some((id.parse().ok()?, time)));
        Ok(times.collect())
    }

    /// Records a launch that was ordered at `unix_seconds`. If `epoch` is given, this renews the
    /// leadership lease, and fails unless the lease is still in that epoch.
    pub async fn add_launch(
        &self,
        launch: &LaunchRecord,
        unix_seconds: i64,
        epoch: Option<i64>,
    ) -> anyhow::Result<()> {
        let insert = sqlx::query("INSERT INTO launches VALUES ($1, $2, $3, $4, $5, $6, $7, $8)")
            .bind(launch.id.as_str())
            .bind(&*launch.endpoint)
            .bind(serde_json::to_string(&launch.provider)?)
            .bind(&launch.revision)
            .bind(launch.token_digest.hex())
            .bind(launch.price)
            .bind(launch.gpus.join(","))
            .bind(unix_seconds);
        self.change_launches(insert, epoch).await
    }

    /// Replaces a launch's price by the one that its cloud has named. `epoch` is as for
    /// [`Self::add_launch`].
    pub async fn set_launch_price(
        &self,
        id: &LaunchId,
        price: f64,
        epoch: Option<i64>,
    ) -> anyhow::Result<()> {
        let update = sqlx::query("UPDATE launches SET price = $1 WHERE id = $2")
            .bind(price)
            .bind(id.as_str());
        self.change_launches(update, epoch).await
    }

    /// Deletes a launch's record. If `epoch` is given, this renews the leadership lease, and fails
    /// unless the lease is still in that epoch.
    pub async fn remove_launch(&self, id: &LaunchId, epoch: Option<i64>) -> anyhow::Result<()> {
        let delete = sqlx::query("DELETE FROM launches WHERE id = $1").bind(id.as_str());
        self.change_launches(delete, epoch).await
    }

    /// Runs `statement` in one transaction with the check of the lease, so that a deposed leader
    /// cannot change the launches.
    pub(super) async fn change_launches(
        &self,
        statement: Query<'_, Any, AnyArguments>,
        epoch: Option<i64>,
    ) -> anyhow::Result<()> {
        let transaction = async {
            let mut change = self.begin_change(TrackedTable::Launches).await?;
            if let Some(epoch) = epoch {
                let renewal = renew_lease_query(epoch).execute(&mut *change).await?;
                if renewal.rows_affected() == 0 {
                    return Ok(false);
                }
            }
            statement.execute(&mut *change).await?;
            self.commit(change).await?;
            Ok(true)
        };
        let is_committed = self.with_timeout(transaction).await?;
        ensure!(is_committed, "another gateway has taken over the scaling");
        Ok(())
    }
}

/// Returns `None` if a column cannot be parsed.
fn parse_row(row: Row) -> Option<LaunchRecord> {
    let (id, endpoint, provider_json, revision, digest_hex, price, gpus) = row;
    Some(LaunchRecord {
        id: id.parse().ok()?,
        endpoint: endpoint.into(),
        provider: serde_json::from_str(&provider_json).ok()?,
        revision,
        token_digest: digest_hex.parse().ok()?,
        price,
        gpus: gpus.split_terminator(',').map(String::from).collect(),
    })
}
