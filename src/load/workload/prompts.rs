//! The places from which a load test can take its prompts.

use super::{
    lengths::Lengths,
    trace::{TextTurn, Trace},
};

pub enum Prompts {
    /// The same text in every request.
    Fixed(String),
    /// Random words. Beyond the prefixes asked for, prompts start alike only by chance, so an
    /// engine's prefix cache gains little, unless an earlier run had the same seed.
    Synthetic {
        /// The length of a prompt, without its prefix.
        lengths: Lengths,
        /// The number of shared prefixes. Each conversation starts with one, chosen at random,
        /// unless this is 0.
        prefixes: u32,
        /// The length of each shared prefix.
        prefix_tokens: u32,
    },
    /// A dataset's conversations. They are sent in order, and start over when they run out.
    Texts(Vec<Vec<TextTurn>>),
    /// Random words, with the lengths and the shared prefixes that a trace (a recording of real
    /// requests, without their text) gives.
    Trace {
        trace: Trace,
        /// Multiplies the prompt lengths and the size of the trace's blocks (the pieces that
        /// prompts share) alike, so that prompts still share the same part of their text.
        scale: f64,
    },
}
