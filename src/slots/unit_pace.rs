//! Decides how long a request that generates no text may be silent. Such a request is measured in
//! units, such as seconds of audio or images, and shows nothing until it ends.
//!
//! The time for a unit varies widely: with an image's size, or a file's compression. So the running
//! requests are allowed eight times the *slowest* pace that the engine has shown. For example, an
//! engine's slowest image has taken 6 s. With requests for 1 and 3 images running, it has hung after
//! 4 × 6 × 8 = 192 s in which none ends.
//!
//! A larger image, or one with more steps, may take a hundred times as long as the slowest so far. So
//! images get at least 10 minutes, unless the endpoint sets `stall_timeout` or the engine fails its probes.
//!
//! The units of an HTTP service are only what clients say, and its jobs may last from a millisecond
//! to many minutes. So that rule applies to a service only if its endpoint sets `stall_timeout`, or
//! while it fails its probes.

use std::time::{Duration, Instant};

use super::{DEFAULT_STALL_TIMEOUT, Journal, JournalEntry};
use crate::{
    dialect::unit_work::Unit,
    protocol::control::{Measurement, Outcome},
};

/// Work may take this many times as long as at the slowest pace so far.
const SLACK: f64 = 8.0;
/// The seconds that work is allowed until a request has completed, unless `stall_timeout` is set.
/// The first request often loads a model or compiles it. Images are always allowed this long.
const UNKNOWN_WORK_SECONDS: f64 = 600.0;

/// How fast an engine has done work in units.
#[derive(Debug, Default)]
pub(super) struct UnitPace {
    /// The most seconds that a completed request has taken for each of its units.
    slowest: Option<f64>,
}

impl UnitPace {
    /// Gives an ended request's `measurement` its units, and learns from it.
    pub fn finish(
        &mut self,
        entry: &JournalEntry,
        outcome: Outcome,
        measurement: &mut Measurement,
    ) {
        // The events of a streamed transcript or image are no tokens, unless the engine says so.
        if measurement.output_estimated {
            measurement.output_tokens = 0;
            measurement.output_estimated = false;
        }
        // The engine's own count, if its reply had one, is better than the request's estimate.
        if measurement.units == 0 && matches!(outcome, Outcome::Completed | Outcome::Cancelled) {
            measurement.units = entry.units;
        }
        if outcome == Outcome::Completed {
            let ran_us = measurement
                .ran_us
                .saturating_sub(measurement.client_wait_us);
            let pace = ran_us as f64 / 1e6 / f64::from(entry.units);
            self.slowest = Some(self.slowest.map_or(pace, |slowest| slowest.max(pace)));
        }
    }
}

impl<W> Journal<W> {
    /// Tells whether running work in units explains that a probe has timed out. Many servers answer
    /// nothing else while they compute.
    pub fn is_busy_with_units(&self, stall_timeout: Option<Duration>, now: Instant) -> bool {
        let starts = self
            .running_requests()
            .filter(|(request, _)| request.entry.units > 0);
        let Some(first_start) = starts.map(|(_, started_at)| started_at).min() else {
            return false;
        };
        let silence = now.saturating_duration_since(first_start.max(self.last_output()));
        silence < stall_timeout.unwrap_or(DEFAULT_STALL_TIMEOUT)
            || silence.as_secs_f64() < self.time_at_slowest_pace(stall_timeout)
    }

    /// Returns the seconds of silence that the running work in units explains. `is_failing_probes`
    /// says that the engine shows no other sign of life.
    pub(super) fn unit_work_allowance(
        &self,
        stall_timeout: Option<Duration>,
        is_failing_probes: bool,
    ) -> f64 {
        let at_slowest_pace = self.time_at_slowest_pace(stall_timeout);
        if stall_timeout.is_some() || is_failing_probes {
            return at_slowest_pace;
        }
        self.running_requests()
            .map(|(request, _)| least_allowance(&request.entry))
            .fold(at_slowest_pace, f64::max)
    }

