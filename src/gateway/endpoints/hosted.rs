//! What this gateway knows of one hosted API: whether it has asked for a pause, and what open requests
//! have reserved of its daily cap.
//!
//! The spend itself is in the store (see `dispatch::cap`). A request adds the most that it may cost
//! before it is sent. When it has been billed, the difference becomes a *correction* here, until a
//! background task writes that. A gateway that dies in between leaves the larger amount on record,
//! so the cap errs on the safe side.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::{
    protocol::{
        control::{FinishedRequest, Outcome},
        ids::TicketId,
    },
    store::FallbackAccount,
};

/// The pause after a 429 that names none. It doubles while such answers follow one another.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_DOUBLINGS: u32 = 6;
/// The longest pause that an API can ask for.
const MAX_PAUSE: Duration = Duration::from_secs(3600);
/// How long the status shows a problem that causes no pause.
const SHOW_PROBLEM_FOR: Duration = Duration::from_secs(60);
/// A reservation whose request has not been reported after this long is left as spent.
const MAX_RESERVATION_AGE: Duration = Duration::from_secs(2 * 3600);

#[derive(Default)]
pub struct HostedState(Mutex<State>);

#[derive(Default)]
struct State {
    paused_until: Option<Instant>,
    /// The number of pauses since the API last answered a request.
    pauses_in_a_row: u32,
    /// The latest problem, and until when the status shows it.
    problem: Option<(String, Instant)>,
    reservations: HashMap<TicketId, Reservation>,
    corrections: HashMap<FallbackAccount, f64>,
    /// For each key, the smallest amount for which the cap has had no room since the last
    /// corrections. It keeps waiting requests from asking the store again and again.
    refused: HashMap<Arc<str>, f64>,
    /// The day's spend at all gateways, when it was last read.
    dollars_today: f64,
    /// The requests that this gateway has sent to the API.
    requests: u64,
}

struct Reservation {
    account: FallbackAccount,
    dollars: f64,
    made_at: Instant,
}

impl HostedState {
    /// Returns how long the API is still to be left alone, if it is.
    pub fn pause_left(&self, now: Instant) -> Option<Duration> {
        let until = self.0.lock().paused_until?;
        (now < until).then(|| until - now)
    }

    /// Leaves the API alone for as long as it has `asked`, or else for a time that grows.
    pub fn pause(&self, asked: Option<Duration>, reason: &str, now: Instant) {
        let mut state = self.0.lock();
        // Requests that were under way together bring one pause, and not one each.
        if state.paused_until.is_none_or(|earlier| earlier <= now) {
            state.pauses_in_a_row = state.pauses_in_a_row.saturating_add(1);
        }
        let doublings = state.pauses_in_a_row.saturating_sub(1).min(MAX_DOUBLINGS);
        let until = now
            + asked
                .unwrap_or(FIRST_PAUSE * (1 << doublings))
                .min(MAX_PAUSE);
        state.paused_until = state.paused_until.max(Some(until));
        state.problem = Some((reason.into(), until));
    }

    pub fn count_request(&self) {
        self.0.lock().requests += 1;
    }

    pub fn requests(&self) -> u64 {
        self.0.lock().requests
    }

    /// Shows that the API has failed a request, unless a problem that says more is on show.
    pub fn record_failure(&self, now: Instant) {
        if self.problem(now).is_none() {
            let problem = "the API's answer was an error, or was cut off; see `usher requests`";
            self.record_problem(problem.into(), now);
        }
    }

    pub fn record_answer(&self) {
        self.0.lock().pauses_in_a_row = 0;
    }

    pub fn record_problem(&self, problem: String, now: Instant) {
        self.0.lock().problem = Some((problem, now + SHOW_PROBLEM_FOR));
    }

    pub fn problem(&self, now: Instant) -> Option<String> {
        let (problem, shown_until) = self.0.lock().problem.clone()?;
        (now < shown_until).then_some(problem)
    }

    pub fn dollars_today(&self) -> f64 {
        self.0.lock().dollars_today
    }

    pub fn set_dollars_today(&self, dollars: f64) {
        self.0.lock().dollars_today = dollars;
    }

    /// Tells whether the cap has just had no room for this much of a key's.
    pub fn has_just_refused(&self, key: &str, dollars: f64) -> bool {
        let refused = self.0.lock().refused.get(key).copied();
        refused.is_some_and(|refused| refused <= dollars)
    }

    pub fn record_refusal(&self, key: &Arc<str>, dollars: f64) {
        let mut state = self.0.lock();
        let smallest = state.refused.entry(key.clone()).or_insert(dollars);
        *smallest = smallest.min(dollars);
    }

    /// Remembers what a request has added to the store.
    pub fn record_reservation(
        &self,
        ticket: TicketId,
        account: FallbackAccount,
        dollars: f64,
        now: Instant,
    ) {
        let reservation = Reservation {
            account,
            dollars,
            made_at: now,
        };
        self.0.lock().reservations.insert(ticket, reservation);
    }

    /// Replaces a finished request's reservation, if it has one, with the `dollars` that its tokens
    /// cost. Returns what the request counts for in the cap, which is also what its key pays. Otherwise
    /// a key could use up the cap without touching its own budget.
    pub fn settle(&self, request: &FinishedRequest, dollars: f64) -> f64 {
        let mut state = self.0.lock();
        let Some(reservation) = state.reservations.remove(&request.ticket) else {
            return dollars;
        };
        // An API may go on with a request that was given up before any output, and charge for all.
        let is_given_up = matches!(request.outcome, Outcome::Cancelled | Outcome::Stalled);
        if is_given_up && request.measurement.first_output_us.is_none() {
            return reservation.dollars;
        }
        *state.corrections.entry(reservation.account).or_default() += dollars - reservation.dollars;
        dollars
    }

    /// Takes the changes that are to be written to the store.
    pub fn take_corrections(&self, now: Instant) -> HashMap<FallbackAccount, f64> {
        let mut state = self.0.lock();
        state
            .reservations
            .retain(|_, reservation| now < reservation.made_at + MAX_RESERVATION_AGE);
        std::mem::take(&mut state.corrections)
    }

    /// Has each key ask the store again, since the cap may have room now.
    pub fn forget_refusals(&self) {
        self.0.lock().refused.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_until_the_api_answers_unless_it_names_one() {
        let state = HostedState::default();
        let mut now = Instant::now();
        for seconds in [1, 2, 4, 8, 16, 32, 64, 64] {
            state.pause(None, "busy", now);
            assert_eq!(state.pause_left(now), Some(Duration::from_secs(seconds)));
            now += Duration::from_secs(seconds);
            assert_eq!((state.pause_left(now), state.problem(now)), (None, None));
        }
        state.record_answer();
        state.pause(None, "busy", now);
        assert_eq!(state.pause_left(now), Some(FIRST_PAUSE));
        state.pause(Some(Duration::MAX), "busy", now);
        assert_eq!(state.pause_left(now), Some(MAX_PAUSE));
    }
}
