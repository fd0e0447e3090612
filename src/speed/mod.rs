//! Learns how fast a worker is from the requests that it finishes.
//!
//! Workers differ in hardware and settings, and no engine states its speed. A batching engine
//! decodes in steps: each step makes one token for every running request, and takes longer as the
//! batch grows. Prefill (processing a prompt) pauses the decoding of all other requests.
//!
//! So each completed request gives one sample of the step time at its mean batch size, leaving out
//! the pauses for other requests' prefills where its stream shows them. [`SpeedLearner`] fits a
//! straight line to the samples by weighted least squares, with exponential forgetting. A prior on
//! the slope (as in ridge regression) keeps the line sensible while all samples have about the same
//! batch size. The prefill rate is a decaying average, taken from the time to the first token of
//! streamed requests.
//!
//! For example, samples of 20 ms a token at batch 1 and 35 ms at batch 16 give a `step_alone` of
//! 20 ms and a `step_per_extra_request` of 1 ms. At batch 8 a step is then expected to take
//! 20 + 7 × 1 = 27 ms, so 100 output tokens take 2.7 s.
//!
//! A client has a say in how long its own request takes. So clients' samples are first checked
//! against those of other keys (see [`cross_check`]), and a reply that was read slowly gives none.
//!
//! A worker that generates no text is measured in the units of its work, such as images, each of
//! which counts as a step. A worker that does both is measured by its text alone.
//!
//! The constants are tuning values. Most of them trade a steady estimate against a quick reaction.

mod cross_check;

use std::{sync::Arc, time::Instant};

use self::cross_check::{CrossCheck, SampleVerdict, Vote};
use crate::protocol::control::Measurement;

/// Share of `step_alone` that each extra request is assumed to add to a step, until samples at
/// different batch sizes show the real slope.
const ASSUMED_SLOWDOWN: f64 = 0.05;
/// Least share of `step_alone` that an extra request can add: a larger batch is never free.
const MIN_SLOWDOWN: f64 = 0.005;
/// Most that an extra request can add: at worst, the requests take turns at making a token.
const MAX_SLOWDOWN: f64 = 1.0;
/// Spread in batch size (a weighted sum of squares) at which the samples count as much as
/// [`ASSUMED_SLOWDOWN`], on a worker that mostly runs one request at a time.
const SLOWDOWN_PRIOR_WEIGHT: f64 = 8.0;
/// Factor by which a sample's weight falls with each later sample. About the last 33 count.
const DECAY_PER_SAMPLE: f64 = 0.97;
/// Seconds in which a step sample's weight also halves. The prefill rate does not age with time.
const HALF_LIFE_SECONDS: f64 = 30.0;
/// Number of samples that the pool's typical speed counts as, so that one slow first request does
/// not mark a worker as slow.
const TYPICAL_SPEED_WEIGHT: f64 = 1.0;
/// Timed tokens from which a sample has its full weight, and may show a worker to be too slow.
const FULL_WEIGHT_TOKENS: f64 = 16.0;
/// Weight of a prefill that overlapped with other prefills. Its time includes theirs, so it should
/// matter only when there is no better sample.
const OVERLAPPED_PREFILL_WEIGHT: f64 = 0.01;
/// Uncached prompt tokens from which an overlapped prefill counts in full, if no other prefill was
/// under way when it began. Later prompts share only the last step of so long a prefill.
const LONG_PROMPT_TOKENS: f64 = 2000.0;
/// Prompt tokens that are assumed to take one `step_alone`. This prior keeps the fixed delay of a
/// short prompt from being mistaken for the prefill rate.
const PREFILL_PRIOR_TOKENS: f64 = 100.0;
/// Prompt tokens per output token up to which a request's own prefill hardly distorts its step
/// time.
const SHORT_PROMPT_RATIO: f64 = 10.0;
/// A request gives no sample if it waited for its client for more than one part in this many of its
/// run time.
const MAX_CLIENT_WAIT_PARTS: u64 = 10;
/// An old sidecar does not count sequences. Output that is an exact multiple of a limit of at least
/// this many tokens is taken to come from that many sequences.
const MIN_LIMIT_TO_INFER_SEQUENCES: u32 = 8;

/// A linear model of one engine's speed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Speed {
    /// Seconds that a decode step takes when one request is running.
    pub step_alone: f64,
    /// Seconds that each further running request adds to a decode step.
    pub step_per_extra_request: f64,
    /// Seconds of prefill for each prompt token that is not cached.
    pub prefill_per_token: f64,
}

impl Speed {
    /// The speed of a mid-sized model on a mid-range GPU, as a first guess before any measurement.
    pub const ASSUMED: Self = Self {
        step_alone: 0.025,
        step_per_extra_request: 0.025 * ASSUMED_SLOWDOWN,
        prefill_per_token: 0.000_25,
    };

