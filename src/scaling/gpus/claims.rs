//! Decides which idle workers give their GPUs to which waiting endpoint.
//!
//! A worker takes seconds to stop, and in that time its own endpoint or a third may come to want its
//! GPUs. So the waiting endpoint first *claims* the GPUs for one worker, all or none. A claim tells
//! their holders to *yield* (to stop), and keeps everybody else from taking the GPUs once they are free.
//!
//! - The endpoint that has waited longest claims first.
//! - A claim takes free GPUs first, then those of workers that are leaving anyway, and then as few
//!   idle workers as it can: spares (suspended workers) before others, and the longest idle first.
//! - A claim ends when its worker is ordered, when its endpoint no longer lacks that worker, or when
//!   a holder that has not begun to stop is needed again.
//!
//! For example, `code` needs two of GPUs 0 to 3. Idle workers of `chat` hold 0, 1 and 2+3. The claim
//! is for 2+3, which stops one worker and not two.

use std::{cmp::Reverse, sync::Arc, time::Instant};

use super::{
    ledger::{GpuClaim, GpuHolding, GpuLedger},
    report::{GpuTenure, GpuWant},
    scope::{GpuScope, MachineName},
};
use crate::protocol::ids::LaunchId;

impl GpuLedger {
    /// Drops the claims that the latest reports no longer bear out, and makes new ones.
    pub(super) fn update_claims(&mut self, now: Instant) {
        // Each claim is checked against the earlier ones that still stand.
        for claim in std::mem::take(&mut self.claims) {
            if self.is_still_wanted(&claim) && self.is_obtainable(&claim, now) {
                self.claims.push(claim);
            }
        }
        let mut waiting: Vec<_> = self
            .reports
            .iter()
            .filter_map(|(endpoint, report)| Some((report.want.waiting_since?, endpoint.clone())))
            .collect();
        waiting.sort();
        for (_, endpoint) in waiting {
            while let Some(claim) = self.next_claim(&endpoint, now) {
                self.claims.push(claim);
            }
        }
    }

    /// Returns the endpoint to which a GPU is promised.
    pub(super) fn claimant(&self, machine: &MachineName, gpu: &String) -> Option<&Arc<str>> {
        let claim = self.claims.iter().find(|claim| claim.covers(machine, gpu));
        claim.map(|claim| &claim.endpoint)
    }

    /// Lists the launches whose GPUs are promised to an endpoint, each with that endpoint.
    pub(super) fn claimed_holdings(&self) -> impl Iterator<Item = (&GpuHolding, &Arc<str>)> {
        self.claims.iter().flat_map(|claim| {
            let holdings = self.holdings_on(&claim.machine).iter();
            holdings
                .filter(|holding| holding.gpus.iter().any(|gpu| claim.gpus.contains(gpu)))
                .map(|holding| (holding, &claim.endpoint))
        })
    }

    pub(super) fn count_claims(&self, include: impl Fn(&GpuClaim) -> bool) -> u32 {
        self.claims.iter().filter(|claim| include(claim)).count() as u32
    }

    pub(super) fn tenure_of(&self, holding: &GpuHolding) -> GpuTenure {
        let report = self.reports.get(&holding.endpoint);
        let tenure = report.and_then(|report| report.tenures.get(&holding.launch));
        tenure.copied().unwrap_or(GpuTenure::Busy)
    }

    fn want_of(&self, endpoint: &str) -> Option<&GpuWant> {
        Some(&self.reports.get(endpoint)?.want)
    }

    fn is_still_wanted(&self, claim: &GpuClaim) -> bool {
        let Some(want) = self.want_of(&claim.endpoint) else {
            return false;
        };
        let fits_group = |(scope, room): &(GpuScope, u32)| {
            claim.is_for(scope)
                && self.count_claims(|other| other.is_for(scope)) < *room
                && scope.machines.iter().any(|on| on.name == claim.machine)
                && claim.gpus.len() == scope.per_worker
                && claim.gpus.iter().all(|gpu| scope.gpus.contains(gpu))
        };
        self.count_claims(|other| other.endpoint == claim.endpoint) < want.missing_workers
            && want.groups.iter().any(fits_group)
    }

    /// Tells whether each of a claim's GPUs is free, or has a holder that can give it up.
    fn is_obtainable(&self, claim: &GpuClaim, now: Instant) -> bool {
        let mut chosen = Vec::new();
        for gpu in &claim.gpus {
            if let Some(holder) = self.holder_of(&claim.machine, gpu) {
                if !self.can_give_way(holder, &chosen, now) {
                    return false;
                }
                chosen.push(holder);
            }
        }
        true
    }

