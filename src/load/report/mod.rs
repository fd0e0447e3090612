//! The results of a run, for people and for programs.

pub mod json;
pub mod table;

use super::{Stage, summary::Summary};

impl Stage {
    fn per_second(&self, count: u64) -> f64 {
        count as f64 / self.duration.as_secs_f64()
    }

    /// Each latency with its name in JSON and its name for people.
    fn latencies(&self) -> [(&'static str, &'static str, &Summary); 5] {
        let stats = &self.stats;
        [
            ("route", "route", &stats.route),
            ("ttft", "first token", &stats.ttft),
            ("tpot", "per token", &stats.tpot),
            ("itl", "between frames", &stats.itl),
            ("e2el", "end to end", &stats.end_to_end),
        ]
    }
}
