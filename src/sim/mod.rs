//! A simulated engine: the model's arithmetic on a real clock, behind TGI's and OpenAI's APIs.
//!
//! It writes its replies by hand and not through `dialect`, so that a mistake there cannot cancel itself out.

mod faults;
pub mod fleet;
mod model;
mod replies;
mod routes;

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::Serialize;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;

use self::model::{Job, Model};
pub use self::{
    faults::Faults,
    model::{Hardware, Output},
};
use crate::http::server::Listener;

/// Requests beyond this, running and waiting together, are refused.
const MAX_OPEN: usize = 100_000;
/// Steps are timed back to back, so that timer slack does not add up. After a longer hitch, lost time stays lost.
const MAX_CATCH_UP: Duration = Duration::from_millis(50);

#[derive(Debug, Clone)]
pub struct Settings {
    pub hardware: Hardware,
    pub model: String,
    pub startup: Duration,
    /// Added before each request's first token, without occupying the engine.
    pub first_token_delay: Duration,
    pub tokens_per_event: u32,
    pub serves_tgi: bool,
    pub serves_openai: bool,
    pub faults: Faults,
}

impl Settings {
    pub fn of(hardware: Hardware) -> Self {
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

/// The engine's own record, for tests to trust over usher's counters.
#[derive(Debug, Clone, Default, Serialize)]
struct Record {
    received: u64,
    /// Being answered now, and the most that ever were.
    open: usize,
    peak_open: usize,
    completed: u64,
    aborted: u64,
    prompt_tokens: u64,
    cached_tokens: u64,
    output_tokens: u64,
}

struct Engine {
    settings: Settings,
    ready_at: Instant,
    faults: watch::Sender<Faults>,
    state: Mutex<State>,
    work_arrived: Notify,
}

struct State {
    model: Model,
    listeners: HashMap<u64, watch::Sender<Option<Output>>>,
    record: Record,
}

/// Serves until `stop`. Like an engine that is shut down, it does not wait for open requests.
pub async fn run(settings: Settings, listener: Listener, stop: CancellationToken) {
    tracing::info!(listen = %listener.address, "the simulated engine is up");
    let state = State {
        model: Model::new(settings.hardware),
        listeners: HashMap::new(),
        record: Record::default(),
    };
    let engine = Arc::new(Engine {
        ready_at: Instant::now() + settings.startup,
        faults: watch::Sender::new(settings.faults),
        state: Mutex::new(state),
        work_arrived: Notify::new(),
        settings,
    });
    let serving = listener.serve(routes::router(engine.clone()), stop.clone());
    stop.run_until_cancelled(async { tokio::join!(serving, engine.keep_stepping()) })
        .await;
}

impl Engine {
    async fn keep_stepping(&self) {
        let (mut clock, mut faults) = (Instant::now(), self.faults.subscribe());
        loop {
            let step = self.state.lock().model.begin_step();
            let Some(step) = step else {
                self.work_arrived.notified().await;
                clock = Instant::now();
                continue;
            };
            let step = step
                * faults
                    .borrow()
                    .slowdown
                    .map_or(1, |factor| factor.get().into());
            clock = if clock.elapsed() > MAX_CATCH_UP {
                Instant::now()
            } else {
                clock
            } + step;
            sleep_until(clock).await;
            tokio::task::consume_budget().await;
            let _ = faults.wait_for(|faults| !faults.hang).await;

            let State {
                model,
                listeners,
                record,
            } = &mut *self.state.lock();
            model.end_step(|output| {
                record.output_tokens += 1;
                record.cached_tokens += if output.written == 1 {
                    output.cached_tokens.into()
                } else {
                    0
                };
                listeners
                    .get(&output.job)
                    .map(|listener| listener.send_replace(Some(output)));
            });
        }
    }

    /// Takes a request on, unless the engine is overloaded. One word is one token.
    fn accept(self: &Arc<Self>, id: u64, prompt: &str, max_tokens: u32) -> Option<Generating> {
        let job = Job::new(id, prompt.split_whitespace(), max_tokens);
        let (listener, outputs) = watch::channel(None);
        let State {
            listeners, record, ..
        } = &mut *self.state.lock();
        if listeners.len() >= MAX_OPEN {
            return None;
        }
        listeners.insert(id, listener);
        record.open = listeners.len();
        record.peak_open = record.peak_open.max(record.open);
        record.prompt_tokens += u64::from(job.prompt_tokens);
        Some(Generating {
            engine: self.clone(),
            id,
            prompt_tokens: job.prompt_tokens,
            job: Some(job),
            outputs,
        })
    }
}

/// A request at the engine. Dropping it early aborts the work.
struct Generating {
    engine: Arc<Engine>,
    id: u64,
    prompt_tokens: u32,
    /// Until it is handed to the model.
    job: Option<Job>,
    outputs: watch::Receiver<Option<Output>>,
}

impl Generating {
    /// Waits until `count` tokens have been written, or the last one.
    async fn written(&mut self, count: u32) -> Option<Output> {
        if let Some(job) = self.job.take() {
            if !self.engine.settings.first_token_delay.is_zero() {
                sleep(self.engine.settings.first_token_delay).await;
            }
            self.engine.state.lock().model.submit(job);
            self.engine.work_arrived.notify_one();
        }
        *self
            .outputs
            .wait_for(|output| output.is_some_and(|o| o.written >= count || o.is_last))
            .await
            .ok()?
    }
}

impl Drop for Generating {
    fn drop(&mut self) {
        let finished = self.outputs.borrow().is_some_and(|output| output.is_last);
        let State {
            model,
            listeners,
            record,
        } = &mut *self.engine.state.lock();
        listeners.remove(&self.id);
        record.open = listeners.len();
        if finished {
            record.completed += 1;
        } else {
            record.aborted += 1;
            model.abort(self.id);
        }
    }
}
