//! A distribution of durations, in fixed memory however many there are.

use std::time::Duration;

use hdrhistogram::Histogram;

/// Means are exact, and percentiles are within 0.05%.
#[derive(Debug, Default)]
pub struct Summary {
    /// Microseconds. `None` until there is a value, so that an absent figure cannot pass for zero.
    histogram: Option<Histogram<u64>>,
    sum: f64,
    sum_of_squares: f64,
}

impl Summary {
    pub fn add(&mut self, value: Duration) {
        if self.histogram.is_none() {
            self.histogram = Histogram::new(3).ok();
        }
        // A histogram without a fixed bound grows to fit.
        if self
            .histogram
            .as_mut()
            .is_some_and(|histogram| histogram.record(value.as_micros() as u64).is_ok())
        {
            let millis = value.as_secs_f64() * 1e3;
            self.sum += millis;
            self.sum_of_squares += millis * millis;
        }
    }

    pub fn mean_ms(&self) -> Option<f64> {
        Some(self.sum / self.histogram.as_ref()?.len() as f64)
    }

    /// Of the population.
    pub fn std_ms(&self) -> Option<f64> {
        Some(
            (self.sum_of_squares / self.histogram.as_ref()?.len() as f64 - self.mean_ms()?.powi(2))
                .max(0.0)
                .sqrt(),
        )
    }

    /// Interpolates between the two nearest values, as numpy does, so that figures compare with other tools'.
    pub fn percentile_ms(&self, percent: f64) -> Option<f64> {
        let histogram = self.histogram.as_ref()?;
        let count = histogram.len() as f64;
        let nth = |index: f64| {
            histogram.median_equivalent(histogram.value_at_quantile((index + 0.5) / count)) as f64
        };
        let place = (count - 1.0) * percent / 100.0;
        let (below, above) = (nth(place.floor()), nth(place.ceil()));
        Some((below + (above - below) * place.fract()) / 1e3)
    }
}

impl Extend<Duration> for Summary {
    fn extend<I: IntoIterator<Item = Duration>>(&mut self, values: I) {
        values.into_iter().for_each(|value| self.add(value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_match_numpy() {
        let mut summary = Summary::default();
        assert_eq!(
            (summary.mean_ms(), summary.percentile_ms(50.0)),
            (None, None)
        );
        summary.extend([10, 20, 30, 3_600_000].map(Duration::from_millis));
        let figures = [
            summary.mean_ms(),
            summary.std_ms(),
            summary.percentile_ms(50.0),
            summary.percentile_ms(90.0),
        ];
        for (figure, expected) in
            figures
                .into_iter()
                .zip([900_015.0, 1_558_837.07, 25.0, 2_520_009.0])
        {
            assert!(
                (figure.unwrap() / expected - 1.0).abs() < 0.0005,
                "{figure:?} is not {expected}"
            );
        }
    }
}
