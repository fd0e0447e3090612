//! Rents one machine for a launch (the order for one worker): takes the best offer, and the next one
//! if that has gone.
//!
//! No cloud makes an order idempotent. So one whose reply is lost is never sent again, and its
//! machine is looked for in the cloud's list instead.

use std::time::Instant;

use super::{
    CloudProvider,
    api::{CloudOffer, CreateOutcome, RentedContainer, RentedMachine, WantedMachine},
    boot,
    client::{NoReply, WITHDRAWN},
    executable,
    pacer::CallKind,
};
use crate::{
    config::Group,
    protocol::ids::LaunchId,
    provider::LaunchSpec,
    scaling::{ListedState, ProviderError},
};

/// How many offers one start tries. After that the scaler can turn to another group.
const MAX_OFFERS_TRIED: usize = 5;

/// How an order for one offer has ended, unless it has failed for good. The texts say why.
enum OrderResult {
    Rented,
    OfferGone(String),
    ReplyLost(String),
}

/// Marks a launch as in doubt when it is dropped, unless the cloud's answer has settled the order.
/// This covers a start that is cancelled halfway too.
struct DoubtGuard<'a> {
    provider: &'a CloudProvider,
    unsettled: Option<&'a LaunchId>,
}

impl Drop for DoubtGuard<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.unsettled {
            self.provider.await_machine(id, None);
        }
    }
}

impl CloudProvider {
    /// Returns the offers that a group (a kind of worker) would get, best first, or why there are
    /// none. It rents nothing.
    pub async fn offers(&self, group: &Group) -> Result<Vec<CloudOffer>, String> {
        let wanted = wanted_by(group);
        let cache = &self.session.offers;
        let retry_after = 2 * self.client.limit(CallKind::Search).gap;
        let cached = cache
            .lock()
            .ranked(&wanted, group.price, retry_after, Instant::now());
        let ranked = match cached {
            Some(ranked) => ranked,
            None => {
                let offers = self.api.search(&self.client, &wanted).await?;
                let now = Instant::now();
                let mut cache = cache.lock();
                let ranked = cache.rank(&offers, &wanted, group.price, now);
                cache.store(&wanted, offers, now);
                ranked
            }
        };
        ranked.map_err(|why| format!("{} {why}", self.api.profile().name))
    }

    pub(super) async fn rent(&self, spec: &LaunchSpec) -> Result<(), ProviderError> {
        let wanted = wanted_by(&spec.group);
        executable::check(&wanted.rental).map_err(ProviderError::Refused)?;
        let api_url = &self.client.account.api_url;
        let container = boot::container(spec, &wanted.rental, self.api, api_url)
            .map_err(ProviderError::Refused)?;

        let why = match self.order_best_offer(spec, &container).await? {
            OrderResult::Rented => return Ok(()),
            OrderResult::OfferGone(why) => {
                let why = format!("no offer that fits could be rented; for the last, {why}");
                return Err(ProviderError::Refused(why));
            }
            OrderResult::ReplyLost(why) => why,
        };
        let settled = spec.withdrawn.run_until_cancelled(self.settle(&spec.id));
        // The inventory has the answer, even if the last list has failed.
        let _ = settled.await;
        let inventory = self.session.inventory.lock();
        if inventory.machines_of(&spec.id).is_empty() {
            let why = format!("{why}, and no machine has appeared for the order");
            return Err(ProviderError::OutcomeUnknown(why));
        }
        Ok(())
    }

    async fn order_best_offer(
        &self,
        spec: &LaunchSpec,
        container: &RentedContainer,
    ) -> Result<OrderResult, ProviderError> {
        let _turn = self.session.renting.lock().await;
        let mut tried = Vec::new();
        let mut last_refusal = None;
        while tried.len() < MAX_OFFERS_TRIED && !spec.withdrawn.is_cancelled() {
            let offers = match self.offers(&spec.group).await {
                Ok(offers) => offers,
                // The cloud's reason for turning an offer down says more.
                Err(_) if last_refusal.is_some() => break,
                Err(why) => return Err(ProviderError::Refused(why)),
            };
            let Some(offer) = offers.into_iter().find(|offer| !tried.contains(offer)) else {
                break;
            };
            match self.order(&offer, spec, container).await? {
                OrderResult::OfferGone(why) => last_refusal = Some(why),
                result => return Ok(result),
            }
            tried.push(offer);
        }
        let withdrawn = || ProviderError::Refused(WITHDRAWN.into());
        last_refusal
            .map(OrderResult::OfferGone)
            .ok_or_else(withdrawn)
    }

    async fn order(
        &self,
        offer: &CloudOffer,
        spec: &LaunchSpec,
        container: &RentedContainer,
    ) -> Result<OrderResult, ProviderError> {
        let api = self.api;
        let call = api.create_call(offer, &wanted_by(&spec.group), container);
        let mut guard = DoubtGuard {
            provider: self,
            unsettled: Some(&spec.id),
        };
        let (outcome, why) = match self.client.call(&call, Some(&spec.withdrawn)).await {
            Ok(reply) => (api.read_create_reply(&reply), self.client.explain(&reply)),
            Err(NoReply::NotTaken(why)) => (CreateOutcome::Rejected, why),
            Err(NoReply::Lost(why)) => (CreateOutcome::Unknown, why),
        };
        if outcome != CreateOutcome::Unknown {
            guard.unsettled = None;
        }
        let is_used_up = !offer.is_repeatable && outcome != CreateOutcome::Rejected;
        if is_used_up || outcome == CreateOutcome::OfferGone {
            self.session.offers.lock().remove(offer);
        }

        let record_machine = |id, price: Option<f64>| {
            let machine = RentedMachine {
                id,
                state: ListedState::Running,
                price: price.or(Some(offer.price)),
                host: offer.host.clone(),
            };
            self.await_machine(&spec.id, Some(machine));
        };
        match outcome {
            CreateOutcome::Created { id, price } => {
                record_machine(id, price);
                Ok(OrderResult::Rented)
            }
            CreateOutcome::LeftBehind { id } => {
                record_machine(id, None);
                // The scaler answers this error with a stop, which removes the machine.
                Err(ProviderError::OutcomeUnknown(why))
            }
            CreateOutcome::OfferGone => Ok(OrderResult::OfferGone(why)),
            CreateOutcome::Rejected => Err(ProviderError::Refused(why)),
            CreateOutcome::Unknown => Ok(OrderResult::ReplyLost(why)),
        }
    }
}

fn wanted_by(group: &Group) -> WantedMachine {
    WantedMachine {
        rental: group.template.rental.clone().unwrap_or_default(),
        gpu_count: group.gpus_per_worker,
    }
}
