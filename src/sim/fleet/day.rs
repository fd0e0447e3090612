//! Stretches a stream of arrivals into a day, by playing it slowly at night and fast at the peak.

use std::{f64::consts::TAU, time::Duration};

const DAY: Duration = Duration::from_secs(24 * 3600);

/// The pace starts at its lowest, and peaks after half of a day, or of the `duration` if that is shorter.
#[derive(Debug, Clone, Copy)]
pub struct Day {
    /// When arrivals end.
    pub duration: Duration,
    /// Seconds of the stream that pass in one second, at the peak.
    pub peak: f64,
    /// The peak's pace over the lowest.
    pub swing: f64,
}

impl Day {
    /// Takes items with the seconds since the one before, and gives them with their times.
    pub fn spread<T>(
        self,
        stream: impl Iterator<Item = (f64, T)>,
    ) -> impl Iterator<Item = (Duration, T)> {
        let (period, end) = (
            self.duration.min(DAY).as_secs_f64(),
            self.duration.as_secs_f64(),
        );
        let pace = move |at: f64| {
            self.mean_pace() - (self.peak - self.mean_pace()) * (TAU * at / period).cos()
        };
        stream.scan(0.0, move |at, (mut gap, item)| {
            // In pieces, since the pace changes during a long gap.
            while gap > 0.0 && *at < end {
                let piece = gap.min(pace(*at) * period / 200.0);
                (*at, gap) = (*at + piece / pace(*at), gap - piece);
            }
            (*at < end).then(|| (Duration::from_secs_f64(*at), item))
        })
    }

    /// Over a whole day.
    pub fn mean_pace(self) -> f64 {
        self.peak.midpoint(self.peak / self.swing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noon_has_the_peak_and_midnight_a_quarter_of_it() {
        let day = Day {
            duration: DAY,
            peak: 2.0,
            swing: 4.0,
        };
        let times: Vec<_> = day
            .spread(std::iter::repeat((1.0, ())))
            .map(|(at, ())| at.as_secs())
            .collect();
        let within = |from: u64| {
            times
                .iter()
                .filter(|at| (from..from + 100).contains(at))
                .count()
        };
        assert_eq!(
            (within(50), within(43_150), times.len() / 100),
            (50, 200, 1079)
        );
    }
}
