//! Keeps a proxied stream going when its worker dies, hangs or is stopped in the middle of it.
//!
//! `dialect::resume` knows how to continue an answer, and when that would go wrong. This module
//! does the rest. It notices that a stream has broken, has `takeover` find another worker, and
//! splices that worker's stream in. The client sees a pause, in which it gets keep-alives as usual.
//! A stream that cannot be resumed ends with its worker's error, and the reason is counted.
//!
//! Resumes do not spend the retry budget. A lost worker breaks all its streams at once, which no
//! budget would cover. They add no load either, since each takes a slot in the queue like any
//! request. What bounds them is a limit for each stream, and the memory that they may keep,
//! of which each key has a fair share.

mod takeover;

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use memchr::memmem::Finder;

use self::takeover::Takeover;
use super::{Dispatcher, ProxyRequest, attempt::Attempt};
use crate::{
    dialect::resume::{Interruption, Obstacle, Recorder},
    engine::Chunks,
    gateway::endpoints::Endpoint,
    http::request::Caller,
    limits::{FairMemory, MemoryClaim},
    protocol::{
        error::{ApiError, Cause},
        error_class::ErrorClass,
        status::EngineInfo,
    },
    request::body::RequestBody,
};

/// A stream claims memory in steps of this size, so that few tokens have to take the lock.
const MEMORY_STEP_BYTES: usize = 8 << 10;

/// The memory that each key's streams keep: their requests' bodies, and their output so far.
pub type ResumeMemory = FairMemory<Arc<str>>;

