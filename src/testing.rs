//! Shared by the unit tests.

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run.
pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0x75_7368_6572),
        failure_persistence: None,
        ..Config::default()
    }
}
