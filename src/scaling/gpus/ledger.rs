//! The record of which launch (one ordered worker) holds which GPUs on which machine, and the choice
//! of a place for a new worker of a group (a kind of worker).
//!
//! GPUs go by their names in the config, so an index and a UUID count as two.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    report::GpuReport,
    scope::{GpuScope, MachineName, MachineOption},
};
use crate::{config::SshHost, protocol::ids::LaunchId};

/// The GPUs that are in use or promised, for all endpoints.
#[derive(Debug, Default)]
pub struct GpuLedger {
    /// The launches on each machine. Those on the gateway's own are listed only if they have GPUs.
    pub(super) machines: BTreeMap<MachineName, Vec<GpuHolding>>,
    /// Each endpoint's latest report.
    pub(super) reports: BTreeMap<Arc<str>, GpuReport>,
    pub(super) claims: Vec<GpuClaim>,
}

/// One launch's place on a machine.
#[derive(Debug)]
pub struct GpuHolding {
    pub launch: LaunchId,
    pub endpoint: Arc<str>,
    pub gpus: Vec<String>,
}

/// The GPUs that are promised to an endpoint for one more worker.
#[derive(Debug)]
pub struct GpuClaim {
    pub endpoint: Arc<str>,
    pub group: Arc<str>,
    pub machine: MachineName,
    pub gpus: Vec<String>,
}

impl GpuClaim {
    pub fn covers(&self, machine: &MachineName, gpu: &String) -> bool {
        self.machine == *machine && self.gpus.contains(gpu)
    }

    pub fn is_for(&self, scope: &GpuScope) -> bool {
        self.endpoint == scope.endpoint && self.group == scope.group
    }
}

impl GpuLedger {
    /// Records a launch that runs on `host`, or with `None` on the gateway's machine.
    pub fn adopt(
        &mut self,
        launch: &LaunchId,
        endpoint: &Arc<str>,
        host: Option<&SshHost>,
        gpus: &[String],
    ) {
        if host.is_some() || !gpus.is_empty() {
            self.hold(host.map(SshHost::machine), launch, endpoint, gpus.into());
        }
    }

    /// Returns the GPUs of one launch.
    pub fn held_by(&self, launch: &LaunchId) -> Vec<String> {
        let mut holdings = self.machines.values().flatten();
        let holding = holdings.find(|holding| holding.launch == *launch);
        holding.map_or(Vec::new(), |holding| holding.gpus.clone())
    }

    /// Frees the GPUs of one launch.
    pub fn free(&mut self, launch: &LaunchId) {
        self.keep_holdings(|holding| holding.launch != *launch);
    }

    /// Frees the GPUs of all launches of an endpoint, when its scaler is set up anew. The caller
    /// then passes each of the endpoint's recorded launches to [`Self::adopt`].
    pub fn free_endpoint(&mut self, endpoint: &str) {
        self.keep_holdings(|holding| *holding.endpoint != *endpoint);
    }

    /// Forgets what an endpoint offers and wants, when its scaler ends. Its launches keep their GPUs.
    pub fn withdraw(&mut self, endpoint: &str) {
        self.reports.remove(endpoint);
        self.claims.retain(|claim| *claim.endpoint != *endpoint);
    }

    /// Returns how many more workers of a group fit on the GPUs that are open to it.
    pub(super) fn room(&self, scope: &GpuScope) -> u32 {
        let machines = scope.machines.iter();
        let workers: usize = machines.map(|on| self.room_on(&on.name, scope)).sum();
        workers.try_into().unwrap_or(u32::MAX)
    }

    /// Tells whether another endpoint is replacing or stopping a worker on a group's GPUs.
    pub(super) fn may_get_room(&self, scope: &GpuScope) -> bool {
        self.holders(scope).any(|(_, holding)| {
            let report = self.reports.get(&holding.endpoint);
            holding.endpoint != scope.endpoint && report.is_some_and(|report| report.will_free)
        })
    }

