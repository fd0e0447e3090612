//! How to continue a half-finished stream on another engine, so that its client sees one answer.
//!
//! No cache moves. The second engine gets the prompt and the output so far as a longer prompt, with
//! a lower limit on output. That request is the *continuation*. Its events are then rewritten to
//! carry on where the first stream broke off.
//!
//! For example, a chat with a prompt of 16 tokens and `max_tokens` 50 breaks off after "The
//! capital". The continuation ends in the assistant message "The capital", and has `max_tokens` 48.
//! Its role event is dropped, and its other events get the first stream's id. Its usage of 18 and
//! 48 tokens becomes 16 and 50.
//!
//! - A [`Recorder`] passes a stream on, and keeps its output in a `transcript`.
//! - `plan` tries the second engine with a few one-token requests, and writes the continuation.
//! - `seam` rewrites the continuation's events.
//! - Each API that can be resumed has a file that implements [`ResumableApi`].
//! - An [`Obstacle`] is a reason why a stream cannot be resumed. In doubt there is one, since a
//!   client can handle an error, but cannot notice a wrong continuation.

mod conversation;
mod events;
mod messages;
mod obstacle;
mod openai;
mod options;
mod plan;
mod recorder;
mod responses;
mod seam;
#[cfg(test)]
mod tests;
mod tgi;
mod transcript;

use serde_json::Value;

use self::transcript::{Output, Transcript};
pub use self::{
    obstacle::Obstacle,
    plan::{Continuation, NextEngine},
    recorder::Recorder,
    seam::CountShift,
};
use super::{
    Dialect, Frame,
    openai::{CHAT_PATH, COMPLETIONS_PATH},
    responses::RESPONSES_PATH,
    tgi::STREAM_PATH,
};
use crate::{json::Object, protocol::backend::Backend};

/// The prompt that stands in for the client's in a test request, which only has to be short.
const TEST_PROMPT: &str = "Hi";

/// A reason to stop reading a worker's stream, though it has not ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interruption {
    /// The worker has sent an error event that is not the client's fault.
    WorkerError,
    /// A continuation does not fit the output that the client already has.
    Mismatch,
}

/// What differs between the APIs whose streams can be resumed.
trait ResumableApi: Sync {
    /// Returns the decoder of the events that the client gets. Its frames have the answer in
    /// `text`, and any reasoning in `other_text`.
    fn dialect(&self) -> &'static dyn Dialect;

    /// Reads a client's request, or finds what in it rules a continuation out.
    fn read_request(&self, body: &Object, backend: Backend) -> Result<RequestFacts, Obstacle>;

    /// Turns a request into a test request: a stream of one greedy token with token counts, for
    /// [`TEST_PROMPT`] in place of the client's prompt. All else that shapes the prompt stays.
    fn make_test_request(&self, body: &mut Object);

    /// Makes a request go on from `output`, which is not empty.
    fn append_output(&self, body: &mut Object, output: &Output) -> Result<(), Obstacle>;

    /// Sets a request's limit on output tokens to `limit`.
    fn set_output_limit(&self, body: &mut Object, limit: u32);

    /// Makes the rewriter for a continuation's events, in which the client's `body` has been
    /// answered as far as `transcript` shows.
    fn splicer(&self, body: &Object, transcript: &Transcript)
    -> Result<Box<dyn Splicer>, Obstacle>;
}

/// What planning needs to know of a client's request.
struct RequestFacts {
    /// The most output tokens that the engine would make, if there is a limit.
    output_limit: Option<u32>,
    /// Whether the engine renders the prompt with a chat template, which may fail to continue.
    has_template: bool,
    /// The end of the text that the output directly follows: a completion's prompt, or the start of
    /// the answer if the client has supplied one.
    preceding_text: String,
    has_stop_words: bool,
}

/// Rewrites the events of one continuation.
trait Splicer: Send + Sync {
    /// Returns the events to send in place of `event`. `frame` is what the event holds, with only
    /// the output that the client does not have yet.
    fn splice(&mut self, event: Value, frame: &Frame, shift: CountShift) -> Vec<Value>;
}

/// Returns the API of a request for a stream, if this kind of engine can continue its answers.
fn api_for(
    route: &str,
    body: &Object,
    backend: Backend,
) -> Result<&'static dyn ResumableApi, Obstacle> {
    // Ollama takes the same fields, but goes on with another text than it would have written.
    if !matches!(backend, Backend::Vllm | Backend::Sglang | Backend::LlamaCpp) {
        return Err(Obstacle::Engine);
    }
    match route {
        CHAT_PATH => Ok(&openai::ChatApi),
        COMPLETIONS_PATH => Ok(&openai::CompletionsApi),
        STREAM_PATH if body.has("inputs") => Ok(&tgi::TgiApi),
        // The other engines take a last assistant message in these APIs for a finished turn.
        messages::PATH if backend == Backend::LlamaCpp => Ok(&messages::MessagesApi),
        RESPONSES_PATH if backend == Backend::Vllm => Ok(&responses::ResponsesApi),
        _ => Err(Obstacle::Api),
    }
}
