//! Tests of admission, timing and hang detection in the journal (a worker's own record of its
//! requests), on a stepped clock. A *trial* is a one-token request that shows whether the engine
//! has hung. `Journal::new` takes the most requests that may wait for a slot, and `admit` takes a
//! waker, which `start_next` hands back. [`super::hang`] gives the rules behind the expected times.

use std::time::Duration;

use super::{finished::MAX_UNACKNOWLEDGED, *};

/// Returns a streamed request with a prompt of 10 tokens and a limit of 100 output tokens.
fn streamed(id: u128) -> JournalEntry {
    JournalEntry {
        ticket: TicketId(id),
        key: "app".into(),
        issuer: "gateway".into(),
        prompt_tokens: 10,
        output_tokens: 100,
        has_output_limit: true,
        streamed: true,
        may_hold_output: false,
        sequences: 1,
        is_unusual: false,
        units: 0,
        is_for_service: false,
        asked: None,
        proxied: false,
    }
}

fn with_prompt(id: u128, tokens: u32) -> JournalEntry {
    let mut entry = streamed(id);
    entry.prompt_tokens = tokens;
    entry
}

fn unstreamed(id: u128, output_limit: Option<u32>) -> JournalEntry {
    JournalEntry {
        streamed: false,
        has_output_limit: output_limit.is_some(),
        output_tokens: output_limit.unwrap_or(256),
        ..streamed(id)
    }
}

/// Finishes a request that has no token counts.
fn finish<W>(journal: &mut Journal<W>, id: u128, outcome: Outcome, now: Instant) -> Measurement {
    journal
        .finish(TicketId(id), outcome.into(), Measurement::default(), now)
        .unwrap()
}

#[test]
fn requests_beyond_the_slots_wait_in_order_up_to_max_waiting() {
    let now = Instant::now();
    let mut journal = Journal::new(2, now);
    journal.set_slots(Some(1));
    assert_eq!(journal.admit(streamed(1), 1, now), Admission::Running);
    assert_eq!(journal.admit(streamed(2), 2, now), Admission::Waiting);
    assert_eq!(journal.admit(streamed(3), 3, now), Admission::Waiting);
    assert_eq!(journal.admit(streamed(4), 4, now), Admission::Full);

    finish(&mut journal, 2, Outcome::Cancelled, now);
    assert_eq!(
        journal.start_next(now),
        None,
        "a request that left the queue frees no slot"
    );
    finish(&mut journal, 1, Outcome::Completed, now);
    assert_eq!(journal.start_next(now), Some(3));
    assert_eq!(journal.start_next(now), None);
}

#[test]
fn no_setting_lets_a_worker_hold_more_than_max_open() {
    let now = Instant::now();
    let mut journal = Journal::new(u32::MAX, now);
    for id in 0..65_536 {
        assert_ne!(journal.admit(streamed(id), (), now), Admission::Full);
    }
    assert_eq!(journal.admit(streamed(65_536), (), now), Admission::Full);
}

#[test]
fn the_batch_is_the_mean_over_the_time_that_the_request_ran() {
    let start = Instant::now();
    let at = |seconds| start + Duration::from_secs(seconds);
    let mut journal = Journal::new(0, start);
    journal.admit(streamed(1), (), at(0));
    journal.admit(streamed(2), (), at(3));
    let first = finish(&mut journal, 1, Outcome::Completed, at(4));
    assert_eq!(first.mean_batch_size, 1.25);
    assert_eq!(first.ran_us, 4_000_000);
}

#[test]
fn an_absent_gateway_costs_bounded_memory_and_holds_up_no_other() {
    let now = Instant::now();
    let mut journal = Journal::<()>::new(0, now);
    let present = journal.subscribe();
    let absent = journal.subscribe();
    for id in 0..10_000 {
        journal.record_unadmitted(streamed(id), Outcome::Invalid);
    }
    journal.acknowledge(present, 9_999);
    let (_, finished_for_present) = journal.snapshot(present, now);
    let (_, finished_for_absent) = journal.snapshot(absent, now);
    assert_eq!(finished_for_present.len(), 1);
    assert_eq!(finished_for_absent.len(), MAX_UNACKNOWLEDGED);
}

