//! Sends a load-test request straight to an engine or a sidecar, with no gateway in between.

use std::sync::Arc;

use anyhow::bail;

use super::{encode::RequestEncoder, options::RequestOptions};
use crate::{
    config::EngineSettings,
    dialect::{
        EngineIdentity, GenerationRequest, Generator, ModelDoubt,
        plan::EngineRequest,
        quirks::{FALLBACK_BACKEND, SIDECAR_BACKEND, needs_model_name},
    },
    engine::{EngineClient, ProbeError},
    load::{failure::Failure, sample::RequestSample},
    protocol::{backend::Backend, base_url::BaseUrl, secret::Secret},
    transport::{Connector, Upstream},
};

/// The server at one `--url`.
pub struct DirectServer {
    engine: EngineClient,
    /// The server's backend and model, as detected or assumed.
    pub identity: EngineIdentity,
    /// The API in which the server is called.
    pub dialect: &'static dyn Generator,
    /// The server's URL, which is its name in reports.
    pub name: Arc<str>,
}

impl DirectServer {
    /// Sends `request`, and returns the reply once a successful status has arrived, with its body
    /// unread. Records the server's name in `sample`.
    pub async fn send(
        &self,
        encoder: &RequestEncoder,
        request: &GenerationRequest,
        sample: &mut RequestSample,
    ) -> Result<Upstream, Failure> {
        sample.worker = Some(self.name.clone());
        // The HTTP client adds the user's `--header`s only to the calls that detect the engine. An
        // inference request has to be given them, and they then replace usher's own headers of the
        // same name.
        let headers = encoder.options.headers.clone();
        let model = self.identity.model.as_deref();
        let stream = request.stream;
        let path = self.dialect.path(stream, model);
        let ticket = None;
        let body = encoder.body(self.dialect, request, model, ticket);
        let planned = EngineRequest {
            stream,
            ..EngineRequest::new(path, self.dialect, body)
        };
        let call = async {
            let reply = self.engine.send(&self.identity, &planned, headers).await?;
            reply.require_success().await
        };
        call.await
            .map_err(|error| Failure::from_call(&self.name, error))
    }
}

/// The settings that all of a target's [`DirectServer`]s are built from.
pub struct DirectServerBuilder<'a> {
    pub connector: Connector,
    /// The key that the user gave for these servers.
    pub api_key: Option<Secret>,
    /// The value of `OPENAI_API_KEY`.
    pub openai_key: Option<Secret>,
    pub options: &'a RequestOptions,
}

impl DirectServerBuilder<'_> {
    /// Finds out what kind of server is at `url`, and returns a client for it.
    pub async fn build(&self, url: &BaseUrl) -> anyhow::Result<DirectServer> {
        let identity = self.identify(url).await;
        if needs_model_name(identity.backend) && identity.model.is_none() {
            bail!(
                "the {} backend needs --model, with the deployment's name",
                identity.backend
            );
        }
        let dialect = if self.has_static_token() {
            super::sidecar_dialect(self.options.backend)
        } else {
            identity.backend.generator()
        };
        let engine = self.engine_client(url, Some(identity.backend));
        Ok(DirectServer {
            name: engine.url().as_str().into(),
            engine,
            identity,
            dialect,
        })
    }

    /// Returns whether the user gave `--static-token`. Only a sidecar takes one, so the servers are
    /// then assumed to be sidecars. Without it, a sidecar is treated like any engine.
    fn has_static_token(&self) -> bool {
        self.options.static_token.is_some()
    }

    /// Asks the engine at `url` for its backend (its kind) and model. A static token skips that. If
    /// the question fails, this assumes an answer, so that the run goes ahead, counts its failures
    /// and writes its result files.
    async fn identify(&self, url: &BaseUrl) -> EngineIdentity {
        let backend = self.options.backend;
        let model = self.options.model.clone();
        if self.has_static_token() {
            return EngineIdentity::assumed(backend.unwrap_or(SIDECAR_BACKEND), model);
        }
        let endpoint = None;
        let default_backend = None;
        let previous_model = None;
        let engine = self.engine_client(url, backend);
        match engine
            .identify(endpoint, default_backend, previous_model)
            .await
        {
            Ok(identity) => {
                if let Some(ModelDoubt::Guessed { among }) = &identity.model_doubt {
                    tracing::warn!(
                        "the engine at {url} has several models ({among}), and the first is \
                         tested; choose with --model"
                    );
                }
                return identity;
            }
            Err(ProbeError::Unauthorized) => tracing::warn!(
                "the engine at {url} wants a key; give --api-key, or set OPENAI_API_KEY"
            ),
            // The user named the backend, so there is no guess to warn of.
            Err(_) if backend.is_some() => {}
            Err(error) => tracing::warn!("the engine at {url} {error}; assuming --backend openai"),
        }
        EngineIdentity::assumed(backend.unwrap_or(FALLBACK_BACKEND), model)
    }

    /// Returns a client for the engine at `url`. `backend` is `None` while it is still unknown.
    fn engine_client(&self, url: &BaseUrl, backend: Option<Backend>) -> EngineClient {
        let settings = EngineSettings {
            key: self.key_for(backend),
            backend,
            model: self.options.model.clone(),
            stream_url: self.options.stream_url.clone(),
            ..EngineSettings::new(url)
        };
        EngineClient::new(self.connector.clone(), settings)
    }

    /// Returns the key to send: the user's, or else `OPENAI_API_KEY` if the engine is OpenAI-style
    /// or is still being detected (`backend` is `None`).
    ///
    /// Other engines must not get that variable with their inference requests. LoRAX, for one,
    /// takes the bearer token as its login for downloading adapters, and would pass it on.
    fn key_for(&self, backend: Option<Backend>) -> Option<Secret> {
        let may_get_openai_key =
            !self.has_static_token() && backend.is_none_or(Backend::is_openai_style);
        if self.api_key.is_none() && may_get_openai_key {
            self.openai_key.clone()
        } else {
            self.api_key.clone()
        }
    }
}
