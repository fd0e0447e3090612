//! The settings by which an endpoint's pool follows its demand, and the check that they can all
//! hold.
//!
//! The scaler starts workers from the endpoint's *groups* (kinds of worker). It *releases* a worker
//! that it no longer needs by stopping it, or by suspending it as a *spare*.

use std::time::Duration;

use super::{
    fallback::Fallback,
    group::{Group, ProviderConfig},
    values,
};
use crate::{
    protocol::usage::TokenPrices,
    text::{excerpt, suggest},
};

/// The scaler keeps a sample of the demand for each second of `scale_down_after`, so this bounds
/// its memory.
const MAX_SCALE_DOWN_AFTER: Duration = Duration::from_secs(3600);
/// A worker that has just become ready needs a moment to get the requests that it was started for.
const MIN_YIELD_AFTER: Duration = Duration::from_secs(1);
/// The load is divided by `target_util`, so the scaler plans for at most 20 times the load.
const MIN_TARGET_UTIL: f64 = 0.05;
/// Keeps rounding in a sum of prices from exceeding a budget that the prices meet exactly.
const PRICE_TOLERANCE: f64 = 1e-9;
/// The advice that ends an error about two settings that conflict.
const EITHER: &str = "lower one or raise the other";

/// An endpoint's `[endpoints.scaling]` table, with its groups.
///
/// The bounds and the budget count only the workers that usher starts. Other workers just add their
/// capacity.
#[derive(Debug, Clone, PartialEq)]
pub struct ScalingConfig {
    /// The fewest workers that are kept running.
    pub min_workers: u32,
    /// The most workers, running and suspended together. It is also the default `max_workers` of a
    /// group without `gpus`.
    pub max_workers: u32,
    /// The fewest workers that hold the model, running or suspended. Any that are not needed are
    /// kept suspended, as spares.
    pub cold_workers: u32,
    /// The load that is planned for whatever the demand, in output tokens a second.
    pub min_load: f64,
    /// The share of the pool's capacity that the load may take, from 0.05 to 1.
    pub target_util: f64,
    /// The wait for a slot above which workers are added at once. In a config file, its default is
    /// the endpoint's `latency_target`.
    pub target_queue_time: Duration,
    /// How long the endpoint must go without any request before its load counts as zero. It then
    /// keeps only the workers that its minimums and `min_load` call for.
    pub idle_after: Duration,
    /// How long a worker above `min_workers` must be idle before it gives its GPUs to another
    /// endpoint that has requests waiting for them. With `None` it never does.
    pub yield_after: Option<Duration>,
    /// About how long a drop in load takes to release workers (see `scaling::demand`). It is also
    /// the wait before a swap to cheaper workers, and how long a group that lost one is avoided.
    pub scale_down_after: Duration,
    /// The budget for all the workers that usher starts, spares included, in dollars per hour.
    /// Infinity means no budget. A group with no other limit gets its `max_workers` from it.
    pub max_price_per_hour: f64,
    /// How long a released worker may take to finish its requests.
    pub drain_timeout: Duration,
    /// How long an unhealthy worker is kept before it is replaced.
    pub unhealthy_timeout: Duration,
    /// Whether a new worker measures its own speed with a short load test, which the first request
    /// from a client ends.
    pub benchmark: bool,
    /// Whether the gateway stops its workers when it exits. If not, its next start adopts them.
    /// They are never stopped if another gateway can take them over.
    pub stop_on_exit: bool,
    /// The kinds of worker that the endpoint can start.
    pub groups: Vec<Group>,
    /// The hosted API whose price the scaler weighs against its workers'. It is no key of the table:
    /// [`Self::with_fallbacks`] sets it.
    pub fallback: Option<PricedFallback>,
}

/// What the scaler needs to know of a hosted API that takes the pool's overflow.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct PricedFallback {
    pub prices: TokenPrices,
    /// How long a request waits for the pool before it goes there.
    pub after: Duration,
}

impl Default for ScalingConfig {
    fn default() -> Self {
        Self {
            min_workers: 0,
            max_workers: u32::MAX,
            cold_workers: 0,
            min_load: 0.0,
            target_util: 0.9,
            target_queue_time: Duration::from_secs(2),
            idle_after: Duration::from_secs(300),
            yield_after: None,
            scale_down_after: Duration::from_secs(300),
            max_price_per_hour: f64::INFINITY,
            drain_timeout: Duration::from_secs(120),
            unhealthy_timeout: Duration::from_secs(120),
            benchmark: true,
            stop_on_exit: true,
            groups: Vec::new(),
            fallback: None,
        }
    }
}