/// The journal of an engine that has been measured at 10 ms an output token and 0.5 ms a prompt
/// token. Times are given in seconds since `epoch`.
struct MeasuredEngine {
    journal: Journal<()>,
    epoch: Instant,
}

/// The first verdict on a silent request, with the seconds of silence after which it came.
#[derive(Debug, PartialEq)]
enum Verdict {
    EngineHung(u32),
    RequestTimedOut(u32),
}

impl MeasuredEngine {
    fn new(slots: Option<u32>) -> Self {
        let epoch = Instant::now();
        let journal = Journal::new(0, epoch);
        let mut engine = Self { journal, epoch };
        engine.journal.set_slots(slots);
        engine.start(with_prompt(0, 10_000), 0.0);
        for tokens in 1..=100 {
            engine.output(0, tokens, 5.0 + 0.01 * f64::from(tokens));
        }
        engine.complete(0, 10_000, 100, 6.0);
        engine
    }

    fn at(&self, seconds: f64) -> Instant {
        self.epoch + Duration::from_secs_f64(seconds)
    }

    fn start(&mut self, entry: JournalEntry, at: f64) {
        self.journal.admit(entry, (), self.at(at));
    }

    fn output(&mut self, id: u128, tokens_so_far: u32, at: f64) {
        self.journal
            .record_progress(TicketId(id), tokens_so_far, self.at(at));
    }

    fn complete(
        &mut self,
        id: u128,
        prompt_tokens: u32,
        output_tokens: u32,
        at: f64,
    ) -> Measurement {
        let counts = Measurement {
            prompt_tokens,
            output_tokens,
            ..Measurement::default()
        };
        self.journal
            .finish(TicketId(id), Outcome::Completed.into(), counts, self.at(at))
            .unwrap()
    }

    /// Checks at second `at` on a request that is silent from `since`. `timeout` is the endpoint's
    /// `stall_timeout`, if it sets one.
    fn check(&mut self, id: u128, since: u32, timeout: Option<Duration>, at: u32) -> Option<Hang> {
        let silent_since = self.at(since.into());
        let now = self.at(at.into());
        self.journal
            .check_hang(TicketId(id), silent_since, timeout, now)
    }

    /// Checks every second on a request that is silent from `since`, until it has to end.
    fn first_verdict(&mut self, id: u128, since: u32) -> Verdict {
        let mut waited = 0;
        loop {
            match self.check(id, since, None, since + waited) {
                Some(Hang::Engine(_)) => return Verdict::EngineHung(waited),
                Some(Hang::Request(_)) => return Verdict::RequestTimedOut(waited),
                None => waited += 1,
            }
        }
    }
}

#[test]
fn a_hang_is_found_in_twenty_seconds_however_many_prompts_pile_up_and_then_ends_them_all() {
    let mut engine = MeasuredEngine::new(Some(64));
    engine.start(streamed(1), 100.0);
    engine.start(unstreamed(2, None), 101.0);
    for id in 3..20 {
        engine.start(with_prompt(id, 50_000), 100.0 + id as f64);
    }
    assert_eq!(engine.first_verdict(1, 100), Verdict::EngineHung(20));
    assert_eq!(engine.first_verdict(2, 120), Verdict::EngineHung(0));
    assert_eq!(engine.first_verdict(19, 120), Verdict::EngineHung(0));
}

#[test]
fn a_long_prefill_explains_its_own_silence_and_that_of_the_streams_that_it_pauses() {
    for id in [1, 2] {
        let mut engine = MeasuredEngine::new(Some(64));
        engine.start(streamed(1), 99.0);
        engine.output(1, 1, 100.0);
        // This prefill takes 50 s at the learned rate.
        engine.start(with_prompt(2, 100_000), 100.1);
        let (Verdict::EngineHung(waited) | Verdict::RequestTimedOut(waited)) =
            engine.first_verdict(id, 100);
        assert!((150..300).contains(&waited), "{waited}");
    }
}

