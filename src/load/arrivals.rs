//! When requests are due.

use std::{fmt, time::Duration};

use rand::{SeedableRng, rngs::Xoshiro256PlusPlus};
use rand_distr::{Distribution, Gamma};

/// Later than any run lasts, and early enough to add to an instant.
const NEVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Pace {
    pub arrivals: Arrivals,
    /// The most requests at once.
    pub concurrency: Option<u32>,
    /// The stage sends until it reaches either of these, or the end of a trace.
    pub requests: Option<u64>,
    pub duration: Option<Duration>,
}

impl Pace {
    pub const DEFAULT_CONCURRENCY: u32 = 8;
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Arrivals {
    /// A request is due when there is room for it, but no sooner than `stagger` after the one before.
    Closed { stagger: Duration },
    /// Requests are due on a schedule, whatever has become of earlier ones.
    Open {
        /// Per second.
        rate: f64,
        /// The rate at the stage's end.
        ramp_to: Option<f64>,
        /// The shape of the gaps' gamma distribution: 1 is Poisson, lower is burstier, and `None` is even.
        burstiness: Option<f64>,
    },
    /// At a trace's own times, divided by `speed`.
    Replay { speed: f64 },
}

impl Arrivals {
    pub const CLOSED: Self = Self::Closed {
        stagger: Duration::ZERO,
    };

    pub fn rate(self) -> Option<f64> {
        if let Self::Open { rate, .. } = self {
            Some(rate)
        } else {
            None
        }
    }
}

impl fmt::Display for Pace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.arrivals {
            Arrivals::Closed { .. } => {
                return write!(f, "concurrency {}", self.concurrency.unwrap_or_default());
            }
            Arrivals::Open {
                rate,
                ramp_to: Some(end),
                ..
            } => write!(f, "{rate} to {end} requests/s"),
            Arrivals::Open { rate, .. } => write!(f, "{rate} requests/s"),
            Arrivals::Replay { speed } => write!(f, "replay at {speed}×"),
        }?;
        self.concurrency
            .map_or(Ok(()), |cap| write!(f, ", at most {cap} at once"))
    }
}

pub struct Schedule {
    pace: Pace,
    rng: Xoshiro256PlusPlus,
    /// Where the next arrival falls, on a clock that runs at one request a second.
    position: f64,
}

impl Schedule {
    pub fn new(pace: Pace, seed: u64) -> Self {
        Self {
            pace,
            rng: SeedableRng::seed_from_u64(seed),
            position: 0.0,
        }
    }

    /// When the next conversation is due, from the stage's start. `None` means whenever there is room.
    pub fn next(&mut self, traced: Option<Duration>, requests: usize) -> Option<Duration> {
        let seconds = match self.pace.arrivals {
            Arrivals::Closed { .. } => return None,
            Arrivals::Replay { speed } => traced?.as_secs_f64() / speed,
            Arrivals::Open {
                rate,
                ramp_to,
                burstiness,
            } => {
                let gaps = burstiness.and_then(|shape| Gamma::new(shape, shape.recip()).ok());
                let position = self.position;
                self.position +=
                    gaps.map_or(1.0, |gaps| gaps.sample(&mut self.rng)) * requests as f64;
                ramp_to
                    .filter(|&end| end != rate)
                    .map_or(position / rate, |end| self.on_ramp(position, rate, end))
            }
        };
        Some(Duration::try_from_secs_f64(seconds).map_or(NEVER, |at| at.min(NEVER)))
    }

    /// When `position` requests have come, if the rate moves in a straight line over the stage and then stays.
    fn on_ramp(&self, position: f64, from: f64, to: f64) -> f64 {
        let by_count = self.pace.requests.unwrap_or(1) as f64 / from.midpoint(to);
        let span = self
            .pace
            .duration
            .map_or(by_count, |duration| duration.as_secs_f64());
        let (slope, during) = ((to - from) / span, span * from.midpoint(to));
        if position >= during {
            return span + (position - during) / to;
        }
        ((from * from + 2.0 * slope * position).sqrt() - from) / slope
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn times(ramp_to: Option<f64>, burstiness: Option<f64>, seed: u64) -> Vec<f64> {
        let arrivals = Arrivals::Open {
            rate: 10.0,
            ramp_to,
            burstiness,
        };
        let mut schedule = Schedule::new(
            Pace {
                arrivals,
                concurrency: None,
                requests: Some(20_000),
                duration: None,
            },
            seed,
        );
        (0..20_000)
            .map(|_| schedule.next(None, 1).unwrap().as_secs_f64())
            .collect()
    }

    #[test]
    fn every_shape_keeps_the_rate_and_has_its_own_spread() {
        // The gaps of a gamma distribution vary by one over the root of its shape.
        for (burstiness, variation) in [(None, 0.0), (Some(1.0), 1.0), (Some(0.25), 2.0)] {
            let gaps: Vec<f64> = times(None, burstiness, 1)
                .windows(2)
                .map(|pair| pair[1] - pair[0])
                .collect();
            let mean = gaps.iter().sum::<f64>() / gaps.len() as f64;
            let spread = (gaps.iter().map(|gap| (gap - mean).powi(2)).sum::<f64>()
                / gaps.len() as f64)
                .sqrt();
            assert!(
                (mean - 0.1).abs() < 0.004 && (spread / mean - variation).abs() < 0.1,
                "{mean} {spread}"
            );
        }
    }

    #[test]
    fn a_seed_fixes_the_times() {
        assert_eq!(times(None, Some(1.0), 1), times(None, Some(1.0), 1));
        assert_ne!(times(None, Some(1.0), 1), times(None, Some(1.0), 2));
    }

    #[test]
    fn a_ramp_goes_up_or_down_in_a_straight_line() {
        for (end, span) in [(30.0, 1000.0), (6.0, 2500.0)] {
            let times = times(Some(end), None, 1);
            for share in [0.0, 0.5, 0.99] {
                let window = share * span..share * span + 10.0;
                let rate = times.iter().filter(|time| window.contains(*time)).count() as f64 / 10.0;
                assert!(
                    (rate - (10.0 + (end - 10.0) * share)).abs() < 0.3,
                    "{rate} at {share}"
                );
            }
        }
    }
}
