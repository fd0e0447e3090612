//! usher's parsers, and the helpers that the fuzz targets share.
//!
//! The parsers are private to the `usher` crate, so this crate compiles their source files again.
//! Those files import one another as `crate::json`, `crate::protocol` and so on, so each module
//! that is imported must have the same path here as in usher.

#![forbid(unsafe_code)]

#[path = "../../src/dialect/mod.rs"]
pub mod dialect;

#[path = "../../src/sidecar/gpus/listing.rs"]
pub mod gpu_listing;

#[path = "../../src/transport/http1/codec.rs"]
pub mod http1_codec;

#[path = "../../src/json/mod.rs"]
pub mod json;

/// The load tester's dataset reader, and the parts of `workload` that the reader imports.
#[path = "../../src/load"]
pub mod load {
    pub mod dataset;

    pub mod workload {
        mod lengths;
        mod trace;

        pub use self::{lengths::*, trace::*};
    }
}

#[path = "../../src/protocol/mod.rs"]
pub mod protocol;

#[path = "../../src/request/mod.rs"]
pub mod request;

#[path = "../../src/gateway/autoscaler/root_cause.rs"]
pub mod root_cause;

#[path = "../../src/config/ssh.rs"]
pub mod ssh;

#[path = "../../src/text/mod.rs"]
pub mod text;

#[path = "../../src/ticket/mod.rs"]
#[allow(dead_code, reason = "no target calls `Claims::request_info`")]
pub mod ticket;

/// The filter that masks a secret in a reply.
#[path = "../../src/transport"]
pub mod transport {
    mod secret_filter;

    use crate::protocol::secret::Secret;

    /// Returns what the filter passes on of a body that arrives in these reads. The filter is
    /// private to its parent module, so a target cannot use it directly.
    pub fn filter_secret(secret: &Secret, reads: &[&[u8]]) -> Vec<u8> {
        let mut filter = secret_filter::SecretFilter::new(secret.clone());
        let mut passed: Vec<_> = reads.iter().map(|read| filter.push(read)).collect();
        passed.push(filter.finish());
        passed.concat()
    }
}

use std::sync::Arc;

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

/// The most characters in a message that still counts as one short line.
const MAX_MESSAGE_CHARS: usize = 500;

/// Makes a target's random choices, such as where to cut its input.
///
/// The seed is a hash of the fuzzer's input, so a failing input fails again when it is replayed.
/// No bytes of the input are set aside for the choices, so any sample file is a valid input.
pub struct InputRng(Xoshiro256PlusPlus);

impl InputRng {
    /// Seeds a generator from `input`.
    pub fn new(input: &[u8]) -> Self {
        let seed = xxhash_rust::xxh3::xxh3_64(input);
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    /// Returns a number in `0..end`.
    pub fn below(&mut self, end: usize) -> usize {
        self.0.random_range(0..end)
    }

    /// Returns `true` once in `times` calls, on average.
    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == 0
    }

    /// Returns `true` or `false` with equal chance.
    pub fn coin_flip(&mut self) -> bool {
        self.0.random()
    }

    /// Returns one of `options`, which must not be empty.
    pub fn pick<'a, T>(&mut self, options: &'a [T]) -> &'a T {
        &options[self.below(options.len())]
    }

    /// Cuts `bytes` into non-empty pieces of random sizes, as reads from a socket might return
    /// them.
    pub fn split_into_reads<'a>(&mut self, mut bytes: &'a [u8]) -> Vec<&'a [u8]> {
        // Short reads end inside characters and line breaks. Long reads hold several lines.
        let max_read_bytes = *self.pick(&[1, 4, 32, 512]);
        let mut reads = Vec::new();
        loop {
            let size = 1 + self.below(max_read_bytes);
            if bytes.is_empty() {
                return reads;
            }
            let (read, rest) = bytes.split_at(size.min(bytes.len()));
            reads.push(read);
            bytes = rest;
        }
    }
}

/// Asserts that a message is fit for a log or a terminal, whatever input it quotes: it is one short
/// line, is not empty, and has no control characters.
#[track_caller]
pub fn assert_printable(message: &str) {
    let length = message.chars().count();
    assert!((1..=MAX_MESSAGE_CHARS).contains(&length), "{message:?}");
    assert!(!message.contains(char::is_control), "{message:?}");
}

/// Returns the id of the worker that a signed ticket names, without verifying the ticket.
///
/// `Claims::peek_worker` is `pub(crate)`, and each target is a crate of its own, so a target cannot
/// call that method directly.
pub fn peek_worker_id(signed_ticket: &str) -> Option<Arc<str>> {
    let (worker_id, _price) = ticket::Claims::peek_worker(signed_ticket)?;
    Some(worker_id)
}
