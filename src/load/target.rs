//! Sends one request, by way of a ticket or not, and reads its reply to the end.

use std::{borrow::Cow, io::Write, sync::Arc, time::Duration};

use anyhow::{Context, bail};
use bytes::Bytes;
use http::HeaderMap;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::{Sender, failure::Failure, listen::listen, sample::Sample};
use crate::{
    config::EngineSettings,
    dialect::{Generation, Generator, Options, Reader, Reading, tgi::Tgi},
    engine::{Engine, Identity, ProbeError},
    http::{
        client::{CallError, client_with},
        request::authorization,
        route_client::{RouteClient, RouteError},
    },
    json::to_json,
    protocol::{
        backend::{Backend, StreamText},
        base_url::BaseUrl,
        control::EndpointLimits,
        error::Cause,
        route::Ticket,
        secret::Secret,
    },
    ticket::Claims,
    transport::{Connector, Upstream},
};

const PROMPT_CLOSE: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub enum Destination {
    Gateway {
        url: BaseUrl,
        endpoint: Arc<str>,
        api_key: Secret,
    },
    /// They take turns. Without an `api_key`, those of OpenAI's kind get `openai_key`.
    Engines {
        urls: Vec<BaseUrl>,
        api_key: Option<Secret>,
        openai_key: Option<Secret>,
    },
}

/// How to speak. What is `None` is detected, or left out.
#[derive(Clone, Default)]
pub struct RequestOptions {
    pub backend: Option<Backend>,
    pub model: Option<String>,
    pub stream_text: Option<StreamText>,
    pub stream_url: Option<BaseUrl>,
    /// Merged into each body.
    pub extra_body: Option<Value>,
    pub headers: HeaderMap,
    pub ticket_form: TicketForm,
    /// The longest random wait between getting a ticket and using it.
    pub ticket_delay: Duration,
    /// Sent to a sidecar in place of a ticket.
    pub static_token: Option<Secret>,
    /// Prints each body and each read.
    pub show_frames: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum TicketForm {
    #[default]
    Header,
    Flat,
    Envelope,
}

pub struct Target {
    way: Way,
    manner: RequestOptions,
    /// Servers quote requests in their errors, and those go into reports.
    secrets: Vec<String>,
    pub backend: Backend,
    pub model: Option<String>,
    /// For the report.
    pub place: String,
}

enum Way {
    Tickets {
        gateway: RouteClient,
        endpoint: Arc<str>,
        http: Connector,
        dialect: &'static dyn Generator,
    },
    Direct(Vec<Direct>),
}

struct Direct {
    engine: Engine,
    identity: Identity,
    dialect: &'static dyn Generator,
    name: Arc<str>,
}

impl Target {
    /// Finds out what the engines are, where that is not given.
    pub async fn prepare(destination: Destination, manner: RequestOptions) -> anyhow::Result<Self> {
        let secrets = secrets_of(&destination, &manner);
        // Every sidecar serves TGI's routes, whatever its engine.
        let via_sidecar = manner
            .backend
            .map_or(&Tgi::EXTENDED as &dyn Generator, Backend::via_sidecar);
        let (urls, api_key, openai_key) = match destination {
            Destination::Engines {
                urls,
                api_key,
                openai_key,
            } => (urls, api_key, openai_key),
            Destination::Gateway {
                url,
                endpoint,
                api_key,
            } => {
                let (gateway, place) = (
                    RouteClient::new(url.as_str(), api_key.expose())?,
                    format!("{endpoint} at {url}"),
                );
                let http = Connector::new(client_with(
                    &manner.headers,
                    gateway.authority().await.as_deref(),
                )?);
                let (backend, model) = (
                    manner.backend.unwrap_or(Backend::Tgi),
                    manner.model.clone().or(Some(endpoint.to_string())),
                );
                return Ok(Self {
                    way: Way::Tickets {
                        gateway,
                        endpoint,
                        http,
                        dialect: via_sidecar,
                    },
                    manner,
                    secrets,
                    backend,
                    model,
                    place,
                });
            }
        };
        let http = Connector::new(client_with(&manner.headers, None)?);
        let (is_sidecar, mut engines) = (manner.static_token.is_some(), Vec::new());
        for url in &urls {
            let RequestOptions {
                backend,
                model,
                stream_url,
                ..
            } = manner.clone();
            // LoRAX would pass a bearer token on to wherever it downloads adapters from.
            let engine_for = |backend: Option<Backend>| {
                let key = api_key.clone().or(openai_key
                    .clone()
                    .filter(|_| backend.is_none_or(Backend::is_openai_style) && !is_sidecar));
                let (model, stream_url) = (model.clone(), stream_url.clone());
                Engine::new(
                    http.clone(),
                    EngineSettings {
                        key,
                        backend,
                        model,
                        stream_url,
                        ..EngineSettings::at(url)
                    },
                )
            };
            let assumed = Identity::assumed(
                backend.unwrap_or(if is_sidecar {
                    Backend::Tgi
                } else {
                    Backend::OpenAi
                }),
                model.clone(),
            );
            // The run goes ahead regardless, so that its failures are counted and its file is written.
            let identity = match if is_sidecar {
                Ok(assumed.clone())
            } else {
                engine_for(backend).identify(None, None).await
            } {
                Ok(identity) => identity,
                Err(ProbeError::Unauthorized) => {
                    tracing::warn!(
                        "the engine at {url} wants a key; give --api-key, or set OPENAI_API_KEY"
                    );
                    assumed
                }
                Err(_) if backend.is_some() => assumed,
                Err(error) => {
                    tracing::warn!("the engine at {url} {error}; assuming --backend openai");
                    assumed
                }
            };
            if identity.backend == Backend::DeepSpeedMii && identity.model.is_none() {
                bail!("the deepspeed-mii backend needs --model, with the deployment's name");
            }
            let dialect = if is_sidecar {
                via_sidecar
            } else {
                identity.backend.generator()
            };
            let engine = engine_for(Some(identity.backend));
            engines.push(Direct {
                name: engine.url().as_str().into(),
                engine,
                identity,
                dialect,
            });
        }
        let Identity { backend, model, .. } = engines
            .first()
            .context("there is no --url to test")?
            .identity
            .clone();
        let place = engines
            .iter()
            .map(|direct| &*direct.name)
            .collect::<Vec<_>>()
            .join(", ");
        Ok(Self {
            way: Way::Direct(engines),
            manner,
            secrets,
            backend,
            model,
            place,
        })
    }

