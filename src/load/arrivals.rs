//! The load that one stage of a load test applies, and the times at which its requests are due.
//!
//! A stage is a period of the test at one level of load. A trace is a recording of real requests'
//! times and lengths, without their text. A conversation is one or more requests (turns) that one
//! simulated client sends in order.

use std::{fmt, time::Duration};

use rand::{SeedableRng, rngs::Xoshiro256PlusPlus};
use rand_distr::{Distribution, Gamma};

/// The latest due time: later than any run lasts, but small enough to add to an `Instant`.
const NEVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// The load that one stage applies. The stage sends until it reaches `requests`, `duration` or the
/// end of a replayed trace, whichever comes first. It gives up early if it gets only failures.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct StageSpec {
    pub arrivals: ArrivalPattern,
    /// The number of simulated clients, and so the most requests that may be open at once. `None`
    /// leaves only `MAX_CLIENTS` in `dispatch.rs`, which is 60,000.
    pub concurrency: Option<u32>,
    /// The most requests that the stage sends.
    pub requests: Option<u64>,
    /// The longest that the stage sends for.
    pub duration: Option<Duration>,
}

impl StageSpec {
    /// The concurrency of a closed loop or a warm-up, if the user gives none.
    pub const DEFAULT_CONCURRENCY: u32 = 8;
}

/// The rule for when requests are due.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ArrivalPattern {
    /// A closed loop: a conversation is due when a client is free, but no sooner than `stagger`
    /// after the previous conversation was.
    Closed { stagger: Duration },
    /// An open loop: conversations are due on a schedule, whether or not earlier ones have ended.
    Open {
        /// Requests per second, at the stage's start.
        rate: f64,
        /// Requests per second at the stage's end, if the rate changes linearly until then.
        ramp_to: Option<f64>,
        /// The shape of the gamma distribution of the gaps between requests. 1 gives Poisson
        /// arrivals, and lower is burstier. `None` spaces the requests evenly.
        burstiness: Option<f64>,
    },
    /// Requests are due at the times that a trace recorded, divided by `speed`.
    Replay { speed: f64 },
}

impl ArrivalPattern {
    /// A closed loop in which all clients start at once.
    pub const CLOSED: Self = Self::Closed {
        stagger: Duration::ZERO,
    };

    /// Returns the requests per second at which an open loop starts, and `None` for any other rule.
    pub fn rate(self) -> Option<f64> {
        match self {
            Self::Open { rate, .. } => Some(rate),
            Self::Closed { .. } | Self::Replay { .. } => None,
        }
    }
}

/// Writes the stage's name, such as `concurrency 8` or `20 requests/s, at most 64 at once`.
impl fmt::Display for StageSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.arrivals {
            ArrivalPattern::Closed { .. } => {
                return write!(f, "concurrency {}", self.concurrency.unwrap_or_default());
            }
            ArrivalPattern::Open { rate, ramp_to, .. } => match ramp_to {
                Some(end_rate) => write!(f, "{rate} to {end_rate} requests/s")?,
                None => write!(f, "{rate} requests/s")?,
            },
            ArrivalPattern::Replay { speed } => write!(f, "replay at {speed}×")?,
        }
        if let Some(concurrency) = self.concurrency {
            write!(f, ", at most {concurrency} at once")?;
        }
        Ok(())
    }
}

/// Yields the due time of each conversation of a stage.
pub struct Schedule {
    spec: StageSpec,
    rng: Xoshiro256PlusPlus,
    /// When the next conversation would be due, in seconds, at a rate of one request a second.
    /// Keeping the rate out of this clock lets the same random gaps serve a rate that changes.
    unit_rate_time: f64,
}

impl Schedule {
    pub fn new(spec: StageSpec, seed: u64) -> Self {
        Self {
            spec,
            rng: Xoshiro256PlusPlus::seed_from_u64(seed),
            unit_rate_time: 0.0,
        }
    }

    /// Returns when the next conversation is due, from the stage's start. `None` means as soon as a
    /// client is free. `trace_time` is the conversation's time in a trace, if it comes from one.
    pub fn next(&mut self, trace_time: Option<Duration>, turns: usize) -> Option<Duration> {
        let seconds = match self.spec.arrivals {
            ArrivalPattern::Closed { .. } => return None,
            ArrivalPattern::Replay { speed } => trace_time?.as_secs_f64() / speed,
            ArrivalPattern::Open {
                rate,
                ramp_to,
                burstiness,
            } => {
                let unit_rate_time = self.unit_rate_time;
                // The rate is in requests, so a conversation of three turns takes up three gaps.
                self.unit_rate_time += self.draw_gap(burstiness) * turns as f64;
                match ramp_to {
                    Some(end_rate) if end_rate != rate => {
                        self.time_on_ramp(unit_rate_time, rate, end_rate)
                    }
                    _ => unit_rate_time / rate,
                }
            }
        };
        Some(Duration::try_from_secs_f64(seconds).map_or(NEVER, |offset| offset.min(NEVER)))
    }

