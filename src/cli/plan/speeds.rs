//! `usher plan --speeds`: fits a simulated engine to the results of `usher load` on a real one. A
//! stage of that test is a period at one level of load.
//!
//! A simulated engine works in steps, each of which gives a token to every running request (the
//! batch). A step takes `step + per_request × batch`, plus `per_prefill_token` for each prompt
//! token that it prefills. A load test gives only each stage's mean time to first token (TTFT) and
//! mean time per output token (TPOT), so the three times are inferred:
//!
//! 1. A stage's batch is its requests a second times their mean latency (Little's law).
//! 2. In the lightest stage, a request runs alone, so TTFT less one step is all prefill.
//! 3. In every stage, TPOT includes the prefill of the batch's other requests. Without that, it is
//!    the time of a decode step, and a least-squares line over the batch gives `step` and
//!    `per_request`.
//!
//! For example, take prompts of 200 tokens and answers of 100. A request alone has a TTFT of 62.8
//! ms and a TPOT of 12.8 ms, so a prompt token takes (62.8 − 12.8) / 200 = 0.25 ms. At a batch of
//! 16, TPOT is 32.3 ms, of which 15 × (200 / 100) × 0.25 = 7.5 ms is prefill. The line through (1,
//! 12.8) and (16, 24.8) gives a `step` of 12 ms and a `per_request` of 0.8 ms.
//!
//! The constants below only keep a noisy measurement from giving an absurd engine.

use std::{fs::File, io::BufReader, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use serde::Deserialize;

use crate::{
    sim::fleet::{Hardware, PoolSetup},
    text::suggest,
};

/// A stage shows the speed of prefill only if its mean batch is below this.
const MAX_LONE_BATCH: f64 = 2.0;
/// Taking off the prefill leaves at least TPOT divided by this, so that the rest stays positive.
const MAX_TPOT_TO_DECODE_RATIO: f64 = 10.0;
/// A slope is fitted only if the squared deviations of the batches from their mean sum to at least
/// this. Stages that are closer together would give a slope of mostly noise.
const MIN_BATCH_SPREAD: f64 = 1.0;
/// The shortest fitted `step`, so that every step takes some time.
const MIN_STEP: Duration = Duration::from_micros(10);
/// A fitted time of this length or more is refused as nonsense.
const MAX_FITTED_TIME: Duration = Duration::from_secs(3600);

/// The part of an `usher load --json` file that the fit needs.
#[derive(Deserialize)]
struct LoadResult {
    stages: Vec<Stage>,
}

/// One stage of the load test, with the field names of the file.
#[derive(Deserialize)]
struct Stage {
    /// Whether the load tester trusts the stage's figures.
    valid: bool,
    /// The number of completed requests.
    completed: f64,
    total_input_tokens: f64,
    total_output_tokens: f64,
    /// Completed requests a second.
    request_throughput: f64,
    /// The mean end-to-end latency.
    mean_e2el_ms: Option<f64>,
    mean_ttft_ms: Option<f64>,
    mean_tpot_ms: Option<f64>,
    /// An entry for each worker that served the stage. Only their number matters here.
    #[serde(default)]
    workers: Vec<serde::de::IgnoredAny>,
}

/// What one stage says about the engine. Times are in seconds.
struct Measurement {
    /// The mean number of requests that ran at once.
    batch: f64,
    /// The prefill time of one prompt token. It is accurate only for a request that ran alone.
    per_prefill_token: f64,
    tpot: f64,
    /// Prompt tokens for each output token.
    prompt_to_output: f64,
}

/// Applies one `--speeds NAME=FILE` to the group (a kind of worker that the scaler starts) or the
/// bare engine (one that the config lists by URL) of that name.
pub fn apply_measured_speeds(setup: &mut PoolSetup, argument: &str) -> anyhow::Result<()> {
    let (name, path) = argument
        .split_once('=')
        .context("write it like a100=load.json, with a group's name")?;
    let file = File::open(path).with_context(|| format!("cannot read {path}"))?;
    let text = BufReader::new(encoding_rs_io::DecodeReaderBytes::new(file));
    let result: LoadResult = serde_json::from_reader(text)
        .map_err(|error| anyhow!("{path} is not what `usher load --json` writes: {error}"))?;
    let hardware = find_hardware(setup, name)?;
    *hardware = fit(&result.stages, *hardware).with_context(|| path.to_owned())?;
    Ok(())
}

/// Returns the hardware of the group or the bare engine with this name.
fn find_hardware<'a>(setup: &'a mut PoolSetup, name: &str) -> anyhow::Result<&'a mut Hardware> {
    let group_names = setup.scaling.groups.iter().map(|group| &*group.name);
    let groups = group_names.zip(&mut setup.group_hardware);
    let bare_engines = setup
        .bare_engines
        .iter_mut()
        .map(|bare| (bare.id.as_str(), &mut bare.hardware));
    let mut other_names = Vec::new();
    for (candidate, hardware) in groups.chain(bare_engines) {
        if candidate == name {
            return Ok(hardware);
        }
        other_names.push(candidate);
    }
    bail!(
        "there is no group `{name}`; {}",
        suggest(name, &other_names)
    )
}