    fn dialects(&self) -> Vec<(Backend, &'static dyn Generator)> {
        match &self.way {
            Way::Tickets { dialect, .. } => vec![(self.backend, *dialect)],
            Way::Direct(engines) => engines
                .iter()
                .map(|direct| (direct.identity.backend, direct.dialect))
                .collect(),
        }
    }

    pub fn all_dialects(&self, are: impl Fn(&dyn Generator) -> bool) -> bool {
        self.dialects().into_iter().all(|(_, dialect)| are(dialect))
    }

    /// Refuses an option that would be dropped or would fail every request.
    pub fn check(&self, options: &Options, stream: bool) -> anyhow::Result<()> {
        match self
            .dialects()
            .into_iter()
            .find_map(|(backend, dialect)| Some((backend, dialect.lacks(options, stream)?)))
        {
            Some((backend, feature)) => {
                bail!("the {backend} backend cannot be asked for {feature}; leave that option out")
            }
            None => Ok(()),
        }
    }

    fn body(
        &self,
        dialect: &dyn Generator,
        request: &Generation,
        model: Option<&str>,
        ticket: Option<&Ticket>,
    ) -> Vec<Bytes> {
        let mut body = Value::from(dialect.encode(request, model));
        self.manner
            .extra_body
            .iter()
            .for_each(|extra| merge(&mut body, extra));
        // Before any secret is added.
        self.show("sent", || to_json(&body).into());
        match (&self.manner.static_token, ticket, self.manner.ticket_form) {
            (Some(token), ..) => body["token"] = token.expose().into(),
            (None, Some(ticket), TicketForm::Flat) => merge(&mut body, &json!(ticket)),
            (None, Some(ticket), TicketForm::Envelope) => {
                body = json!({"auth_data": ticket, "payload": body})
            }
            _ => {}
        }
        vec![to_json(&body).into()]
    }

    fn show<'a>(&self, what: &str, bytes: impl FnOnce() -> Cow<'a, [u8]>) {
        if self.manner.show_frames {
            let text = self.scrub(
                String::from_utf8_lossy(&bytes())
                    .escape_debug()
                    .to_string()
                    .replace("\\\"", "\""),
            );
            let _ = writeln!(std::io::stdout(), "{what}: {text}");
        }
    }

    fn scrub(&self, text: String) -> String {
        self.secrets
            .iter()
            .fold(text, |text, secret| text.replace(secret, "[secret]"))
    }