    /// Gives a new launch its GPUs, and returns the index of the provider that is to start it, or
    /// `None` if there is no room.
    ///
    /// GPUs that were freed for the endpoint are used first. Otherwise the group's workers are
    /// spread over the machines.
    pub(super) fn place(&mut self, scope: &GpuScope, launch: &LaunchId) -> Option<usize> {
        let is_claimed =
            |machine: &MachineName, gpu: &String| self.claimant(machine, gpu).is_some();
        let machine = scope
            .machines
            .iter()
            .filter(|on| self.room_on(&on.name, scope) > 0)
            .min_by_key(|on| {
                let mut open = self.open_gpus(&on.name, scope);
                let has_claim = open.any(|gpu| is_claimed(&on.name, gpu));
                (!has_claim, on.has_failed, self.workers_on(&on.name, scope))
            })?;
        let mut gpus: Vec<_> = self.open_gpus(&machine.name, scope).cloned().collect();
        gpus.sort_by_key(|gpu| !is_claimed(&machine.name, gpu));
        gpus.truncate(scope.per_worker);
        gpus.sort_by_key(|gpu| scope.gpus.iter().position(|listed| listed == gpu));

        self.claims
            .retain(|claim| !gpus.iter().any(|gpu| claim.covers(&machine.name, gpu)));
        self.hold(machine.name.clone(), launch, &scope.endpoint, gpus);
        Some(machine.provider_index)
    }

    /// Lists the launches that hold any of a group's GPUs, each with its machine.
    pub(super) fn holders<'a>(
        &'a self,
        scope: &'a GpuScope,
    ) -> impl Iterator<Item = (&'a MachineName, &'a GpuHolding)> {
        let on_machine = |on: &'a MachineOption| {
            let holdings = self.holdings_on(&on.name).iter();
            holdings.map(move |holding| (&on.name, holding))
        };
        let holdings = scope.machines.iter().flat_map(on_machine);
        holdings.filter(|(_, holding)| holding.gpus.iter().any(|gpu| scope.gpus.contains(gpu)))
    }

    pub(super) fn holdings_on(&self, machine: &MachineName) -> &[GpuHolding] {
        self.machines.get(machine).map_or(&[], Vec::as_slice)
    }

    pub(super) fn holder_of(&self, machine: &MachineName, gpu: &String) -> Option<&GpuHolding> {
        let mut holdings = self.holdings_on(machine).iter();
        holdings.find(|holding| holding.gpus.contains(gpu))
    }

    /// Counts a group's workers on one machine.
    pub(super) fn workers_on(&self, machine: &MachineName, scope: &GpuScope) -> usize {
        let is_of_group = |holding: &&GpuHolding| {
            holding.endpoint == scope.endpoint && *holding.launch.group() == *scope.group
        };
        self.holdings_on(machine).iter().filter(is_of_group).count()
    }

    fn room_on(&self, machine: &MachineName, scope: &GpuScope) -> usize {
        let workers = self.workers_on(machine, scope);
        let by_count = scope.per_machine.saturating_sub(workers);
        let open_gpus = self.open_gpus(machine, scope).count();
        let by_gpus = open_gpus.checked_div(scope.per_worker);
        by_gpus.map_or(by_count, |by_gpus| by_gpus.min(by_count))
    }

    /// Lists a group's GPUs on one machine that are free, and not promised to another endpoint.
    fn open_gpus<'a>(
        &'a self,
        machine: &'a MachineName,
        scope: &'a GpuScope,
    ) -> impl Iterator<Item = &'a String> {
        scope.gpus.iter().filter(move |gpu| {
            let claimant = self.claimant(machine, gpu);
            self.holder_of(machine, gpu).is_none()
                && claimant.is_none_or(|endpoint| *endpoint == scope.endpoint)
        })
    }

    fn hold(
        &mut self,
        machine: MachineName,
        launch: &LaunchId,
        endpoint: &Arc<str>,
        gpus: Vec<String>,
    ) {
        self.machines.entry(machine).or_default().push(GpuHolding {
            launch: launch.clone(),
            endpoint: endpoint.clone(),
            gpus,
        });
    }

    fn keep_holdings(&mut self, keep: impl Fn(&GpuHolding) -> bool) {
        self.machines.retain(|_, holdings| {
            holdings.retain(&keep);
            !holdings.is_empty()
        });
    }
}
