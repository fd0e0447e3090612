use std::ops::RangeInclusive;

use super::*;
use crate::protocol::{control::Measurement, ids::TicketId};

const STORE: u64 = 7;

fn finished(issuer: &str, numbers: RangeInclusive<u64>) -> Vec<FinishedRequest> {
    let request = |number: u64| FinishedRequest {
        number,
        ticket: TicketId(number.into()),
        key: "app".into(),
        issuer: issuer.into(),
        outcome: Outcome::Completed,
        measurement: Measurement::default(),
        error: None,
        response_id: None,
        asked: None,
        is_unsupported: false,
    };
    numbers.map(request).collect()
}

fn numbers(requests: &[FinishedRequest]) -> Vec<u64> {
    requests.iter().map(|request| request.number).collect()
}

/// A sidecar that has joined the gateways `a`, `b` and `c`, which share a store.
struct Pool {
    unbilled: Unbilled,
    now: Instant,
}

impl Pool {
    fn new() -> Self {
        let mut pool = Self {
            unbilled: Unbilled::default(),
            now: Instant::now(),
        };
        for gateway in ["a", "b", "c"] {
            pool.join(gateway, STORE, true);
        }
        pool
    }

    fn join(&mut self, gateway: &str, store: u64, drops_repeats: bool) {
        self.unbilled
            .record_join(&gateway.into(), store, drops_repeats, self.now);
    }

    /// Returns the numbers that `gateway` is asked to bill, when the journal lists `listed`.
    fn offered(&mut self, gateway: &str, mut listed: Vec<FinishedRequest>) -> Vec<u64> {
        self.unbilled.collect(&listed, None);
        self.unbilled
            .complete_finished(&gateway.into(), &mut listed, None);
        assert!(listed.len() <= MAX_REPORTED_REQUESTS);
        listed.retain(|request| *request.issuer == *gateway);
        numbers(&listed)
    }

    /// Returns the orphans for `gateway`, while `a` has gone.
    fn orphans(&mut self, gateway: &str) -> Vec<FinishedRequest> {
        self.unbilled.orphans_for(gateway, |id| id == "a", self.now)
    }

    fn answer(&mut self, gateway: &str, number: u64, orphans: Vec<FinishedRequest>, takes: bool) {
        let mut report = Report::new(1, None, 0, Default::default());
        report.orphaned = orphans;
        let response = serde_json::json!({
            "acknowledged": number, "has_taken_orphans": takes, "now_ms": 0, "reserved": 0,
            "condition": {"state": "ready", "reason": ""},
        });
        let response = serde_json::from_value(response).unwrap();
        self.unbilled
            .record_response(&gateway.into(), &report, &response, self.now);
    }
}

#[test]
fn a_request_that_was_acknowledged_or_orphaned_is_not_offered_again() {
    let mut pool = Pool::new();
    assert_eq!(pool.offered("a", finished("a", 1..=3)), [1, 2, 3]);
    pool.answer("a", 1, Vec::new(), false);
    assert_eq!(pool.offered("a", finished("a", 1..=3)), [2, 3]);

    assert!(pool.orphans("b").is_empty(), "a may still be billing them");
    pool.now += ORPHAN_DELAY;
    assert_eq!(numbers(&pool.orphans("b")), [2, 3]);
    assert_eq!(pool.offered("a", finished("a", 1..=4)), [4]);
    assert!(pool.unbilled.must_wait("a", pool.now));
    assert!(!pool.unbilled.must_wait("a", pool.now + MAX_REPORT_AGE));
}

#[test]
fn orphans_are_repeated_to_one_gateway_until_it_takes_them() {
    let mut pool = Pool::new();
    pool.join("stranger", STORE + 1, true);
    pool.offered("a", finished("a", 1..=2));
    pool.now += ORPHAN_DELAY;
    assert!(pool.orphans("stranger").is_empty());

    let lost = pool.orphans("b");
    assert!(pool.orphans("c").is_empty());
    pool.answer("b", 2, lost, false);
    let repeated = pool.orphans("b");
    assert_eq!(numbers(&repeated), [1, 2]);
    pool.answer("b", 2, repeated, true);
    assert_eq!(pool.unbilled.count_with_losses(), 0);
}

#[test]
fn a_gateway_that_would_bill_a_repeat_gets_orphans_once() {
    let mut pool = Pool::new();
    pool.join("b", STORE, false);
    pool.offered("a", finished("a", 1..=2));
    pool.now += ORPHAN_DELAY;
    assert_eq!(numbers(&pool.orphans("b")), [1, 2]);
    assert!(pool.orphans("b").is_empty());
    assert_eq!(pool.unbilled.take_losses(pool.now), Some(2));
}

#[test]
fn requests_that_the_journal_has_dropped_are_still_billed_in_order() {
    let mut pool = Pool::new();
    pool.offered("a", finished("a", 1..=8000));
    pool.offered("a", finished("a", 8001..=16_000));
    let mut billed = Vec::new();
    while billed.len() < 20_000 {
        billed.extend(pool.offered("a", finished("a", 12_001..=20_000)));
        pool.answer("a", *billed.last().unwrap(), Vec::new(), false);
    }
    assert_eq!(billed, Vec::from_iter(1..=20_000));
    assert_eq!(pool.unbilled.count_with_losses(), 0);
}

#[test]
fn an_overflow_costs_only_the_absent_gateway_and_is_logged_at_a_bounded_rate() {
    let mut pool = Pool::new();
    let full = MAX_REQUESTS as u64;
    pool.unbilled.collect(&finished("a", 1..=full), None);
    let late = finished("b", full + 1..=full + 2);
    assert_eq!(pool.offered("b", late), [full + 1, full + 2]);
    assert_eq!(pool.unbilled.count(), MAX_REQUESTS);
    assert_eq!(pool.unbilled.take_losses(pool.now), Some(2));

    // The journal has lost four requests, and the fifth takes the place of another.
    pool.unbilled
        .collect(&finished("a", full + 7..=full + 7), None);
    assert_eq!(pool.unbilled.take_losses(pool.now), None);
    let later = pool.now + LOSS_LOG_INTERVAL;
    assert_eq!(pool.unbilled.take_losses(later), Some(5));
}

#[test]
fn a_request_with_the_static_token_keeps_its_first_gateway() {
    let mut pool = Pool::new();
    pool.unbilled.collect(&finished("", 1..=1), None);
    pool.unbilled
        .collect(&finished("", 1..=2), Some(&"a".into()));
    pool.unbilled
        .collect(&finished("", 1..=3), Some(&"b".into()));
    assert_eq!(pool.offered("a", finished("", 1..=3)), [1, 2]);
    assert_eq!(pool.offered("b", finished("", 1..=3)), [3]);
}
