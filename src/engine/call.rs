//! Decides what to send to the engine for a request: the same bytes, or a translation.

use std::borrow::Cow;

use bytes::Bytes;
use serde_json::Value;

use super::{Identity, engine::Routes};
use crate::{
    dialect::{Dialect, Generation, Tokens, Unknown, ooba, tgi},
    http::server::no_such_route,
    json::{Object, to_json},
    protocol::{
        backend::{Backend, StreamText},
        error::{ApiError, Cause},
    },
    request::RequestInfo,
};

pub struct EngineRequest {
    pub path: Cow<'static, str>,
    /// In pieces. It is taken out when it is sent.
    pub body: Vec<Bytes>,
    /// How to read the engine's reply.
    pub dialect: &'static dyn Dialect,
    pub stream: bool,
    /// For an engine that repeats the prompt in its reply.
    pub prompt_bytes: usize,
    pub prompt_estimate: u32,
    pub output_limit: Option<u32>,
    /// `None` passes the reply through.
    pub translation: Option<Translation>,
}

pub struct Translation {
    pub stream: bool,
    /// Stands before the output in `generated_text`.
    pub lead: String,
    pub max_tokens: u32,
}

/// Refuses a route that no engine has, before a ticket is spent on it.
pub fn check_route(path: &str) -> Result<(), ApiError> {
    let hint = "workers serve /generate, /generate_stream and their engine's inference routes";
    if Backend::any_serves(path) {
        Ok(())
    } else {
        Err(no_such_route(path, hint))
    }
}

impl EngineRequest {
    pub fn plan(
        engine: &Identity,
        endpoint: &str,
        info: &RequestInfo,
        mut body: Object,
    ) -> Result<Self, ApiError> {
        let path = &*info.route;
        let stream = path == tgi::STREAM_PATH;
        let model = engine.model_or(endpoint);
        let is_known = match (engine.routes, stream || path == tgi::PLAIN_PATH) {
            (Routes::Listed, _) => true,
            (routes, true) => routes == Routes::Any && (body.has("inputs") || body.has("prompt")),
            (_, false) => engine.backend.routes(model).any(|(known, _)| known == path),
        };
        if !is_known {
            let call = Self::unchanged(
                engine,
                endpoint,
                info,
                path.to_owned().into(),
                &Unknown,
                body,
            );
            return Ok(Self {
                stream: call.stream || stream,
                ..call
            });
        }
        // Engines disagree on what `1` or `"true"` means, and a reply that is read the wrong way goes uncounted.
        body.get::<bool>("stream", "true or false")?;
        if !stream && path != tgi::PLAIN_PATH {
            // Where the model is part of the path, the endpoint's name stands for it there too.
            let mut routes = engine
                .backend
                .routes(model)
                .zip(engine.backend.routes(Some(endpoint)));
            let ((path, dialect), _) = routes
                .find(|(own, alias)| own.0 == path || alias.0 == path)
                .ok_or_else(|| {
                    let others = engine
                        .backend
                        .routes(model)
                        .map(|(path, _)| path)
                        .filter(|path| !path.starts_with(tgi::PLAIN_PATH));
                    let all: Vec<_> = [tgi::PLAIN_PATH.into(), tgi::STREAM_PATH.into()]
                        .into_iter()
                        .chain(others)
                        .collect();
                    no_such_route(path, &format!("this worker serves {}", all.join(", ")))
                })?;
            return Ok(Self::unchanged(engine, endpoint, info, path, dialect, body));
        }
        if let Some(&dialect) = engine
            .backend
            .generators()
            .iter()
            .find(|dialect| dialect.owns(&body))
        {
            if stream {
                dialect.ask_for_stream(&mut body);
            }
            return Ok(Self::unchanged(
                engine,
                endpoint,
                info,
                dialect.path(stream, model),
                dialect,
                body,
            ));
        }
        let (request, full_text) = if body.has("inputs") {
            tgi::serve::read(&body, stream)?
        } else if body.has("prompt") {
            (ooba::read(&body, stream)?, false)
        } else {
            return Err(Cause::InvalidRequest
                .because(r#"the body has no prompt; send {"inputs": "…", "parameters": {"max_new_tokens": 64}}"#));
        };
        Self::translated(engine, endpoint, request, full_text)
    }

    fn unchanged(
        engine: &Identity,
        endpoint: &str,
        info: &RequestInfo,
        path: Cow<'static, str>,
        dialect: &'static dyn Dialect,
        mut body: Object,
    ) -> Self {
        // Any other name is the client's choice, such as one of the engine's adapters.
        let asks_for_endpoint = info.model.as_deref().is_none_or(|model| model == endpoint);
        if let Some(model) = engine
            .model
            .as_deref()
            .filter(|_| asks_for_endpoint && path.starts_with("/v1/"))
        {
            body.set("model", model);
        }
        let stream = if dialect.streams_by_path() {
            path.ends_with("_stream")
        } else {
            body.peek("stream") == Some(true)
        };
        let dialect = dialect.variant_for(&body).unwrap_or(dialect);
        let prompt_bytes = dialect
            .echoes_prompt()
            .then(|| body.peek::<String>("prompt"))
            .flatten()
            .map_or(0, |prompt| prompt.len());
        let prompt_estimate = info.prompt_tokens;
        let output_limit = dialect.output_limit(&body);
        Self {
            path,
            body: body.into_pieces(),
            dialect,
            stream,
            prompt_bytes,
            prompt_estimate,
            output_limit,
            translation: None,
        }
    }

    fn translated(
        engine: &Identity,
        endpoint: &str,
        request: Generation,
        full_text: bool,
    ) -> Result<Self, ApiError> {
        let dialect = engine.backend.generator();
        let client_streams = request.stream;
        // Where it costs nothing, the engine streams even for a plain request. That shows when its first token comes,
        // and it notices a closed connection sooner.
        let streams_freely = dialect.stream_text() == StreamText::Delta
            && dialect.marks_its_end()
            && !dialect.streams_over_socket();
        let stream = (client_streams || streams_freely)
            && dialect.can_stream()
            && request.options.best_of.is_none();
        if let Some(feature) = dialect.lacks(&request.options, stream) {
            return Err(tgi::serve::untranslatable(feature));
        }
        let (request, model) = (Generation { stream, ..request }, engine.model_or(endpoint));
        let body = Value::from(dialect.encode(&request, model));
        Ok(Self {
            path: dialect.path(stream, model),
            prompt_bytes: request.prompt.len(),
            body: vec![to_json(&body).into()],
            dialect,
            stream,
            prompt_estimate: Tokens::guess(request.prompt.len()),
            output_limit: Some(request.max_tokens),
            translation: Some(Translation {
                stream: client_streams,
                lead: if full_text {
                    request.prompt
                } else {
                    String::new()
                },
                max_tokens: request.max_tokens,
            }),
        })
    }
}
