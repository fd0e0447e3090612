//! Starts and stops workers as the scalers order, while this gateway has the right to.
//!
//! A scaler decides how many workers one endpoint needs of each group, or kind of worker. Each
//! endpoint with groups or launched workers has a [`Controller`], which runs its scaler. Of several
//! gateways that share a store (the database), only the leader has controllers.
//!
//! At a restart or a change of leader, the old controller ends and leaves its workers running, and a
//! new one adopts them from the store's records. At a reload, the new controller goes on with the
//! old one's scaler and provider calls.

mod cloud_keys;
mod controller;
mod plan;
mod redactor;
mod root_cause;
mod stored_definition;
mod version_book;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{sync::watch, task::JoinHandle, time::sleep};
use tokio_util::sync::CancellationToken;

use self::{
    controller::{Controller, Stored},
    plan::ControllerPlan,
    version_book::VersionBook,
};
pub use self::{
    controller::{ControllerContext, ProviderFactory},
    plan::GatewayAddress,
};
use super::{cluster::Leadership, endpoints::ConfigSnapshot, store_errors::StoreErrors};
use crate::scaling::{GpuLedger, STEP_INTERVAL};

/// How long a stopping leader waits before it leaves its workers to a standby, which is another
/// gateway that can take them over. Gateways are often stopped together, and this gives a standby
/// that is stopping too the time to say so.
const STANDBY_CONFIRMATION: Duration = Duration::from_millis(2500);

/// Keeps the right controllers running.
pub struct Autoscaler {
    context: Arc<ControllerContext>,
    address: GatewayAddress,
    store_errors: Arc<StoreErrors>,
    gpus: Arc<Mutex<GpuLedger>>,
    config: watch::Receiver<Arc<ConfigSnapshot>>,
    leadership: watch::Receiver<Option<Leadership>>,
    /// The controllers by their endpoint's name.
    controllers: BTreeMap<Arc<str>, RunningController>,
    /// What the controllers were last made to match, or `None` if that failed or this gateway does
    /// not lead.
    reconciled: Option<Reconciled>,
    /// The launched workers that a shutdown had to stop, and could not.
    unstopped: Vec<String>,
}

struct RunningController {
    controller: Arc<Controller>,
    /// The controller's task, once it has been spawned.
    task: Option<JoinHandle<()>>,
}

struct Reconciled {
    snapshot: Arc<ConfigSnapshot>,
    /// The number of this gateway's term as leader, or `None` if the store is not shared.
    epoch: Option<i64>,
}

impl Autoscaler {
    /// Makes the controllers that are needed now. They do nothing until [`Self::run`].
    pub async fn new(
        context: ControllerContext,
        address: GatewayAddress,
        store_errors: Arc<StoreErrors>,
    ) -> anyhow::Result<Self> {
        let mut autoscaler = Self {
            config: context.endpoints.subscribe(),
            leadership: context.cluster.subscribe(),
            context: Arc::new(context),
            address,
            store_errors,
            gpus: Arc::default(),
            controllers: BTreeMap::new(),
            reconciled: None,
            unstopped: Vec::new(),
        };
        autoscaler.reconcile().await?;
        Ok(autoscaler)
    }

    /// Follows the config and the leadership until `stop`, and then ends the controllers.
    ///
    /// The launched workers are left running if there is a standby or this gateway no longer leads.
    /// Otherwise this waits for them to be stopped, unless `stop_on_exit` is off.
    ///
    /// `pause` ends the controllers at any point and leaves the workers running, for a successor. If
    /// that fails, this may be called again.
    pub async fn run(&mut self, stop: &CancellationToken, pause: &CancellationToken) {
        self.follow_until(stop, pause).await;
        pause.run_until_cancelled(self.shut_down()).await;
        if pause.is_cancelled() {
            self.reconciled = None;
            self.end_controllers(|_| true).await;
        }
    }

