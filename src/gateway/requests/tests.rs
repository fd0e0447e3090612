use std::time::{Duration, Instant};

use super::*;
use crate::{
    gateway::testing::{Components, config_with},
    protocol::{
        control::{FinishedRequest, Measurement, OpenRequest, Outcome},
        decision::Decision,
        error::Cause,
        error_class::ErrorClass,
        ids::{TicketId, WorkerId},
        status::WorkerState,
        trouble::{HealthState, RequestOutcome},
    },
    telemetry::spans::RequestSpans,
};

const TICKET: TicketId = TicketId(1);

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn worker() -> WorkerId {
    WorkerId::sanitized("a")
}

fn record_of(key: &str, id: &str, now: Instant) -> RequestRecord {
    RequestRecord::new(id, "chat".into(), key.into(), now, 0)
}

fn ended(key: &str, id: &str, outcome: RequestOutcome, now: Instant) -> RequestRecord {
    let mut record = record_of(key, id, now);
    record.push(Decision {
        outcome,
        ..record.new_decision(TICKET, Duration::ZERO, now)
    });
    record
}

/// Makes a table with one request, which has just been given a worker.
fn one_attempt(now: Instant) -> OpenRequests {
    let record = record_of("app", "id", now);
    let attempt = Decision {
        worker: Some(worker()),
        ..record.new_decision(TICKET, Duration::ZERO, now)
    };
    let mut requests = OpenRequests::default();
    requests.insert(
        TICKET,
        Box::new(RequestInProgress::new(record, RequestSpans::default())),
    );
    requests.begin_attempt(TICKET, attempt, now);
    requests
}

fn reported(outcome: Outcome) -> FinishedRequest {
    FinishedRequest {
        number: 1,
        ticket: TICKET,
        key: "app".into(),
        issuer: "gateway".into(),
        outcome,
        measurement: Measurement::default(),
        error: None,
        response_id: None,
        asked: None,
        is_unsupported: false,
    }
}

fn overdue_outcomes(requests: &mut OpenRequests, now: Instant) -> Vec<RequestOutcome> {
    let closed = requests.close_overdue(now, |_, _, _| {});
    closed
        .iter()
        .map(|request| request.record.outcome())
        .collect()
}

#[test]
fn a_proxied_request_closes_at_the_later_of_its_end_and_its_report() {
    let now = Instant::now();
    let completed = reported(Outcome::Completed);
    let mut report_first = one_attempt(now);
    assert!(report_first.apply_finished(&worker(), &completed).is_none());
    let first = report_first.finish_answering(TICKET, None, now);

    let mut end_first = one_attempt(now);
    assert!(end_first.finish_answering(TICKET, None, now).is_none());
    assert!(
        end_first
            .apply_finished(&WorkerId::sanitized("other"), &completed)
            .is_none()
    );
    let second = end_first.apply_finished(&worker(), &completed);
    for closed in [first, second] {
        assert_eq!(closed.unwrap().record.outcome(), RequestOutcome::Completed);
    }
}

#[test]
fn a_broken_attempt_that_is_never_reported_is_counted_once() {
    let now = Instant::now();
    let mut requests = one_attempt(now);
    let error = Cause::WorkerFailed.because("it broke off");
    let end = || AttemptEnd::Error(ErrorClass::Failure, &error);
    assert_eq!(requests.end_attempt(TICKET, end(), now), Some(worker()));
    assert_eq!(requests.end_attempt(TICKET, end(), now), None);
    requests.finish_answering(TICKET, None, now);
    let counts = [0, 1, 2].map(|later| requests.broken.count_overdue(now + seconds(later)));
    assert_eq!(counts, [0, 1, 0]);
    assert_eq!(
        overdue_outcomes(&mut requests, now + seconds(2)),
        [RequestOutcome::Failed]
    );
    assert_eq!(
        requests.broken.take(&worker(), TICKET),
        Some(Breakage::Counted)
    );
}

