//! Tests how many workers the scaler keeps when the overflow is spilled to a fallback.
//!
//! Every worker here costs $1 an hour, serves 4 requests a second, of 100 tokens each, and starts in
//! 30 s. `Simulation::run` takes seconds.

use std::time::Duration;

use super::simulation::{Redefinition, Simulation, group};
use crate::{
    config::PricedFallback,
    protocol::{cluster::Spills, usage::TokenPrices},
};

/// Returns a hosted API that charges this many dollars for what a worker makes in an hour.
pub fn hosted_at(dollars: f64) -> PricedFallback {
    let millions_of_tokens = 400.0 * 3600.0 / 1e6;
    PricedFallback {
        prices: TokenPrices {
            input: 0.0,
            output: dollars / millions_of_tokens,
        },
        after: Duration::from_secs(1),
    }
}

/// Returns a pool whose fallback costs this many times what a worker does, or has no known price.
fn spilling_pool(price: Option<f64>) -> Simulation {
    let mut sim = Simulation::new(&[group("a", 1.0, 1.0, 20)], "scale_down_after=60s");
    sim.settings.fallback = price.map(hosted_at);
    sim.reload(Redefinition::Unchanged);
    sim.spills_as = Some(Spills::one(0, 100));
    sim
}

/// Plays bursts of 20 s that need 5 workers, one every 3 minutes. Returns the workers that the last
/// one found.
fn play_bursts(sim: &mut Simulation) -> u32 {
    for _ in 0..12 {
        sim.rate = 20.0;
        sim.run(20);
        sim.rate = 0.5;
        sim.run(160);
    }
    sim.serving()
}

#[test]
fn a_pool_at_zero_grows_until_the_spill_stops_and_stays_there_at_any_price() {
    for price in [None, Some(0.0), Some(0.2), Some(3.0), Some(1000.0)] {
        let mut sim = spilling_pool(price);
        sim.rate = 17.0;
        sim.run(2);
        assert_eq!(sim.starts, 1);
        sim.run(70);
        let spilled = sim.traffic.spills;
        sim.run(1800);
        assert_eq!(sim.traffic.spills, spilled, "{price:?}");
        assert_eq!(sim.serving(), 5, "{price:?}");
    }
}

#[test]
fn claims_can_lower_the_demand_but_not_raise_it() {
    for (output_limit, workers) in [(u32::MAX, 5), (1, 2)] {
        let mut sim = spilling_pool(Some(3.0));
        sim.spills_as = Some(Spills::one(u32::MAX, output_limit));
        sim.rate = 3.0;
        sim.run(120);
        sim.rate = 17.0;
        sim.run(50);
        assert_eq!(sim.starts, workers, "{:#?}", sim.status());
    }
}

#[test]
fn bursts_get_workers_unless_the_fallback_is_known_to_be_cheaper() {
    assert_eq!(play_bursts(&mut spilling_pool(Some(3.0))), 1);
    assert!(play_bursts(&mut spilling_pool(Some(50.0))) >= 5);
    assert!(play_bursts(&mut spilling_pool(None)) >= 5);
}

#[test]
fn the_price_of_a_fallback_that_takes_nothing_or_comes_too_late_does_not_count() {
    let mut sim = spilling_pool(Some(3.0));
    assert_eq!(play_bursts(&mut sim), 1);
    sim.spills_as = None;
    assert!(play_bursts(&mut sim) >= 5);

    let mut sim = spilling_pool(Some(3.0));
    sim.settings.target_queue_time = Duration::from_millis(500);
    sim.reload(Redefinition::Unchanged);
    assert!(play_bursts(&mut sim) >= 5);
}