    /// Returns a claim for one more worker, if the endpoint's waiting requests need one and GPUs can
    /// be had. The groups are tried in the endpoint's order.
    fn next_claim(&self, endpoint: &Arc<str>, now: Instant) -> Option<GpuClaim> {
        let want = self.want_of(endpoint)?;
        if self.count_claims(|claim| claim.endpoint == *endpoint) >= want.urgent_workers {
            return None;
        }
        want.groups.iter().find_map(|(scope, room)| {
            if self.count_claims(|claim| claim.is_for(scope)) >= *room {
                return None;
            }
            let plans = scope.machines.iter().filter_map(|on| {
                let (claim, yields) = self.plan_claim(&on.name, scope, now)?;
                Some((claim, (on.has_failed, yields)))
            });
            plans.min_by_key(|(_, cost)| *cost).map(|(claim, _)| claim)
        })
    }

    /// Chooses the GPUs for one worker on one machine. Returns them with the number of workers that
    /// have to be stopped for them.
    fn plan_claim(
        &self,
        machine: &MachineName,
        scope: &GpuScope,
        now: Instant,
    ) -> Option<(GpuClaim, usize)> {
        let claimed = self.count_claims(|claim| claim.is_for(scope) && claim.machine == *machine);
        if self.workers_on(machine, scope) + claimed as usize >= scope.per_machine {
            return None;
        }
        let is_useful =
            |gpu: &&String| scope.gpus.contains(gpu) && self.claimant(machine, gpu).is_none();
        let is_free = |gpu: &&String| self.holder_of(machine, gpu).is_none();
        let mut gpus: Vec<_> = scope
            .gpus
            .iter()
            .filter(is_useful)
            .filter(is_free)
            .collect();
        let mut chosen: Vec<&GpuHolding> = Vec::new();
        while gpus.len() < scope.per_worker {
            let lacking = scope.per_worker - gpus.len();
            let gain = |holding: &GpuHolding| holding.gpus.iter().filter(is_useful).count();
            let next = self
                .holdings_on(machine)
                .iter()
                .filter(|holding| holding.endpoint != scope.endpoint && gain(holding) > 0)
                .filter(|holding| chosen.iter().all(|other| other.launch != holding.launch))
                .filter(|holding| self.can_give_way(holding, &chosen, now))
                .min_by_key(|holding| {
                    (
                        !self.is_going(holding),
                        Reverse(gain(holding).min(lacking)),
                        holding.gpus.len(),
                        self.tenure_of(holding).yield_order(),
                    )
                })?;
            gpus.extend(next.gpus.iter().filter(is_useful));
            chosen.push(next);
        }
        // A stopped worker may free more than was lacking. The first GPUs are then left out, and so
        // may be a worker that was chosen before it.
        let gpus = gpus.split_off(gpus.len() - scope.per_worker);
        chosen.retain(|holding| !self.is_going(holding));
        chosen.retain(|holding| gpus.iter().any(|gpu| holding.gpus.contains(gpu)));
        let claim = GpuClaim {
            endpoint: scope.endpoint.clone(),
            group: scope.group.clone(),
            machine: machine.clone(),
            gpus: gpus.into_iter().cloned().collect(),
        };
        Some((claim, chosen.len()))
    }

    /// Tells whether a launch is leaving already, or another claim makes it leave.
    fn is_going(&self, holding: &GpuHolding) -> bool {
        self.tenure_of(holding) == GpuTenure::Offered
            || self
                .claimed_holdings()
                .any(|(claimed, _)| claimed.launch == holding.launch)
    }

    /// Tells whether a launch can give up its GPUs, if the `chosen` launches and those of all claims
    /// do so too.
    fn can_give_way(&self, holding: &GpuHolding, chosen: &[&GpuHolding], now: Instant) -> bool {
        match self.tenure_of(holding) {
            GpuTenure::Offered => true,
            GpuTenure::Idle { yields_at, .. } if now < yields_at => false,
            GpuTenure::Idle { is_spare: true, .. } => true,
            GpuTenure::Idle { .. } => self.is_above_minimums(holding, chosen),
            _ => false,
        }
    }

    fn is_above_minimums(&self, holding: &GpuHolding, chosen: &[&GpuHolding]) -> bool {
        let Some(report) = self.reports.get(&holding.endpoint) else {
            return false;
        };
        let claimed = self.claimed_holdings().map(|(holding, _)| holding);
        let mut yielding: Vec<&LaunchId> = claimed
            .chain(chosen.iter().copied())
            .chain([holding])
            .filter(|other| other.endpoint == holding.endpoint)
            .filter(|other| self.tenure_of(other).is_running_idle())
            .map(|other| &other.launch)
            .collect();
        yielding.sort();
        yielding.dedup();
        let group = holding.launch.group();
        let in_group = yielding.iter().filter(|id| id.group() == group).count();
        let group_surplus = report.group_surplus.get(group).copied().unwrap_or(u32::MAX);
        yielding.len() as u32 <= report.surplus && in_group as u32 <= group_surplus
    }
}
