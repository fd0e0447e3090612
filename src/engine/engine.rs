//! Talks to one engine: finds out what it is, probes it, and sends it requests.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header::CONNECTION};
use serde_json::Value;

use crate::{
    config::EngineSettings,
    dialect::{Dialect, Gauges},
    http::{client::CallError, request::authorization},
    protocol::{
        backend::{Backend, StreamText},
        base_url::BaseUrl,
        status::EngineFacts,
    },
    transport::{Connector, HttpTransport, Probe, Request, Transport, Upstream},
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
    pub(super) settings: EngineSettings,
    pub(super) transport: Arc<dyn Transport>,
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
    Unhealthy(String),
}

impl From<CallError> for ProbeError {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Unreachable(why) => Self::Unreachable(why),
            CallError::TimedOut => Self::TimedOut,
            CallError::Unhealthy(why) => Self::Unhealthy(why),
            CallError::Refused {
                status: StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN,
                ..
            } => Self::Unauthorized,
            other => Self::NotReady(other),
        }
    }
}

impl Engine {
    /// Makes a client that calls the engine at the URL in `settings`.
    pub fn new(connector: Connector, settings: EngineSettings) -> Self {
        // oobabooga serves HTTP on port 5000 and streams on 5005.
        let beside = || settings.url.with_port(settings.url.port()?.checked_add(5)?);
        let websocket_url = settings.stream_url.clone().or_else(beside);
        let transport =
            HttpTransport::new(connector, settings.url.clone()).with_websocket_url(websocket_url);
        Self::with_transport(Arc::new(transport), settings)
    }

    /// Makes a client that reaches the engine through `transport`.
    pub fn with_transport(transport: Arc<dyn Transport>, settings: EngineSettings) -> Self {
        Self {
            settings,
            transport,
        }
    }

    /// Returns the way by which the engine is reached.
    pub fn transport(&self) -> &Arc<dyn Transport> {
        &self.transport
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
            self.transport.probes_reach_routes(),
            OWN_PROBES.iter().find(|(known, ..)| Some(*known) == named),
        ) {
            (false, _) => {
                self.check((Method::GET, "/")).await?;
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
            (true, Some(probe)) => self.identify_by_own_probe(probe).await?,
            (true, None) => match self.identify_by_common_routes(preferred, named).await {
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
        if !self.transport.probes_reach_routes() {
            self.check((Method::GET, "/")).await?;
            return Ok(());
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
        self.authorize(&mut headers);
        let over_websocket = stream && dialect.streams_over_socket();
        if stream && identity.closes_after_stream {
            headers
                .entry(CONNECTION)
                .or_insert(HeaderValue::from_static("close"));
        }
        self.transport
            .send(Request {
                path,
                headers,
                body,
                over_websocket,
            })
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
        self.call(method, path, 1 << 20).await
    }

    /// A JSON document, or `null` if the engine has none there.
    async fn ask(&self, path: &str) -> Result<Value, CallError> {
        let body = if_served(self.call(Method::GET, path, 32 << 20).await)?.unwrap_or_default();
        Ok(serde_json::from_slice(&body).unwrap_or_default())
    }

    async fn call(&self, method: Method, path: &str, max_reply: usize) -> Result<Bytes, CallError> {
        let mut headers = HeaderMap::new();
        self.authorize(&mut headers);
        self.transport
            .probe(Probe {
                method,
                path,
                headers,
                timeout: PROBE_TIMEOUT,
                max_reply,
            })
            .await
    }

    /// Adds the engine's API key, unless `headers` already has one.
    fn authorize(&self, headers: &mut HeaderMap) {
        if let Some(key) = &self.settings.key
            && let Some((name, value)) = authorization(key.expose())
        {
            headers.entry(name).or_insert(value);
        }
    }
}

/// Tells a route that is not there from an engine that is not well.
fn if_served<T>(answer: Result<T, CallError>) -> Result<Option<T>, CallError> {
    match answer {
        Ok(value) => Ok(Some(value)),
        Err(CallError::Refused { status, .. })
            if matches!(status.as_u16(), 300..=400 | 404 | 405 | 501) =>
        {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}
