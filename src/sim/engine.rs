//! One simulated engine on the real clock. The engine works in steps, each of which gives a token
//! to every running request whose prompt is prefilled. A task runs the steps of the
//! [`TimingModel`], sleeps for the length of each, and then wakes the requests that got a token.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::Serialize;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, sleep_until},
};

use super::{
    faults::Faults,
    model::{Hardware, Job, TimingModel, TokenEvent},
};

/// The most requests that may be running or waiting. Further requests are refused, which bounds the
/// engine's memory.
const MAX_OPEN_REQUESTS: usize = 100_000;
/// Each step is timed from the planned end of the previous step, so that late timers do not add up.
/// An engine that has fallen further behind than this does not try to catch up.
const MAX_CATCH_UP: Duration = Duration::from_millis(50);

/// How a simulated engine behaves.
#[derive(Debug, Clone)]
pub struct SimSettings {
    pub hardware: Hardware,
    /// The name of the only language model that the engine serves. An OpenAI-style request that
    /// names another gets a 404.
    pub model: String,
    /// How long `/health` and generation requests get a 503 after the start, as if the model were
    /// loading.
    pub startup: Duration,
    /// A wait before each request's first token. The request takes no slot meanwhile.
    pub first_token_delay: Duration,
    /// Tokens in each event of a streamed reply.
    pub tokens_per_event: u32,
    pub serves_tgi: bool,
    pub serves_openai: bool,
    /// The faults that the engine starts with.
    pub faults: Faults,
}

impl SimSettings {
    /// Returns the settings of an engine that is ready at once, serves both APIs and has no faults.
    pub fn new(hardware: Hardware) -> Self {
        Self {
            hardware,
            model: "simulated".into(),
            startup: Duration::ZERO,
            first_token_delay: Duration::ZERO,
            tokens_per_event: 1,
            serves_tgi: true,
            serves_openai: true,
            faults: Faults::default(),
        }
    }
}

/// The engine's own counts, served at `/sim/stats`. Tests trust these over usher's counters.
#[derive(Debug, Clone, Default, Serialize)]
pub struct SimStats {
    /// Generation requests received, refused ones included.
    pub received: u64,
    /// Requests that are running or waiting.
    pub open: usize,
    /// The highest that `open` has been.
    pub peak_open: usize,
    /// Requests whose last token was generated.
    pub completed: u64,
    /// Requests that were dropped before their last token.
    pub aborted: u64,
    /// Prompt tokens of all accepted requests, cached tokens included.
    pub prompt_tokens: u64,
    /// Prompt tokens that were found in the prefix cache.
    pub cached_tokens: u64,
    pub output_tokens: u64,
}

/// What the HTTP handlers and the stepping task share.
pub struct Engine {
    pub settings: SimSettings,
    /// The current faults. A hung engine watches this channel for the end of its hang.
    pub faults: watch::Sender<Faults>,
    pub state: Mutex<EngineState>,
    /// When the simulated loading of the model ends.
    ready_at: Instant,
    /// Wakes the stepping task when the engine is idle.
    job_submitted: Notify,
}

/// The part of an [`Engine`] that changes with every step.
pub struct EngineState {
    /// The engine's queue, batch and cache. It is unrelated to [`SimSettings::model`], which is a
    /// name.
    pub model: TimingModel,
    pub stats: SimStats,
    /// For each open request, by id, the channel that holds its latest token.
    token_senders: HashMap<u64, watch::Sender<Option<TokenEvent>>>,
}

impl Engine {
    pub fn new(settings: SimSettings) -> Self {
        let state = EngineState {
            model: TimingModel::new(settings.hardware),
            stats: SimStats::default(),
            token_senders: HashMap::new(),
        };
        Self {
            ready_at: Instant::now() + settings.startup,
            faults: watch::Sender::new(settings.faults),
            state: Mutex::new(state),
            job_submitted: Notify::new(),
            settings,
        }
    }

    /// Returns whether the engine is still pretending to load its model.
    pub fn is_loading(&self) -> bool {
        Instant::now() < self.ready_at
    }

