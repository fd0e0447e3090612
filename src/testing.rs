//! Helpers that the unit tests share.

use proptest::test_runner::{Config, RngSeed};

/// Returns a proptest config that runs the same `cases` cases every time.
pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        // The seed is "usher" in ASCII.
        rng_seed: RngSeed::Fixed(0x75_7368_6572),
        failure_persistence: None,
        ..Config::default()
    }
}
