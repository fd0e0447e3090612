//! The client for one engine. It finds out what the engine is, probes it and sends it requests.
//!
//! A *probe* is a health call, and a *backend* is a kind of engine. `dialect::detect` says what to
//! ask and what the answers mean. This file makes the calls.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header::CONNECTION};
use serde_json::Value;

use crate::{
    config::EngineSettings,
    dialect::{
        Dialect, EngineIdentity, Gauges, ProbeRoute,
        detect::{self, BackendProbe, DetectError, ModelList, OtherAnswers},
        quirks::default_websocket_port,
    },
    http::{client::CallError, request::authorization},
    protocol::{
        backend::{Backend, StreamText},
        base_url::BaseUrl,
    },
    transport::{Connector, HttpTransport, InferenceRequest, Probe, Transport, Upstream},
};

/// The time limit of one probe, and of each call that identifies the engine or reads its metrics.
/// Two failed probes and the default pause before them take under 5 s, so even a frozen engine is
/// out of service by then.
const PROBE_TIMEOUT: Duration = Duration::from_millis(1800);
/// The most bytes that are read of the reply to a probe, or of the metrics page.
const MAX_PROBE_REPLY: usize = 1 << 20;
/// The most bytes that are read of a JSON document that describes the engine. The limit is
/// generous, because a document that is cut short cannot be parsed at all.
const MAX_DOCUMENT: usize = 32 << 20;

/// Makes calls to one engine, with the engine's API key.
pub struct EngineClient {
    settings: EngineSettings,
    transport: Arc<dyn Transport>,
}

/// Why an engine failed a probe, or could not be identified. Each text follows "the engine at URL".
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
    /// The transport knows that the engine cannot take requests, and gives this reason.
    #[error("{0}")]
    Unhealthy(String),
}

impl From<CallError> for ProbeError {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Unreachable(reason) => Self::Unreachable(reason),
            CallError::TimedOut => Self::TimedOut,
            CallError::Unhealthy(reason) => Self::Unhealthy(reason),
            CallError::Refused {
                status: StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN,
                ..
            } => Self::Unauthorized,
            other => Self::NotReady(other),
        }
    }
}

impl From<DetectError> for ProbeError {
    fn from(error: DetectError) -> Self {
        match error {
            DetectError::UnknownBackend => Self::Unknown,
            DetectError::NoHealthRoute => Self::NoHealthRoute,
        }
    }
}

impl EngineClient {
    /// Makes a client that calls the engine at the URL in `settings`.
    pub fn new(connector: Connector, settings: EngineSettings) -> Self {
        let url = &settings.url;
        let default_websocket_url = || url.with_port(default_websocket_port(url.port()?)?);
        let websocket_url = settings.stream_url.clone().or_else(default_websocket_url);
        let transport =
            HttpTransport::new(connector, url.clone()).with_websocket_url(websocket_url);
        Self::with_transport(Arc::new(transport), settings)
    }

    /// Makes a client that reaches the engine through `transport`.
    pub fn with_transport(transport: Arc<dyn Transport>, settings: EngineSettings) -> Self {
        Self {
            settings,
            transport,
        }
    }

    /// Returns the transport by which the engine is reached.
    pub fn transport(&self) -> &Arc<dyn Transport> {
        &self.transport
    }

    pub fn url(&self) -> &BaseUrl {
        &self.settings.url
    }

    pub(super) fn settings(&self) -> &EngineSettings {
        &self.settings
    }

    /// Returns whether streamed events hold new text or all text so far, if the settings say so.
    /// That overrides what is usual for the engine's API.
    pub fn stream_text(&self) -> Option<StreamText> {
        self.settings.stream_text
    }

    /// Asks the engine what it is. The settings take precedence over its answers.
    ///
    /// If the engine has several models, `preferred_model` is chosen if it is among them.
    /// `default_backend`, such as the endpoint's, applies if the engine's settings name no backend.
    /// It too overrides the answers.
    pub async fn identify(
        &self,
        preferred_model: Option<&str>,
        default_backend: Option<Backend>,
    ) -> Result<EngineIdentity, ProbeError> {
        let configured = self.settings.backend.or(default_backend);
        let mut identity = if !self.transport.probes_reach_routes() {
            self.call(&detect::ROOT).await?;
            EngineIdentity::behind_other_sidecar(configured)
        } else if let Some(probe) = configured.and_then(BackendProbe::of) {
            probe.identify(&self.call(&probe.route).await?)
        } else {
            match self
                .identify_by_common_routes(preferred_model, configured)
                .await
            {
                Err(ProbeError::Unknown) => self.identify_by_backend_probes().await?,
                result => result?,
            }
        };
        identity.model = self.settings.model.clone().or(identity.model);
        identity.slots = self.settings.slots.or(identity.slots);
        Ok(identity)
    }