    /// Fails if the shutdown has left workers that it had to stop, since those still cost money.
    pub fn ensure_workers_stopped(&self) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.unstopped.is_empty(),
            "these launched workers could not be stopped, and may still be running: {}. Stop them \
             at their provider, or start the gateway again, which adopts them",
            self.unstopped.join(", ")
        );
        Ok(())
    }

    async fn follow_until(&mut self, stop: &CancellationToken, pause: &CancellationToken) {
        // After a pause there are no controllers, and a shutdown needs them too.
        let mut has_failed = self.reconcile().await.is_err();
        loop {
            for running in self.controllers.values_mut() {
                running
                    .task
                    .get_or_insert_with(|| tokio::spawn(running.controller.clone().run()));
            }
            tokio::select! {
                biased;
                () = stop.cancelled() => return,
                () = pause.cancelled() => return,
                Ok(()) = self.config.changed() => {}
                Ok(()) = self.leadership.changed() => {}
                () = sleep(STEP_INTERVAL), if has_failed => {}
            }
            let result = self.reconcile().await;
            has_failed = result.is_err();
            self.store_errors
                .record("take over the launched workers", result);
        }
    }

    async fn shut_down(&mut self) {
        let cluster = &self.context.cluster;
        if !self.controllers.is_empty() && cluster.has_standby() {
            sleep(STANDBY_CONFIRMATION).await;
        }
        let has_standby = cluster.has_standby();
        for RunningController { controller, .. } in self.controllers.values() {
            if has_standby || !controller.is_leading() {
                controller.hand_over();
            } else {
                controller.shut_down();
            }
        }
        for running in self.controllers.values_mut() {
            // The task stays in place until it has ended, in case a pause cuts this wait short.
            if let Some(task) = &mut running.task {
                let _ = task.await;
            }
            running.task = None;
        }

        self.unstopped.clear();
        for RunningController { controller, .. } in self.controllers.values() {
            if !has_standby && controller.is_leading() && controller.plan.settings.stop_on_exit {
                let scaler = controller.scaler.lock();
                let ids = scaler.launch_providers().map(|(id, _)| id.to_string());
                self.unstopped.extend(ids);
            }
        }
        let left = self.context.launch_tokens.len();
        if left > 0 && !has_standby {
            tracing::warn!(
                "{left} launched worker(s) are left; the next gateway to start adopts them"
            );
        }
    }

    /// Ends the controllers that no longer fit the leadership or have nothing to do, replaces those
    /// whose plan has changed, and makes the missing ones.
    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let snapshot = self.config.borrow_and_update().clone();
        let leadership = *self.leadership.borrow_and_update();
        let Some(epoch) = leadership.map(Leadership::epoch) else {
            self.reconciled = None;
            self.end_controllers(|_| true).await;
            return Ok(());
        };
        if let Some(reconciled) = &self.reconciled
            && Arc::ptr_eq(&reconciled.snapshot, &snapshot)
            && reconciled.epoch == epoch
        {
            return Ok(());
        }
        self.reconciled = None;

        let address = self.address.clone();
        let plan_for =
            |endpoint: &str| ControllerPlan::new(&snapshot.config, endpoint, &address, epoch);
        self.end_controllers(|controller| {
            let plan = plan_for(&controller.plan.endpoint);
            let has_no_work = plan.groups.is_empty() && controller.scaler.lock().is_empty();
            controller.plan.epoch != epoch || has_no_work
        })
        .await;

        let store = &self.context.store;
        let records = store.launches().await?;
        let ordered_at = store.launch_times().await?;
        let mut books = BTreeMap::<String, VersionBook>::from_iter(store.versions().await?);
        let endpoints = snapshot.config.endpoints.iter();
        let with_groups = endpoints.filter(|endpoint| !endpoint.scaling.groups.is_empty());
        let mut names: BTreeSet<_> = with_groups.map(|endpoint| endpoint.name.clone()).collect();
        for name in books.keys().filter(|name| !names.contains(name.as_str())) {
            store.remove_versions(name, epoch).await?;
        }
        // An endpoint that has launch records but no groups gets a controller too, to stop them.
        names.extend(records.iter().map(|record| record.endpoint.clone()));
        names.extend(self.controllers.keys().cloned());

        for name in names {
            let plan = plan_for(&name);
            let launches: Vec<_> = records
                .iter()
                .filter(|record| record.endpoint == name)
                .collect();
            let controller = match self.controllers.get_mut(&name) {
                Some(running) if running.controller.plan == plan => continue,
                Some(running) => {
                    running.pause().await;
                    running.controller.reloaded(plan, &launches)?
                }
                None => {
                    let stored = Stored {
                        launches,
                        ordered_at: &ordered_at,
                        book: books.remove(&*name).unwrap_or_default(),
                    };
                    Controller::new(self.context.clone(), self.gpus.clone(), plan, stored)?
                }
            };
            let running = RunningController {
                controller: Arc::new(controller),
                task: None,
            };
            self.controllers.insert(name, running);
        }
        for (name, endpoint) in &snapshot.endpoints {
            let scaler = self
                .controllers
                .get(name)
                .map(|running| running.controller.scaler.clone());
            endpoint.scaling.set_local_scaler(scaler);
        }
        self.reconciled = Some(Reconciled { snapshot, epoch });
        Ok(())
    }

    /// Ends the chosen controllers, and leaves their workers running.
    async fn end_controllers(&mut self, is_chosen: impl Fn(&Controller) -> bool) {
        let chosen: Vec<_> = self
            .controllers
            .extract_if(.., |_, running| is_chosen(&running.controller))
            .map(|(_, running)| running)
            .collect();
        join_all(chosen.into_iter().map(RunningController::end)).await;
    }
}

impl RunningController {
    /// Stops the controller's task, and leaves its provider calls running.
    async fn pause(&mut self) {
        if let Some(task) = self.task.take() {
            task.abort();
            let _ = task.await;
        }
    }

    async fn end(self) {
        self.controller.hand_over();
        if let Some(task) = self.task {
            let _ = task.await;
        }
        let Some(endpoint) = self.controller.endpoint() else {
            return;
        };
        endpoint.scaling.set_local_scaler(None);
        endpoint.update_pool(|pool, _| pool.set_comparisons(Vec::new()));
        // The next controller decides anew which workers to retire, that is, to drain and stop.
        for worker in endpoint.pool_snapshot().workers {
            if worker.retired {
                endpoint.set_retired(&worker.id, false);
            }
        }
    }
}
