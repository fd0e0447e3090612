//! What a load test sends: the prompts, their output limits and, for a trace, their times. A trace
//! is a recording of real requests' times and lengths, without their text.

mod download;
mod lengths;
mod prompts;
mod source;
mod template;
mod tokenizer;
mod trace;
mod words;

pub use self::{
    lengths::{CountTokens, Lengths, MAX_LENGTH_TOKENS},
    prompts::Prompts,
    source::{ConversationSource, Turn},
    template::Template,
    tokenizer::Tokenizer,
    trace::{TextTurn, Trace, TraceRow},
    words::Words,
};

/// A description of the requests to send, from which a [`ConversationSource`] generates them.
pub struct Workload {
    pub prompts: Prompts,
    /// The output limit of each request. `None` uses the dataset's limits, or else a default.
    pub max_tokens: Option<Lengths>,
    /// The number of requests in a conversation. Each repeats the prompts and replies before it. A
    /// dataset's conversations have the turns that were kept of them, and a trace's have one.
    pub turns: u32,
    /// The vocabulary of generated text.
    pub words: Words,
}

impl Workload {
    /// Returns a workload whose conversations have one turn.
    pub fn new(prompts: Prompts, max_tokens: Option<Lengths>) -> Self {
        Self {
            prompts,
            max_tokens,
            turns: 1,
            words: Words::default(),
        }
    }

    /// Returns a generator of this workload's conversations. The same arguments give the same
    /// conversations, and runs that share a seed get different random text by their `run_index`.
    pub fn source(&self, seed: u64, run_index: u64) -> ConversationSource<'_> {
        // The index goes into the high bits, so that run 1 of seed 0 is not run 0 of seed 1.
        ConversationSource::new(self, seed ^ run_index.rotate_right(16))
    }
}