/// Parses the text of one key, and stores the value in its field.
type Setter = fn(&mut ScalingConfig, &str) -> Result<(), String>;

/// Makes an entry of [`KEYS`] from a field, whose name is also the key's, and its parser.
macro_rules! key {
    ($field:ident, $parser:expr) => {
        (stringify!($field), |scaling, text| {
            scaling.$field = $parser(text)?;
            Ok(())
        })
    };
}

/// The keys of `[endpoints.scaling]`. The config file and `usher plan --compare` both use this
/// list.
const KEYS: [(&str, Setter); 14] = [
    key!(min_workers, values::worker_count),
    key!(max_workers, values::worker_count),
    key!(cold_workers, values::worker_count),
    key!(min_load, parse_min_load),
    key!(target_util, parse_target_util),
    key!(target_queue_time, values::duration),
    key!(idle_after, values::positive_duration),
    key!(yield_after, parse_yield_after),
    key!(scale_down_after, parse_scale_down_after),
    key!(max_price_per_hour, values::price),
    key!(drain_timeout, values::duration),
    key!(unhealthy_timeout, values::positive_duration),
    key!(benchmark, values::boolean),
    key!(stop_on_exit, values::boolean),
];

fn parse_min_load(text: &str) -> Result<f64, String> {
    values::number_in(text, 0.0..=1e9)
}

/// Accepts both `90%` and `0.9`.
fn parse_target_util(text: &str) -> Result<f64, String> {
    let share = values::percent(text).or_else(|_| values::number_in(text, 0.0..=1.0))?;
    if share < MIN_TARGET_UTIL {
        return Err(format!("must be at least {MIN_TARGET_UTIL}"));
    }
    Ok(share)
}

fn parse_yield_after(text: &str) -> Result<Option<Duration>, String> {
    let duration = values::duration(text)?;
    if duration < MIN_YIELD_AFTER {
        return Err("must be at least 1s; leave it out to keep the GPUs".into());
    }
    Ok(Some(duration))
}

fn parse_scale_down_after(text: &str) -> Result<Duration, String> {
    let duration = values::positive_duration(text)?;
    if duration > MAX_SCALE_DOWN_AFTER {
        return Err("must be at most 1h".into());
    }
    Ok(duration)
}

impl ScalingConfig {
    /// Returns these settings with the prices of the fallback that gets a waiting request first. If
    /// that is another endpoint, its price is not known.
    pub fn with_fallbacks(&self, fallbacks: &[Fallback]) -> Self {
        let first = fallbacks.iter().min_by_key(|fallback| fallback.after);
        let fallback = first.and_then(|fallback| {
            Some(PricedFallback {
                prices: fallback.hosted()?.prices,
                after: fallback.after,
            })
        });
        Self {
            fallback,
            ..self.clone()
        }
    }

    /// Sets one key from its text. An error names the key.
    pub fn set(&mut self, key: &str, text: &str) -> Result<(), String> {
        if let Some((_, setter)) = KEYS.iter().find(|(name, _)| *name == key) {
            return setter(self, text).map_err(|why| format!("{key}: {why}"));
        }
        let advice = match key {
            // These two are likely guesses that look nothing like the right key.
            "inactivity_timeout" => "use `idle_after`".into(),
            "latency_target" => "use `target_queue_time`".into(),
            _ => suggest(key, &KEYS.map(|(name, _)| name)),
        };
        Err(format!("unknown key `{}`; {advice}", excerpt(key, 60)))
    }

    /// Checks that the bounds of the endpoint and its groups, and the budget, can all hold at once.
    pub fn check(&self) -> Result<(), String> {
        self.check_bounds()?;
        self.check_spares()?;
        self.check_budget()
    }

    fn check_bounds(&self) -> Result<(), String> {
        let Self {
            min_workers,
            max_workers,
            cold_workers,
            ..
        } = *self;
        let groups_min = self.sum_of_group_minimums();
        let groups_max: u32 = self.groups.iter().map(|group| group.max_workers).sum();
        if min_workers > max_workers {
            return Err(format!(
                "min_workers is {min_workers} but max_workers is {max_workers}; {EITHER}"
            ));
        }
        if groups_min > max_workers {
            return Err(format!(
                "the groups' min_workers add up to {groups_min} \
                 but max_workers is {max_workers}; {EITHER}"
            ));
        }
        if min_workers > groups_max {
            return Err(format!(
                "min_workers is {min_workers} \
                 but the groups' max_workers add up to {groups_max}; {EITHER}"
            ));
        }
        let allowed = max_workers.min(groups_max);
        if cold_workers > allowed {
            return Err(format!(
                "cold_workers is {cold_workers} but max_workers allows {allowed}; {EITHER}"
            ));
        }
        Ok(())
    }

