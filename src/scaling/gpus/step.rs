//! A scaler's step for an endpoint whose groups (kinds of worker) have GPUs or hosts to hand out.
//!
//! A *launch* is one worker that the scaler has ordered. A worker *yields* by stopping, so that
//! another endpoint can have its GPUs.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{ledger::GpuLedger, scope::GpuScope, status::GpuView};
use crate::scaling::{
    Order, PoolSnapshot, Scaler,
    group::GpuRoom,
    launch::{DrainReason, Launch, LaunchPhase, StartKind},
};

/// Requests count as waiting for this long after the last was seen. That spans the gaps between the
/// other gateways' heartbeats, and between requests that are refused at once.
const WAITING_MEMORY: Duration = Duration::from_secs(2);

/// What a scaler remembers for the sharing of GPUs.
#[derive(Debug, Default)]
pub struct GpuSharing {
    /// Since when the endpoint has had requests that found no slot, without a break.
    pub(super) waiting_since: Option<Instant>,
    last_waited_at: Option<Instant>,
    /// The count of requests that had gone to a fallback at the last step.
    spills: u64,
    pub view: GpuView,
}

impl Scaler {
    /// Like [`Self::step`], but starts workers only where `ledger` has room, and records them there.
    /// It also stops the idle workers whose GPUs another endpoint is waiting for.
    pub fn step_with_gpus(
        &mut self,
        snapshot: PoolSnapshot,
        ledger: &mut GpuLedger,
        endpoint: &Arc<str>,
        now: Instant,
    ) -> Vec<Order> {
        for order in &self.orders {
            if let Order::Forget(id) = order {
                ledger.free(id);
            }
        }
        let scopes = self.gpu_scopes(endpoint, now);
        for (group, scope) in self.groups.iter_mut().zip(&scopes) {
            group.gpu_room = scope.as_ref().map_or(GpuRoom::UNLIMITED, |scope| GpuRoom {
                workers: ledger.room(scope),
                // If no host can be used, giving up a worker would make no room for another.
                may_grow: scope.machines.is_empty() || ledger.may_get_room(scope),
            });
        }
        self.observe_waiting(&snapshot, now);
        self.decide(snapshot, now);

        // A group may have gone back to its previous definition in this step.
        let scopes = self.gpu_scopes(endpoint, now);
        self.place_new_launches(&scopes, ledger, now);
        self.observe_idle_workers(now);
        self.report_to(ledger, &scopes, endpoint, now);
        if self.yield_claimed_workers(ledger, endpoint, now) {
            self.report_to(ledger, &scopes, endpoint, now);
        }
        self.sharing.view = ledger.view_for(endpoint, &scopes, now);
        self.take_orders(now)
    }

    fn gpu_scopes(&self, endpoint: &Arc<str>, now: Instant) -> Vec<Option<GpuScope>> {
        (0..self.groups.len())
            .map(|group| self.gpu_scope(group, endpoint, now))
            .collect()
    }

    fn report_to(
        &self,
        ledger: &mut GpuLedger,
        scopes: &[Option<GpuScope>],
        endpoint: &Arc<str>,
        now: Instant,
    ) {
        let report = self.gpu_report(scopes, now);
        ledger.reports.insert(endpoint.clone(), report);
        ledger.update_claims(now);
    }

    /// Notes whether requests are finding no slot. It must run before the step takes in `snapshot`.
    fn observe_waiting(&mut self, snapshot: &PoolSnapshot, now: Instant) {
        let traffic = &snapshot.traffic;
        let mut workers = snapshot.workers.iter();
        let has_worker = workers.any(|worker| worker.condition.is_ready() && !worker.retired);
        let was_refused = traffic.requests != self.request_count && !has_worker;
        let was_spilled = traffic.spills.requests > self.sharing.spills;
        let needs_larger_worker = !snapshot.asked_contexts.is_empty();

        let sharing = &mut self.sharing;
        sharing.spills = traffic.spills.requests;
        if snapshot.waiting > 0 || was_refused || was_spilled || needs_larger_worker {
            sharing.last_waited_at = Some(now);
        }
        let is_waiting = sharing
            .last_waited_at
            .is_some_and(|at| now - at < WAITING_MEMORY);
        sharing.waiting_since = is_waiting.then_some(sharing.waiting_since.unwrap_or(now));
    }

    fn observe_idle_workers(&mut self, now: Instant) {
        for launch in self.launches.values_mut() {
            let is_busy = matches!(launch.phase, LaunchPhase::Starting(_))
                || launch.worker.as_ref().is_some_and(|worker| worker.open > 0);
            launch.idle_since = (!is_busy).then_some(launch.idle_since.unwrap_or(now));
        }
    }

    /// Gives each launch that this step has ordered its machine and its GPUs. If two groups have
    /// counted on the same GPUs, the later launch is dropped before anything is done for it.
    fn place_new_launches(
        &mut self,
        scopes: &[Option<GpuScope>],
        ledger: &mut GpuLedger,
        now: Instant,
    ) {
        self.launches.retain(|id, launch| {
            let is_new =
                launch.phase == LaunchPhase::Starting(StartKind::New) && launch.ordered_at == now;
            let Some(group) = launch.group.filter(|_| is_new) else {
                return true;
            };
            let Some(scope) = &scopes[group] else {
                return true;
            };
            let Some(provider_index) = ledger.place(scope, id) else {
                self.groups[group].launched -= 1;
                return false;
            };
            launch.provider_index = provider_index;
            launch.gpus = Some(ledger.held_by(id));
            true
        });
    }

    /// Releases the workers whose GPUs are claimed, and returns whether there were any.
    fn yield_claimed_workers(&mut self, ledger: &GpuLedger, endpoint: &str, now: Instant) -> bool {
        let mut has_yielded = false;
        for (holding, claimant) in ledger.claimed_holdings() {
            let launch = self.launches.get_mut(&holding.launch);
            let Some(launch) = launch.filter(|_| *holding.endpoint == *endpoint) else {
                continue;
            };
            if !matches!(launch.phase, LaunchPhase::Serving | LaunchPhase::Spare) {
                continue;
            }
            launch.is_yielding = true;
            let why = format!("it is idle, and {claimant} has requests waiting for its GPUs");
            self.release(&holding.launch, DrainReason::Unwanted, &why, now);
            has_yielded = true;
        }
        // Otherwise the endpoint would start a worker as soon as any GPUs are free, for no request.
        let yield_after = self.settings.yield_after.unwrap_or_default();
        if has_yielded
            && self.count(Launch::is_active) == 0
            && self.has_been_idle_for(yield_after, now)
        {
            self.last_active_at = None;
        }
        has_yielded
    }
}