#[test]
fn a_request_that_waits_inside_a_working_engine_is_no_hang() {
    let mut engine = MeasuredEngine::new(None);
    engine.start(streamed(1), 100.0);
    for second in 101..700 {
        engine
            .journal
            .record_engine_output(engine.at(second.into()));
        assert_eq!(engine.check(1, 100, None, second), None);
    }
    assert_eq!(engine.first_verdict(1, 100), Verdict::RequestTimedOut(600));
}

#[test]
fn an_engine_with_unknown_slots_gets_time_for_an_earlier_unstreamed_request() {
    for (slots, expected) in [
        (None, Verdict::RequestTimedOut(600)),
        (Some(4), Verdict::EngineHung(20)),
    ] {
        let mut engine = MeasuredEngine::new(slots);
        engine.start(unstreamed(1, None), 90.0);
        engine.start(streamed(2), 100.0);
        assert_eq!(engine.first_verdict(2, 100), expected);
    }
}

#[test]
fn an_unstreamed_request_gets_time_for_its_output_and_calls_for_a_trial() {
    let mut engine = MeasuredEngine::new(Some(4));
    engine.start(unstreamed(1, Some(1000)), 100.0);
    assert!(!engine.journal.needs_trial(None, engine.at(109.0)));
    assert!(engine.journal.needs_trial(None, engine.at(110.0)));
    assert_eq!(engine.first_verdict(1, 100), Verdict::EngineHung(41));
}

#[test]
fn the_pause_for_another_prefill_is_kept_out_of_the_step_time() {
    let mut engine = MeasuredEngine::new(Some(4));
    engine.start(streamed(1), 100.0);
    for frames in 1..=10 {
        engine.output(1, frames, 100.0 + 0.25 * f64::from(frames));
    }
    engine.start(streamed(2), 102.6);
    engine.output(2, 1, 110.0);
    for frames in 11..=20 {
        engine.output(1, frames, 107.25 + 0.25 * f64::from(frames));
    }
    // Each frame (a piece of the stream) turns out to have held two tokens. Of the 19 gaps between
    // frames, one overlaps request 2's prefill. That leaves 18 gaps of two tokens and 0.25 s each.
    let measurement = engine.complete(1, 10, 40, 112.25);
    assert_eq!(measurement.decode_only_tokens, 36);
    assert_eq!(measurement.decode_only_us, 4_500_000);
    assert!(measurement.prefill_ran_alone);
}

#[test]
fn an_unstreamed_request_explains_no_silence_while_the_engines_counter_is_idle() {
    let mut engine = MeasuredEngine::new(Some(1));
    engine.start(unstreamed(1, None), 100.0);
    engine.journal.record_idle_counter(engine.at(112.0));
    assert_eq!(engine.first_verdict(1, 100), Verdict::EngineHung(20));
}

#[test]
fn clients_that_give_up_before_the_timeout_call_for_a_trial() {
    let mut engine = MeasuredEngine::new(Some(4));
    for (id, expected) in [(1, false), (2, false), (3, true)] {
        let start = 100.0 + 4.0 * id as f64;
        engine.start(streamed(id), start);
        let end = engine.at(start + 4.0);
        finish(&mut engine.journal, id, Outcome::Cancelled, end);
        assert_eq!(engine.journal.needs_trial(None, end), expected);
    }
}

#[test]
fn a_configured_timeout_ends_a_waiting_stream_but_not_the_unstreamed_request_before_it() {
    let mut engine = MeasuredEngine::new(None);
    engine.start(unstreamed(1, None), 100.0);
    engine.start(streamed(2), 101.0);
    let timeout = Duration::from_secs(4);
    assert_eq!(
        engine.check(2, 101, Some(timeout), 105),
        Some(Hang::Request(timeout))
    );
    assert_eq!(engine.check(1, 100, Some(timeout), 105), None);
}

