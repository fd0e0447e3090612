//! A distribution of durations, whose memory does not grow with the number of values.

use std::time::Duration;

use hdrhistogram::Histogram;

/// The histogram's precision. Three digits put a percentile within 0.05% of its true value, plus
/// up to 1 µs, since values are recorded in whole microseconds.
const SIGNIFICANT_DIGITS: u8 = 3;

/// Gives the exact mean and standard deviation of a set of durations, and close percentiles. Each
/// statistic is `None` while the set is empty, so that a missing measurement cannot pass for zero.
#[derive(Debug, Default)]
pub struct DurationHistogram {
    /// The values in microseconds. `None` until the first is recorded.
    micros: Option<Histogram<u64>>,
    sum_ms: f64,
    /// The sum of the squared values, in ms².
    sum_of_squares: f64,
}

impl DurationHistogram {
    pub fn record(&mut self, value: Duration) {
        if self.micros.is_none() {
            // A histogram that is made without an upper bound grows to fit its values.
            self.micros = Histogram::new(SIGNIFICANT_DIGITS).ok();
        }
        let Some(histogram) = &mut self.micros else {
            return;
        };
        if histogram.record(value.as_micros() as u64).is_ok() {
            let millis = value.as_secs_f64() * 1e3;
            self.sum_ms += millis;
            self.sum_of_squares += millis * millis;
        }
    }

    pub fn mean_ms(&self) -> Option<f64> {
        Some(self.sum_ms / self.count()?)
    }

    /// Returns the population standard deviation.
    pub fn std_dev_ms(&self) -> Option<f64> {
        let mean_of_squares = self.sum_of_squares / self.count()?;
        let variance = mean_of_squares - self.mean_ms()?.powi(2);
        // Rounding can leave the variance just below zero.
        Some(variance.max(0.0).sqrt())
    }

    /// Returns a percentile, with `percent` from 0 to 100. It interpolates between the two nearest
    /// values as numpy does, so that results compare with those of other tools.
    ///
    /// The median of 10, 20, 30 and 90 ms has rank (4 - 1) × 0.5 = 1.5, counting from 0. It lies
    /// halfway between 20 and 30, at 25 ms.
    pub fn percentile_ms(&self, percent: f64) -> Option<f64> {
        let histogram = self.micros.as_ref()?;
        let count = histogram.len() as f64;
        let micros_at_rank = |rank: f64| {
            // Aim at the middle of the rank, so that rounding cannot pick its neighbour.
            let bucket = histogram.value_at_quantile((rank + 0.5) / count);
            histogram.median_equivalent(bucket) as f64
        };
        let rank = (count - 1.0) * percent / 100.0;
        let below = micros_at_rank(rank.floor());
        let above = micros_at_rank(rank.ceil());
        Some((below + (above - below) * rank.fract()) / 1e3)
    }

    fn count(&self) -> Option<f64> {
        Some(self.micros.as_ref()?.len() as f64)
    }
}

impl Extend<Duration> for DurationHistogram {
    fn extend<I: IntoIterator<Item = Duration>>(&mut self, values: I) {
        for value in values {
            self.record(value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_histogram_has_no_statistics() {
        let histogram = DurationHistogram::default();
        assert_eq!(histogram.mean_ms(), None);
        assert_eq!(histogram.percentile_ms(50.0), None);
    }

    #[test]
    fn statistics_match_numpy() {
        let mut histogram = DurationHistogram::default();
        histogram.extend([10, 20, 30, 3_600_000].map(Duration::from_millis));
        for (found, expected) in [
            (histogram.mean_ms(), 900_015.0),
            (histogram.std_dev_ms(), 1_558_837.07),
            (histogram.percentile_ms(50.0), 25.0),
            (histogram.percentile_ms(90.0), 2_520_009.0),
        ] {
            let error = found.unwrap() / expected - 1.0;
            assert!(error.abs() < 0.0005, "{found:?} is not {expected}");
        }
    }
}
