//! The client for one engine. It finds out what the engine is, probes it and sends it requests.
//!
//! A *probe* is a health call, and a *backend* is a kind of engine. `dialect::detect` says what to
//! ask and what the answers mean. This file makes the calls.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header::CONNECTION};
use serde_json::Value;
use tokio::time::timeout;

use crate::{
    config::EngineSettings,
    dialect::{
        EngineError, EngineIdentity, Gauges, ProbeRoute,
        detect::{self, DetectError, Hints, Queryable},
        ollama::ModelInMemory,
        plan::EngineRequest,
        quirks::default_websocket_port,
    },
    http::{client::CallError, request::authorization},
    protocol::{
        backend::Backend,
        base_url::BaseUrl,
        error::{ApiError, Cause},
        error_class::ErrorClass,
        service::Service,
    },
    text::mask_secrets,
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
/// The time limit of a call that generates nothing. Counting the tokens of a long prompt takes a
/// busy engine some seconds.
const FETCH_TIMEOUT: Duration = Duration::from_secs(20);

/// A reply that has been read to its end.
pub(super) struct WholeReply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// Why [`EngineClient::fetch`] has no reply to give.
#[derive(Debug, thiserror::Error)]
pub(super) enum FetchError {
    /// The reply is over the limit. A client can ask for such a reply, so that is no fault of the
    /// engine.
    #[error("the engine's answer is larger than limits.body; ask for less, or raise that limit")]
    TooLarge,
    #[error("the engine did not answer ({0})")]
    NoAnswer(#[from] CallError),
}

impl From<FetchError> for ApiError {
    fn from(error: FetchError) -> Self {
        let cause = match error {
            FetchError::TooLarge => Cause::TooLarge,
            FetchError::NoAnswer(_) => Cause::WorkerFailed,
        };
        cause.because(error.to_string())
    }
}

/// Makes calls to one engine, with the engine's API key.
pub struct EngineClient {
    settings: EngineSettings,
    transport: Arc<dyn Transport>,
    /// Whether the engine is a hosted API, which is never asked what it is.
    is_hosted: bool,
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
    #[error(
        "answers, but not like an engine that usher knows ({0}); check the URL, or name its backend"
    )]
    Unknown(String),
    #[error("answers, but has no health route ({0}); check the URL and the backend")]
    NoHealthRoute(String),
    #[error("is an Ollama with no model; get one with `ollama pull`")]
    NoModels,
    /// The transport knows that the engine cannot take requests, and gives this reason.
    #[error("{0}")]
    Unhealthy(String),
}

impl From<CallError> for ProbeError {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Unreachable(reason) | CallError::NotConnected(reason) => {
                Self::Unreachable(reason)
            }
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

impl From<DetectError<CallError>> for ProbeError {
    fn from(error: DetectError<CallError>) -> Self {
        match error {
            DetectError::NoAnswer(error) => error.into(),
            DetectError::NotReady(EngineError {
                status, message, ..
            }) => Self::from(CallError::Refused {
                status,
                code: None,
                message,
            }),
            DetectError::UnknownBackend { findings } => Self::Unknown(findings),
            DetectError::NoHealthRoute { findings } => Self::NoHealthRoute(findings),
            DetectError::NoModels => Self::NoModels,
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
            is_hosted: false,
        }
    }

