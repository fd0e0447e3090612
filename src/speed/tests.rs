//! Tests of the speed that is learned from made-up measurements.

use std::time::Duration;

use super::*;

/// Returns the measurement of a streamed request on an engine whose real speed is `actual`.
fn sample(actual: Speed, batch: u8) -> Measurement {
    let step_time = actual.step_time(batch.into());
    let first_output = 1000.0 * actual.prefill_per_token + step_time;
    Measurement {
        prompt_tokens: 1000,
        output_tokens: 101,
        first_output_us: Some((first_output * 1e6) as u64),
        ran_us: ((first_output + 100.0 * step_time) * 1e6) as u64,
        mean_batch_size: batch.into(),
        prefill_ran_alone: true,
        ..Measurement::default()
    }
}

#[track_caller]
fn assert_near(value: f64, expected: f64) {
    assert!(
        (value / expected - 1.0).abs() < 0.1,
        "{value} is not within 10% of {expected}"
    );
}

#[test]
fn the_learner_finds_the_step_time_its_slope_and_the_prefill_rate() {
    let actual = Speed {
        step_alone: 0.04,
        step_per_extra_request: 0.006,
        prefill_per_token: 0.001,
    };
    let mut learner = SpeedLearner::default();
    let now = Instant::now();
    for index in 0..64 {
        learner.learn(&sample(actual, 1 + index % 16), 0, now);
    }
    let measured = learner.measured().unwrap();
    assert_near(measured.step_alone, actual.step_alone);
    assert_near(
        measured.step_per_extra_request,
        actual.step_per_extra_request,
    );
    assert_near(measured.prefill_per_token, actual.prefill_per_token);
}

#[test]
fn one_new_sample_outweighs_many_old_ones() {
    let mut learner = SpeedLearner::default();
    let now = Instant::now();
    let slow = Speed {
        step_alone: 0.1,
        ..Speed::ASSUMED
    };
    for _ in 0..50 {
        learner.learn(&sample(slow, 1), 0, now);
    }
    let much_later = now + Duration::from_secs(600);
    learner.learn(&sample(Speed::ASSUMED, 1), 0, much_later);
    assert_near(
        learner.measured().unwrap().step_alone,
        Speed::ASSUMED.step_alone,
    );
}

#[test]
fn unusable_samples_are_ignored() {
    let mut learner = SpeedLearner::default();
    let good = sample(Speed::ASSUMED, 1);
    for bad in [
        Measurement {
            output_tokens: 1,
            ..good
        },
        Measurement { ran_us: 0, ..good },
        Measurement {
            mean_batch_size: f32::NAN,
            ..good
        },
    ] {
        learner.learn(&bad, 0, Instant::now());
    }
    assert_eq!(learner.measured(), None);
}

#[test]
fn what_a_client_does_to_its_own_request_does_not_change_the_speed() {
    let ordinary = Measurement {
        sequences: 1,
        ..sample(Speed::ASSUMED, 1)
    };
    let ran_us = 10 * ordinary.ran_us;
    let output_tokens = 8 * ordinary.output_tokens;
    for (key, odd) in [
        (
            "app",
            Measurement {
                sequences: 8,
                output_tokens,
                ..ordinary
            },
        ),
        (
            "app",
            Measurement {
                ran_us,
                client_wait_us: ran_us / 2,
                ..ordinary
            },
        ),
        (
            "app",
            Measurement {
                ran_us,
                is_unusual: true,
                ..ordinary
            },
        ),
        ("other", Measurement { ran_us, ..ordinary }),
        // An old sidecar marks nothing.
        (
            "app",
            Measurement {
                sequences: 0,
                output_tokens,
                output_limit: 101,
                ..ordinary
            },
        ),
        (
            "other",
            Measurement {
                sequences: 0,
                output_tokens,
                ..ordinary
            },
        ),
    ] {
        let mut learner = SpeedLearner::default();
        let now = Instant::now();
        let mut learn = |key: &str, sample| {
            let source = Source {
                key: &key.into(),
                pool_speed: Some(Speed::ASSUMED),
            };
            learner.learn_from(source, sample, 0, now)
        };
        assert!(learn("app", &ordinary).is_some());
        for _ in 0..100 {
            assert_eq!(learn(key, &odd), None, "{odd:?}");
        }
        assert_near(
            learner.measured().unwrap().step_alone,
            Speed::ASSUMED.step_alone,
        );
    }
}

#[test]
fn a_request_beside_an_unusual_one_lowers_the_speed_and_ejects_nobody() {
    let mut learner = SpeedLearner::default();
    let now = Instant::now();
    let source = Source {
        key: &"app".into(),
        pool_speed: Some(Speed::ASSUMED),
    };
    learner.learn_from(source, &sample(Speed::ASSUMED, 1), 0, now);
    let slow = Speed {
        step_alone: 12.0 * Speed::ASSUMED.step_alone,
        ..Speed::ASSUMED
    };
    let neighbour = Measurement {
        overlapped_unusual: true,
        ..sample(slow, 1)
    };
    for _ in 0..10 {
        assert_eq!(learner.learn_from(source, &neighbour, 0, now), None);
    }
    assert!(learner.measured().unwrap().step_alone > 0.8 * slow.step_alone);
}
