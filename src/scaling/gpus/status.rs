//! Tells operators who holds the GPUs that an endpoint's groups list, and until when, and tells clients
//! when a worker may come. A worker *yields* by stopping so that another endpoint can have its GPUs.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    ledger::{GpuHolding, GpuLedger},
    report::GpuTenure,
    scope::{GpuScope, MachineName},
};
use crate::protocol::{ids::LaunchId, scaling::GpuHolderStatus};

/// The most holders in one endpoint's status, which the leading gateway publishes every second.
const MAX_HOLDERS_SHOWN: usize = 256;

/// What one endpoint saw in the ledger at its last step.
#[derive(Debug, Default)]
pub struct GpuView {
    /// Each holder, with the time from which its GPUs can be had if no more requests come.
    holders: Vec<(GpuHolderStatus, Option<Instant>)>,
    advice: Option<String>,
    /// When another endpoint's worker should yield to this one, if this one lacks GPUs.
    expected_at: Option<Instant>,
}

impl GpuView {
    pub fn holders(&self, now: Instant) -> Vec<GpuHolderStatus> {
        let holders = self.holders.iter();
        let with_time = holders.map(|(holder, free_at)| GpuHolderStatus {
            seconds_left: free_at.map(|at| at.saturating_duration_since(now).as_secs_f64()),
            ..holder.clone()
        });
        with_time.collect()
    }

    pub fn advice(&self) -> Option<String> {
        self.advice.clone()
    }

    /// Returns how soon another endpoint should give up GPUs that this one lacks.
    pub fn gpus_expected_in(&self, now: Instant) -> Option<Duration> {
        Some(self.expected_at?.saturating_duration_since(now))
    }
}

impl GpuLedger {
    /// Returns an endpoint's view. `scopes` says where its groups' workers may go.
    pub(super) fn view_for(
        &self,
        endpoint: &Arc<str>,
        scopes: &[Option<GpuScope>],
        now: Instant,
    ) -> GpuView {
        // The endpoint's own launches are shown even on a host that cannot be used.
        let all = self
            .machines
            .iter()
            .flat_map(|(machine, holdings)| holdings.iter().map(move |holding| (machine, holding)));
        let own = all.filter(|(_, held)| held.endpoint == *endpoint && !held.gpus.is_empty());
        let listed = scopes
            .iter()
            .flatten()
            .flat_map(|scope| self.holders(scope));
        let in_order: BTreeMap<_, _> = own
            .chain(listed)
            .map(|(machine, holding)| ((machine, &holding.gpus, &holding.launch), holding))
            .collect();
        let claimants = self
            .claimed_holdings()
            .map(|(holding, claimant)| (&holding.launch, claimant))
            .collect();
        let holders = in_order.into_iter().take(MAX_HOLDERS_SHOWN);

        let wanted = self.reports.get(endpoint).map(|report| &report.want.groups);
        let in_the_way: Vec<_> = wanted
            .into_iter()
            .flatten()
            .flat_map(|(scope, _)| self.holders(scope))
            .map(|(_, holding)| holding)
            .filter(|holding| holding.endpoint != *endpoint)
            .collect();
        let has_claim = self.count_claims(|claim| claim.endpoint == *endpoint) > 0;
        let yield_times = in_the_way
            .iter()
            .filter_map(|holding| self.tenure_of(holding).yield_order())
            .map(|(_, yields_at)| yields_at);
        // A worker that could have yielded by now, and is not claimed, does not free enough.
        let next_yield_at = yield_times.filter(|at| *at > now).min();
        GpuView {
            holders: holders
                .map(|((machine, ..), holding)| self.describe(machine, holding, &claimants))
                .collect(),
            advice: self.advise(&in_the_way).filter(|_| !has_claim),
            expected_at: if has_claim { Some(now) } else { next_yield_at },
        }
    }

    fn describe(
        &self,
        machine: &MachineName,
        holding: &GpuHolding,
        claimants: &BTreeMap<&LaunchId, &Arc<str>>,
    ) -> (GpuHolderStatus, Option<Instant>) {
        let claimant = claimants.get(&holding.launch);
        let (until, free_at) = match self.tenure_of(holding) {
            GpuTenure::Busy => ("it has been idle for yield_after", None),
            GpuTenure::Minimum => ("min_workers no longer keeps it", None),
            GpuTenure::Idle { yields_at, .. } => {
                ("it yields to a waiting endpoint", Some(yields_at))
            }
            GpuTenure::NeverYields { released_at: None } => ("its scaler releases it", None),
            GpuTenure::NeverYields { released_at } => ("idle_after releases it", released_at),
            GpuTenure::Offered | GpuTenure::Leaving => ("it has stopped", None),
            GpuTenure::StopFailed => ("its provider can stop it", None),
        };
        let status = GpuHolderStatus {
            host: machine.as_deref().map(String::from),
            gpus: holding.gpus.clone(),
            endpoint: holding.endpoint.to_string(),
            launch: holding.launch.clone(),
            until: until.into(),
            seconds_left: None,
            promised_to: claimant.map(|endpoint| endpoint.to_string()),
        };
        (status, free_at)
    }

    /// Suggests `yield_after` for the endpoints that are in another's way and lack it.
    fn advise(&self, in_the_way: &[&GpuHolding]) -> Option<String> {
        let never_yields = |holding: &&&GpuHolding| {
            matches!(self.tenure_of(holding), GpuTenure::NeverYields { .. })
        };
        let holders = in_the_way.iter().filter(never_yields);
        let names: BTreeSet<_> = holders.map(|holding| &*holding.endpoint).collect();
        let names = Vec::from_iter(names).join(" and ");
        (!names.is_empty()).then(|| {
            format!(
                "This endpoint waits for GPUs held by {names}. To have idle workers give them up, set \
                 yield_after = \"30s\" under [endpoints.scaling] of {names}."
            )
        })
    }
}
