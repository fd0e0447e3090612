//! The settings that all stages of a load test share. A stage is a period of the test at one level
//! of load.

use std::time::Duration;

use super::{
    slo::Slo,
    workload::{Template, Tokenizer, Workload},
};
use crate::dialect::Options;

/// The same as the default of `--timeout`.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// What a load test sends, and how it judges the replies.
pub struct LoadPlan {
    pub workload: Workload,
    /// The chat template that turns a conversation into one prompt. `None` for a chat API, which
    /// takes the messages as they are.
    pub template: Option<Template>,
    /// Counts tokens where the engine reports no count.
    pub tokenizer: Option<Tokenizer>,
    /// The sampling options of every request, such as the temperature.
    pub options: Options,
    /// Whether requests ask for streamed replies.
    pub stream: bool,
    /// The pause between a reply and the conversation's next turn.
    pub think_time: Duration,
    /// The number of requests that are sent before each stage and kept out of its statistics.
    pub warmup: u64,
    /// The pause between stages.
    pub rest: Duration,
    /// The longest that one request may take from when it is sent, including any wait for a ticket.
    pub timeout: Duration,
    /// Whether to drop the requests that are open when a stage's time is up. They count as "cut",
    /// neither completed nor failed, and their output so far counts. Otherwise the stage waits for
    /// them to finish.
    pub cut_at_deadline: bool,
    /// The latency limits within which a request counts as good.
    pub slo: Option<Slo>,
    /// Whether the record of every request must hold its reply's text. The text is also kept where
    /// a next turn or the tokenizer needs it.
    pub keep_text: bool,
    /// Whether a stage's statistics keep, for `--result-dir`, when each request was sent and when
    /// each frame (event) that carried output arrived.
    pub keep_frame_times: bool,
    /// Seeds the prompts and the arrival times, so that a run can be repeated.
    pub seed: u64,
}

impl LoadPlan {
    /// Returns a plan that streams `workload`, with no warm-up, pauses or latency limits.
    pub fn new(workload: Workload, seed: u64) -> Self {
        Self {
            workload,
            template: Some(Template::Plain),
            tokenizer: None,
            options: Options::default(),
            stream: true,
            think_time: Duration::ZERO,
            warmup: 0,
            rest: Duration::ZERO,
            timeout: DEFAULT_TIMEOUT,
            cut_at_deadline: false,
            slo: None,
            keep_text: false,
            keep_frame_times: false,
            seed,
        }
    }
}