    /// Returns the seconds that a decode step takes with `batch` requests running.
    pub fn step_time(self, batch: f64) -> f64 {
        self.step_alone + self.step_per_extra_request * (batch - 1.0).max(0.0)
    }

    /// Returns the seconds that a request runs in a steady batch of requests of its own size. It
    /// pauses for the prefill of each of them.
    pub fn run_time(self, prefill_tokens: f64, output_tokens: f64, batch: f64) -> f64 {
        let prefill_time = batch * prefill_tokens * self.prefill_per_token;
        let decode_time = output_tokens * self.step_time(batch);
        prefill_time + decode_time
    }

    /// Interpolates linearly between this speed (at a `share` of 0) and `other` (at 1).
    pub fn blend(self, other: Self, share: f64) -> Self {
        let interpolate = |from: f64, to: f64| from + (to - from) * share;
        Self {
            step_alone: interpolate(self.step_alone, other.step_alone),
            step_per_extra_request: interpolate(
                self.step_per_extra_request,
                other.step_per_extra_request,
            ),
            prefill_per_token: interpolate(self.prefill_per_token, other.prefill_per_token),
        }
    }
}

/// Estimates one worker's [`Speed`] from its completed requests.
#[derive(Debug, Clone, Default)]
pub struct SpeedLearner {
    step_sums: RegressionSums,
    /// Decaying sum of the prompt tokens that were prefilled.
    prefill_tokens: f64,
    /// Decaying sum of the seconds that those prefills took.
    prefill_seconds: f64,
    last_sample_at: Option<Instant>,
    /// The speed that fits the samples, or `None` before the first sample.
    fitted: Option<Speed>,
    /// Whether the samples are of work in units, and not of tokens.
    is_in_units: bool,
    cross_check: CrossCheck,
}

/// Where a client's sample comes from.
#[derive(Debug, Clone, Copy)]
pub struct Source<'a> {
    /// The name of the request's API key.
    pub key: &'a Arc<str>,
    /// The mean speed of the worker's pool, if the learner is at a gateway.
    pub pool_speed: Option<Speed>,
}

/// The weighted sums for a least-squares line, where `x` is the number of other requests that ran
/// beside a request and `y` is its step time in seconds.
#[derive(Debug, Clone, Default)]
struct RegressionSums {
    weight: f64,
    x: f64,
    y: f64,
    xx: f64,
    xy: f64,
}

impl RegressionSums {
    fn add(&mut self, x: f64, y: f64, weight: f64) {
        self.weight += weight;
        self.x += weight * x;
        self.y += weight * y;
        self.xx += weight * x * x;
        self.xy += weight * x * y;
    }

    fn scale(&mut self, factor: f64) {
        self.weight *= factor;
        self.x *= factor;
        self.y *= factor;
        self.xx *= factor;
        self.xy *= factor;
    }
}

/// The part of a request's decoding that can be timed.
struct DecodeTiming {
    steps: u32,
    seconds: f64,
}

impl SpeedLearner {
    /// Returns the speed that this worker's own samples give, or `None` if it has none.
    pub fn measured(&self) -> Option<Speed> {
        self.fitted
    }

    /// Tells whether a step of the measured speed is a unit of work, and not a token.
    pub fn is_in_units(&self) -> bool {
        self.is_in_units
    }

    /// Tells whether the speed has been measured in tokens, so that work in units teaches nothing.
    pub fn is_in_tokens(&self) -> bool {
        self.fitted.is_some() && !self.is_in_units
    }

    /// Returns the speed to plan with. It moves from the pool's `typical` speed to the measured one
    /// as samples come in.
    pub fn expected(&self, typical: Speed) -> Speed {
        let Some(measured) = self.fitted else {
            return typical;
        };
        let weight = self.step_sums.weight;
        typical.blend(measured, weight / (weight + TYPICAL_SPEED_WEIGHT))
    }

