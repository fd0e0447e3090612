//! The settings for calling one engine (an inference server), which the sidecar, the gateway and
//! the load tester share.

use crate::protocol::{
    backend::{Backend, StreamText},
    base_url::BaseUrl,
    secret::Secret,
};

/// How to reach an engine, and what is known about it in advance.
#[derive(Debug, Clone, PartialEq)]
pub struct EngineSettings {
    /// The engine's root URL, without `/v1`.
    pub url: BaseUrl,
    /// The API key that the engine requires.
    pub key: Option<Secret>,
    /// The kind of engine. `None` takes the endpoint's, or else detects it.
    pub backend: Option<Backend>,
    /// The engine's name for the model. `None` asks the engine.
    pub model: Option<String>,
    /// The number of requests that the engine runs at once. `None` asks the engine. If the engine
    /// does not say either, no request is queued in front of it.
    pub slots: Option<u32>,
    /// Whether each streamed event holds only new text or all text so far. `None` assumes what is
    /// usual for the backend.
    pub stream_text: Option<StreamText>,
    /// The URL of oobabooga's WebSocket, which that engine serves on a port of its own. `None`
    /// assumes the port of `url` plus 5.
    pub stream_url: Option<BaseUrl>,
    /// The most requests that the worker queues in front of the engine while all the slots are
    /// taken.
    pub max_waiting: u32,
}

impl EngineSettings {
    pub const DEFAULT_MAX_WAITING: u32 = 256;
    /// The port on which an engine is expected if no setting names another.
    pub const DEFAULT_PORT: u16 = 8000;

    /// Makes the default settings for the engine at `url`, from which a final `/v1` is dropped.
    pub fn new(url: &BaseUrl) -> Self {
        Self {
            url: url.engine_root(),
            key: None,
            backend: None,
            model: None,
            slots: None,
            stream_text: None,
            stream_url: None,
            max_waiting: Self::DEFAULT_MAX_WAITING,
        }
    }
}
