//! What a gateway does by the clock. Each chore has a task of its own, so a database that hangs holds up no other.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::{Gateway, TICK, bare::BareWorkers, every, history};
use crate::{http::unix_ms, routing::Silence, store::Subject};

const READ_KEYS_EVERY: Duration = Duration::from_secs(1);
/// A gateway that is killed loses this much of it.
const SAVE_USAGE_EVERY: Duration = Duration::from_secs(5);

/// The chores that the state fails just now, and why.
#[derive(Default)]
pub struct Troubles(Mutex<BTreeMap<&'static str, String>>);

impl Troubles {
    /// Logs only a change, so that an outage is two lines and not one a second.
    pub fn note(&self, chore: &'static str, result: anyhow::Result<()>) {
        let mut troubles = self.0.lock();
        match result {
            Ok(()) if troubles.remove(chore).is_some() => tracing::info!("able to {chore} again"),
            Err(error) if troubles.insert(chore, format!("{error:#}")).is_none() => {
                tracing::warn!(
                    "cannot {chore}: {error:#}. Routing goes on, and this is tried again"
                )
            }
            _ => {}
        }
    }

    pub fn first(&self) -> Option<String> {
        self.0
            .lock()
            .first_key_value()
            .map(|(chore, why)| format!("cannot {chore}: {why}"))
    }
}

impl Gateway {
    /// They end when the set is dropped.
    pub(super) fn start_chores(self: &Arc<Self>, bare_workers: BareWorkers) -> JoinSet<()> {
        let mut chores = JoinSet::new();
        chores.spawn(bare_workers.keep_in_step());
        chores.spawn(self.repeat(TICK, async |gateway| gateway.keep_time()));
        chores.spawn(self.repeat(history::STEP, async |gateway| {
            gateway
                .directory()
                .endpoints
                .values()
                .for_each(|endpoint| endpoint.take_sample(unix_ms()))
        }));
        chores.spawn(self.repeat(READ_KEYS_EVERY, async |gateway| {
            gateway.troubles.note(
                "delete an old signing key",
                gateway.delete_old_signing_keys().await,
            );
            gateway
                .troubles
                .note("read the keys", gateway.read_keys().await)
        }));
        chores.spawn(self.repeat(SAVE_USAGE_EVERY, async |gateway| {
            gateway
                .troubles
                .note("save usage", gateway.save_usage().await)
        }));
        chores
    }

    /// If they have changed.
    pub(super) async fn read_keys(&self) -> anyhow::Result<()> {
        // Held throughout, or an earlier reading could replace a later one.
        let mut known = self.accounts.revision.lock().await;
        let revision = Some(self.store.revision(Subject::Keys).await?);
        if revision != *known {
            self.accounts.set_stored(self.store.keys().await?);
            self.signing.set_seeds(&self.store.signing_seeds().await?)?;
            *known = revision;
        }
        Ok(())
    }

    fn repeat<C, F>(
        self: &Arc<Self>,
        period: Duration,
        chore: C,
    ) -> impl Future<Output = ()> + use<C, F>
    where
        C: Fn(Arc<Self>) -> F,
        F: Future<Output = ()>,
    {
        let (gateway, mut ticks) = (self.clone(), every(period));
        async move {
            loop {
                ticks.tick().await;
                chore(gateway.clone()).await;
            }
        }
    }

    fn keep_time(&self) {
        for silence in self
            .directory()
            .endpoints
            .values()
            .flat_map(|endpoint| endpoint.with_pool(|pool, now| pool.tick(now)))
        {
            match silence {
                Silence::Began(worker) => {
                    tracing::warn!(%worker, "unhealthy: its sidecar has stopped reporting")
                }
                Silence::Lasted(worker) => self
                    .members
                    .remove(&worker, "it has been silent for a minute"),
            }
        }
        self.turn_keys();
        self.pace.adjust();
        self.metrics.upkeep();
    }
}