    async fn open(
        &self,
        request: &Generation,
        sample: &mut Sample,
    ) -> Result<(Upstream, &'static dyn Generator), Failure> {
        // They are the client's defaults too, for probes, but here they also replace usher's own.
        let mut headers = self.manner.headers.clone();
        match &self.way {
            Way::Direct(engines) => {
                let Direct {
                    engine,
                    identity,
                    dialect,
                    name,
                } = &engines[(sample.number % engines.len() as u64) as usize];
                sample.worker = Some(name.clone());
                let (model, stream) = (identity.model.as_deref(), request.stream);
                let (path, body) = (
                    dialect.path(stream, model),
                    self.body(*dialect, request, model, None),
                );
                let answered = async {
                    engine
                        .send(identity, *dialect, &path, body, stream, headers)
                        .await?
                        .succeed()
                        .await
                };
                Ok((
                    answered
                        .await
                        .map_err(|error| Failure::of_call(name, error))?,
                    *dialect,
                ))
            }
            Way::Tickets {
                gateway,
                endpoint,
                http,
                dialect,
            } => {
                let ticket = loop {
                    match gateway.route(endpoint, request.max_tokens).await {
                        // The wait for a pool that wakes is part of the request's time, and --timeout limits it.
                        Err(RouteError::Refused {
                            code, retry_after, ..
                        }) if code == Cause::Starting.code() => {
                            sleep(retry_after.unwrap_or_default().max(Duration::from_secs(1))).await
                        }
                        answer => break answer?,
                    }
                };
                sample.routed = Some(Instant::now());
                let (worker, price) = Claims::worker_of(&ticket.signature)
                    .unwrap_or_else(|| (ticket.url.as_str().into(), None));
                (sample.worker, sample.price) = (Some(worker), price);
                if !self.manner.ticket_delay.is_zero() {
                    sleep(
                        self.manner
                            .ticket_delay
                            .mul_f64(SmallRng::seed_from_u64(sample.number).random()),
                    )
                    .await;
                }
                let model = self.model.as_deref();
                if self.manner.ticket_form == TicketForm::Header
                    && self.manner.static_token.is_none()
                {
                    headers.extend(authorization(&ticket.signature));
                }
                let (path, body) = (
                    dialect.path(request.stream, model),
                    self.body(*dialect, request, model, Some(&ticket)),
                );
                let answered = async {
                    let worker = ticket.url.parse().map_err(CallError::Unreachable)?;
                    http.post(&worker, &path, headers, body)
                        .await?
                        .succeed()
                        .await
                };
                Ok((
                    answered
                        .await
                        .map_err(|error| Failure::of_call(&ticket.url, error))?,
                    *dialect,
                ))
            }
        }
    }
}

impl Sender for Target {
    async fn send(&self, request: &Generation, sample: &mut Sample) -> Result<(), Failure> {
        let result = self.exchange(request, sample).await;
        result.map_err(|failure| Failure {
            detail: self.scrub(failure.detail),
            ..failure
        })
    }
}

impl Target {
    async fn exchange(&self, request: &Generation, sample: &mut Sample) -> Result<(), Failure> {
        // Boxed, so that each of many open streams does not keep room for how it was opened.
        let (mut upstream, dialect) = Box::pin(self.open(request, sample)).await?;
        let (stream, prompt_bytes, text) = (
            request.stream,
            request.prompt.len(),
            self.manner.stream_text,
        );
        let mut reader = Reader::new(
            dialect,
            Reading {
                stream,
                prompt_bytes,
                text,
                limit: EndpointLimits::default().max_event,
            },
            &upstream.headers,
        );
        while !reader.has_ended() {
            let chunk = upstream.read(false).await;
            chunk
                .iter()
                .flatten()
                .for_each(|chunk| self.show("read", || chunk[..].into()));
            if listen(chunk, &mut reader, sample)?.is_break() {
                return Ok(());
            }
        }
        // The body's end usually follows its marker at once, and frees the connection for this client's next request.
        // A server that takes longer must not hold the client up.
        let mut epilogue = Box::pin(async move { drop(upstream.read(true).await) });
        if timeout(PROMPT_CLOSE, &mut epilogue).await.is_err() {
            tokio::spawn(epilogue);
        }
        listen(Ok(None), &mut reader, sample).map(drop)
    }
}

fn secrets_of(destination: &Destination, manner: &RequestOptions) -> Vec<String> {
    let keys = match destination {
        Destination::Gateway { api_key, .. } => [Some(api_key), None],
        Destination::Engines {
            api_key,
            openai_key,
            ..
        } => [api_key.as_ref(), openai_key.as_ref()],
    };
    let keys = keys
        .into_iter()
        .flatten()
        .chain(&manner.static_token)
        .map(Secret::expose);
    let headers = manner
        .headers
        .values()
        .filter_map(|value| value.to_str().ok()?.rsplit(' ').next());
    // Anything shorter would also match ordinary words.
    keys.chain(headers)
        .filter(|secret| secret.len() >= 8)
        .map(String::from)
        .collect()
}

/// Objects merge key by key, and `null` removes a key, as in RFC 7396.
fn merge(body: &mut Value, extra: &Value) {
    let (Some(fields), Some(extra)) = (body.as_object_mut(), extra.as_object()) else {
        return *body = extra.clone();
    };
    for (name, value) in extra {
        if value.is_null() {
            fields.shift_remove(name);
        } else {
            merge(fields.entry(name).or_insert(Value::Null), value);
        }
    }
}