    /// Checks the health of an engine that has been identified.
    pub async fn probe(&self, identity: &EngineIdentity) -> Result<(), ProbeError> {
        if self.transport.probes_reach_routes() {
            let route = identity.health_route.as_ref();
            self.call(route.ok_or(ProbeError::NoHealthRoute)?).await?;
        } else {
            self.call(&detect::ROOT).await?;
        }
        Ok(())
    }

    /// Reads the engine's metrics page. Returns `None` if the call fails, or if the page has no
    /// gauge that usher knows.
    pub async fn gauges(&self) -> Option<Gauges> {
        let page = self.call(&detect::METRICS).await.ok()?;
        Gauges::parse(&String::from_utf8_lossy(&page))
    }

    /// Sends an inference request, and returns the reply as soon as its head has come. The given
    /// `headers` take precedence over the ones that the client adds.
    pub async fn send(
        &self,
        identity: &EngineIdentity,
        dialect: &dyn Dialect,
        path: &str,
        body: Vec<Bytes>,
        stream: bool,
        mut headers: HeaderMap,
    ) -> Result<Upstream, CallError> {
        self.add_api_key(&mut headers);
        if stream && identity.closes_after_stream {
            headers
                .entry(CONNECTION)
                .or_insert(HeaderValue::from_static("close"));
        }
        let over_websocket = stream && dialect.streams_over_websocket();
        let request = InferenceRequest {
            path,
            headers,
            body,
            over_websocket,
        };
        self.transport.send(request).await
    }

    /// Identifies the engine by the routes that most backends serve.
    async fn identify_by_common_routes(
        &self,
        preferred_model: Option<&str>,
        configured: Option<Backend>,
    ) -> Result<EngineIdentity, ProbeError> {
        let serves_health = none_if_no_such_route(self.call(&detect::HEALTH).await)?.is_some();
        let models = self.get_json(detect::MODELS_PATH).await?;
        let models = ModelList::new(&models, preferred_model);
        let details = match models.details_route() {
            Some(route) if route.is_speculative => {
                self.get_json(route.path).await.unwrap_or_default()
            }
            Some(route) => self.get_json(route.path).await?,
            None => Value::Null,
        };
        let answers = OtherAnswers {
            serves_health,
            details: &details,
        };
        Ok(models.identify(answers, configured)?)
    }

    /// Identifies the engine by trying the probe of each backend that lacks the common routes.
    async fn identify_by_backend_probes(&self) -> Result<EngineIdentity, ProbeError> {
        for probe in BackendProbe::candidates() {
            if let Ok(answer) = self.call(&probe.route).await
                && let Some(identity) = probe.recognize(&answer)
            {
                return Ok(identity);
            }
        }
        Err(ProbeError::Unknown)
    }

    /// Calls a route, and returns the body of a 2xx reply.
    async fn call(&self, route: &ProbeRoute) -> Result<Bytes, CallError> {
        self.call_with_limit(route.method.clone(), route.path, MAX_PROBE_REPLY)
            .await
    }

    /// Fetches a JSON document. Returns `null` if the engine has no such route, or no JSON there.
    async fn get_json(&self, path: &str) -> Result<Value, CallError> {
        let result = self.call_with_limit(Method::GET, path, MAX_DOCUMENT).await;
        let body = none_if_no_such_route(result)?.unwrap_or_default();
        Ok(serde_json::from_slice(&body).unwrap_or_default())
    }

    async fn call_with_limit(
        &self,
        method: Method,
        path: &str,
        max_reply: usize,
    ) -> Result<Bytes, CallError> {
        let mut headers = HeaderMap::new();
        self.add_api_key(&mut headers);
        let probe = Probe {
            method,
            path,
            headers,
            timeout: PROBE_TIMEOUT,
            max_reply,
        };
        self.transport.probe(probe).await
    }

    /// Adds the engine's API key, unless `headers` already has an authorization.
    fn add_api_key(&self, headers: &mut HeaderMap) {
        if let Some(key) = &self.settings.key
            && let Some((name, value)) = authorization(key.expose())
        {
            headers.entry(name).or_insert(value);
        }
    }
}

/// Turns "no such route" into `None`, so that only an engine that is unwell gives an error.
fn none_if_no_such_route(result: Result<Bytes, CallError>) -> Result<Option<Bytes>, CallError> {
    match result {
        Ok(body) => Ok(Some(body)),
        Err(CallError::Refused { status, .. }) if detect::means_no_such_route(status) => Ok(None),
        Err(error) => Err(error),
    }
}
