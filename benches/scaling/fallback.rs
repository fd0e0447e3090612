//! A hosted API as the pool's fallback, which takes the requests that have waited for a second.

use std::time::Duration;

use usher::bench::{Hardware, PoolSetup};

use crate::{
    MAX_WORKERS,
    trace::{DayResult, Trace},
};

/// Returns the config of a fallback that charges for each token what it would cost on a full
/// reference engine at this many dollars per hour.
pub fn config(dollars_per_hour: f64) -> String {
    let engine = Hardware::REFERENCE;
    let per_million = |time: Duration| time.as_secs_f64() * 1e6 / 3600.0 * dollars_per_hour;
    let input_price = per_million(engine.per_prefill_token);
    // In a full batch, a step's fixed time is shared among all slots.
    let output_price = per_million(engine.step / engine.slots + engine.per_request);
    format!(
        "[[endpoints.fallbacks]]\n\
         url = 'https://api.example.com/v1'\n\
         after = '1s'\n\
         input_price = {input_price}\n\
         output_price = {output_price}\n"
    )
}

/// Tries ever larger fixed pools until one more worker costs more than it saves.
pub fn cheapest_fixed_pool(trace: &Trace, setup: &PoolSetup) -> DayResult {
    let play = |workers: u32| trace.play(setup, Some(&mut |_, _, _| workers));
    let mut best = play(1);
    for workers in 2..=MAX_WORKERS {
        let result = play(workers);
        if result.cmp_cost(&best).is_ge() {
            break;
        }
        best = result;
    }
    best
}
