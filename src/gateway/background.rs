//! The gateway's background tasks, which run on timers or when the config changes.
//!
//! The jobs that use the store (the database) have tasks of their own, so a store that hangs delays
//! no other job.

use std::{sync::Arc, time::Duration};

use tokio::{sync::watch, task::JoinSet, time::Instant};

use super::{
    Gateway,
    endpoints::{ConfigSnapshot, SAMPLE_INTERVAL},
    index_bounds,
    keys::SpendReader,
    ticks::every,
    workers::BareEngines,
};
use crate::routing::{SidecarSilence, TICK};

/// How often the store is asked for changed keys. This is how a revocation reaches the other
/// gateways.
const LOAD_KEYS_INTERVAL: Duration = Duration::from_secs(1);
/// How often the store is asked for changed drain marks, and given any that are unsaved.
const SYNC_DRAIN_MARKS_INTERVAL: Duration = Duration::from_secs(1);
/// How often unused drain marks are deleted. The first time is this long after the start, when the
/// workers have joined again.
const CLEAN_DRAIN_MARKS_INTERVAL: Duration = Duration::from_secs(600);
/// How often usage is saved. A gateway that is killed loses all usage since its last good save.
const SAVE_USAGE_INTERVAL: Duration = Duration::from_secs(1);
/// How often the other processes' spend is read while there are budgets. Without any it is only
/// shown, and is read every fifth time.
const SYNC_SPEND_INTERVAL: Duration = Duration::from_secs(1);
const SYNCS_PER_READ_WITHOUT_BUDGETS: u64 = 5;
const TICKS_PER_READ_OF_FALLBACK_SPEND: u64 = 10;
const DELETE_BILLING_MARKS_INTERVAL: Duration = Duration::from_secs(3600);

/// Starts the tasks. They end when the returned set is dropped.
pub fn start(gateway: &Arc<Gateway>) -> JoinSet<()> {
    let mut config = gateway.endpoints.subscribe();
    let connector = gateway.sidecars.connector.clone();
    let mut bare_engines = BareEngines::new(gateway.registry.clone(), connector);
    // The config's engines are added before the first request can arrive.
    let snapshot = config.borrow_and_update().clone();
    bare_engines.reconcile(&snapshot);

    let mut tasks = JoinSet::new();
    tasks.spawn(update_workers(gateway.clone(), config, bare_engines));
    tasks.spawn(tick_components(gateway.clone()));
    tasks.spawn(index_bounds::keep_within_bounds(gateway.clone()));
    tasks.spawn(sample_history(gateway.clone()));
    tasks.spawn(load_keys(gateway.clone()));
    tasks.spawn(maintain_drain_marks(gateway.clone()));
    tasks.spawn(save_usage(gateway.clone()));
    tasks.spawn(sync_spend(gateway.clone()));
    tasks.spawn(maintain_fallback_caps(gateway.clone()));
    tasks.spawn(delete_old_billing_marks(gateway.clone()));
    tasks
}

/// Updates the workers after each reload, and whenever discovery (the listing of Kubernetes pods)
/// finds other engines.
///
/// One task does both, so that a removed endpoint's idle workers give up their ids and their share
/// of the limit on workers before any new engine is added. Busy ones keep both while they drain.
async fn update_workers(
    gateway: Arc<Gateway>,
    mut config: watch::Receiver<Arc<ConfigSnapshot>>,
    mut bare_engines: BareEngines,
) {
    let mut snapshot = config.borrow().clone();
    loop {
        tokio::select! {
            Ok(()) = config.changed() => {
                snapshot = config.borrow_and_update().clone();
                gateway.sidecars.configs.bump_version();
                gateway.registry.apply_config(&snapshot);
            }
            () = bare_engines.discovery_changed() => {}
        }
        bare_engines.reconcile(&snapshot);
    }
}

/// Does the timed work of the pools, the open requests, the signing keys and the report throttle, and removes the
/// sidecars that have been silent for too long.
async fn tick_components(gateway: Arc<Gateway>) {
    let mut ticks = every(TICK);
    loop {
        ticks.tick().await;
        let snapshot = gateway.endpoints.snapshot();
        let removed = gateway.endpoints.removed();
        for endpoint in &removed {
            // Dropping the wakers tells the requests that they are refused.
            drop(endpoint.update_pool(|pool, _| pool.shed_hopeless_requests()));
        }
        for endpoint in snapshot.pools().chain(&removed) {
            endpoint.close_overdue_requests();
            for silence in endpoint.update_pool(|pool, now| pool.tick(now)) {
                match silence {
                    SidecarSilence::Began(worker) => {
                        tracing::warn!(%worker, "unhealthy: its sidecar has stopped reporting");
                    }
                    SidecarSilence::LastedTooLong(worker) => {
                        gateway
                            .registry
                            .remove(&worker, "it has been silent for a minute");
                    }
                }
            }
        }
        if gateway.signing_keys.refresh_trusted(&snapshot.config) {
            gateway.sidecars.configs.bump_version();
        }
        gateway.sidecars.throttle.adjust();
        let lapsed_tickets = &gateway.api_keys.lapsed_tickets;
        lapsed_tickets
            .lock()
            .forget_expired(Instant::now().into_std());
        let handover = &gateway.handover;
        let other_gateways = gateway.cluster.peer_count()
            + handover.draining_processes()
            + usize::from(handover.has_given_way());
        let mut budgets = gateway.api_keys.budgets.book();
        budgets.set_other_gateways(other_gateways as u32);
    }
}

