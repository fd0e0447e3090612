use std::time::Duration;

use super::*;

fn entry(id: u128) -> Entry {
    Entry {
        ticket: TicketId(id),
        key: "app".into(),
        issuer: "gateway".into(),
        prompt: 10,
        output: 100,
        bounded: true,
        streamed: true,
        proxied: false,
    }
}

#[test]
fn requests_beyond_the_slots_wait_in_order_up_to_the_bound() {
    let now = Instant::now();
    let mut journal = Journal::new(2, now);
    journal.set_slots(Some(1));
    let admissions = [1, 2, 3, 4].map(|id| journal.admit(entry(id), id, now));
    assert_eq!(
        admissions,
        [
            Admission::Running,
            Admission::Waiting,
            Admission::Waiting,
            Admission::Full
        ]
    );

    journal.finish(
        TicketId(2),
        Outcome::Cancelled.into(),
        Measure::default(),
        now,
    );
    assert_eq!(
        journal.promote(now),
        None,
        "a request that left the queue frees no slot"
    );
    journal.finish(
        TicketId(1),
        Outcome::Completed.into(),
        Measure::default(),
        now,
    );
    assert_eq!(
        (journal.promote(now), journal.promote(now)),
        (Some(3), None)
    );
}

#[test]
fn no_setting_lets_a_worker_have_more_than_the_most_open() {
    let now = Instant::now();
    let mut journal = Journal::new(u32::MAX, now);
    assert!((0..65_536).all(|id| journal.admit(entry(id), (), now) != Admission::Full));
    assert_eq!(journal.admit(entry(65_536), (), now), Admission::Full);
}

#[test]
fn the_batch_is_the_mean_over_the_time_that_the_request_ran() {
    let start = Instant::now();
    let at = |seconds| start + Duration::from_secs(seconds);
    let mut journal = Journal::new(0, start);
    journal.admit(entry(1), (), at(0));
    journal.admit(entry(2), (), at(3));
    let first = journal
        .finish(
            TicketId(1),
            Outcome::Completed.into(),
            Measure::default(),
            at(4),
        )
        .unwrap();
    assert_eq!((first.batch, first.ran_us), (1.25, 4_000_000));
}

#[test]
fn an_absent_gateway_costs_bounded_memory_and_holds_up_no_other() {
    let mut journal = Journal::<()>::new(0, Instant::now());
    let (present, absent) = (journal.subscribe(), journal.subscribe());
    (0..10_000).for_each(|id| journal.turn_away(entry(id), Outcome::Invalid));
    journal.acknowledge(present, 9_999);
    assert_eq!(journal.snapshot(present, Instant::now()).1.len(), 1);
    assert_eq!(
        journal.snapshot(absent, Instant::now()).1.len(),
        MAX_UNACKNOWLEDGED
    );
}

/// An engine that has shown 10 ms a token and 0.5 ms a prompt token, on a clock in seconds.
struct Timed(Journal<()>, Instant);

impl Timed {
    fn new(slots: Option<u32>) -> Self {
        let start = Instant::now();
        let mut timed = Self(Journal::new(0, start), start);
        timed.0.set_slots(slots);
        timed.start(
            Entry {
                prompt: 10_000,
                ..entry(0)
            },
            0.0,
        );
        (1..=100).for_each(|written| timed.write(0, written, 5.0 + 0.01 * f64::from(written)));
        timed.finish(0, 10_000, 100, 6.0);
        timed
    }

    fn at(&self, seconds: f64) -> Instant {
        self.1 + Duration::from_secs_f64(seconds)
    }

    fn start(&mut self, entry: Entry, at: f64) {
        self.0.admit(entry, (), self.at(at));
    }

    fn write(&mut self, id: u128, written: u32, at: f64) {
        self.0.progress(TicketId(id), written, self.at(at));
    }

    fn finish(&mut self, id: u128, prompt_tokens: u32, output_tokens: u32, at: f64) -> Measure {
        let counts = Measure {
            prompt_tokens,
            output_tokens,
            ..Measure::default()
        };
        self.0
            .finish(TicketId(id), Outcome::Completed.into(), counts, self.at(at))
            .unwrap()
    }

    /// How many seconds after `since` the request is given up, and whether the engine is blamed.
    fn gives_up(&mut self, id: u128, since: u32) -> (u32, bool) {
        let verdict = |waited: u32| {
            let stall = self.0.stall(
                TicketId(id),
                self.at(since.into()),
                None,
                self.at((since + waited).into()),
            )?;
            Some((waited, matches!(stall, Stall::Engine(_))))
        };
        (0..).find_map(verdict).unwrap()
    }
}

fn plain(id: u128, output: Option<u32>) -> Entry {
    Entry {
        streamed: false,
        bounded: output.is_some(),
        output: output.unwrap_or(256),
        ..entry(id)
    }
}

