//! Passes on what a rented worker really costs.
//!
//! A launch (one ordered worker) is recorded at its group's `price`, the most that it may cost. Once
//! its cloud has named the true price, that goes to the store (the database), from which other and
//! later gateways read it, to the worker in the pool, and to the scaler's budget.

use std::time::Instant;

use super::Controller;
use crate::{protocol::ids::LaunchId, provider::Provider};

impl Controller {
    /// Records the price of each of a provider's launches, where that has changed.
    pub(super) async fn record_true_prices(&self, provider_index: usize) {
        let provider = &*self.providers[provider_index].provider;
        let launches: Vec<_> = {
            let scaler = self.scaler.lock();
            let of_provider = scaler
                .launch_providers()
                .filter(|(_, index)| *index == provider_index);
            of_provider.map(|(id, _)| id.clone()).collect()
        };
        for id in launches {
            self.record_true_price(provider, &id).await;
        }
    }

    pub(super) async fn record_true_price(&self, provider: &dyn Provider, id: &LaunchId) {
        let Some(price) = provider.true_price(id) else {
            return;
        };
        if self.scaler.lock().price_of(id) != Some(price) {
            let store = &self.context.store;
            // The scaler keeps the old price after an error, so the next list tries again.
            if let Err(error) = store.set_launch_price(id, price, self.plan.epoch).await {
                tracing::warn!("cannot record the price of {id} in the state: {error:#}");
                return;
            }
            self.context.launch_tokens.set_price(id, price);
        }
        self.scaler.lock().set_true_price(id, price, Instant::now());
    }
}
