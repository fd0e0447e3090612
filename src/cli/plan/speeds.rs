//! A simulated engine that is as fast as a real one, from the result of a load test.

use std::{fs::File, io::BufReader, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use serde::Deserialize;

use crate::{
    sim::fleet::{Hardware, Setup},
    text::suggest,
};

#[derive(Deserialize)]
struct LoadResult {
    stages: Vec<Stage>,
}

#[derive(Deserialize)]
struct Stage {
    valid: bool,
    completed: f64,
    total_input_tokens: f64,
    total_output_tokens: f64,
    request_throughput: f64,
    mean_e2el_ms: Option<f64>,
    mean_ttft_ms: Option<f64>,
    mean_tpot_ms: Option<f64>,
    #[serde(default)]
    workers: Vec<serde::de::IgnoredAny>,
}

/// `argument` is `GROUP=FILE`. A bare worker's name will do too.
pub fn apply(setup: &mut Setup, argument: &str) -> anyhow::Result<()> {
    let (name, path) = argument
        .split_once('=')
        .context("write it like a100=load.json, with a group's name")?;
    let file = File::open(path).with_context(|| format!("cannot read {path}"))?;
    let text = BufReader::new(encoding_rs_io::DecodeReaderBytes::new(file));
    let result: LoadResult = serde_json::from_reader(text)
        .map_err(|error| anyhow!("{path} is not what `usher load --json` writes: {error}"))?;
    let groups = setup
        .scaling
        .groups
        .iter()
        .map(|group| &*group.name)
        .zip(&mut setup.hardware);
    let mut engines: Vec<_> = groups
        .chain(
            setup
                .bare
                .iter_mut()
                .map(|(id, hardware, _)| (id.as_str(), hardware)),
        )
        .collect();
    let names: Vec<_> = engines.iter().map(|(name, _)| *name).collect();
    let Some((_, hardware)) = engines.iter_mut().find(|(known, _)| *known == name) else {
        bail!("there is no group `{name}`; {}", suggest(name, &names));
    };
    **hardware = fit(&result.stages, **hardware).with_context(|| path.to_owned())?;
    Ok(())
}

pub fn describe(setup: &Setup) -> Vec<String> {
    let engine = |Hardware {
                      speed,
                      slots,
                      step,
                      per_request,
                      per_prefill_token,
                      ..
                  }: Hardware| {
        let per_second = |time: Duration| speed / time.as_secs_f64().max(1e-9);
        let (alone, full) = (
            per_second(step + per_request),
            f64::from(slots) * per_second(step + per_request * slots),
        );
        format!(
            "{slots} slots, {alone:.0} tokens/s alone and {full:.0} full, reads {:.0}/s",
            per_second(per_prefill_token)
        )
    };
    let groups = setup
        .scaling
        .groups
        .iter()
        .zip(&setup.hardware)
        .map(|(group, &hardware)| {
            format!(
                "  {}: ${:.2}/h, starts in {:?}, {}",
                group.name,
                group.price,
                Setup::delays(group).0,
                engine(hardware)
            )
        });
    groups
        .chain(setup.bare.iter().map(|(id, hardware, price)| {
            format!("  {id}: ${price:.2}/h, always on, {}", engine(*hardware))
        }))
        .collect()
}

/// The lightest stage gives the speed of reading. What is left of each stage's time is a straight line over its batch.
fn fit(stages: &[Stage], base: Hardware) -> anyhow::Result<Hardware> {
    ensure!(
        stages.iter().all(|stage| stage.workers.len() <= 1),
        "it measures several workers together; test one engine, with --url"
    );
    let usable = stages
        .iter()
        .filter(|stage| stage.valid && stage.completed > 0.0)
        .filter_map(|stage| {
            let [end_to_end, first, step] = [
                stage.mean_e2el_ms?,
                stage.mean_ttft_ms?,
                stage.mean_tpot_ms?,
            ]
            .map(|ms| ms / 1e3);
            let (input, output) = (
                stage.total_input_tokens / stage.completed,
                stage.total_output_tokens / stage.completed,
            );
            let batch = (stage.request_throughput * end_to_end).clamp(1.0, base.slots.into());
            Some((
                batch,
                (first - step).max(0.0) / input.max(1.0),
                step,
                input / output.max(1.0),
            ))
        });
    let usable: Vec<_> = usable.collect();
    let lightest = usable
        .iter()
        .min_by(|a, b| a.0.total_cmp(&b.0))
        .filter(|(batch, ..)| *batch < 2.0);
    let &(_, prefill, ..) = lightest.context(
        "it has no valid streamed stage at concurrency 1; run `usher load --concurrency 1,SLOTS`",
    )?;

    // A request's tokens also wait while its neighbours' prompts are read.
    let points = || {
        usable.iter().map(|&(batch, _, step, ratio)| {
            (
                batch,
                (step - (batch - 1.0) * ratio * prefill).max(step / 10.0),
            )
        })
    };
    let count = usable.len() as f64;
    let (mean_x, mean_y) = points().fold((0.0, 0.0), |(x, y), point| {
        (x + point.0 / count, y + point.1 / count)
    });
    let (spread, covariance) = points().fold((0.0, 0.0), |(s, c), (x, y)| {
        (s + (x - mean_x).powi(2), c + (x - mean_x) * (y - mean_y))
    });
    let usual = mean_y
        / (Hardware::REFERENCE
            .step
            .div_duration_f64(Hardware::REFERENCE.per_request)
            + mean_x);
    let slope = if spread >= 1.0 {
        (covariance / spread).max(0.0).min(mean_y / mean_x)
    } else {
        usual
    };
    let seconds = |value: f64| {
        Duration::try_from_secs_f64(value.max(0.0))
            .ok()
            .filter(|time| time.as_secs() < 3600)
            .context("its times make no sense")
    };
    let step = seconds(mean_y - slope * mean_x)?.max(Duration::from_micros(10));
    Ok(Hardware {
        speed: 1.0,
        step,
        per_request: seconds(slope)?,
        per_prefill_token: seconds(prefill)?,
        ..base
    })
}
