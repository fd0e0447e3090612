//! Keeps a fleet running for each endpoint that needs one, while this gateway has the right to scale.
//!
//! A new leader and a changed config are both handled like a restart: a new fleet adopts what the state has on record.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::{task::JoinHandle, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{
    Fleet,
    setup::{Launcher, Plan, Providers},
};
use crate::{
    gateway::{Gateway, directory::Directory},
    scaling::STEP,
};

/// Gateways are often stopped together, and an heir that is stopping too has said so by then.
const SECOND_THOUGHTS: Duration = Duration::from_millis(2500);

pub struct Fleets {
    gateway: Arc<Gateway>,
    launcher: Launcher,
    running: BTreeMap<Arc<str>, Running>,
    /// The config and the mandate's epoch for which the fleets are right.
    made_for: Option<(Arc<Directory>, Option<i64>)>,
}

struct Running {
    fleet: Arc<Fleet>,
    /// `None` until it has been set going.
    task: Option<JoinHandle<()>>,
}

impl Fleets {
    pub async fn new(
        gateway: &Arc<Gateway>,
        providers: Providers,
        listen: SocketAddr,
    ) -> anyhow::Result<Self> {
        let launcher = Launcher::new(providers, listen);
        let mut fleets = Self {
            gateway: gateway.clone(),
            launcher,
            running: BTreeMap::new(),
            made_for: None,
        };
        fleets.align().await.map(|()| fleets)
    }

    /// Returns after `stop`, once the workers are gone if they are to go.
    pub async fn run(mut self, stop: CancellationToken) {
        loop {
            for Running { fleet, task } in self.running.values_mut() {
                task.get_or_insert_with(|| tokio::spawn(fleet.clone().run(self.gateway.clone())));
            }
            if stop.run_until_cancelled(sleep(STEP)).await.is_none() {
                break;
            }
            let aligned = self.align().await;
            self.gateway
                .troubles
                .note("take over the launched workers", aligned);
        }
        if !self.running.is_empty() && self.gateway.cluster.has_heir() {
            sleep(SECOND_THOUGHTS).await;
        }
        let has_heir = self.gateway.cluster.has_heir();
        for Running { fleet, .. } in self.running.values() {
            if has_heir || !fleet.may_act(&self.gateway) {
                &fleet.handing_over
            } else {
                &fleet.stopping
            }
            .cancel();
        }
        join_all(
            self.running
                .into_values()
                .filter_map(|running| running.task),
        )
        .await;
        let left = self.gateway.roll.lock().len();
        if left > 0 && !has_heir {
            tracing::warn!(
                "{left} launched worker(s) are left; the next gateway to start adopts them"
            );
        }
    }

    async fn align(&mut self) -> anyhow::Result<()> {
        let (gateway, directory) = (self.gateway.clone(), self.gateway.directory());
        let epoch = gateway.cluster.mandate().map(|mandate| mandate.epoch());
        if self.made_for.as_ref().is_some_and(|(old, old_epoch)| {
            Arc::ptr_eq(old, &directory) && Some(*old_epoch) == epoch
        }) {
            return Ok(());
        }
        self.made_for = None;
        let plan_of =
            |launcher: &Launcher, name: &str| launcher.plan(&gateway, &directory.config, name);
        let is_stale = |name: &Arc<str>, Running { fleet, .. }: &mut Running| {
            Some(fleet.epoch) != epoch || fleet.plan != plan_of(&self.launcher, name)
        };
        let stale: Vec<_> = self
            .running
            .extract_if(.., is_stale)
            .map(|(_, running)| running)
            .collect();
        join_all(stale.into_iter().map(|running| running.end(&gateway))).await;
        let Some(epoch) = epoch else { return Ok(()) };

        let intents = gateway.store.intents().await?;
        let grouped = directory
            .config
            .endpoints
            .iter()
            .filter(|endpoint| !endpoint.scaling.groups.is_empty());
        for name in grouped
            .map(|endpoint| &endpoint.name)
            .chain(intents.iter().map(|intent| &intent.endpoint))
        {
            if !self.running.contains_key(name) {
                let plan: Plan = plan_of(&self.launcher, name);
                let fleet =
                    Arc::new(
                        self.launcher
                            .fleet(&gateway, name.clone(), plan, epoch, &intents)?,
                    );
                self.running
                    .insert(name.clone(), Running { fleet, task: None });
            }
        }
        for (name, endpoint) in &directory.endpoints {
            endpoint.helm.lock().fleet =
                self.running.get(name).map(|running| running.fleet.clone());
        }
        self.made_for = Some((directory, epoch));
        Ok(())
    }
}

impl Running {
    async fn end(self, gateway: &Gateway) {
        self.fleet.handing_over.cancel();
        if let Some(task) = self.task {
            let _ = task.await;
        }
        let Some(endpoint) = gateway.directory().endpoints.get(&self.fleet.name).cloned() else {
            return;
        };
        endpoint.helm.lock().fleet = None;
        // Whether they are to go is now for the next fleet to say.
        endpoint
            .census()
            .workers
            .iter()
            .filter(|worker| worker.retired)
            .for_each(|worker| endpoint.retire(&worker.id, false));
    }
}
