//! The prices of rented workers. A *group* is a kind of worker that the scaler can start, and a
//! *launch* is one worker that it has ordered.
//!
//! The `price` of a group at a cloud is the most to pay. A launch takes that much of the budget when
//! it is ordered, and its true price once the cloud has named it. Groups are compared by what their
//! latest worker cost.
//!
//! For example, with `price = 0.50`, a budget of $1.20 and offers at $0.30, two workers are ordered
//! at once. When they turn out to cost $0.60 together, a third fits. The last $0.30 buys no fourth,
//! because that one might cost $0.50.

use std::time::Instant;

use super::{Scaler, mix::EPSILON};
use crate::protocol::ids::LaunchId;

impl Scaler {
    /// Takes in the dollars per hour that a cloud charges for a launch. The launch is given up if
    /// that has risen above its group's `price`.
    pub fn set_true_price(&mut self, id: &LaunchId, price: f64, now: Instant) {
        let Some(launch) = self.launches.get_mut(id) else {
            return;
        };
        let has_risen = price > launch.price;
        let has_changed = price != launch.price;
        launch.price = price;
        let Some(group) = launch.current_group() else {
            return;
        };
        let group = &mut self.groups[group];
        if has_changed || group.true_price.is_none() {
            group.true_price = Some(price);
        }
        let limit = group.config.price;
        if has_risen && price > limit + EPSILON && launch.is_active() {
            let why = format!("it costs ${price} an hour, above its group's price of ${limit}");
            let event = launch.drain_as_lost(why, now);
            self.handle_event(id, event, now);
        }
    }

    /// Returns the most by which a group's `price` exceeds what its worker is expected to cost. That
    /// much of the budget has to be free, or the last worker of a mix could not be ordered.
    pub(super) fn largest_price_margin(&self) -> f64 {
        let groups = self.groups.iter();
        let margins = groups.map(|group| group.config.price - group.expected_price());
        margins.fold(0.0, f64::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        config::parse,
        routing::Pool,
        scaling::{Order, ProviderCall},
    };

    fn scaler(now: Instant) -> Scaler {
        let file = "
            public_url = 'https://gateway.example'
            [[endpoints]]\nname = 'e'\nscaling = { max_price_per_hour = 1.2 }
            [[endpoints.groups]]\nname = 'g'\nprovider = 'vast'\napi_key = 'k'\ngpu = 'L4'
            image = 'i'\ncommand = ['c']\nprice = 0.5\nmax_workers = 9";
        let config = parse(file.as_bytes(), &|_, _| None).unwrap();
        let mut scaler = Scaler::new(config.endpoints[0].scaling.clone(), &[0], 1, 0, now);
        scaler.set_fixed_size(9);
        scaler
    }

    /// Makes a step, and returns the launches that it starts.
    fn starts(scaler: &mut Scaler, now: Instant) -> Vec<LaunchId> {
        let orders = scaler.step(Pool::<()>::new(Default::default()).snapshot(), now);
        let started = orders.into_iter().filter_map(|order| match order {
            Order::Call {
                call: ProviderCall::Start,
                id,
                ..
            } => Some(id),
            _ => None,
        });
        started.collect()
    }

    #[test]
    fn a_worker_is_ordered_only_while_the_budget_has_room_for_the_most_that_it_may_cost() {
        let now = Instant::now();
        let mut scaler = scaler(now);
        for expected in [2, 1, 0] {
            let started = starts(&mut scaler, now);
            assert_eq!(started.len(), expected);
            for id in &started {
                scaler.set_true_price(id, 0.3, now);
            }
        }
        assert_eq!(scaler.groups[0].expected_price(), 0.3);
    }

    #[test]
    fn a_worker_that_costs_more_than_its_groups_price_is_given_up() {
        let now = Instant::now();
        let mut scaler = scaler(now);
        let started = starts(&mut scaler, now);
        scaler.set_true_price(&started[0], 0.5, now);
        scaler.set_true_price(&started[1], 0.6, now);
        assert!(!scaler.has_failed(&started[0]) && scaler.has_failed(&started[1]));
    }
}
