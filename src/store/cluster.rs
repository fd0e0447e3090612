//! How gateways that share a store (database) learn of each other, and agree on the leader that
//! scales.
//!
//! Each gateway writes a heartbeat row, whose `news` column holds a [`Heartbeat`] as JSON. The
//! leader also holds the lease, a single row whose epoch rises whenever the lease changes hands. A
//! write that names an old epoch fails, so a deposed leader cannot change the lease or the launch
//! records (the epoch is a fencing token).
//!
//! Neither table holds a time. Each heartbeat or renewal raises its row's `beat` counter, and a
//! reader judges a row's age by how long that counter has stood still, so the gateways' clocks need
//! not agree.

use std::sync::Arc;

use sqlx::{Any, any::AnyArguments, query::Query};

use super::Store;
use crate::{protocol::cluster::Heartbeat, scaling::Lease};

/// The most heartbeats that are read. Any further gateways go unseen.
const MAX_GATEWAYS: i64 = 256;

/// The latest heartbeat of one gateway.
#[derive(Debug)]
pub struct HeartbeatRow {
    /// The gateway's id.
    pub gateway: Arc<str>,
    /// A counter that rises each time the gateway writes its heartbeat.
    pub beat: i64,
    pub heartbeat: Heartbeat,
}

impl Store {
    /// Writes a gateway's heartbeat in place of its previous one.
    pub async fn publish_heartbeat(
        &self,
        gateway: &str,
        heartbeat: &Heartbeat,
    ) -> anyhow::Result<()> {
        let upsert = sqlx::query(
            "INSERT INTO gateways VALUES ($1, 0, $2) \
             ON CONFLICT (id) DO UPDATE SET beat = gateways.beat + 1, news = excluded.news",
        )
        .bind(gateway)
        .bind(serde_json::to_string(heartbeat)?);
        self.with_timeout(upsert.execute(&self.pool())).await?;
        Ok(())
    }

    /// Returns every gateway's heartbeat, ordered by id. A heartbeat that cannot be parsed, such as
    /// one from a much later release, comes back empty.
    pub async fn heartbeats(&self) -> anyhow::Result<Vec<HeartbeatRow>> {
        let select = sqlx::query_as("SELECT id, beat, news FROM gateways ORDER BY id LIMIT $1")
            .bind(MAX_GATEWAYS);
        let rows: Vec<(String, i64, String)> =
            self.with_timeout(select.fetch_all(&self.pool())).await?;
        let heartbeats = rows.into_iter().map(|(gateway, beat, json)| HeartbeatRow {
            gateway: gateway.into(),
            beat,
            heartbeat: serde_json::from_str(&json).unwrap_or_default(),
        });
        Ok(heartbeats.collect())
    }

    /// Deletes the heartbeat of a gateway that has stopped.
    pub async fn remove_heartbeat(&self, gateway: &str) -> anyhow::Result<()> {
        let delete = sqlx::query("DELETE FROM gateways WHERE id = $1").bind(gateway);
        self.with_timeout(delete.execute(&self.pool())).await?;
        Ok(())
    }

    /// Returns the leadership lease as it is at this moment.
    pub async fn lease(&self) -> anyhow::Result<Lease> {
        let select = sqlx::query_as("SELECT holder, epoch, beat FROM lease");
        let (holder, epoch, beat) = self.with_timeout(select.fetch_one(&self.pool())).await?;
        Ok(Lease {
            holder,
            epoch,
            renewals: beat,
        })
    }

    /// Gives the lease to `holder` and returns the new epoch. This is a compare-and-swap: it
    /// returns `None` if the lease has been renewed or taken since the caller read it as `seen`.
    pub async fn take_lease(&self, seen: &Lease, holder: &str) -> anyhow::Result<Option<i64>> {
        let update = sqlx::query(
            "UPDATE lease SET holder = $1, epoch = epoch + 1 WHERE epoch = $2 AND beat = $3",
        )
        .bind(holder)
        .bind(seen.epoch)
        .bind(seen.renewals);
        let result = self.with_timeout(update.execute(&self.pool())).await?;
        Ok((result.rows_affected() == 1).then_some(seen.epoch + 1))
    }

    /// Shows that the leader of `epoch` is alive. Returns `false` if it has lost the lease.
    pub async fn renew_lease(&self, epoch: i64) -> anyhow::Result<bool> {
        let result = self
            .with_timeout(renew_lease_query(epoch).execute(&self.pool()))
            .await?;
        Ok(result.rows_affected() == 1)
    }

    /// Gives the lease up, so that another gateway need not wait for it to expire. It does nothing
    /// if the lease has already left `epoch`.
    pub async fn release_lease(&self, epoch: i64) -> anyhow::Result<()> {
        let update =
            sqlx::query("UPDATE lease SET holder = '', epoch = epoch + 1 WHERE epoch = $1")
                .bind(epoch);
        self.with_timeout(update.execute(&self.pool())).await?;
        Ok(())
    }
}

/// Builds the statement that renews the lease, which changes no row if the lease has left `epoch`.
/// Inside a transaction, its row lock also keeps the lease from changing hands until the commit.
pub(super) fn renew_lease_query(epoch: i64) -> Query<'static, Any, AnyArguments> {
    sqlx::query("UPDATE lease SET beat = beat + 1 WHERE epoch = $1").bind(epoch)
}