    /// Learns from a client's completed request as [`Self::learn`] does, unless its timing may be
    /// the client's own doing. A request that ran beside an unusual one counts for the speed, since
    /// the next request may fare the same. But neither of them shows a worker to be too slow.
    pub fn learn_from(
        &mut self,
        source: Source,
        sample: &Measurement,
        cached_tokens: u32,
        now: Instant,
    ) -> Option<f64> {
        if sample.client_wait_us > sample.ran_us / MAX_CLIENT_WAIT_PARTS {
            return None;
        }
        if self.is_in_units && sample.units == 0 && sample.output_tokens > 0 {
            *self = Self::default();
        }
        let sample = of_one_sequence(sample);
        let prefill_tokens = f64::from(sample.prompt_tokens.saturating_sub(cached_tokens));
        let decode = self.decode_timing(&sample, prefill_tokens)?;
        let speed = self.fitted.unwrap_or(Speed::ASSUMED);
        let batch_factor = speed.step_time(sample.mean_batch_size.into()) / speed.step_alone;
        let vote = Vote {
            key: source.key.clone(),
            step_alone: decode.seconds / f64::from(decode.steps) / batch_factor,
            is_unusual: sample.is_unusual,
            at: now,
        };
        let expected = source.pool_speed.unwrap_or(speed);
        match self.cross_check.judge(&vote, expected.step_alone) {
            SampleVerdict::Reject => return None,
            SampleVerdict::AcceptStepTime => {
                self.add_step(&sample, &decode, now);
                self.fitted = Some(self.fit());
                return None;
            }
            SampleVerdict::Accept => {}
            SampleVerdict::StartOver => {
                *self = Self {
                    cross_check: std::mem::take(&mut self.cross_check),
                    ..Self::default()
                };
            }
        }
        self.learn(&sample, cached_tokens, now)
            .filter(|_| !sample.is_unusual && !sample.overlapped_unusual)
    }

    /// Learns from a completed request. `cached_tokens` is how much of its prompt was cached: the
    /// engine's own count (`sample.cached_tokens`) if it gave one, or else an estimate or 0.
    ///
    /// Returns the request's step time in seconds, if that is reliable enough to take a worker out
    /// of routing as too slow.
    pub fn learn(&mut self, sample: &Measurement, cached_tokens: u32, now: Instant) -> Option<f64> {
        let prefill_tokens = f64::from(sample.prompt_tokens.saturating_sub(cached_tokens));
        let decode = self.decode_timing(sample, prefill_tokens)?;
        self.add_step(sample, &decode, now);
        let steps = f64::from(decode.steps);
        let step_time = decode.seconds / steps;
        let other_requests = other_requests_beside(sample);

        // The gateway estimates cached tokens from the prompt's bytes, and may be off by about a
        // tenth. That error would swamp a short uncached remainder, so an estimate is trusted only
        // if at least half of the prompt was uncached.
        let knows_prefill_tokens =
            sample.cached_tokens.is_some() || prefill_tokens >= f64::from(cached_tokens);
        if knows_prefill_tokens && let Some(first_output_us) = sample.first_output_us {
            // The first token takes a step of its own. On a busy engine, the request also waits for
            // half of the step that is under way.
            let steps_before_output = 1.0 + other_requests.min(1.0) / 2.0;
            let prefill_time = seconds(first_output_us) - step_time * steps_before_output;
            self.add_prefill(sample, prefill_tokens, prefill_time.max(0.0));
        }
        self.fitted = Some(self.fit());

        // The step time is free of prefill time in two cases. In the first, `decode_timing` timed
        // only the decode-only tokens, which came while no other request was in prefill.
        let left_out_pauses = decode.steps == sample.decode_only_tokens;
        let is_short_and_nearly_alone =
            other_requests < 1.0 && prefill_tokens <= SHORT_PROMPT_RATIO * steps;
        let excludes_prefill = left_out_pauses || is_short_and_nearly_alone;
        (steps >= FULL_WEIGHT_TOKENS && excludes_prefill).then_some(step_time)
    }

    /// Returns the part of a request's decoding that can be timed, or `None` if there is none.
    fn decode_timing(&self, sample: &Measurement, prefill_tokens: f64) -> Option<DecodeTiming> {
        let decode = self.without_prefill(sample, prefill_tokens);
        let is_usable =
            decode.steps > 0 && decode.seconds > 0.0 && sample.mean_batch_size.is_finite();
        is_usable.then_some(decode)
    }

    /// Separates a request's decode time from its prefill time, as well as the sample allows.
    fn without_prefill(&self, sample: &Measurement, prefill_tokens: f64) -> DecodeTiming {
        let run_time = seconds(sample.ran_us);
        let Some(first_output_us) = sample.first_output_us else {
            // An unstreamed request does not show where its prefill ended. Subtract the expected
            // prefill time, but leave at least a fifth of the run in case that estimate is too
            // high.
            let prefill_time =
                prefill_tokens * self.fitted.unwrap_or(Speed::ASSUMED).prefill_per_token;
            return DecodeTiming {
                steps: sample.output_tokens,
                seconds: (run_time - prefill_time).max(run_time / 5.0),
            };
        };
        // Pauses for other requests' prefills say nothing about the step time. Use only the tokens
        // that came outside those pauses, provided that they are at least a quarter of the output.
        if sample.decode_only_tokens > 0 && sample.decode_only_tokens >= sample.output_tokens / 4 {
            return DecodeTiming {
                steps: sample.decode_only_tokens,
                seconds: seconds(sample.decode_only_us),
            };
        }
        DecodeTiming {
            steps: sample.output_tokens.saturating_sub(1),
            seconds: run_time - seconds(first_output_us),
        }
    }