/// The name of the error in every API's error event. In a model's text, the quotes would be
/// escaped.
static ERROR_FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new(br#""error":"#));

impl Dispatcher {
    /// Returns the stream for the client, which goes on at another worker if `chunks` breaks off.
    /// `engine` describes the engine that writes `chunks`.
    pub(super) fn make_resumable(
        self: &Arc<Self>,
        chunks: Chunks,
        attempt: Attempt,
        request: ProxyRequest,
        engine: Arc<EngineInfo>,
    ) -> Chunks {
        let endpoint = attempt.endpoint().clone();
        let ProxyRequest {
            slot, body, caller, ..
        } = request;
        let max_event_bytes = endpoint.settings().limits.max_event;
        let recorder = match (engine.backend.parse(), body) {
            (Ok(backend), RequestBody::Json(body)) => {
                Recorder::new(&slot.info.route, body, backend, max_event_bytes)
            }
            _ => Err(Obstacle::Engine),
        };
        let recorder = match recorder {
            Ok(recorder) => recorder,
            Err(obstacle) => return count_if_broken(chunks, attempt, caller, obstacle),
        };
        let max_memory = self.endpoints.snapshot().config.max_resume_memory;
        let resumable = Box::new(ResumableStream {
            chunks,
            recorder,
            memory: Some(
                self.resume_memory
                    .open_claim(slot.info.key.clone(), max_memory),
            ),
            body_bytes: slot.info.body_bytes,
            interruption: None,
            awaits_join: false,
            takeover: Takeover::new(self.clone(), attempt, slot, caller, engine),
            endpoint,
        });
        stream::unfold(resumable, async |mut resumable| {
            let chunk = resumable.next_chunk().await?;
            Some((chunk, resumable))
        })
        .boxed()
    }
}

/// A client's stream, of which several workers may each write a part.
struct ResumableStream {
    /// The stream of the present worker.
    chunks: Chunks,
    recorder: Recorder,
    /// Accounts for what `recorder` keeps, for as long as it keeps anything.
    memory: Option<MemoryClaim<Arc<str>>>,
    /// The size of the request's body, which `recorder` keeps.
    body_bytes: usize,
    /// Set once the recorder has interrupted `chunks`, until the events before that have been sent.
    interruption: Option<Interruption>,
    /// Whether a continuation has begun, and has yet to show that it fits. It then counts as `ok`.
    awaits_join: bool,
    takeover: Takeover,
    endpoint: Arc<Endpoint>,
}

impl ResumableStream {
    /// Returns the next bytes for the client, or `None` at the end.
    async fn next_chunk(&mut self) -> Option<Result<Bytes, ApiError>> {
        loop {
            let interruption = self.interruption.take();
            // This is how the client's stream ends if it is not resumed, after any held bytes.
            let ending: Chunks = match interruption {
                Some(Interruption::WorkerError) => std::mem::replace(&mut self.chunks, no_chunks()),
                Some(Interruption::Mismatch) => {
                    self.takeover.abandon_attempt();
                    self.chunks = no_chunks();
                    let message = "the worker broke off, and no other went on with the same text";
                    stream::iter([Err(Cause::WorkerFailed.because(message))]).boxed()
                }
                None => match self.chunks.next().await {
                    Some(Ok(chunk)) => match self.record(chunk) {
                        bytes if bytes.is_empty() => continue,
                        bytes => return Some(Ok(bytes)),
                    },
                    Some(Err(error)) if is_workers_fault(&error) && !self.recorder.is_over() => {
                        stream::iter([Err(error)]).boxed()
                    }
                    Some(Err(error)) => return Some(Err(error)),
                    // A worker ends a stream cleanly only if it takes it for complete.
                    None => {
                        self.chunks = no_chunks();
                        let rest = self.recorder.finish();
                        return (!rest.is_empty()).then_some(Ok(rest));
                    }
                },
            };
            // The future is boxed so that the streams that never break stay small.
            if let Err(obstacle) = Box::pin(self.resume()).await {
                let obstacle = match (interruption, obstacle) {
                    (Some(Interruption::Mismatch), Obstacle::TooOften) => Obstacle::Mismatch,
                    _ => obstacle,
                };
                record_failure(&self.endpoint, self.takeover.caller(), obstacle);
                let held = stream::iter([Ok(self.recorder.finish())]);
                self.chunks = held.chain(ending).boxed();
            }
        }
    }

    /// Records a worker's bytes, and returns those that may go to the client.
    fn record(&mut self, chunk: Bytes) -> Bytes {
        let (bytes, interruption) = self.recorder.push(chunk);
        self.interruption = interruption;
        if self.awaits_join && !self.recorder.is_joining() {
            self.awaits_join = false;
            self.endpoint.counters.record_resume(Ok(()));
        }
        if let Some(memory) = &mut self.memory {
            let recorded = self.recorder.recorded_bytes();
            let needed =
                recorded.map(|bytes| (self.body_bytes + bytes).next_multiple_of(MEMORY_STEP_BYTES));
            if needed.is_none_or(|bytes| memory.cover(bytes).is_err()) {
                self.recorder.stop_recording(Obstacle::Memory);
                self.memory = None;
            }
        }
        bytes
    }

    /// Replaces the broken stream by a continuation on another worker.
    async fn resume(&mut self) -> Result<(), Obstacle> {
        self.recorder.check()?;
        let (chunks, continuation) = self.takeover.start_continuation(&self.recorder).await?;
        self.chunks = chunks;
        self.recorder.switch_to(continuation);
        self.awaits_join = true;
        Ok(())
    }
}

/// Passes on a stream that can never be resumed, and counts `obstacle` if it breaks off.
fn count_if_broken(chunks: Chunks, attempt: Attempt, caller: Caller, obstacle: Obstacle) -> Chunks {
    let mut is_counted = false;
    let count = move |chunk: &Result<Bytes, ApiError>| {
        let has_broken = match chunk {
            Ok(bytes) => mentions_error(bytes),
            Err(error) => is_workers_fault(error),
        };
        if has_broken && !is_counted {
            is_counted = true;
            record_failure(attempt.endpoint(), &caller, obstacle);
        }
    };
    chunks.inspect(count).boxed()
}

/// Counts and logs a stream that has broken off, and ends with an error.
fn record_failure(endpoint: &Endpoint, caller: &Caller, obstacle: Obstacle) {
    endpoint.counters.record_resume(Err(obstacle));
    tracing::info!(
        request_id = caller.request_id(),
        endpoint = &*endpoint.name,
        outcome = obstacle.name(),
        "a stream has broken off, and is not resumed: {obstacle}"
    );
}

/// Tells whether any of these events has an error, without parsing them.
pub fn mentions_error(events: &[u8]) -> bool {
    ERROR_FINDER.find_iter(events).any(|offset| {
        let value = &events[offset + ERROR_FINDER.needle().len()..];
        !value.trim_ascii_start().starts_with(b"null")
    })
}

fn is_workers_fault(error: &ApiError) -> bool {
    error.cause.class() != ErrorClass::Client
}

fn no_chunks() -> Chunks {
    stream::empty().boxed()
}