#[test]
fn a_ticket_lapses_once_and_closes_as_unused_unless_it_is_used_late() {
    let now = Instant::now();
    let life = TicketLife {
        lapses_at: now + seconds(5),
        expires_at: now + seconds(60),
        is_relayed: false,
    };
    let lapsed = || {
        let mut requests = one_attempt(now);
        requests.finish_answering(TICKET, Some(life), now);
        let mut refunds = 0;
        for later in [4, 5, 6] {
            assert!(
                requests
                    .close_overdue(now + seconds(later), |_, _, _| refunds += 1)
                    .is_empty()
            );
        }
        assert_eq!(refunds, 1);
        requests
    };
    assert_eq!(
        overdue_outcomes(&mut lapsed(), now + seconds(61)),
        [RequestOutcome::Unused]
    );

    let mut used_late = lapsed();
    let open = OpenRequest {
        ticket: TICKET,
        key: "app".into(),
        prompt_left: 0,
        output_left: 1,
        proxied: false,
        sequences: None,
    };
    used_late.apply_open(&[open], now + seconds(59));
    assert_eq!(overdue_outcomes(&mut used_late, now + seconds(70)), []);
    assert_eq!(
        overdue_outcomes(&mut used_late, now + seconds(80)),
        [RequestOutcome::Failed]
    );
}

#[test]
fn one_keys_flood_pushes_out_none_of_anothers_records() {
    let now = Instant::now();
    let log = RequestLog::default();
    let add = |key, id: &str| {
        let record = ended(key, id, RequestOutcome::Refused, now);
        let summary = record.summary();
        log.add(record, &summary);
    };
    add("quiet", "wanted");
    for index in 0..2 * MAX_ERRORS {
        add("noisy", &format!("noise-{index}"));
    }
    assert_eq!(log.find("wanted", None).len(), 1);
    assert_eq!(log.find("", Some(TICKET)).len(), MAX_ERRORS);
    assert!(
        log.recent(0)
            .failed
            .iter()
            .any(|request| &*request.key == "quiet")
    );
}

#[tokio::test]
async fn an_endpoints_health_follows_its_requests_within_seconds() {
    use RequestOutcome::{Cancelled, Completed, Failed, Invalid};
    let gateway = Components::new(config_with(&["chat"]));
    let endpoint = gateway.endpoint();
    assert_eq!(endpoint.status().health.state, HealthState::Down);
    gateway.add_ready_sidecar("a");

    let mut trouble = Trouble::default();
    let mut now = Instant::now();
    // Each second has thirty requests, which take the outcomes in turn.
    let mut state_after = |duration, outcomes: &[RequestOutcome], queue_depth| {
        let mut status = endpoint.status();
        status.queue_depth = queue_depth;
        for _ in 0..duration {
            now += seconds(1);
            for outcome in outcomes.iter().cycle().take(30) {
                let record = ended("app", "id", *outcome, now);
                trouble.record_request(&record, &record.summary(), now);
            }
            trouble.sample(&status, now);
        }
        trouble.describe(&mut status, now);
        status.health.state
    };
    assert_eq!(state_after(100, &[Completed, Invalid], 0), HealthState::Ok);
    assert_eq!(
        state_after(2, &[Completed, Completed, Failed], 0),
        HealthState::Failing
    );
    assert_eq!(state_after(20, &[Failed], 0), HealthState::Failing);
    assert_eq!(state_after(15, &[Completed], 0), HealthState::Degraded);
    assert_eq!(state_after(60, &[Completed], 0), HealthState::Ok);
    assert_eq!(state_after(1, &[Cancelled], 0), HealthState::Degraded);
    assert_eq!(state_after(25, &[], 3), HealthState::Stuck);

    let mut busy = endpoint.status();
    busy.workers[0].in_flight = 1;
    trouble.describe(&mut busy, now + seconds(60));
    assert_eq!(busy.health.state, HealthState::Degraded);
}

#[tokio::test]
async fn an_endpoint_whose_only_engine_never_answers_is_down_after_a_minute() {
    let gateway = Components::new(config_with(&["chat"]));
    gateway.add_ready_sidecar("a");
    let mut status = gateway.endpoint().status();
    status.workers[0].condition.state = WorkerState::Starting;

    let mut trouble = Trouble::default();
    let start = Instant::now();
    for (elapsed, state) in [
        (0, HealthState::Starting),
        (59, HealthState::Starting),
        (60, HealthState::Down),
    ] {
        trouble.sample(&status, start + seconds(elapsed));
        trouble.describe(&mut status, start + seconds(elapsed));
        assert_eq!(status.health.state, state, "after {elapsed} s");
    }
}
