//! Talks to one engine: finds out what it is, probes it, and sends it requests.

use std::time::Duration;

use bytes::Bytes;
use http::{
    Method, StatusCode,
    header::{CONNECTION, CONTENT_TYPE},
};
use reqwest::RequestBuilder;
use serde_json::Value;

use crate::{
    config::EngineSettings,
    dialect::Backend,
    net::client::{CallError, call, read_start, succeed},
    wire::{base_url::BaseUrl, status::EngineFacts},
};

/// Two failures in a row and the pause before them stay under 5 s, so even a frozen engine is out by then.
const PROBE_TIMEOUT: Duration = Duration::from_millis(1800);

pub struct Engine {
    http: reqwest::Client,
    settings: EngineSettings,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Identity {
    pub backend: Backend,
    pub model: Option<String>,
    pub slots: Option<u32>,
    /// `None` if it has no route to probe.
    health_path: Option<&'static str>,
    /// llama.cpp closes the socket after a stream although it announced keep-alive, which loses the next request.
    closes_after_stream: bool,
}

impl Identity {
    /// What is left to go by when an engine does not say what it is.
    pub fn assumed(backend: Backend, model: Option<String>) -> Self {
        Self { backend, model, slots: None, health_path: None, closes_after_stream: false }
    }

    pub fn facts(&self) -> EngineFacts {
        EngineFacts { backend: self.backend.name().into(), model: self.model.clone(), slots: self.slots }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error("does not answer ({0}); start it, or correct its URL")]
    Unreachable(String),
    #[error("did not answer within {PROBE_TIMEOUT:?}")]
    TimedOut,
    #[error("refuses usher; give its API key as --engine-key, or as engine_key in the config")]
    Unauthorized,
    #[error("is not ready: {0}")]
    NotReady(CallError),
    #[error("answers, but not like an engine that usher knows; check the URL, or name its backend")]
    Unknown,
    #[error("answers, but has no health route; check the URL and the backend")]
    NoHealthRoute,
}

impl From<CallError> for ProbeError {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Unreachable(why) => Self::Unreachable(why),
            CallError::TimedOut => Self::TimedOut,
            CallError::Refused { status: StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, .. } => Self::Unauthorized,
            other => Self::NotReady(other),
        }
    }
}

impl Engine {
    pub fn new(http: reqwest::Client, settings: EngineSettings) -> Self {
        Self { http, settings }
    }

    pub fn url(&self) -> &BaseUrl {
        &self.settings.url
    }

    /// Asks the engine for whatever the settings, and then `backend`, leave open.
    /// Of several models, `preferred` is taken if it is there.
    pub async fn identify(&self, preferred: Option<&str>, backend: Option<Backend>) -> Result<Identity, ProbeError> {
        let has_health = if_served(self.check("/health").await)?.is_some();
        let models = self.ask("/v1/models").await?;
        let listed = models["data"].as_array().map(Vec::as_slice).unwrap_or_default();
        let card =
            listed.iter().find(|card| card["id"].as_str() == preferred).or(listed.first()).unwrap_or(&Value::Null);

        let (detected, about) = match card["owned_by"].as_str() {
            Some("llamacpp") => (Some(Backend::LlamaCpp), self.ask("/props").await?),
            Some("vllm") => (Some(Backend::Vllm), Value::Null),
            _ => match self.ask("/info").await.unwrap_or_default() {
                info if info["max_concurrent_requests"].is_u64() => (Some(Backend::Tgi), info),
                _ => (models["data"].is_array().then_some(Backend::OpenAi), Value::Null),
            },
        };
        let limits = ["total_slots", "max_batch_size", "max_concurrent_requests"].map(|name| about[name].as_u64());
        let slots = limits.into_iter().flatten().filter(|&n| n > 0).min().and_then(|n| n.try_into().ok());
        let model = card["id"].as_str().or(about["model_id"].as_str()).map(String::from);
        let health_path = if has_health { Some("/health") } else { models["data"].is_array().then_some("/v1/models") };
        Ok(Identity {
            backend: self.settings.backend.or(backend).or(detected).ok_or(ProbeError::Unknown)?,
            model: self.settings.model.clone().or(model),
            slots: self.settings.slots.or(slots),
            health_path: Some(health_path.ok_or(ProbeError::NoHealthRoute)?),
            closes_after_stream: detected == Some(Backend::LlamaCpp),
        })
    }

    pub async fn probe(&self, identity: &Identity) -> Result<(), ProbeError> {
        Ok(self.check(identity.health_path.ok_or(ProbeError::Unknown)?).await?)
    }

    pub fn post(&self, identity: &Identity, path: &str, body: Bytes, stream: bool) -> RequestBuilder {
        let request = self.request(Method::POST, path).header(CONTENT_TYPE, "application/json").body(body);
        if stream && identity.closes_after_stream { request.header(CONNECTION, "close") } else { request }
    }

    async fn check(&self, path: &str) -> Result<(), CallError> {
        let response = succeed(self.request(Method::GET, path).timeout(PROBE_TIMEOUT).send().await?).await?;
        // Only a connection whose reply was read to the end is used again.
        Ok(read_start(response, 1 << 20).await.map(drop)?)
    }

    /// A JSON document, or `null` if the engine has none there.
    async fn ask(&self, path: &str) -> Result<Value, CallError> {
        Ok(if_served(call(self.request(Method::GET, path).timeout(PROBE_TIMEOUT)).await)?.unwrap_or_default())
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, self.settings.url.join(path));
        match &self.settings.key {
            Some(key) => request.bearer_auth(key.expose()),
            None => request,
        }
    }
}

/// Tells a route that is not there from an engine that is not well.
fn if_served<T>(answer: Result<T, CallError>) -> Result<Option<T>, CallError> {
    match answer {
        Ok(value) => Ok(Some(value)),
        Err(CallError::Unreadable) => Ok(None),
        Err(CallError::Refused { status, .. }) if matches!(status.as_u16(), 300..=400 | 404 | 405 | 501) => Ok(None),
        Err(error) => Err(error),
    }
}