    /// Runs one step after another for as long as there is work, and otherwise waits for work.
    /// Never returns.
    pub async fn run_steps(&self) {
        let mut step_end = Instant::now();
        let mut faults = self.faults.subscribe();
        loop {
            let step_time = self.state.lock().model.begin_step();
            let Some(step_time) = step_time else {
                self.job_submitted.notified().await;
                step_end = Instant::now();
                continue;
            };
            let slowdown = faults.borrow().slowdown_factor();
            if step_end.elapsed() > MAX_CATCH_UP {
                step_end = Instant::now();
            }
            step_end += step_time * slowdown;
            sleep_until(step_end).await;
            // Steps that take no time must not starve the runtime's other tasks.
            tokio::task::consume_budget().await;
            let _ = faults.wait_for(|faults| !faults.hang).await;
            self.end_step();
        }
    }

    /// Counts the tokens of the step that has ended, and sends each to its request.
    fn end_step(&self) {
        let state = &mut *self.state.lock();
        state.model.end_step(|token| {
            state.stats.output_tokens += 1;
            if token.is_first() {
                state.stats.cached_tokens += u64::from(token.cached_tokens);
            }
            if let Some(sender) = state.token_senders.get(&token.job_id) {
                sender.send_replace(Some(token));
            }
        });
    }

    /// Counts a received request, and returns its id. Ids count up from 1.
    pub fn count_request(&self) -> u64 {
        let stats = &mut self.state.lock().stats;
        stats.received += 1;
        stats.received
    }

    /// Opens a request, or returns `None` if too many are open. Each word of the prompt counts as
    /// one token.
    pub fn accept(self: &Arc<Self>, id: u64, prompt: &str, max_tokens: u32) -> Option<Generation> {
        let job = Job::new(id, prompt.split_whitespace(), max_tokens);
        let (sender, latest_token) = watch::channel(None);
        let state = &mut *self.state.lock();
        if state.token_senders.len() >= MAX_OPEN_REQUESTS {
            return None;
        }
        state.token_senders.insert(id, sender);
        state.stats.open = state.token_senders.len();
        state.stats.peak_open = state.stats.peak_open.max(state.stats.open);
        state.stats.prompt_tokens += u64::from(job.prompt_tokens);
        Some(Generation {
            engine: self.clone(),
            id,
            prompt_tokens: job.prompt_tokens,
            unsubmitted_job: Some(job),
            latest_token,
        })
    }
}

/// A guard for one open request. Dropping it before the last token aborts the work.
pub struct Generation {
    engine: Arc<Engine>,
    id: u64,
    pub prompt_tokens: u32,
    /// The request's work, until the first wait for a token submits it to the timing model.
    unsubmitted_job: Option<Job>,
    latest_token: watch::Receiver<Option<TokenEvent>>,
}

impl Generation {
    /// Waits until the request has `count` output tokens or has finished, and returns its latest
    /// token. The first call starts the work. `None` would mean that the request's channel had
    /// closed, but only dropping this guard closes it.
    pub async fn wait_for_tokens(&mut self, count: u32) -> Option<TokenEvent> {
        if let Some(job) = self.unsubmitted_job.take() {
            let delay = self.engine.settings.first_token_delay;
            if !delay.is_zero() {
                sleep(delay).await;
            }
            self.engine.state.lock().model.submit(job);
            self.engine.job_submitted.notify_one();
        }
        let has_enough = |latest: &Option<TokenEvent>| {
            latest.is_some_and(|token| token.output_tokens >= count || token.is_last)
        };
        *self.latest_token.wait_for(has_enough).await.ok()?
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        let finished = self
            .latest_token
            .borrow()
            .is_some_and(|token| token.is_last);
        let state = &mut *self.engine.state.lock();
        state.token_senders.remove(&self.id);
        state.stats.open = state.token_senders.len();
        if finished {
            state.stats.completed += 1;
        } else {
            state.stats.aborted += 1;
            state.model.abort(self.id);
        }
    }
}
