//! Learns how fast a worker is from the requests that it finishes.
//!
//! A batching engine makes one token for every running request in each step, and a step takes longer as the batch
//! grows. So the time per token is fitted as a straight line over the batch size, with recent requests counting most.

use std::time::Instant;

use crate::protocol::control::Measure;

/// All in seconds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Speed {
    /// A step with one request running.
    pub alone: f64,
    /// What each further request adds to a step.
    pub per_neighbour: f64,
    /// Reading one prompt token.
    pub prefill: f64,
}

impl Speed {
    /// A mid-sized model on a mid-range GPU. It matters only until one worker of the pool has been measured.
    pub const ASSUMED: Self = Self {
        alone: 0.025,
        per_neighbour: 0.025 * ASSUMED_SLOWDOWN,
        prefill: 0.000_25,
    };

    pub fn step(self, batch: f64) -> f64 {
        self.alone + self.per_neighbour * (batch - 1.0).max(0.0)
    }

    /// How long a request runs in a full batch of its like, each of which stops the others while its prompt is read.
    pub fn run(self, read: f64, written: f64, batch: f64) -> f64 {
        batch * read * self.prefill + written * self.step(batch)
    }

    /// The point `share` of the way from this speed to the other.
    pub fn toward(self, other: Self, share: f64) -> Self {
        let mix = |from: f64, to: f64| from + (to - from) * share;
        Self {
            alone: mix(self.alone, other.alone),
            per_neighbour: mix(self.per_neighbour, other.per_neighbour),
            prefill: mix(self.prefill, other.prefill),
        }
    }
}

/// Each further request slows a step by 5%, until samples at different batch sizes say otherwise.
const ASSUMED_SLOWDOWN: f64 = 0.05;
/// How much spread in batch size (a weighted sum of squares) it takes to half overrule that on an idle worker.
const SLOWDOWN_INERTIA: f64 = 8.0;
/// A sample's weight falls by this factor with each later one, and by half in [`HALF_LIFE`] seconds.
const KEEP: f64 = 0.97;
const HALF_LIFE: f64 = 30.0;
/// The pool's typical speed counts as this many samples, so that one slow first request does not brand a worker.
const TYPICAL_WEIGHT: f64 = 1.0;
/// Below this many tokens, a time per token is mostly noise.
const FULL_WEIGHT_TOKENS: f64 = 16.0;
/// A prompt that was read beside others has their time in its own, so it counts only for want of better.
const SHARED_READ_WEIGHT: f64 = 0.01;
const LONG_PROMPT: f64 = 2000.0;

#[derive(Debug, Default)]
pub struct SpeedLearner {
    /// Weighted sums over samples of x = neighbours and y = seconds per token.
    weight: f64,
    x: f64,
    y: f64,
    xx: f64,
    xy: f64,
    prefill_tokens: f64,
    prefill_seconds: f64,
    last_sample: Option<Instant>,
    fitted: Option<Speed>,
}

impl SpeedLearner {
    /// What the samples alone say.
    pub fn measured(&self) -> Option<Speed> {
        self.fitted
    }

    /// What to expect: the measurements, or the pool's `typical` speed as far as they are few.
    pub fn expected(&self, typical: Speed) -> Speed {
        self.fitted.map_or(typical, |own| {
            typical.toward(own, self.weight / (self.weight + TYPICAL_WEIGHT))
        })
    }

    /// `cached` is how much of the prompt the engine did not have to read. Returns the sample's time per token, if that
    /// is sure enough to judge the worker by.
    pub fn learn(&mut self, sample: &Measure, cached: u32, now: Instant) -> Option<f64> {
        let seconds = |micros: u64| micros as f64 / 1e6;
        let ran = seconds(sample.ran_us);
        let read = f64::from(sample.prompt_tokens.saturating_sub(cached));
        let (steps, decoding) = match sample.first_output_us.map(seconds) {
            // Without the pauses for others' prompts, which say nothing of this worker.
            Some(_)
                if sample.quiet_tokens > 0 && sample.quiet_tokens >= sample.output_tokens / 4 =>
            {
                (sample.quiet_tokens, seconds(sample.quiet_us))
            }
            Some(first) => (sample.output_tokens.saturating_sub(1), ran - first),
            // Without a stream, the two phases cannot be told apart: take the prompt's expected share off.
            None => (
                sample.output_tokens,
                (ran - read * self.fitted.unwrap_or(Speed::ASSUMED).prefill).max(ran / 5.0),
            ),
        };
        if steps == 0 || decoding <= 0.0 || !sample.batch.is_finite() {
            return None;
        }
        self.fade(now);
        let (x, y) = (
            (f64::from(sample.batch) - 1.0).max(0.0),
            decoding / f64::from(steps),
        );
        let is_long_enough = f64::from(steps) >= FULL_WEIGHT_TOKENS;
        // The more of its time was put down to the prompt, the less a plain request says.
        let certainty = if sample.first_output_us.is_some() {
            1.0
        } else {
            decoding / ran
        };
        let weight = (f64::from(steps) / FULL_WEIGHT_TOKENS).min(1.0) * certainty;
        self.weight += weight;
        self.x += weight * x;
        self.y += weight * y;
        self.xx += weight * x * x;
        self.xy += weight * x * y;
        // What was cached may be known only to a tenth, which says nothing of a short rest.
        if let Some(first) = sample
            .first_output_us
            .filter(|_| sample.cached_tokens.is_some() || read >= f64::from(cached))
        {
            // On a busy engine it first waits for half of the step that is under way.
            let reading = (seconds(first) - y * (1.0 + x.min(1.0) / 2.0)).max(0.0);
            // Prompts that came later share only the last step of a long one.
            let is_own = sample.read_alone || (sample.read_first && read >= LONG_PROMPT);
            let (weight, keep) = if is_own {
                (1.0, KEEP)
            } else {
                (SHARED_READ_WEIGHT, KEEP.powf(SHARED_READ_WEIGHT))
            };
            self.prefill_seconds = self.prefill_seconds * keep + weight * reading;
            self.prefill_tokens = self.prefill_tokens * keep + weight * read;
        }
        self.fitted = Some(self.fit());
        // Without a stream, only a request that ran alone on a short prompt is free of time spent reading.
        let is_clean = steps == sample.quiet_tokens || (x < 1.0 && read <= 10.0 * f64::from(steps));
        (is_long_enough && is_clean).then_some(y)
    }

