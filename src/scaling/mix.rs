//! The cheapest mix of workers that covers a need.

use std::cmp::Ordering;

/// Sums of prices and capacities that differ by less than this are equal.
pub const EPSILON: f64 = 1e-6;
/// The best mix is nearly all of the best group and a small remainder, so only so many counts of each are tried.
const COUNTS_TRIED: usize = 12;
const MAX_MIXES: u32 = 2000;

#[derive(Debug, Clone, Copy)]
pub struct Offer {
    pub price: f64,
    pub capacity: f64,
    pub most: u32,
}

#[derive(Debug, Clone, Copy)]
pub struct Goal {
    pub capacity: f64,
    pub workers: u32,
    pub max_workers: u32,
    pub budget: f64,
}

impl Goal {
    pub fn is_met(&self) -> bool {
        self.workers == 0 && self.capacity <= EPSILON
    }

    pub fn less(self, offer: &Offer, count: u32) -> Self {
        Self {
            capacity: self.capacity - offer.capacity * f64::from(count),
            workers: self.workers.saturating_sub(count),
            max_workers: self.max_workers.saturating_sub(count),
            budget: self.budget - offer.price * f64::from(count),
        }
    }

    pub fn affords(&self, price: f64) -> u32 {
        if price > 0.0 {
            (((self.budget + EPSILON) / price) as u32).min(self.max_workers)
        } else {
            self.max_workers
        }
    }
}

/// How many of each. If the goal is out of reach, as much of it as can be had. Between equals, the first offer wins.
pub fn cheapest(offers: &[Offer], goal: Goal) -> Vec<u32> {
    let mut search = Search {
        offers,
        counts: vec![0; offers.len()],
        best: None,
        tries: 0,
    };
    // The best per token leads, unless the number of workers or the floor on it is what binds.
    let orders: [fn(&Offer) -> f64; 3] = [|o| o.price / o.capacity, |o| -o.capacity, |o| o.price];
    for key in orders {
        let mut order: Vec<_> = (0..offers.len())
            .filter(|&index| offers[index].most > 0)
            .collect();
        order.sort_by(|&a, &b| key(&offers[a]).total_cmp(&key(&offers[b])));
        search.tries = 0;
        search.fill(&order, goal, 0.0);
    }
    search.best.map_or(search.counts, |(_, counts)| counts)
}

struct Search<'a> {
    offers: &'a [Offer],
    counts: Vec<u32>,
    /// With the workers and the capacity that it lacks, and its price.
    best: Option<([f64; 3], Vec<u32>)>,
    tries: u32,
}

impl Search<'_> {
    fn fill(&mut self, order: &[usize], left: Goal, price: f64) {
        let Some((&index, rest)) = order.split_first().filter(|_| !left.is_met()) else {
            let score = [left.workers.into(), left.capacity.max(0.0), price];
            let compare = |(own, best): (&f64, &f64)| {
                ((own - best).abs() > EPSILON).then(|| own.total_cmp(best))
            };
            if self.best.as_ref().is_none_or(|(best, _)| {
                score.iter().zip(best).find_map(compare) == Some(Ordering::Less)
            }) {
                self.best = Some((score, self.counts.clone()));
            }
            self.tries += 1;
            return;
        };
        let offer = self.offers[index];
        let enough = (((left.capacity - EPSILON) / offer.capacity).ceil() as u32).max(left.workers);
        let most = enough.min(offer.most).min(left.affords(offer.price));
        for count in (0..=most)
            .rev()
            .take(if rest.is_empty() { 1 } else { COUNTS_TRIED })
        {
            if self.tries < MAX_MIXES {
                self.counts[index] = count;
                self.fill(
                    rest,
                    left.less(&offer, count),
                    price + offer.price * f64::from(count),
                );
            }
        }
        self.counts[index] = 0;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    const ANY: Goal = Goal {
        capacity: 0.0,
        workers: 0,
        max_workers: u32::MAX,
        budget: f64::INFINITY,
    };

    #[test]
    fn the_best_per_token_carries_the_bulk_and_a_small_worker_the_rest() {
        let offers = [(0.5, 100.0), (2.0, 500.0)].map(|(price, capacity)| Offer {
            price,
            capacity,
            most: 5000,
        });
        assert_eq!(
            cheapest(
                &offers,
                Goal {
                    capacity: 500_150.0,
                    ..ANY
                }
            ),
            [2, 1000]
        );
        assert_eq!(cheapest(&offers, Goal { workers: 2, ..ANY }), [2, 0]);
        assert_eq!(
            cheapest(
                &offers,
                Goal {
                    capacity: 2000.0,
                    budget: 2.6,
                    ..ANY
                }
            ),
            [1, 1]
        );
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn no_other_mix_is_better(
            offers in prop::array::uniform3((0..9u8, 1..9u8, 0..6u32)),
            (capacity, workers, max_workers, budget) in (0..60u8, 0..4u32, 0..12u32, 0..50u8),
        ) {
            let offers = offers.map(|(price, capacity, most)| Offer { price: price.into(), capacity: capacity.into(), most });
            let goal = Goal { capacity: capacity.into(), workers, max_workers, budget: budget.into() };
            let score = |counts: &[u32]| {
                let left = offers.iter().zip(counts).fold(goal, |left, (offer, &count)| left.less(offer, count));
                let fits = left.budget >= 0.0 && counts.iter().sum::<u32>() <= max_workers;
                fits.then_some((left.workers, left.capacity.max(0.0) as u32, (goal.budget - left.budget) as u32))
            };
            let all = (0..216).map(|n| [n % 6, n / 6 % 6, n / 36]);
            let allowed = all.filter(|counts| counts.iter().zip(&offers).all(|(&count, offer)| count <= offer.most));
            prop_assert_eq!(score(&cheapest(&offers, goal)), allowed.filter_map(|counts| score(&counts)).min());
        }
    }
}