/// Returns `base` with its three times fitted to the stages, and its `speed` reset to 1. An error
/// is printed after the file's name, so its "it" is the file.
fn fit(stages: &[Stage], base: Hardware) -> anyhow::Result<Hardware> {
    ensure!(
        stages.iter().all(|stage| stage.workers.len() <= 1),
        "it measures several workers together; test one engine, with --url"
    );
    let measurements: Vec<_> = stages
        .iter()
        .filter_map(|stage| stage.measurement(base.slots))
        .collect();
    let lightest = measurements
        .iter()
        .min_by(|a, b| a.batch.total_cmp(&b.batch))
        .filter(|lightest| lightest.batch < MAX_LONE_BATCH)
        .context(
            "it has no valid streamed stage at concurrency 1; \
             run `usher load --concurrency 1,SLOTS`",
        )?;
    let per_prefill_token = lightest.per_prefill_token;
    let line = StepLine::fit(&measurements, per_prefill_token);
    Ok(Hardware {
        speed: 1.0,
        step: plausible_duration(line.fixed)?.max(MIN_STEP),
        per_request: plausible_duration(line.per_request)?,
        per_prefill_token: plausible_duration(per_prefill_token)?,
        ..base
    })
}

impl Stage {
    /// Returns `None` for a stage that is invalid, completed nothing, or was not streamed.
    fn measurement(&self, slots: u32) -> Option<Measurement> {
        if !self.valid || self.completed <= 0.0 {
            return None;
        }
        let latency = self.mean_e2el_ms? / 1e3;
        let ttft = self.mean_ttft_ms? / 1e3;
        let tpot = self.mean_tpot_ms? / 1e3;
        let prompt_tokens = self.total_input_tokens / self.completed;
        let output_tokens = self.total_output_tokens / self.completed;
        Some(Measurement {
            batch: (self.request_throughput * latency).clamp(1.0, slots.into()),
            per_prefill_token: (ttft - tpot).max(0.0) / prompt_tokens.max(1.0),
            tpot,
            prompt_to_output: prompt_tokens / output_tokens.max(1.0),
        })
    }
}

impl Measurement {
    /// Returns the time of a step without prefill. A request's tokens also wait while the prompts
    /// of the other requests are prefilled, so that time is taken off its TPOT.
    fn decode_step(&self, per_prefill_token: f64) -> f64 {
        let others_prefill = (self.batch - 1.0) * self.prompt_to_output * per_prefill_token;
        (self.tpot - others_prefill).max(self.tpot / MAX_TPOT_TO_DECODE_RATIO)
    }
}

/// The seconds of a decode step as a line over the batch: `fixed + per_request × batch`.
struct StepLine {
    fixed: f64,
    per_request: f64,
}

impl StepLine {
    /// Fits the line by least squares. It always passes through the mean of the measurements.
    fn fit(measurements: &[Measurement], per_prefill_token: f64) -> Self {
        let count = measurements.len() as f64;
        let mut mean_batch = 0.0;
        let mut mean_step = 0.0;
        for measurement in measurements {
            mean_batch += measurement.batch / count;
            mean_step += measurement.decode_step(per_prefill_token) / count;
        }
        let mut batch_spread = 0.0;
        let mut covariance = 0.0;
        for measurement in measurements {
            let batch_deviation = measurement.batch - mean_batch;
            let step_deviation = measurement.decode_step(per_prefill_token) - mean_step;
            batch_spread += batch_deviation.powi(2);
            covariance += batch_deviation * step_deviation;
        }

        let per_request = if batch_spread >= MIN_BATCH_SPREAD {
            // The bounds keep both `per_request` and `fixed` from being negative.
            (covariance / batch_spread)
                .max(0.0)
                .min(mean_step / mean_batch)
        } else {
            // With no slope to fit, the two parts keep the reference engine's proportion.
            let reference = Hardware::REFERENCE;
            let fixed_to_per_request = reference.step.div_duration_f64(reference.per_request);
            mean_step / (fixed_to_per_request + mean_batch)
        };
        Self {
            fixed: mean_step - per_request * mean_batch,
            per_request,
        }
    }
}

/// Converts a fitted time. A negative time becomes zero, and an absurdly long one is an error.
fn plausible_duration(seconds: f64) -> anyhow::Result<Duration> {
    Duration::try_from_secs_f64(seconds.max(0.0))
        .ok()
        .filter(|&time| time < MAX_FITTED_TIME)
        .context("its times make no sense")
}