    /// Adds a request's step time to the sums from which the line is fitted.
    fn add_step(&mut self, sample: &Measurement, decode: &DecodeTiming, now: Instant) {
        self.decay(now);
        self.is_in_units = sample.units > 0;
        // The prefill time of an unstreamed request is only an estimate. The larger its share of
        // the run, the less the sample counts.
        let certainty = if sample.first_output_us.is_some() {
            1.0
        } else {
            decode.seconds / seconds(sample.ran_us)
        };
        let steps = f64::from(decode.steps);
        // A few tokens are too brief to time well, but a single unit is not.
        let weight = if self.is_in_units {
            1.0
        } else {
            (steps / FULL_WEIGHT_TOKENS).min(1.0) * certainty
        };
        self.step_sums.add(
            other_requests_beside(sample),
            decode.seconds / steps,
            weight,
        );
    }

    /// Adds one prefill to the decaying sums that give the prefill rate.
    fn add_prefill(&mut self, sample: &Measurement, tokens: f64, prefill_time: f64) {
        let had_engine_to_itself = sample.prefill_ran_alone
            || (sample.prefill_started_alone && tokens >= LONG_PROMPT_TOKENS);
        let (weight, decay) = if had_engine_to_itself {
            (1.0, DECAY_PER_SAMPLE)
        } else {
            let weight = OVERLAPPED_PREFILL_WEIGHT;
            (weight, DECAY_PER_SAMPLE.powf(weight))
        };
        self.prefill_seconds = self.prefill_seconds * decay + weight * prefill_time;
        self.prefill_tokens = self.prefill_tokens * decay + weight * tokens;
    }

    /// Lowers the weight of the earlier step samples, for one more sample and for the time passed.
    fn decay(&mut self, now: Instant) {
        let seconds_since_last = match self.last_sample_at {
            Some(last) => now.saturating_duration_since(last).as_secs_f64(),
            None => 0.0,
        };
        self.last_sample_at = Some(now);
        let decay_for_time = 0.5f64.powf(seconds_since_last / HALF_LIFE_SECONDS);
        self.step_sums.scale(DECAY_PER_SAMPLE * decay_for_time);
    }

    /// Returns the speed that best fits the samples.
    fn fit(&self) -> Speed {
        let sums = &self.step_sums;
        let mean_x = sums.x / sums.weight;
        let mean_y = sums.y / sums.weight;
        let spread = sums.xx - sums.x * mean_x;
        let covariance = sums.xy - sums.x * mean_y;

        // The slope of the line through the mean point on which each extra request adds `slowdown`
        // times the step time of a lone request.
        let slope_for = |slowdown: f64| mean_y * slowdown / (1.0 + slowdown * mean_x);
        // Batches of 14 and 15 say little about a batch of 1, so a busy worker needs more spread.
        let prior_weight = SLOWDOWN_PRIOR_WEIGHT + mean_x * mean_x;
        let slope =
            (covariance + prior_weight * slope_for(ASSUMED_SLOWDOWN)) / (spread + prior_weight);
        let slope = slope
            .max(slope_for(MIN_SLOWDOWN))
            .min(slope_for(MAX_SLOWDOWN));
        let intercept = mean_y - slope * mean_x;
        Speed {
            step_alone: intercept,
            step_per_extra_request: slope,
            // The prior adds one imagined prefill: `PREFILL_PRIOR_TOKENS` in one `step_alone`.
            prefill_per_token: (self.prefill_seconds + intercept)
                / (self.prefill_tokens + PREFILL_PRIOR_TOKENS),
        }
    }
}

/// Returns the measurement of one of a request's sequences. They run side by side, so each step makes
/// a token for every one of them.
fn of_one_sequence(sample: &Measurement) -> Measurement {
    let limit = sample.output_limit;
    let is_multiple =
        limit >= MIN_LIMIT_TO_INFER_SEQUENCES && sample.output_tokens.is_multiple_of(limit);
    let sequences = match sample.sequences {
        0 if is_multiple => (sample.output_tokens / limit).max(1),
        count => count.max(1),
    };
    Measurement {
        output_tokens: sample.output_tokens / sequences,
        decode_only_tokens: sample.decode_only_tokens / sequences,
        is_unusual: sample.is_unusual || sequences > 1,
        ..*sample
    }
}

fn other_requests_beside(sample: &Measurement) -> f64 {
    (f64::from(sample.mean_batch_size) - 1.0).max(0.0)
}

fn seconds(micros: u64) -> f64 {
    micros as f64 / 1e6
}

#[cfg(test)]
mod tests;