    /// Draws the gap to the next request, from a distribution whose mean is 1.
    fn draw_gap(&mut self, burstiness: Option<f64>) -> f64 {
        match burstiness.and_then(|shape| Gamma::new(shape, shape.recip()).ok()) {
            Some(gaps) => gaps.sample(&mut self.rng),
            None => 1.0,
        }
    }

    /// Returns the second by which `requests` requests have been due, if the rate changes linearly
    /// over the stage and then stays at `end_rate`.
    ///
    /// By second `t` of the ramp, `start_rate * t + slope * t² / 2` requests are due, and this
    /// solves for `t`. From 10 to 30 requests a second over 100 s, the slope is 0.2. Request 750
    /// comes when the rate is √(10² + 2 × 0.2 × 750) = 20, which is at (20 - 10) / 0.2 = 50 s.
    fn time_on_ramp(&self, requests: f64, start_rate: f64, end_rate: f64) -> f64 {
        let mean_rate = start_rate.midpoint(end_rate);
        let ramp_seconds = match self.spec.duration {
            Some(duration) => duration.as_secs_f64(),
            None => self.spec.requests.unwrap_or(1) as f64 / mean_rate,
        };
        let requests_on_ramp = ramp_seconds * mean_rate;
        if requests >= requests_on_ramp {
            return ramp_seconds + (requests - requests_on_ramp) / end_rate;
        }
        let slope = (end_rate - start_rate) / ramp_seconds;
        let rate_reached = (start_rate * start_rate + 2.0 * slope * requests).sqrt();
        (rate_reached - start_rate) / slope
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the due times, in seconds, of 20,000 requests that start at 10 a second.
    fn due_times(ramp_to: Option<f64>, burstiness: Option<f64>, seed: u64) -> Vec<f64> {
        let spec = StageSpec {
            arrivals: ArrivalPattern::Open {
                rate: 10.0,
                ramp_to,
                burstiness,
            },
            concurrency: None,
            requests: Some(20_000),
            duration: None,
        };
        let mut schedule = Schedule::new(spec, seed);
        (0..20_000)
            .map(|_| schedule.next(None, 1).unwrap().as_secs_f64())
            .collect()
    }

    #[test]
    fn burstiness_changes_the_spread_of_gaps_but_not_the_rate() {
        // A gamma distribution's coefficient of variation is 1 / √shape.
        for (burstiness, variation) in [(None, 0.0), (Some(1.0), 1.0), (Some(0.25), 2.0)] {
            let gaps: Vec<f64> = due_times(None, burstiness, 1)
                .windows(2)
                .map(|pair| pair[1] - pair[0])
                .collect();
            let count = gaps.len() as f64;
            let mean = gaps.iter().sum::<f64>() / count;
            let variance = gaps.iter().map(|gap| (gap - mean).powi(2)).sum::<f64>() / count;
            let deviation = variance.sqrt();
            assert!((mean - 0.1).abs() < 0.004, "{mean}");
            assert!((deviation / mean - variation).abs() < 0.1, "{deviation}");
        }
    }

    #[test]
    fn the_seed_determines_the_due_times() {
        assert_eq!(due_times(None, Some(1.0), 1), due_times(None, Some(1.0), 1));
        assert_ne!(due_times(None, Some(1.0), 1), due_times(None, Some(1.0), 2));
    }

    #[test]
    fn a_ramp_changes_the_rate_linearly_up_or_down() {
        for (end_rate, ramp_seconds) in [(30.0, 1000.0), (6.0, 2500.0)] {
            let times = due_times(Some(end_rate), None, 1);
            for progress in [0.0, 0.5, 0.99] {
                let window_start = progress * ramp_seconds;
                let window = window_start..window_start + 10.0;
                let rate = times.iter().filter(|time| window.contains(*time)).count() as f64 / 10.0;
                let expected = 10.0 + (end_rate - 10.0) * progress;
                assert!((rate - expected).abs() < 0.3, "{rate} at {progress}");
            }
        }
    }
}
