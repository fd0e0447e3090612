//! A request to the simulated fleet.

use crate::{request::prefix::Prefix, sim::model::Job};

/// Bytes of a simulated prompt that make one token.
pub const TOKEN_BYTES: usize = 4;

/// What a client sends, and how long the engine's answer will be.
#[derive(Debug, Clone)]
pub struct Request {
    /// The work for the engine. Its id is set when the request is dispatched.
    pub(super) job: Job,
    /// The hashes by which the gateway recognises prompts that start alike.
    pub(super) prefix: Prefix,
    /// The output limit that the client states. A router knows no more of the answer's length.
    pub(super) max_tokens: Option<u32>,
}

impl Request {
    /// Makes a request whose answer has `output_tokens`. A router sees only `max_tokens`.
    pub fn new(prompt: &[u8], output_tokens: u32, max_tokens: Option<u32>) -> Self {
        Self {
            job: Job::new(0, prompt.chunks(TOKEN_BYTES), output_tokens),
            prefix: Prefix::of([prompt]),
            max_tokens,
        }
    }

    /// Makes a request that shares no prefix with any other, and whose `max_tokens` is the true
    /// length of its answer.
    pub fn unrelated(prompt_tokens: u32, output_tokens: u32) -> Self {
        let job = Job {
            id: 0,
            prompt_tokens: prompt_tokens.max(1),
            block_hashes: Vec::new(),
            output_tokens: output_tokens.max(1),
        };
        Self {
            job,
            prefix: Prefix::default(),
            max_tokens: Some(output_tokens),
        }
    }

    /// Returns the length of the prompt.
    pub fn prompt_tokens(&self) -> u32 {
        self.job.prompt_tokens
    }

    /// Returns, for each whole block of the engine's prefix cache, a hash of the prompt up to that
    /// block's end.
    pub fn block_hashes(&self) -> &[u64] {
        &self.job.block_hashes
    }
}
