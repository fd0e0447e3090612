//! The load tester: sends requests on a schedule, through tickets or straight at engines, and measures the replies.

mod failure;
mod prompts;
pub mod report;
mod sample;
mod stage;
mod stats;
mod summary;
mod target;

use std::{sync::Arc, time::Duration};

use tokio_util::sync::CancellationToken;

pub use self::{
    prompts::Prompts,
    stage::{Pace, Progress},
    stats::Stats,
    target::{Destination, Target},
};
use crate::dialect::Options;

pub struct Plan {
    pub target: Target,
    pub stages: Vec<Pace>,
    pub prompts: Prompts,
    pub max_tokens: u32,
    pub options: Options,
    pub stream: bool,
    /// Requests that are sent before each stage and kept out of its figures.
    pub warmup: u64,
    /// The longest that one request may take.
    pub timeout: Duration,
    pub seed: u64,
}

/// One stage, as it was asked for and as it went.
pub struct Stage {
    pub pace: Pace,
    pub stats: Stats,
    pub began: jiff::Timestamp,
    pub duration: Duration,
    pub interrupted: bool,
}

/// Runs the stages in order. After `stop`, it returns what has been measured so far.
pub async fn run(plan: &Arc<Plan>, progress: &dyn Progress, stop: &CancellationToken) -> Vec<Stage> {
    let mut source = plan.prompts.source(plan.seed);
    let mut stages = Vec::new();
    for &pace in &plan.stages {
        if plan.warmup > 0 {
            let warmup = Pace { rate: None, requests: Some(plan.warmup), duration: None, ..pace };
            stage::run(plan, warmup, "warm-up", &mut source, progress, stop).await;
        }
        stages.push(stage::run(plan, pace, &pace.to_string(), &mut source, progress, stop).await);
        if stop.is_cancelled() {
            break;
        }
    }
    stages
}
