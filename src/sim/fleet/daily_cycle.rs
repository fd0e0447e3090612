//! Gives a steady stream of arrivals a daily cycle, by playing it slowly at night and fast at noon.
//!
//! The pace is the number of the stream's seconds that pass in one simulated second. It follows a
//! cosine wave. With a `peak_pace` of 2 and a `swing` of 4, a stream of one request a second gives
//! 0.5 requests a second at midnight, 2 at noon, and 1.25 on average.

use std::{f64::consts::TAU, time::Duration};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// The pace is taken as constant for at most one of this many parts of a cycle. More parts would
/// follow the wave more closely during a long gap between arrivals, and take longer to compute.
const PARTS_PER_CYCLE: f64 = 200.0;

/// A wave of traffic that starts at its lowest and peaks in the middle of each cycle. A cycle lasts
/// a day, or `duration` if that is shorter.
#[derive(Debug, Clone, Copy)]
pub struct DailyCycle {
    /// How long requests keep arriving.
    pub duration: Duration,
    /// Seconds of the stream that pass in one simulated second, at the peak.
    pub peak_pace: f64,
    /// The peak's pace divided by the lowest pace, so 1.0 is steady traffic.
    pub swing: f64,
}

impl DailyCycle {
    /// Gives each item of `stream` its arrival time, until `duration` is over. Each item comes with
    /// the stream's seconds since the previous item.
    pub fn schedule<T>(
        self,
        stream: impl Iterator<Item = (f64, T)>,
    ) -> impl Iterator<Item = (Duration, T)> {
        let period = self.duration.min(DAY).as_secs_f64();
        let end = self.duration.as_secs_f64();
        let amplitude = self.peak_pace - self.mean_pace();
        stream.scan(0.0, move |now, (mut gap, item)| {
            // The gap is crossed in parts, because the pace changes during a long gap.
            while gap > 0.0 && *now < end {
                let pace = self.mean_pace() - amplitude * (TAU * *now / period).cos();
                let part = gap.min(pace * period / PARTS_PER_CYCLE);
                *now += part / pace;
                gap -= part;
            }
            (*now < end).then(|| (Duration::from_secs_f64(*now), item))
        })
    }

    /// Returns the mean pace over a whole cycle.
    pub fn mean_pace(self) -> f64 {
        self.peak_pace.midpoint(self.peak_pace / self.swing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noon_has_the_peak_and_midnight_a_quarter_of_it() {
        let cycle = DailyCycle {
            duration: DAY,
            peak_pace: 2.0,
            swing: 4.0,
        };
        let arrival_seconds: Vec<_> = cycle
            .schedule(std::iter::repeat((1.0, ())))
            .map(|(at, ())| at.as_secs())
            .collect();
        let arrivals_in_100_seconds = |from: u64| {
            arrival_seconds
                .iter()
                .filter(|at| (from..from + 100).contains(at))
                .count()
        };
        assert_eq!(arrivals_in_100_seconds(50), 50);
        assert_eq!(arrivals_in_100_seconds(43_150), 200);
        // A mean pace of 1.25 makes about 108,000 arrivals in a day.
        assert_eq!(arrival_seconds.len() / 100, 1079);
    }
}
