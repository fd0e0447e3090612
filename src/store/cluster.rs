//! How gateways learn of each other, and agree on the one that scales.

use std::sync::Arc;

use super::Store;
use crate::{protocol::cluster::Heartbeat, scaling::Lease};

/// More gateways than this are not seen.
const MAX_GATEWAYS: i64 = 256;

#[derive(Debug)]
pub struct HeartbeatRow {
    pub gateway: Arc<str>,
    pub beat: i64,
    pub news: Heartbeat,
}

impl Store {
    pub async fn publish(&self, gateway: &str, news: &Heartbeat) -> anyhow::Result<()> {
        let upsert = sqlx::query(
            "INSERT INTO gateways VALUES ($1, 0, $2) \
             ON CONFLICT (id) DO UPDATE SET beat = gateways.beat + 1, news = excluded.news",
        );
        self.timely(
            upsert
                .bind(gateway)
                .bind(serde_json::to_string(news)?)
                .execute(&self.pool()),
        )
        .await
        .map(drop)
    }

    /// News that cannot be read, as from a much later release, comes out empty.
    pub async fn heartbeats(&self) -> anyhow::Result<Vec<HeartbeatRow>> {
        let select = sqlx::query_as("SELECT id, beat, news FROM gateways ORDER BY id LIMIT $1")
            .bind(MAX_GATEWAYS);
        let rows: Vec<(String, i64, String)> = self.timely(select.fetch_all(&self.pool())).await?;
        let read = |(gateway, beat, news): (String, i64, String)| HeartbeatRow {
            gateway: gateway.into(),
            beat,
            news: serde_json::from_str(&news).unwrap_or_default(),
        };
        Ok(rows.into_iter().map(read).collect())
    }

    pub async fn forget_gateway(&self, gateway: &str) -> anyhow::Result<()> {
        let delete = sqlx::query("DELETE FROM gateways WHERE id = $1").bind(gateway);
        self.timely(delete.execute(&self.pool())).await.map(drop)
    }

    pub async fn lease(&self) -> anyhow::Result<Lease> {
        let select = sqlx::query_as("SELECT holder, epoch, beat FROM lease");
        let (holder, epoch, beat) = self.timely(select.fetch_one(&self.pool())).await?;
        Ok(Lease {
            holder,
            epoch,
            beat,
        })
    }

    /// Returns the new epoch, or `None` if the lease is no longer as it was `seen`.
    pub async fn take_lease(&self, seen: &Lease, holder: &str) -> anyhow::Result<Option<i64>> {
        let update = sqlx::query(
            "UPDATE lease SET holder = $1, epoch = epoch + 1 WHERE epoch = $2 AND beat = $3",
        );
        let done = self
            .timely(
                update
                    .bind(holder)
                    .bind(seen.epoch)
                    .bind(seen.beat)
                    .execute(&self.pool()),
            )
            .await?;
        Ok((done.rows_affected() == 1).then_some(seen.epoch + 1))
    }

    /// `false` if another gateway has taken it.
    pub async fn renew_lease(&self, epoch: i64) -> anyhow::Result<bool> {
        Ok(self
            .timely(renew(epoch).execute(&self.pool()))
            .await?
            .rows_affected()
            == 1)
    }

    pub async fn release_lease(&self, epoch: i64) -> anyhow::Result<()> {
        let update =
            sqlx::query("UPDATE lease SET holder = '', epoch = epoch + 1 WHERE epoch = $1")
                .bind(epoch);
        self.timely(update.execute(&self.pool())).await.map(drop)
    }
}

/// In a transaction it also keeps the lease from changing hands until the end.
pub(super) fn renew(epoch: i64) -> sqlx::query::Query<'static, sqlx::Any, sqlx::any::AnyArguments> {
    sqlx::query("UPDATE lease SET beat = beat + 1 WHERE epoch = $1").bind(epoch)
}