fn with_tools(id: u128) -> JournalEntry {
    JournalEntry {
        may_hold_output: true,
        has_output_limit: false,
        ..streamed(id)
    }
}

fn trial(id: u128) -> JournalEntry {
    JournalEntry {
        issuer: crate::protocol::control::TRIAL.into(),
        ..streamed(id)
    }
}

#[test]
fn a_stream_with_tools_may_be_silent_until_a_trial_finds_a_hang_within_thirty_seconds() {
    let mut engine = MeasuredEngine::new(None);
    engine.start(with_tools(1), 100.0);
    assert!(!engine.journal.needs_trial(None, engine.at(109.0)));
    assert!(engine.journal.needs_trial(None, engine.at(110.0)));
    assert_eq!(engine.check(1, 100, None, 124), None);

    engine.start(trial(2), 110.0);
    assert_eq!(engine.first_verdict(2, 110), Verdict::EngineHung(15));
    assert!(matches!(
        engine.check(1, 100, None, 125),
        Some(Hang::Engine(_))
    ));
}

#[test]
fn an_idle_counter_finds_a_hang_behind_a_stream_with_tools() {
    let mut engine = MeasuredEngine::new(Some(1));
    engine.start(with_tools(1), 100.0);
    engine.journal.record_idle_counter(engine.at(112.0));
    assert_eq!(engine.first_verdict(1, 100), Verdict::EngineHung(20));
}

#[test]
fn on_a_serial_engine_a_trial_may_wait_behind_a_stream_with_tools() {
    let mut engine = MeasuredEngine::new(None);
    engine.journal.set_may_be_serial(true);
    engine.start(with_tools(1), 100.0);
    engine.start(trial(2), 110.0);
    assert_eq!(engine.check(2, 110, None, 200), None);
}

#[test]
fn a_model_load_explains_the_silence_of_other_requests_but_is_no_output() {
    let mut engine = MeasuredEngine::new(Some(4));
    engine.start(streamed(1), 100.0);
    engine.journal.record_model_load(engine.at(150.0));
    assert_eq!(engine.check(1, 100, None, 169), None);
    assert!(engine.check(1, 100, None, 170).is_some());
    assert!(engine.journal.last_output() <= engine.at(100.0));
}

#[test]
fn a_model_load_does_not_explain_the_silence_of_a_stream_that_is_under_way() {
    let mut engine = MeasuredEngine::new(Some(4));
    engine.start(streamed(1), 100.0);
    engine.output(1, 1, 100.0);
    engine.journal.record_model_load(engine.at(119.0));
    assert_eq!(engine.first_verdict(1, 100), Verdict::EngineHung(20));
}

#[test]
fn after_a_refusal_requests_wait_until_the_engine_has_finished_one() {
    let now = Instant::now();
    let mut journal = Journal::new(10, now);
    for id in 1..=3 {
        assert_eq!(journal.admit(streamed(id), id, now), Admission::Running);
    }
    journal.record_refusal(TicketId(3), now);
    finish(&mut journal, 3, Outcome::Refused, now);
    assert_eq!(journal.admit(streamed(4), 4, now), Admission::Waiting);
    finish(&mut journal, 1, Outcome::Completed, now);
    assert_eq!(journal.start_next(now), Some(4));
}

#[test]
fn the_refusal_limit_rises_although_no_request_ends() {
    let now = Instant::now();
    let mut journal = Journal::new(10, now);
    for id in 1..=2 {
        journal.admit(streamed(id), id, now);
    }
    journal.record_refusal(TicketId(2), now);
    finish(&mut journal, 2, Outcome::Refused, now);
    assert_eq!(journal.admit(streamed(3), 3, now), Admission::Waiting);
    assert!(!journal.raise_refusal_limit(now + Duration::from_secs(1)));
    assert!(journal.raise_refusal_limit(now + Duration::from_secs(2)));
    assert_eq!(journal.start_next(now), Some(3));
}