    fn time_at_slowest_pace(&self, stall_timeout: Option<Duration>) -> f64 {
        let units: f64 = self
            .running_requests()
            .map(|(request, _)| f64::from(request.entry.units))
            .sum();
        match self.unit_pace.slowest {
            Some(pace) => units * pace * SLACK,
            None if units > 0.0 && stall_timeout.is_none() => UNKNOWN_WORK_SECONDS,
            None => 0.0,
        }
    }
}

/// Returns the seconds that a request is allowed because its units say little about its time.
fn least_allowance(entry: &JournalEntry) -> f64 {
    let unit = entry
        .asked
        .as_ref()
        .and_then(|asked| Unit::of_route(&asked.route));
    match unit {
        _ if entry.is_for_service => f64::INFINITY,
        Some(Unit::Image) => UNKNOWN_WORK_SECONDS,
        _ => 0.0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        protocol::{ids::TicketId, models::RouteAndModel},
        request::{Flow, RequestInfo},
        slots::Hang,
    };

    fn start(journal: &mut Journal<()>, id: u128, units: u32, is_for_service: bool, now: Instant) {
        let info = RequestInfo::new(
            TicketId(id),
            "app".into(),
            "gateway".into(),
            Flow::Proxy,
            units,
        );
        let entry = JournalEntry {
            units,
            is_for_service,
            ..JournalEntry::of(&info)
        };
        journal.admit(entry, (), now);
    }

    /// Returns the seconds after which a request of 4 units ends, on an engine that may have done one
    /// unit in 6 s.
    fn time_to_hang(
        is_measured: bool,
        is_service: bool,
        stall_timeout: Option<u64>,
    ) -> (u64, Hang) {
        let mut now = Instant::now();
        let mut journal = Journal::new(8, now);
        if is_measured {
            start(&mut journal, 1, 1, is_service, now);
            now += Duration::from_secs(6);
            let done = journal.finish(
                TicketId(1),
                Outcome::Completed.into(),
                Measurement::default(),
                now,
            );
            assert_eq!(done.unwrap().units, 1);
        }
        start(&mut journal, 2, 4, is_service, now);
        let stall_timeout = stall_timeout.map(Duration::from_secs);
        let check = |seconds| {
            let later = now + Duration::from_secs(seconds);
            Some((
                seconds,
                journal.check_hang(TicketId(2), now, stall_timeout, later)?,
            ))
        };
        (1..=3600).find_map(check).unwrap()
    }

    #[test]
    fn a_model_gets_eight_times_its_slowest_pace() {
        assert!(matches!(
            time_to_hang(true, false, None),
            (192, Hang::Engine(_))
        ));
        assert!(matches!(
            time_to_hang(false, false, None),
            (600, Hang::Engine(_))
        ));
        assert!(matches!(
            time_to_hang(false, false, Some(30)),
            (30, Hang::Engine(_))
        ));
    }

    #[test]
    fn a_quick_image_does_not_make_a_slow_one_a_hang() {
        let now = Instant::now();
        let mut journal = Journal::new(8, now);
        journal.unit_pace.slowest = Some(1.0);
        let info = RequestInfo::new(TicketId(1), "app".into(), "gateway".into(), Flow::Proxy, 1);
        let asked = RouteAndModel {
            route: "/v1/images/edits".into(),
            model: None,
        };
        let entry = JournalEntry {
            units: 1,
            asked: Some(asked),
            ..JournalEntry::of(&info)
        };
        journal.admit(entry, (), now);
        assert_eq!(journal.unit_work_allowance(None, false), 600.0);
        assert_eq!(journal.unit_work_allowance(None, true), 8.0);
    }

    #[test]
    fn a_service_gets_an_hour_unless_its_endpoint_sets_a_timeout() {
        assert!(matches!(
            time_to_hang(true, true, None),
            (3600, Hang::Request(_))
        ));
        assert!(matches!(
            time_to_hang(true, true, Some(30)),
            (192, Hang::Engine(_))
        ));
    }
}