async fn sample_history(gateway: Arc<Gateway>) {
    let mut ticks = every(SAMPLE_INTERVAL);
    loop {
        ticks.tick().await;
        for endpoint in gateway.endpoints.snapshot().pools() {
            endpoint.take_sample();
        }
        let now = Instant::now().into_std();
        gateway.early_refusals.lock().forget_idle_keys(now);
    }
}

/// Deletes expired signing keys from the store, and loads the keys that have changed there.
async fn load_keys(gateway: Arc<Gateway>) {
    let store = &gateway.store;
    let mut ticks = every(LOAD_KEYS_INTERVAL);
    loop {
        ticks.tick().await;
        let snapshot = gateway.endpoints.snapshot();
        let deleted = gateway
            .signing_keys
            .delete_expired(store, &snapshot.config)
            .await;
        gateway
            .store_errors
            .record("delete an old signing key", deleted);
        let loaded = gateway.key_loader.load_if_changed(store).await;
        gateway.store_errors.record("read the keys", loaded);
    }
}

async fn maintain_drain_marks(gateway: Arc<Gateway>) {
    let mut ticks = every(SYNC_DRAIN_MARKS_INTERVAL);
    let mut cleaned_at = Instant::now();
    loop {
        ticks.tick().await;
        // A successor has the unsaved drains, and may have undone one since.
        if gateway.handover.has_given_way() {
            continue;
        }
        gateway.sync_drain_marks().await;
        if cleaned_at.elapsed() >= CLEAN_DRAIN_MARKS_INTERVAL {
            let registry = &gateway.registry;
            let deleted = registry.delete_unused_drain_marks(&gateway.store).await;
            if deleted.is_ok() {
                cleaned_at = Instant::now();
            }
            gateway
                .store_errors
                .record("delete old drain marks", deleted);
        }
    }
}

async fn save_usage(gateway: Arc<Gateway>) {
    let mut ticks = every(SAVE_USAGE_INTERVAL);
    loop {
        ticks.tick().await;
        // A process that has handed over saves through its successor.
        if gateway.handover.has_given_way() {
            continue;
        }
        let saved = gateway.usage.save(&gateway.store).await;
        gateway.store_errors.record("save usage", saved);
    }
}

/// Tells the budgets what the other gateways, and this one's earlier runs, have spent and hold.
async fn sync_spend(gateway: Arc<Gateway>) {
    let budgets = &gateway.api_keys.budgets;
    let mut reader = SpendReader::new(gateway.usage.process_id);
    let mut ticks = every(SYNC_SPEND_INTERVAL);
    for round in 0.. {
        ticks.tick().await;
        if round % SYNCS_PER_READ_WITHOUT_BUDGETS != 0 && !budgets.book().has_budgets() {
            continue;
        }
        budgets.book().begin_sync();
        let is_saved =
            !gateway.handover.has_given_way() && gateway.usage.save(&gateway.store).await.is_ok();
        let updated = reader.update(budgets, &gateway.store, is_saved).await;
        gateway.store_errors.record("read the spend", updated);
    }
}

/// Replaces the reservations of finished requests to hosted fallbacks with their real cost, and reads
/// the day's totals for the status.
async fn maintain_fallback_caps(gateway: Arc<Gateway>) {
    let caps = &gateway.dispatcher.caps;
    let mut ticks = every(TICK);
    for round in 0u64.. {
        ticks.tick().await;
        let mut result = caps.save_corrections().await;
        if round % TICKS_PER_READ_OF_FALLBACK_SPEND == 0 {
            result = result.and(caps.read_totals().await);
            gateway
                .store_errors
                .record("count a fallback's spend", result);
        } else if let Err(error) = result {
            tracing::warn!("a fallback's cap counts more than was spent: {error:#}");
        }
    }
}

async fn delete_old_billing_marks(gateway: Arc<Gateway>) {
    loop {
        tokio::time::sleep(DELETE_BILLING_MARKS_INTERVAL).await;
        // A failure shows in the other uses of the store, and the next run makes up for it.
        let _ = gateway.store.delete_old_billing_marks().await;
    }
}
