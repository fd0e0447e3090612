//! Sends the turns of one load-test conversation, and records each in the stage's statistics.
//!
//! A conversation is one or more requests (turns) that one simulated client sends in order. A stage
//! is a period of the test at one level of load. A [`RequestSample`] is the record of one request.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Observer, Sender,
    failure::Failure,
    plan::LoadPlan,
    sample::{CountSource, MeasuredTokens, RequestSample, SampleOutcome},
    stats::StageStats,
    workload::Turn,
};
use crate::dialect::GenerationRequest;

/// The state that the conversations of one stage share.
pub struct StageContext<S> {
    pub plan: Arc<LoadPlan>,
    pub sender: Arc<S>,
    /// Is told of each request that ends. `None` in a warm-up.
    pub observer: Option<Arc<dyn Observer>>,
    /// The stage's name in reports.
    pub name: String,
    pub start: Instant,
    /// When the stage stops sending. Open requests go on until `cut` is cancelled. `None` if it has
    /// no time limit.
    pub deadline: Option<Instant>,
    pub stats: Mutex<StageStats>,
    /// Drops every open request when cancelled. Those requests count as cut, and not as failed.
    pub cut: CancellationToken,
}

/// The values of [`RequestSample::due_at`] and [`RequestSample::allowed_at`] for a request that is
/// yet to be sent.
#[derive(Clone, Copy)]
pub struct SendTimes {
    pub due_at: Instant,
    pub allowed_at: Instant,
}

impl<S> StageContext<S> {
    pub fn is_past_deadline(&self, time: Instant) -> bool {
        self.deadline.is_some_and(|deadline| time >= deadline)
    }
}

impl<S: Sender> StageContext<S> {
    /// Sends `turns` one after another, each with the prompts and replies before it. `client` is
    /// the index of the simulated client, and `times` are those of the first turn. Stops early if a
    /// turn does not complete, or if the next would be due after the deadline.
    pub async fn run_conversation(&self, turns: Vec<Turn>, client: u32, mut times: SendTimes) {
        let plan = &*self.plan;
        // With a token of its own, this task does not contend for the lock of the stage's token.
        let cut = self.cut.child_token();
        let turn_count = turns.len();
        let mut history = Vec::new();
        let mut history_tokens = 0u32;

        for (index, turn) in turns.into_iter().enumerate() {
            let has_next_turn = index + 1 < turn_count;
            let prompt_for_history = has_next_turn.then(|| turn.text.clone());
            let mut request = GenerationRequest {
                history: history.clone(),
                prompt: turn.text,
                max_tokens: turn.max_tokens,
                stream: plan.stream,
                options: plan.options.clone(),
            };
            if let Some(template) = plan.template {
                template.apply(&mut request);
            }

            let estimated_input = history_tokens.saturating_add(turn.tokens);
            let mut sample = self.start_sample(client, times, estimated_input);
            if has_next_turn || plan.keep_text || plan.tokenizer.is_some() {
                sample.text = Some(String::new());
            }
            self.send(&request, &mut sample, &cut).await;
            if let Some(tokenizer) = &plan.tokenizer {
                tokenizer.replace_estimates(request, &mut sample).await;
            }
            let still_open = self.stats.lock().record_end(&sample);
            if let Some(observer) = &self.observer {
                observer.request(&self.name, &sample, still_open);
            }

            let Some(prompt) = prompt_for_history else {
                return;
            };
            let next_due = sample.ended_at + plan.think_time;
            if sample.outcome != SampleOutcome::Completed || self.is_past_deadline(next_due) {
                return;
            }
            history.push((prompt, sample.text.unwrap_or_default()));
            history_tokens = sample.input.tokens.saturating_add(sample.output.tokens);
            times = SendTimes {
                due_at: next_due,
                allowed_at: next_due,
            };
            let think_time = cut.run_until_cancelled(wait_until(next_due));
            if think_time.await.is_none() {
                return;
            }
        }
    }

    /// Counts a request as sent at this moment, and returns the sample that its reply fills in.
    fn start_sample(&self, client: u32, times: SendTimes, estimated_input: u32) -> RequestSample {
        let sent_at = Instant::now();
        let number = self.stats.lock().record_send(sent_at - self.start);
        RequestSample {
            number,
            client,
            stage_start: self.start,
            due_at: times.due_at,
            allowed_at: times.allowed_at,
            sent_at,
            routed_at: None,
            worker: None,
            price: None,
            frame_times_us: Vec::new(),
            ended_at: sent_at,
            input: MeasuredTokens {
                tokens: estimated_input,
                source: CountSource::Estimate,
            },
            cached_tokens: None,
            output: MeasuredTokens::default(),
            text: None,
            outcome: SampleOutcome::Cut,
        }
    }

    /// Sends one request under the plan's timeout, and records in `sample` how it ended.
    async fn send(
        &self,
        request: &GenerationRequest,
        sample: &mut RequestSample,
        cut: &CancellationToken,
    ) {
        let limit = self.plan.timeout;
        let result = cut
            .run_until_cancelled(timeout(limit, self.sender.send(request, sample)))
            .await;
        sample.outcome = match result {
            Some(Ok(Ok(()))) => SampleOutcome::Completed,
            Some(Ok(Err(failure))) => SampleOutcome::Failed(failure),
            Some(Err(_timed_out)) => SampleOutcome::Failed(Failure::new(
                "timeout",
                format!("no end after {limit:?}; see --timeout"),
            )),
            None => SampleOutcome::Cut,
        };
        if sample.outcome != SampleOutcome::Completed {
            sample.ended_at = Instant::now();
        }
    }
}

/// Sleeps until `time`, unless it has passed. A timer would cost up to a millisecond even for a
/// time in the past.
pub async fn wait_until(time: Instant) {
    if time > Instant::now() {
        sleep_until(time).await;
    }
}
