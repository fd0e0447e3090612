//! Talks to one engine: finds out what it is, probes it, and sends it requests.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header::CONNECTION};
use reqwest::RequestBuilder;
use serde_json::Value;

use super::Courier;
use crate::{
    config::EngineSettings,
    dialect::{Backend, Dialect, Gauges, StreamText},
    net::{
        client::{CallError, Client, call, read_start, succeed},
        request::authorization,
        upstream::Upstream,
    },
    wire::{base_url::BaseUrl, status::EngineFacts},
};

/// Two failures in a row and the pause before them stay under 5 s, so even a frozen engine is out by then.
const PROBE_TIMEOUT: Duration = Duration::from_millis(1800);

type Route = (Method, &'static str);

/// Engines that have neither `/health` nor `/v1/models`: where to probe them, and where the answer has the model.
const OWN_PROBES: [(Backend, Route, &str); 4] = [
    (
        Backend::FastChat,
        (Method::POST, "/worker_get_status"),
        "/model_names/0",
    ),
    (Backend::TensorRtLlm, (Method::GET, "/v2/health/ready"), ""),
    (Backend::Ooba, (Method::GET, "/api/v1/model"), "/result"),
    (Backend::DeepSpeedMii, (Method::GET, "/healthz"), ""),
];

pub struct Engine {
    pub(super) http: Client,
    pub(super) settings: EngineSettings,
    pub(super) courier: Option<Arc<dyn Courier>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Identity {
    pub backend: Backend,
    pub model: Option<String>,
    pub slots: Option<u32>,
    /// `None` if it has no route to probe.
    health: Option<Route>,
    /// llama.cpp closes the socket after a stream although it announced keep-alive, which loses the next request.
    closes_after_stream: bool,
    pub(super) routes: Routes,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Routes {
    /// Only its backend's.
    Listed,
    /// Others too, which pass as they are.
    Any,
    /// The same, and its backend is a guess that holds only for the routes under `/v1`.
    Unknown,
}

impl Identity {
    /// What is left to go by when an engine does not say what it is.
    pub fn assumed(backend: Backend, model: Option<String>) -> Self {
        Self {
            backend,
            model,
            slots: None,
            health: None,
            closes_after_stream: false,
            routes: Routes::Listed,
        }
    }

    /// The name to ask for. Triton's models have customary names, which are seldom an endpoint's.
    pub fn model_or<'a>(&'a self, endpoint: &'a str) -> Option<&'a str> {
        self.model
            .as_deref()
            .or((self.backend != Backend::TensorRtLlm).then_some(endpoint))
    }

    pub fn facts(&self, guessed_slots: Option<u32>) -> EngineFacts {
        EngineFacts {
            backend: if self.routes == Routes::Unknown {
                "unknown"
            } else {
                self.backend.name()
            }
            .into(),
            model: self.model.clone(),
            slots: self.slots.or(guessed_slots),
        }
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
    #[error("{0}")]
    ByCourier(String),
}

impl From<CallError> for ProbeError {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Unreachable(why) => Self::Unreachable(why),
            CallError::TimedOut => Self::TimedOut,
            CallError::Refused {
                status: StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN,
                ..
            } => Self::Unauthorized,
            other => Self::NotReady(other),
        }
    }
}

impl Engine {
    pub fn new(http: Client, settings: EngineSettings) -> Self {
        Self {
            http,
            settings,
            courier: None,
        }
    }

    pub fn url(&self) -> &BaseUrl {
        &self.settings.url
    }

    /// Asks the engine for whatever the settings, and then `backend`, leave open.
    /// Of several models, `preferred` is taken if it is there.
    pub async fn identify(
        &self,
        preferred: Option<&str>,
        backend: Option<Backend>,
    ) -> Result<Identity, ProbeError> {
        let named = self.settings.backend.or(backend);
        let found = match (
            &self.courier,
            OWN_PROBES.iter().find(|(known, ..)| Some(*known) == named),
        ) {
            (Some(courier), _) => {
                courier.probe().await.map_err(ProbeError::ByCourier)?;
                let routes = if named.is_some() {
                    Routes::Any
                } else {
                    Routes::Unknown
                };
                Identity {
                    routes,
                    ..Identity::assumed(named.unwrap_or(Backend::OpenAi), None)
                }
            }
            (None, Some(probe)) => self.identify_by_own_probe(probe).await?,
            (None, None) => match self.identify_by_common_routes(preferred, named).await {
                Err(ProbeError::Unknown) => self.try_own_probes().await?,
                found => found?,
            },
        };
        let (model, slots) = (
            self.settings.model.clone().or(found.model),
            self.settings.slots.or(found.slots),
        );
        Ok(Identity {
            model,
            slots,
            ..found
        })
    }

    pub async fn probe(&self, identity: &Identity) -> Result<(), ProbeError> {
        if let Some(courier) = &self.courier {
            return courier.probe().await.map_err(ProbeError::ByCourier);
        }
        Ok(self
            .check(identity.health.clone().ok_or(ProbeError::NoHealthRoute)?)
            .await
            .map(drop)?)
    }

    pub async fn gauges(&self) -> Option<Gauges> {
        Gauges::read(&String::from_utf8_lossy(
            &self.check((Method::GET, "/metrics")).await.ok()?,
        ))
    }

    pub fn stream_text(&self) -> Option<StreamText> {
        self.settings.stream_text
    }

    /// `headers` replace usher's own of the same names.
    pub async fn send(
        &self,
        identity: &Identity,
        dialect: &dyn Dialect,
        path: &str,
        body: Vec<Bytes>,
        stream: bool,
        mut headers: HeaderMap,
    ) -> Result<Upstream, CallError> {
        if let Some(courier) = &self.courier {
            return courier.deliver(path, body, headers).await;
        }
        if let Some((name, key)) = self
            .settings
            .key
            .as_ref()
            .and_then(|key| authorization(key.expose()))
        {
            headers.entry(name).or_insert(key);
        }
        if stream && dialect.streams_over_socket() {
            // oobabooga serves HTTP on port 5000 and streams on 5005.
            let beside = || {
                self.settings
                    .url
                    .with_port(self.settings.url.port()?.checked_add(5)?)
            };
            let url = self
                .settings
                .stream_url
                .clone()
                .or_else(beside)
                .unwrap_or_else(|| self.settings.url.clone());
            return Box::pin(
                self.http
                    .carrier
                    .post_over_socket(&url, path, headers, body),
            )
            .await;
        }
        if stream && identity.closes_after_stream {
            headers
                .entry(CONNECTION)
                .or_insert(HeaderValue::from_static("close"));
        }
        self.http
            .carrier
            .post(self.url(), path, headers, body)
            .await
    }

    async fn identify_by_common_routes(
        &self,
        preferred: Option<&str>,
        named: Option<Backend>,
    ) -> Result<Identity, ProbeError> {
        let has_health = if_served(self.check((Method::GET, "/health")).await)?.is_some();
        let models = self.ask("/v1/models").await?;
        let listed = models["data"]
            .as_array()
            .map(Vec::as_slice)
            .unwrap_or_default();
        let card = listed
            .iter()
            .find(|card| card["id"].as_str() == preferred)
            .or(listed.first())
            .unwrap_or(&Value::Null);

        let (detected, about) = match card["owned_by"].as_str() {
            Some("llamacpp") => (Some(Backend::LlamaCpp), self.ask("/props").await?),
            Some("vllm") => (Some(Backend::Vllm), Value::Null),
            Some("sglang") => (Some(Backend::Sglang), Value::Null),
            _ => match self.ask("/info").await.unwrap_or_default() {
                info if info.get("request_logger_url").is_some() => (Some(Backend::Lorax), info),
                info if info["max_concurrent_requests"].is_u64() => (Some(Backend::Tgi), info),
                _ => (
                    models["data"].is_array().then_some(Backend::OpenAi),
                    Value::Null,
                ),
            },
        };
        let limits = ["total_slots", "max_batch_size", "max_concurrent_requests"]
            .map(|name| about[name].as_u64());
        let health = if has_health {
            Some("/health")
        } else {
            models["data"].is_array().then_some("/v1/models")
        };
        Ok(Identity {
            backend: named.or(detected).ok_or(ProbeError::Unknown)?,
            model: card["id"]
                .as_str()
                .or(about["model_id"].as_str())
                .map(String::from),
            slots: limits
                .into_iter()
                .flatten()
                .filter(|&n| n > 0)
                .min()
                .and_then(|n| n.try_into().ok()),
            health: Some((Method::GET, health.ok_or(ProbeError::NoHealthRoute)?)),
            closes_after_stream: detected == Some(Backend::LlamaCpp),
            routes: Routes::Listed,
        })
    }

    async fn try_own_probes(&self) -> Result<Identity, ProbeError> {
        // Half the world answers at /healthz, so that is no sign of MII.
        for probe in OWN_PROBES
            .iter()
            .filter(|(backend, ..)| *backend != Backend::DeepSpeedMii)
        {
            if let Ok(identity) = self.identify_by_own_probe(probe).await
                && (identity.model.is_some() || identity.backend == Backend::TensorRtLlm)
            {
                return Ok(identity);
            }
        }
        Err(ProbeError::Unknown)
    }

    async fn identify_by_own_probe(
        &self,
        (backend, route, model_at): &(Backend, Route, &str),
    ) -> Result<Identity, CallError> {
        let answer: Value =
            serde_json::from_slice(&self.check(route.clone()).await?).unwrap_or_default();
        let model = answer
            .pointer(model_at)
            .and_then(Value::as_str)
            .filter(|_| !model_at.is_empty())
            .map(String::from);
        // oobabooga runs one generation at a time, behind a lock.
        let slots = (*backend == Backend::Ooba).then_some(1);
        Ok(Identity {
            slots,
            health: Some(route.clone()),
            ..Identity::assumed(*backend, model)
        })
    }

    async fn check(&self, (method, path): Route) -> Result<Bytes, CallError> {
        let response = succeed(
            self.request(method, self.url().join(path))
                .timeout(PROBE_TIMEOUT)
                .send()
                .await?,
        )
        .await?;
        // Only a connection whose reply was read to the end is used again.
        Ok(read_start(response, 1 << 20).await?)
    }

    /// A JSON document, or `null` if the engine has none there.
    async fn ask(&self, path: &str) -> Result<Value, CallError> {
        Ok(if_served(
            call(
                self.request(Method::GET, self.url().join(path))
                    .timeout(PROBE_TIMEOUT),
            )
            .await,
        )?
        .unwrap_or_default())
    }

    fn request(&self, method: Method, url: String) -> RequestBuilder {
        let request = self.http.request(method, url);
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
        Err(CallError::Refused { status, .. })
            if matches!(status.as_u16(), 300..=400 | 404 | 405 | 501) =>
        {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}