#[test]
fn a_refusal_that_an_unusually_large_request_explains_lowers_no_limit() {
    let several = |id| JournalEntry {
        sequences: 2,
        ..streamed(id)
    };
    for (running, refused) in [
        (streamed(1), with_prompt(2, 50_000)),
        (streamed(1), several(2)),
        (several(1), streamed(2)),
    ] {
        let now = Instant::now();
        let mut journal = Journal::new(10, now);
        journal.admit(running, (), now);
        journal.admit(refused, (), now);
        journal.record_refusal(TicketId(2), now);
        assert_eq!(journal.refusal_limit(), None);
    }
}

#[test]
fn the_output_of_an_abandoned_unstreamed_request_is_estimated() {
    // The speed is assumed to be 40 tokens a second.
    for (entry, is_engine_idle, expected) in [
        (unstreamed(1, None), false, 400),
        (unstreamed(1, Some(50)), false, 50),
        (
            JournalEntry {
                sequences: 3,
                ..unstreamed(1, Some(50))
            },
            false,
            150,
        ),
        (unstreamed(1, None), true, 0),
        (unstreamed(1, Some(1)), false, 0),
        (streamed(1), false, 0),
    ] {
        let start = Instant::now();
        let end = start + Duration::from_millis(10_010);
        let mut journal = Journal::new(10, start);
        journal.admit(entry, (), start);
        if is_engine_idle {
            journal.record_idle_counter(end);
        }
        let measurement = finish(&mut journal, 1, Outcome::Cancelled, end);
        assert_eq!(measurement.output_tokens, expected);
        assert!(measurement.output_estimated || expected == 0);
    }
}

#[test]
fn a_request_that_is_abandoned_on_an_engine_found_hung_has_no_output() {
    let start = Instant::now();
    let mut journal = Journal::new(10, start);
    journal.admit(streamed(1), (), start);
    let now = start + Duration::from_secs(60);
    let hang = journal.check_hang(TicketId(1), start, None, now);
    assert!(matches!(hang, Some(Hang::Engine(_))));
    journal.admit(unstreamed(2, None), (), now);
    let end = now + Duration::from_secs(8);
    let measurement = finish(&mut journal, 2, Outcome::Cancelled, end);
    assert_eq!(measurement.output_tokens, 0);
}

fn unusual(id: u128) -> JournalEntry {
    JournalEntry {
        key: "other".into(),
        is_unusual: true,
        ..streamed(id)
    }
}

#[test]
fn the_silence_of_an_unusual_request_ends_no_other_and_calls_for_a_trial() {
    let start = Instant::now();
    let mut journal = Journal::new(10, start);
    journal.admit(unstreamed(1, None), (), start);
    journal.admit(unusual(2), (), start);
    assert!(journal.needs_trial(None, start + DEFAULT_STALL_TIMEOUT / 2));
    let now = start + DEFAULT_STALL_TIMEOUT;
    let mut check = |id| journal.check_hang(TicketId(id), start, None, now);
    assert_eq!(check(2), Some(Hang::Request(DEFAULT_STALL_TIMEOUT)));
    assert_eq!(check(1), None);
}

#[test]
fn a_request_is_marked_if_it_ran_beside_an_unusual_one() {
    let now = Instant::now();
    let mut journal = Journal::new(10, now);
    journal.admit(streamed(1), (), now);
    journal.admit(unusual(2), (), now);
    assert_eq!(journal.waiting_due_to_unusual_requests(now), 1);
    assert!(finish(&mut journal, 2, Outcome::Completed, now).is_unusual);
    journal.admit(streamed(3), (), now);
    let neighbour = finish(&mut journal, 1, Outcome::Completed, now);
    assert!(neighbour.overlapped_unusual && !neighbour.is_unusual);
    assert!(!finish(&mut journal, 3, Outcome::Completed, now).overlapped_unusual);
}