    /// Checks that `cold_workers` can be met by spares and by the workers that always run.
    fn check_spares(&self) -> Result<(), String> {
        let cold_workers = self.cold_workers;
        let max_spares: u32 = self
            .groups
            .iter()
            .filter(|group| group.provider.can_suspend())
            .map(|group| group.max_workers)
            .sum();
        if cold_workers <= max_spares + self.always_running() {
            return Ok(());
        }
        let has_pods = self
            .groups
            .iter()
            .any(|group| matches!(group.provider, ProviderConfig::Kubernetes(_)));
        let fix = if has_pods {
            "a pod cannot be, so lower it"
        } else {
            "give the hook `suspend` and `resume`"
        };
        Err(format!(
            "cold_workers is {cold_workers}, and too few can be stopped; {fix}"
        ))
    }

    /// Checks that the budget pays for an idle pool, and for at least one running worker.
    fn check_budget(&self) -> Result<(), String> {
        let budget = self.max_price_per_hour;
        let idle_price = self.idle_price();
        if idle_price > budget + PRICE_TOLERANCE {
            return Err(format!(
                "min_workers and cold_workers cost ${idle_price:.2}/h \
                 but max_price_per_hour is {budget}; {EITHER}"
            ));
        }

        let cheapest = self.lowest_over_groups(|group| group.price);
        if !self.groups.is_empty() && cheapest > budget {
            return Err(format!(
                "the cheapest worker costs ${cheapest:.2}/h \
                 but max_price_per_hour is {budget}; raise it"
            ));
        }

        // A pool that idles with nothing but spares has to resume one for its first request.
        let idles_on_spares = self.always_running() == 0 && self.cold_workers > 0;
        let resume_surcharge = self.lowest_over_groups(|group| group.price - group.cold_price);
        let resumed_price = idle_price + resume_surcharge;
        if idles_on_spares && resumed_price > budget + PRICE_TOLERANCE {
            return Err(format!(
                "one worker and the other spares cost ${resumed_price:.2}/h \
                 but max_price_per_hour is {budget}; {EITHER}"
            ));
        }
        Ok(())
    }

    /// Returns what `min_workers` and `cold_workers` cost without any demand, in dollars per hour.
    ///
    /// Each group runs its own `min_workers`. The cheapest groups then fill the endpoint's
    /// `min_workers` with running workers, and its `cold_workers` with spares. For example, with
    /// `min_workers = 1`, `cold_workers = 3` and one group at $2 running and $0.10 suspended, the
    /// pool has one running worker and two spares, and costs $2.20.
    fn idle_price(&self) -> f64 {
        let mut counts: Vec<_> = self
            .groups
            .iter()
            .map(|group| (group, group.min_workers))
            .collect();
        let mut total: f64 = counts
            .iter()
            .map(|(group, count)| group.price * f64::from(*count))
            .sum();
        let mut fill_up_to = |wanted: u32, price: fn(&Group) -> f64| {
            let mut missing = wanted.saturating_sub(counts.iter().map(|(_, count)| count).sum());
            counts.sort_by(|(a, _), (b, _)| price(a).total_cmp(&price(b)));
            for (group, count) in &mut counts {
                let added = missing.min(group.max_workers - *count);
                *count += added;
                missing -= added;
                total += price(group) * f64::from(added);
            }
        };
        fill_up_to(self.min_workers, |group| group.price);
        fill_up_to(self.cold_workers, |group| group.cold_price);
        total
    }

    /// Returns the number of workers that the endpoint's and the groups' `min_workers` keep
    /// running.
    fn always_running(&self) -> u32 {
        self.min_workers.max(self.sum_of_group_minimums())
    }

    fn sum_of_group_minimums(&self) -> u32 {
        self.groups.iter().map(|group| group.min_workers).sum()
    }

    /// Returns the lowest `value` of any group, or infinity if there are no groups.
    fn lowest_over_groups(&self, value: fn(&Group) -> f64) -> f64 {
        self.groups.iter().map(value).fold(f64::INFINITY, f64::min)
    }
}
