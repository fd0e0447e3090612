//! Simulated inference engines, for trying and testing usher without a GPU.
//!
//! `model` computes how long a batching engine takes, and has no clock. It is run in two ways:
//!
//! - [`run`] serves one engine on the real clock, behind TGI's and OpenAI's APIs. This is
//!   `usher engine`, and the engine of `usher demo`.
//! - [`fleet`] runs many engines in virtual time, for `usher plan` and the benchmarks.

mod engine;
mod faults;
pub mod fleet;
mod generate;
mod model;
mod replies;
mod routes;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use self::engine::Engine;
pub use self::{engine::SimSettings, faults::Faults, model::Hardware};
use crate::http::server::Listener;

/// Serves a simulated engine until `stop` is cancelled. It does not wait for open requests.
pub async fn run(settings: SimSettings, listener: Listener, stop: CancellationToken) {
    tracing::info!(listen = %listener.address, "the simulated engine is up");
    let engine = Arc::new(Engine::new(settings));
    let serving = listener.serve(routes::router(engine.clone()), stop.clone());
    stop.run_until_cancelled(async { tokio::join!(serving, engine.run_steps()) })
        .await;
}