    /// Makes a client for a hosted API. `transport` has to answer probes by itself.
    pub fn for_hosted_api(transport: Arc<dyn Transport>, settings: EngineSettings) -> Self {
        Self {
            is_hosted: true,
            ..Self::with_transport(transport, settings)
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

    /// Asks the engine what it is. The settings take precedence over its answers.
    ///
    /// Of several models, the one with the name of `endpoint` is chosen, or else `previous_model`.
    /// `default_backend`, such as the endpoint's, applies if the engine's settings name no backend.
    /// It too overrides the answers.
    pub async fn identify(
        &self,
        endpoint: Option<&str>,
        default_backend: Option<Backend>,
        previous_model: Option<&str>,
    ) -> Result<EngineIdentity, ProbeError> {
        let settings = &self.settings;
        let hints = Hints {
            backend: settings.backend.or(default_backend),
            model: settings.model.as_deref(),
            endpoint,
            previous_model,
        };
        let mut identity = if self.is_hosted {
            EngineIdentity::of_hosted_api(settings.model.clone())
        } else if self.transport.probes_reach_routes() {
            detect::identify(self, hints).await?
        } else {
            self.call(&detect::ROOT).await?;
            EngineIdentity::behind_other_sidecar(hints.backend)
        };
        identity.model = settings.model.clone().or(identity.model);
        identity.stream_text = settings.stream_text.or(identity.stream_text);
        if settings.slots.is_some() {
            identity.slots = settings.slots;
            identity.quirks.may_run_fewer_than_slots = false;
        }
        Ok(identity)
    }

    /// Checks that an HTTP service answers, and describes it.
    pub(super) async fn identify_service(
        &self,
        service: &Service,
    ) -> Result<EngineIdentity, ProbeError> {
        let mut identity = EngineIdentity::of_service();
        identity.slots = self.settings.slots;
        self.probe(&identity, Some(service)).await?;
        Ok(identity)
    }

    /// Checks the health of an engine that has been identified, or of an HTTP service.
    pub(super) async fn probe(
        &self,
        identity: &EngineIdentity,
        service: Option<&Service>,
    ) -> Result<(), ProbeError> {
        if let Some(service) = service {
            let path = service.health_path.as_deref();
            let call = self.call_with_limit(Method::GET, path.unwrap_or("/"), MAX_PROBE_REPLY);
            return match call.await {
                Err(CallError::Refused { status, .. })
                    if path.is_none() && !status.is_server_error() =>
                {
                    Ok(())
                }
                result => Ok(result.map(drop)?),
            };
        }
        // Behind another vendor's sidecar, no route of the engine's own is known.
        let route = identity.health_route.clone().unwrap_or(detect::ROOT);
        self.call(&route).await?;
        Ok(())
    }

    /// Reads the engine's load. Returns `None` if the call fails, or if the engine has no gauge
    /// that usher knows.
    pub async fn gauges(&self, identity: &EngineIdentity) -> Option<Gauges> {
        let page = self.call(&detect::METRICS).await.unwrap_or_default();
        let gauges = Gauges::parse(&String::from_utf8_lossy(&page));
        if gauges.is_none() && identity.backend == Backend::Sglang {
            return Gauges::parse_sglang_loads(&self.call(&detect::SGLANG_LOADS).await.ok()?);
        }
        gauges
    }

    /// Hides the engine's API key in a text from the engine, which may quote it.
    pub(super) fn mask_key(&self, text: String) -> String {
        match &self.settings.key {
            Some(key) => mask_secrets(text, &[key.expose().into()]),
            None => text,
        }
    }

    /// Words an engine's error for a client, with the engine's key masked.
    pub(super) fn error_for_client(&self, error: &EngineError, class: ErrorClass) -> ApiError {
        let mut error = error.to_api_error(class);
        error.message = self.mask_key(error.message);
        error
    }

    /// Masks the engine's key in the body of an error reply, if that is text.
    pub(super) fn mask_key_in_body(&self, body: Bytes) -> Bytes {
        match str::from_utf8(&body) {
            Ok(text) => self.mask_key(text.into()).into(),
            Err(_) => body,
        }
    }

    /// Lists the models that an Ollama has in memory. Returns `None` if the call fails.
    pub(super) async fn models_in_memory(&self) -> Option<Vec<ModelInMemory>> {
        ModelInMemory::parse_list(&self.call(&detect::OLLAMA_MODELS_IN_MEMORY).await.ok()?)
    }

    /// Sends an inference request, and returns the reply as soon as its head has come. The given
    /// `headers` take precedence over the ones that the client adds.
    pub async fn send(
        &self,
        identity: &EngineIdentity,
        planned: &EngineRequest,
        mut headers: HeaderMap,
    ) -> Result<Upstream, CallError> {
        headers.extend(planned.headers.clone());
        self.add_api_key(&mut headers);
        if planned.stream && identity.quirks.closes_after_stream {
            headers
                .entry(CONNECTION)
                .or_insert(HeaderValue::from_static("close"));
        }
        let request = InferenceRequest {
            method: planned.method.clone(),
            path: &planned.path,
            headers,
            body: planned.body.clone(),
            over_websocket: planned.stream && planned.dialect.streams_over_websocket(),
        };
        let mut upstream = self.transport.send(request).await?;
        // A service may show the headers of a request in any answer.
        if identity.is_service()
            && let Some(key) = &self.settings.key
        {
            upstream.mask(key);
        }
        Ok(upstream)
    }

    /// Makes a short call, and reads its whole reply at any status. The body is sent only with
    /// POST.
    pub(super) async fn fetch(
        &self,
        method: Method,
        path: &str,
        mut headers: HeaderMap,
        mut body: Vec<Bytes>,
        max_reply: usize,
    ) -> Result<WholeReply, FetchError> {
        if method != Method::POST {
            body.clear();
        }
        self.add_api_key(&mut headers);
        let request = InferenceRequest {
            method,
            path,
            headers,
            body,
            over_websocket: false,
        };
        let call = async {
            let mut upstream = self.transport.send(request).await?;
            let body = upstream.read_to_end(max_reply).await?;
            Ok(WholeReply {
                status: upstream.status,
                headers: upstream.headers,
                body: body.ok_or(FetchError::TooLarge)?,
            })
        };
        let result = timeout(FETCH_TIMEOUT, call).await;
        result.unwrap_or(Err(CallError::TimedOut.into()))
    }

    /// Calls a route, and returns the body of a 2xx reply.
    async fn call(&self, route: &ProbeRoute) -> Result<Bytes, CallError> {
        self.call_with_limit(route.method.clone(), route.path, MAX_PROBE_REPLY)
            .await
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

impl Queryable for EngineClient {
    type Error = CallError;

    async fn ask(&self, route: &ProbeRoute) -> Result<Result<Value, EngineError>, CallError> {
        let method = route.method.clone();
        match self.call_with_limit(method, route.path, MAX_DOCUMENT).await {
            Ok(body) => Ok(Ok(serde_json::from_slice(&body).unwrap_or_default())),
            Err(CallError::Refused {
                status, message, ..
            }) => Ok(Err(EngineError::new(status, &message))),
            Err(error) => Err(error),
        }
    }
}
