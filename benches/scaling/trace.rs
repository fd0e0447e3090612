//! Reads one of Azure's LLM inference traces, repeats it into a simulated day, and replays that day
//! against a pool. A trace is a recording of real requests' times and lengths, without their text.

use std::{cell::RefCell, error::Error, path::Path, time::Duration};

use jiff::civil::DateTime;
use usher::bench::{
    DailyCycle, Hardware, PoolSetup, ReplayTotals, Request, RequestTiming, SizingRule,
};

/// The trace plays at twice its recorded speed at noon, and at half of it at midnight.
const DAY: DailyCycle = DailyCycle {
    duration: Duration::from_secs(24 * 3600),
    peak_pace: 2.0,
    swing: 4.0,
};
pub const MINUTES_PER_DAY: usize = 24 * 60;
/// A request is on time if it gets a slot within this time.
const MAX_WAIT: Duration = Duration::from_secs(2);
/// A day passes if this share of its requests is on time.
const REQUIRED_ATTAINMENT: f64 = 0.95;

pub struct Trace {
    rows: Vec<Row>,
}

#[derive(Clone, Copy)]
struct Row {
    /// Seconds since the previous request.
    gap: f64,
    prompt_tokens: u32,
    output_tokens: u32,
}

/// The result of one simulated day.
pub struct DayResult {
    pub totals: ReplayTotals,
    /// For each minute of the day, how many of the requests that arrived in it were on time.
    pub on_time_by_minute: Vec<u32>,
    /// The share of requests whose first token, and not only their slot, came within `MAX_WAIT`.
    pub first_token_attainment: f64,
}

impl DayResult {
    /// Returns whether enough requests were on time.
    pub fn passes(&self) -> bool {
        self.totals.attainment() >= REQUIRED_ATTAINMENT
    }

    /// Orders results by their cost, the cheapest first.
    pub fn cmp_cost(&self, other: &Self) -> std::cmp::Ordering {
        self.totals.dollars.total_cmp(&other.totals.dollars)
    }
}

impl Trace {
    /// Reads a CSV file with a header, whose columns are the time, the prompt tokens and the output
    /// tokens.
    pub fn read(path: &Path) -> Result<Self, Box<dyn Error>> {
        let mut rows = Vec::new();
        let mut previous_time: Option<DateTime> = None;
        for line in std::fs::read_to_string(path)?.lines().skip(1) {
            let [time, prompt, output] = line.split(',').collect::<Vec<_>>()[..] else {
                return Err(line.into());
            };
            let time = time.parse()?;
            rows.push(Row {
                gap: previous_time
                    .map_or(0.0, |previous| previous.duration_until(time).as_secs_f64()),
                prompt_tokens: prompt.parse()?,
                output_tokens: output.parse()?,
            });
            previous_time = Some(time);
        }
        Ok(Self { rows })
    }

    /// Repeats the trace until the day is full, and returns each row with its arrival time.
    fn day(&self) -> impl Iterator<Item = (Duration, Row)> {
        DAY.schedule(self.rows.iter().cycle().map(|&row| (row.gap, row)))
    }

    /// Returns, for each minute, how many reference engines its requests would keep fully busy.
    pub fn work_by_minute(&self) -> Vec<f64> {
        let engine = Hardware::REFERENCE;
        // A step gives each running request a token. In a full batch, its fixed time is shared
        // among all slots.
        let per_output_token = engine.step / engine.slots + engine.per_request;
        let mut work = vec![0.0; MINUTES_PER_DAY];
        for (arrival, row) in self.day() {
            let engine_time =
                engine.per_prefill_token * row.prompt_tokens + per_output_token * row.output_tokens;
            work[minute_of(arrival)] += engine_time.as_secs_f64() / 60.0;
        }
        work
    }

    /// Replays the day. The pool is sized by `sizing_rule`, or else by usher's scaler.
    pub fn play(&self, setup: &PoolSetup, sizing_rule: Option<SizingRule>) -> DayResult {
        let on_time_by_minute = RefCell::new(vec![0; MINUTES_PER_DAY]);
        let first_tokens_on_time = RefCell::new(0u32);
        // The replay calls this once for each finished request, so it also keeps the two counts.
        let count_and_judge = |timing: &RequestTiming| {
            let is_on_time = timing.slot_wait <= MAX_WAIT;
            if is_on_time {
                on_time_by_minute.borrow_mut()[minute_of(timing.arrived_at)] += 1;
            }
            if timing.first_token <= MAX_WAIT {
                *first_tokens_on_time.borrow_mut() += 1;
            }
            is_on_time
        };
        let arrivals = self.day().map(|(arrival, row)| {
            (
                arrival,
                Request::unrelated(row.prompt_tokens, row.output_tokens),
            )
        });
        let totals = setup.replay(arrivals, DAY.duration, &count_and_judge, sizing_rule);
        let requests = self.day().count();
        DayResult {
            totals,
            on_time_by_minute: on_time_by_minute.into_inner(),
            first_token_attainment: f64::from(first_tokens_on_time.into_inner()) / requests as f64,
        }
    }
}

/// Returns the minute of the day that `time` falls in.
pub fn minute_of(time: Duration) -> usize {
    time.as_secs() as usize / 60
}