#[test]
fn a_hang_is_found_in_twenty_seconds_however_many_prompts_pile_up_and_then_ends_them_all() {
    let mut timed = Timed::new(Some(64));
    timed.start(entry(1), 100.0);
    timed.start(plain(2, None), 101.0);
    (3..20).for_each(|id| {
        timed.start(
            Entry {
                prompt: 50_000,
                ..entry(id)
            },
            100.0 + id as f64,
        )
    });
    assert_eq!(timed.gives_up(1, 100), (20, true));
    assert_eq!(
        [timed.gives_up(2, 120), timed.gives_up(19, 120)],
        [(0, true); 2]
    );
}

#[test]
fn a_long_prompt_excuses_its_own_silence_and_that_of_the_streams_that_it_holds_up() {
    for id in [1, 2] {
        let mut timed = Timed::new(Some(64));
        timed.start(entry(1), 99.0);
        timed.write(1, 1, 100.0);
        // It takes 50 s at the learned rate.
        timed.start(
            Entry {
                prompt: 100_000,
                ..entry(2)
            },
            100.1,
        );
        let (waited, _) = timed.gives_up(id, 100);
        assert!((150..300).contains(&waited), "{waited}");
    }
}

#[test]
fn a_request_that_waits_inside_a_working_engine_is_no_hang() {
    let mut timed = Timed::new(None);
    timed.start(entry(1), 100.0);
    for second in 101..700 {
        timed.0.saw_output(timed.at(second.into()));
        assert_eq!(
            timed
                .0
                .stall(TicketId(1), timed.at(100.0), None, timed.at(second.into())),
            None
        );
    }
    assert_eq!(timed.gives_up(1, 100), (600, false));
}

#[test]
fn an_engine_that_may_run_one_request_at_a_time_gets_the_time_for_the_plain_one_before() {
    for (slots, expected) in [(None, (600, false)), (Some(4), (20, true))] {
        let mut timed = Timed::new(slots);
        timed.start(plain(1, None), 90.0);
        timed.start(entry(2), 100.0);
        assert_eq!(timed.gives_up(2, 100), expected);
    }
}

#[test]
fn a_plain_request_gets_the_time_for_its_output_and_without_a_limit_calls_for_a_canary() {
    let mut timed = Timed::new(Some(4));
    timed.start(plain(1, Some(1000)), 100.0);
    assert_eq!(
        [109.0, 110.0].map(|at| timed.0.needs_canary(None, timed.at(at))),
        [false, true]
    );
    assert_eq!(timed.gives_up(1, 100), (41, true));
}

#[test]
fn the_pause_for_anothers_prompt_is_kept_out_of_the_time_per_token() {
    let mut timed = Timed::new(Some(4));
    timed.start(entry(1), 100.0);
    (1..=10).for_each(|written| timed.write(1, written, 100.0 + 0.25 * f64::from(written)));
    timed.start(entry(2), 102.6);
    timed.write(2, 1, 110.0);
    (11..=20).for_each(|written| timed.write(1, written, 107.25 + 0.25 * f64::from(written)));
    // Each frame turns out to have held two tokens.
    let Measure {
        quiet_tokens,
        quiet_us,
        read_alone,
        ..
    } = timed.finish(1, 10, 40, 112.25);
    assert_eq!((quiet_tokens, quiet_us, read_alone), (36, 4_500_000, true));
}

#[test]
fn an_engines_own_counter_leaves_a_plain_request_no_excuse() {
    let mut timed = Timed::new(Some(1));
    timed.start(plain(1, None), 100.0);
    timed.0.saw_no_output(timed.at(112.0));
    assert_eq!(timed.gives_up(1, 100), (20, true));
}

#[test]
fn clients_that_give_up_first_call_for_a_canary() {
    let mut timed = Timed::new(Some(4));
    for (id, needs_canary) in [(1, false), (2, false), (3, true)] {
        let at = 100.0 + 4.0 * id as f64;
        timed.start(entry(id), at);
        timed.0.finish(
            TicketId(id),
            Outcome::Cancelled.into(),
            Measure::default(),
            timed.at(at + 4.0),
        );
        assert_eq!(timed.0.needs_canary(None, timed.at(at + 4.0)), needs_canary);
    }
}

#[test]
fn a_set_timeout_ends_a_stream_that_may_be_held_back_but_not_the_plain_request_before_it() {
    let mut timed = Timed::new(None);
    timed.start(plain(1, None), 100.0);
    timed.start(entry(2), 101.0);
    let mut stall = |id, since| {
        timed.0.stall(
            TicketId(id),
            timed.at(since),
            Some(Duration::from_secs(4)),
            timed.at(105.0),
        )
    };
    assert_eq!(
        [stall(2, 101.0), stall(1, 100.0)],
        [Some(Stall::Request(Duration::from_secs(4))), None]
    );
}
