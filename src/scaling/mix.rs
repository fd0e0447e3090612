//! Finds the cheapest mix of workers, from several groups (kinds of worker), that covers a
//! capacity.
//!
//! This is a bounded knapsack problem. Buying only the group that is cheapest per token is not
//! enough, since workers come whole and the last one may be mostly idle. But the best mix is
//! usually nearly all of one group with a small remainder, so a short depth-first search usually
//! finds it. For each group in turn, it tries the most workers that are of use, and then a few
//! counts below.
//!
//! The search runs with the groups in three orders, since different limits may bind: cheapest per
//! token first, largest first (for `max_workers`), and cheapest per worker first (for
//! `min_workers`). The best mix is the one that falls least short of `min_workers`, then lacks the
//! least capacity, and then costs least.
//!
//! For example, a small worker makes 100 tokens a second for $0.50 an hour, and a large one 500 for
//! $2. For 1,150 tokens a second, the search tries three large workers ($6), two large and two
//! small ($5), one large and seven small ($5.50), and twelve small ($6). It returns the mix for $5.
//!
//! The limits on the search bound its time, since it may run at every step of the scaler, four
//! times a second. A property test checks it against brute force on small cases.

/// Sums of prices or capacities that differ by less than this are equal, which absorbs rounding.
pub const EPSILON: f64 = 1e-6;
/// How many counts of each group are tried, from the highest useful one down.
const COUNTS_PER_GROUP: usize = 12;
/// How many mixes are scored for each order of the groups.
const MAX_MIXES_PER_ORDER: u32 = 2000;

/// One group that the search may take workers from.
#[derive(Debug, Clone, Copy)]
pub struct GroupOption {
    /// Dollars per hour for one worker.
    pub price: f64,
    /// Output tokens a second that one worker makes.
    pub capacity: f64,
    /// The most workers that may be taken.
    pub max_count: u32,
}

/// What a mix should provide, and the limits that it must keep.
#[derive(Debug, Clone, Copy)]
pub struct Goal {
    /// Output tokens a second to cover. It is negative if there is more than enough.
    pub capacity: f64,
    pub min_workers: u32,
    pub max_workers: u32,
    /// The most dollars per hour to spend.
    pub budget: f64,
}

impl Goal {
    /// Returns whether nothing more is needed.
    pub fn is_met(&self) -> bool {
        self.min_workers == 0 && self.capacity <= EPSILON
    }

    /// Returns what is left of the goal and its limits once `count` workers of a group are added.
    pub fn after_adding(self, option: &GroupOption, count: u32) -> Self {
        Self {
            capacity: self.capacity - option.capacity * f64::from(count),
            min_workers: self.min_workers.saturating_sub(count),
            max_workers: self.max_workers.saturating_sub(count),
            budget: self.budget - option.price * f64::from(count),
        }
    }

    /// Returns how many workers at this price fit within both the budget and `max_workers`.
    pub fn affordable(&self, price: f64) -> u32 {
        if price > 0.0 {
            let within_budget = ((self.budget + EPSILON) / price) as u32;
            within_budget.min(self.max_workers)
        } else {
            self.max_workers
        }
    }
}

/// Returns how many workers to take of each option, in the cheapest mix that the search finds. If
/// the goal is out of reach, the mix covers as much of it as it can. Between equal options, the
/// first wins.
pub fn cheapest(options: &[GroupOption], goal: Goal) -> Vec<u32> {
    let mut search = Search {
        options,
        counts: vec![0; options.len()],
        best_score: None,
        best_counts: vec![0; options.len()],
        mixes_scored: 0,
    };
    let sort_keys: [fn(&GroupOption) -> f64; 3] = [
        |option| option.price / option.capacity,
        |option| -option.capacity,
        |option| option.price,
    ];
    for key in sort_keys {
        let mut order: Vec<_> = (0..options.len())
            .filter(|&index| options[index].max_count > 0)
            .collect();
        order.sort_by(|&a, &b| key(&options[a]).total_cmp(&key(&options[b])));
        search.mixes_scored = 0;
        search.try_counts(&order, goal, 0.0);
    }
    search.best_counts
}

/// How good a mix is. Lower is better, and earlier fields matter more.
#[derive(Clone, Copy)]
struct Score {
    missing_workers: f64,
    missing_capacity: f64,
    price: f64,
}

impl Score {
    fn is_better_than(self, other: Self) -> bool {
        for (own, others) in [
            (self.missing_workers, other.missing_workers),
            (self.missing_capacity, other.missing_capacity),
            (self.price, other.price),
        ] {
            if (own - others).abs() > EPSILON {
                return own < others;
            }
        }
        false
    }
}

