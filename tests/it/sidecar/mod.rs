//! Tests of what a sidecar does with a request between accepting its ticket and ending its reply.

mod dialects;
mod errors;
mod lifecycle;

/// The text of the first twelve tokens of every reply from the simulated engine.
const TWELVE_TOKENS: &str = " the pool of workers hums along café while 日本語 tokens flow 🙂";
