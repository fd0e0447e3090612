//! The *drain marks*: the record of which workers an operator has drained with `usher drain`.
//!
//! A mark outlasts its worker's absence, as during a restart of the gateway. Many workers never
//! come back, so gateways note when they last had each one, and delete the marks that are long
//! unused.

use serde::{Deserialize, Serialize};

use super::{Store, TrackedTable};

/// The most marks that are kept. Beyond that, those whose workers were seen longest ago go.
pub const MAX_DRAIN_MARKS: usize = 20_000;

/// Names a worker in a way that lasts across restarts of the gateway.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DrainMark {
    /// The worker's id, or the URL of an engine that the config lists. A loopback URL is followed
    /// by the gateway's host name.
    pub worker: String,
    pub endpoint: String,
}

impl Store {
    pub async fn drain_marks(&self) -> anyhow::Result<Vec<DrainMark>> {
        let select = sqlx::query_as("SELECT worker, endpoint FROM drain_marks");
        let rows: Vec<(String, String)> = self.with_timeout(select.fetch_all(&self.pool())).await?;
        let marks = rows
            .into_iter()
            .map(|(worker, endpoint)| DrainMark { worker, endpoint });
        Ok(marks.collect())
    }

    /// Adds a mark at `unix_seconds`, or deletes it if `drained` is false.
    pub async fn set_drain_mark(
        &self,
        mark: &DrainMark,
        drained: bool,
        unix_seconds: i64,
    ) -> anyhow::Result<()> {
        let delete = sqlx::query("DELETE FROM drain_marks WHERE worker = $1 AND endpoint = $2")
            .bind(&mark.worker)
            .bind(&mark.endpoint);
        // This keeps the marks that were seen last, and leaves room for one more. The LIMIT is there
        // only because SQLite allows no OFFSET without one.
        let make_room = sqlx::query(
            "DELETE FROM drain_marks WHERE (worker, endpoint) IN \
             (SELECT worker, endpoint FROM drain_marks ORDER BY seen_at DESC LIMIT $1 OFFSET $1)",
        )
        .bind(MAX_DRAIN_MARKS as i64 - 1);
        let insert = sqlx::query("INSERT INTO drain_marks VALUES ($1, $2, $3)")
            .bind(&mark.worker)
            .bind(&mark.endpoint)
            .bind(unix_seconds);
        self.with_timeout(async {
            let mut change = self.begin_change(TrackedTable::DrainMarks).await?;
            delete.execute(&mut *change).await?;
            if drained {
                make_room.execute(&mut *change).await?;
                insert.execute(&mut *change).await?;
            }
            self.commit(change).await
        })
        .await
    }

    /// Notes that a mark's worker was in a pool at `unix_seconds`. A deleted mark stays deleted.
    pub async fn renew_drain_mark(
        &self,
        mark: &DrainMark,
        unix_seconds: i64,
    ) -> anyhow::Result<()> {
        let update =
            sqlx::query("UPDATE drain_marks SET seen_at = $1 WHERE worker = $2 AND endpoint = $3")
                .bind(unix_seconds)
                .bind(&mark.worker)
                .bind(&mark.endpoint);
        self.with_timeout(update.execute(&self.pool())).await?;
        Ok(())
    }

    /// Deletes the marks whose workers were last seen before `unix_seconds`.
    pub async fn remove_drain_marks_unseen_since(&self, unix_seconds: i64) -> anyhow::Result<()> {
        let delete = sqlx::query("DELETE FROM drain_marks WHERE seen_at < $1").bind(unix_seconds);
        self.with_timeout(async {
            let mut change = self.begin_change(TrackedTable::DrainMarks).await?;
            // Without a commit the revision stays as it was, and no gateway reloads the marks.
            if delete.execute(&mut *change).await?.rows_affected() > 0 {
                self.commit(change).await?;
            }
            Ok(())
        })
        .await
    }
}
