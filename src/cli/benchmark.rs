//! The short load test of `usher worker --benchmark`, with which a new worker measures its engine.
//!
//! The test sends requests to the worker's own sidecar, and discards the results. The sidecar
//! reports their timings to the gateway like those of any request, so the gateway learns the
//! worker's speed. The first real request ends the test. It lives here because `sidecar` may not
//! import `load`.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;

use crate::{
    load::{
        ArrivalPattern, LoadPlan, Observer, Runner, StageSpec,
        target::{Destination, LoadTarget, RequestOptions},
        workload::{Lengths, Prompts, Workload},
    },
    sidecar::BenchmarkTarget,
};

/// Each of the test's two stages is cut off after this long, so that a slow engine is not kept
/// busy.
const STAGE_TIMEOUT: Duration = Duration::from_secs(10);
/// Enough output to time a decode step, in which the engine gives each running request a token.
const OUTPUT_TOKENS: u32 = 32;
/// The most requests that the test sends at once; an engine with fewer slots gets one for each
/// slot. It is enough to show how much each further request slows the output.
const MAX_BATCH: u32 = 16;

/// One stage of the test.
struct BenchmarkStage {
    prompt_tokens: u32,
    concurrency: u32,
    requests: u32,
}

/// An observer that shows no progress.
struct SilentObserver;

impl Observer for SilentObserver {}

/// Runs the test. The future is boxed so that the sidecar can hold this function as a pointer.
pub fn run(benchmark: BenchmarkTarget) -> BoxFuture<'static, anyhow::Result<()>> {
    Box::pin(run_stages(benchmark))
}

async fn run_stages(benchmark: BenchmarkTarget) -> anyhow::Result<()> {
    let destination = Destination::Engines {
        urls: vec![benchmark.sidecar],
        api_key: None,
        openai_key: None,
    };
    let options = RequestOptions {
        static_token: Some(benchmark.token),
        ..RequestOptions::default()
    };
    let target = Arc::new(LoadTarget::prepare(destination, options).await?);

    // Long prompts, one at a time, show the speed of prefill.
    let prefill_stage = BenchmarkStage {
        prompt_tokens: 256,
        concurrency: 1,
        requests: 3,
    };
    // Short prompts, all at once, show the speed of decoding in a batch.
    let batch = benchmark.slots.unwrap_or(MAX_BATCH).min(MAX_BATCH);
    let batch_stage = BenchmarkStage {
        prompt_tokens: 8,
        concurrency: batch,
        requests: batch,
    };

    for stage in [prefill_stage, batch_stage] {
        let runner = Runner {
            plan: Arc::new(stage.plan()),
            sender: target.clone(),
            observer: Arc::new(SilentObserver),
            label: String::new(),
            stop: benchmark.stop.clone(),
        };
        let run_index = 0;
        runner.run_stages(&[stage.spec()], run_index).await;
    }
    Ok(())
}

impl BenchmarkStage {
    fn plan(&self) -> LoadPlan {
        let prompts = Prompts::Synthetic {
            lengths: Lengths::Fixed(self.prompt_tokens),
            prefixes: 0,
            prefix_tokens: 0,
        };
        let workload = Workload::new(prompts, Some(Lengths::Fixed(OUTPUT_TOKENS)));
        let mut plan = LoadPlan::new(workload, rand::random());
        plan.options.ignore_eos = true;
        plan.cut_at_deadline = true;
        plan
    }

    fn spec(&self) -> StageSpec {
        StageSpec {
            arrivals: ArrivalPattern::CLOSED,
            concurrency: Some(self.concurrency),
            requests: Some(self.requests.into()),
            duration: Some(STAGE_TIMEOUT),
        }
    }
}
