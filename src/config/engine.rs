//! One engine, as a sidecar, the gateway or the load tester calls it.

use crate::protocol::{
    backend::{Backend, StreamText},
    base_url::BaseUrl,
    secret::Secret,
};

/// How to reach an engine. What is `None` is asked of it.
#[derive(Debug, Clone, PartialEq)]
pub struct EngineSettings {
    pub url: BaseUrl,
    pub key: Option<Secret>,
    pub backend: Option<Backend>,
    pub model: Option<String>,
    pub slots: Option<u32>,
    pub stream_text: Option<StreamText>,
    /// Where oobabooga streams.
    pub stream_url: Option<BaseUrl>,
    /// How many requests are held beyond the slots.
    pub max_waiting: u32,
}

impl EngineSettings {
    pub const DEFAULT_MAX_WAITING: u32 = 256;
    /// Where an engine is expected if nothing says otherwise.
    pub const USUAL_PORT: u16 = 8000;

    pub fn at(url: &BaseUrl) -> Self {
        let max_waiting = Self::DEFAULT_MAX_WAITING;
        Self {
            url: url.engine_root(),
            key: None,
            backend: None,
            model: None,
            slots: None,
            stream_text: None,
            stream_url: None,
            max_waiting,
        }
    }
}