    fn fade(&mut self, now: Instant) {
        let pause = self.last_sample.replace(now).map_or(0.0, |last| {
            now.saturating_duration_since(last).as_secs_f64()
        });
        let keep = KEEP * 0.5f64.powf(pause / HALF_LIFE);
        let Self {
            weight,
            x,
            y,
            xx,
            xy,
            ..
        } = self;
        for sum in [weight, x, y, xx, xy] {
            *sum *= keep;
        }
    }

    fn fit(&self) -> Speed {
        let (mean_x, mean_y) = (self.x / self.weight, self.y / self.weight);
        let slope_for = |slowdown: f64| mean_y * slowdown / (1.0 + slowdown * mean_x);
        let (spread, covariance) = (self.xx - self.x * mean_x, self.xy - self.x * mean_y);
        // Batches of 14 and 15 say little about a batch of 1, so a busy worker needs more spread.
        let inertia = SLOWDOWN_INERTIA + mean_x * mean_x;
        let slope = (covariance + inertia * slope_for(ASSUMED_SLOWDOWN)) / (spread + inertia);
        // A neighbour is never free, and never worse than waiting for its token first.
        let per_neighbour = slope.max(slope_for(0.005)).min(slope_for(1.0));
        let alone = mean_y - per_neighbour * mean_x;
        // A hundred assumed tokens, so that the fixed delay of a short prompt is not taken for the rate.
        let prefill = (self.prefill_seconds + alone) / (self.prefill_tokens + 100.0);
        Speed {
            alone,
            per_neighbour,
            prefill,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn sample(truth: Speed, batch: u8) -> Measure {
        let step = truth.step(batch.into());
        let first = 1000.0 * truth.prefill + step;
        Measure {
            prompt_tokens: 1000,
            output_tokens: 101,
            first_output_us: Some((first * 1e6) as u64),
            ran_us: ((first + 100.0 * step) * 1e6) as u64,
            batch: batch.into(),
            read_alone: true,
            ..Measure::default()
        }
    }

    #[track_caller]
    fn assert_near(value: f64, truth: f64) {
        assert!(
            (value / truth - 1.0).abs() < 0.1,
            "{value} is not within 10% of {truth}"
        );
    }

    #[test]
    fn it_finds_all_three_figures() {
        let truth = Speed {
            alone: 0.04,
            per_neighbour: 0.006,
            prefill: 0.001,
        };
        let (mut learner, now) = (SpeedLearner::default(), Instant::now());
        (0..64).for_each(|i| _ = learner.learn(&sample(truth, 1 + i % 16), 0, now));
        let found = learner.measured().unwrap();
        assert_near(found.alone, truth.alone);
        assert_near(found.per_neighbour, truth.per_neighbour);
        assert_near(found.prefill, truth.prefill);
    }

    #[test]
    fn old_samples_give_way_to_a_new_one() {
        let (mut learner, now) = (SpeedLearner::default(), Instant::now());
        (0..50).for_each(|_| {
            _ = learner.learn(
                &sample(
                    Speed {
                        alone: 0.1,
                        ..Speed::ASSUMED
                    },
                    1,
                ),
                0,
                now,
            )
        });
        learner.learn(
            &sample(Speed::ASSUMED, 1),
            0,
            now + Duration::from_secs(600),
        );
        assert_near(learner.measured().unwrap().alone, Speed::ASSUMED.alone);
    }

    #[test]
    fn nonsense_teaches_nothing() {
        let mut learner = SpeedLearner::default();
        let good = sample(Speed::ASSUMED, 1);
        for bad in [
            Measure {
                output_tokens: 1,
                ..good
            },
            Measure { ran_us: 0, ..good },
            Measure {
                batch: f32::NAN,
                ..good
            },
        ] {
            learner.learn(&bad, 0, Instant::now());
        }
        assert_eq!(learner.measured(), None);
    }
}