/// The state of the depth-first search.
struct Search<'a> {
    options: &'a [GroupOption],
    /// The mix that is being built: a count for each option.
    counts: Vec<u32>,
    best_score: Option<Score>,
    best_counts: Vec<u32>,
    /// Mixes scored so far with the present order of the groups.
    mixes_scored: u32,
}

impl Search<'_> {
    /// Tries the ways to meet `remaining` with the options whose indexes are in `order`. `price` is
    /// that of the workers chosen so far.
    fn try_counts(&mut self, order: &[usize], remaining: Goal, price: f64) {
        if order.is_empty() || remaining.is_met() {
            self.score_mix(remaining, price);
            return;
        }
        let index = order[0];
        let later_options = &order[1..];
        let option = self.options[index];

        let for_capacity = ((remaining.capacity - EPSILON) / option.capacity).ceil() as u32;
        let highest_count = for_capacity
            .max(remaining.min_workers)
            .min(option.max_count)
            .min(remaining.affordable(option.price));
        // No later option can make up for taking fewer of the last one.
        let counts_to_try = if later_options.is_empty() {
            1
        } else {
            COUNTS_PER_GROUP
        };
        for count in (0..=highest_count).rev().take(counts_to_try) {
            if self.mixes_scored >= MAX_MIXES_PER_ORDER {
                break;
            }
            self.counts[index] = count;
            self.try_counts(
                later_options,
                remaining.after_adding(&option, count),
                price + option.price * f64::from(count),
            );
        }
        self.counts[index] = 0;
    }

    /// Keeps the mix in `counts` if it is the best so far.
    fn score_mix(&mut self, remaining: Goal, price: f64) {
        let score = Score {
            missing_workers: remaining.min_workers.into(),
            missing_capacity: remaining.capacity.max(0.0),
            price,
        };
        if self
            .best_score
            .is_none_or(|best| score.is_better_than(best))
        {
            self.best_score = Some(score);
            self.best_counts.clone_from(&self.counts);
        }
        self.mixes_scored += 1;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    /// A goal that asks for nothing and has no limits.
    const EMPTY_GOAL: Goal = Goal {
        capacity: 0.0,
        min_workers: 0,
        max_workers: u32::MAX,
        budget: f64::INFINITY,
    };

    #[test]
    fn the_cheapest_per_token_covers_the_bulk_and_small_workers_the_rest() {
        let options = [(0.5, 100.0), (2.0, 500.0)].map(|(price, capacity)| GroupOption {
            price,
            capacity,
            max_count: 5000,
        });
        let large_load = Goal {
            capacity: 500_150.0,
            ..EMPTY_GOAL
        };
        assert_eq!(cheapest(&options, large_load), [2, 1000]);

        let any_two_workers = Goal {
            min_workers: 2,
            ..EMPTY_GOAL
        };
        assert_eq!(cheapest(&options, any_two_workers), [2, 0]);

        let over_budget = Goal {
            capacity: 2000.0,
            budget: 2.6,
            ..EMPTY_GOAL
        };
        assert_eq!(cheapest(&options, over_budget), [1, 1]);
    }

    /// Returns a mix's missing workers, missing capacity and price, or `None` if it breaks one of
    /// the goal's limits.
    fn score(options: &[GroupOption], goal: Goal, counts: &[u32]) -> Option<(u32, u32, u32)> {
        let mut remaining = goal;
        for (option, &count) in options.iter().zip(counts) {
            remaining = remaining.after_adding(option, count);
        }
        if remaining.budget < 0.0 || counts.iter().sum::<u32>() > goal.max_workers {
            return None;
        }
        let missing_capacity = remaining.capacity.max(0.0) as u32;
        let price = (goal.budget - remaining.budget) as u32;
        Some((remaining.min_workers, missing_capacity, price))
    }

    /// Returns every mix of three options.
    fn all_mixes(options: &[GroupOption; 3]) -> Vec<[u32; 3]> {
        let mut mixes = Vec::new();
        for first in 0..=options[0].max_count {
            for second in 0..=options[1].max_count {
                for third in 0..=options[2].max_count {
                    mixes.push([first, second, third]);
                }
            }
        }
        mixes
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn brute_force_finds_no_better_mix(
            options in prop::array::uniform3((0..9u8, 1..9u8, 0..6u32)),
            (capacity, min_workers, max_workers, budget) in (0..60u8, 0..4u32, 0..12u32, 0..50u8),
        ) {
            let options = options.map(|(price, capacity, max_count)| GroupOption {
                price: price.into(),
                capacity: capacity.into(),
                max_count,
            });
            let goal = Goal {
                capacity: capacity.into(),
                min_workers,
                max_workers,
                budget: budget.into(),
            };
            let best_score = all_mixes(&options)
                .iter()
                .filter_map(|counts| score(&options, goal, counts))
                .min();
            prop_assert_eq!(score(&options, goal, &cheapest(&options, goal)), best_score);
        }
    }
}
