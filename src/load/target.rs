//! Sends one request, by way of a ticket or not, and reads its reply to the end.

use std::{sync::Arc, time::Instant};

use anyhow::bail;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use serde_json::Value;

use super::{failure::Failure, sample::Sample};
use crate::{
    config::EngineSettings,
    dialect::{Backend, Generation, Generator, Options, Reader, tgi::Tgi},
    net::{
        client::{client, succeed},
        route_client::RouteClient,
    },
    relay::{Engine, Identity},
    ticket::Claims,
    wire::{base_url::BaseUrl, control::Terms, object::to_json, secret::Secret},
};

pub enum Destination {
    Gateway { url: BaseUrl, endpoint: Arc<str>, api_key: Secret },
    Engines { urls: Vec<BaseUrl>, api_key: Option<Secret> },
}

pub struct Target {
    way: Way,
    /// For the report.
    pub backend: Backend,
    pub model: Option<String>,
}

enum Way {
    Tickets { gateway: RouteClient, endpoint: Arc<str>, http: reqwest::Client, dialect: &'static dyn Generator },
    Direct(Vec<(Engine, Identity)>),
}

impl Target {
    /// Finds out what the engines are, where that is not given, and checks that they know the options.
    pub async fn prepare(
        destination: Destination,
        backend: Option<Backend>,
        model: Option<String>,
        options: &Options,
    ) -> anyhow::Result<Self> {
        let http = client()?;
        let target = match destination {
            Destination::Gateway { url, endpoint, api_key } => {
                // Every worker serves TGI's routes, whatever its engine.
                let dialect = backend.map_or(&Tgi::EXTENDED as &dyn Generator, Backend::generator);
                let (gateway, model) =
                    (RouteClient::new(url.as_str(), api_key.expose())?, model.or(Some(endpoint.to_string())));
                Self {
                    way: Way::Tickets { gateway, endpoint, http, dialect },
                    backend: backend.unwrap_or(Backend::Tgi),
                    model,
                }
            }
            Destination::Engines { urls, api_key } => {
                let mut engines = Vec::new();
                for url in &urls {
                    let settings = EngineSettings {
                        key: api_key.clone(),
                        backend,
                        model: model.clone(),
                        ..EngineSettings::at(url)
                    };
                    let engine = Engine::new(http.clone(), settings);
                    // The run goes ahead regardless, so that its failures are counted and its file is written.
                    let identity = engine.identify(None, None).await.unwrap_or_else(|error| {
                        if backend.is_none() {
                            tracing::warn!("the engine at {url} {error}; assuming --backend openai");
                        }
                        Identity::assumed(backend.unwrap_or(Backend::OpenAi), model.clone())
                    });
                    engines.push((engine, identity));
                }
                let Some((_, first)) = engines.first() else { bail!("there is no --url to test") };
                Self { backend: first.backend, model: first.model.clone(), way: Way::Direct(engines) }
            }
        };
        let lacking = match &target.way {
            Way::Tickets { dialect, .. } => dialect.lacks(options),
            Way::Direct(engines) => engines.iter().find_map(|(_, engine)| engine.backend.generator().lacks(options)),
        };
        match lacking {
            Some(option) => bail!("the {} backend has no way of {option}; leave that option out", target.backend),
            None => Ok(target),
        }
    }

    /// Fills in `sample` as things happen, so that it holds what there was even if this is cut short.
    pub(super) async fn send(
        &self,
        number: u64,
        request: &Generation,
        estimate: u32,
        sample: &mut Sample,
    ) -> Result<(), Failure> {
        let encode =
            |dialect: &dyn Generator, model| Bytes::from(to_json(&Value::from(dialect.encode(request, model))));
        let (url, dialect, post) = match &self.way {
            Way::Tickets { gateway, endpoint, http, dialect } => {
                let ticket = gateway.route(endpoint, request.max_tokens).await?;
                sample.routed = Some(Instant::now());
                sample.worker =
                    Some(Claims::worker_of(&ticket.signature).unwrap_or_else(|| ticket.url.as_str().into()));
                let post =
                    http.post(format!("{}{}", ticket.url, dialect.path(request.stream))).bearer_auth(&ticket.signature);
                (
                    ticket.url,
                    *dialect,
                    post.header(CONTENT_TYPE, "application/json").body(encode(*dialect, self.model.as_deref())),
                )
            }
            Way::Direct(engines) => {
                let (engine, identity) = &engines[(number % engines.len() as u64) as usize];
                let dialect = identity.backend.generator();
                sample.worker = Some(engine.url().as_str().into());
                let body = encode(dialect, identity.model.as_deref());
                (
                    engine.url().to_string(),
                    dialect,
                    engine.post(identity, dialect.path(request.stream), body, request.stream),
                )
            }
        };
        let answered = async { succeed(post.send().await?).await };
        let mut response = answered.await.map_err(|error| Failure::of_call(&url, error))?;

        let mut reader = Reader::new(dialect, request.stream, response.headers(), Terms::default().max_event);
        loop {
            let chunk = response.chunk().await.map_err(Failure::broken_body)?;
            let now = Instant::now();
            reader.feed(chunk.as_deref());
            while let Some(frame) = reader.next_frame()? {
                if frame.has_output() && reader.is_streamed() {
                    sample.tick(now);
                }
            }
            (sample.prompt, sample.cached, sample.output) =
                (reader.prompt_tokens(estimate), reader.cached_tokens(), reader.output_tokens());
            if chunk.is_none() {
                return Ok(reader.verdict()?);
            }
        }
    }
}
