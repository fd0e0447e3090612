//! Decides what to send to the engine for a request: the same bytes, or a translation.

use bytes::Bytes;
use serde_json::Value;

use super::{Identity, translate::Translation};
use crate::{
    dialect::{Dialect, Generation, Tokens, ooba, tgi},
    net::server::no_such_route,
    wire::{
        error::{ApiError, Cause},
        object::{Object, to_json},
    },
};

pub struct Call {
    pub path: &'static str,
    pub body: Bytes,
    /// How to read the engine's reply.
    pub dialect: &'static dyn Dialect,
    pub stream: bool,
    pub prompt_estimate: u32,
    pub output_limit: Option<u32>,
    /// `None` passes the reply through.
    pub translation: Option<Translation>,
}

impl Call {
    pub fn plan(engine: &Identity, endpoint: &str, path: &str, mut body: Object) -> Result<Self, ApiError> {
        let stream = path == tgi::STREAM_PATH;
        if !stream && path != tgi::PLAIN_PATH {
            let (path, dialect) = engine.backend.routes().find(|(known, _)| *known == path).ok_or_else(|| {
                let others = engine.backend.routes().map(|(path, _)| path).filter(|path| *path != tgi::PLAIN_PATH);
                let others = others.collect::<Vec<_>>().join(", ");
                no_such_route(path, &format!("this worker serves /generate, /generate_stream, {others}"))
            })?;
            return Ok(Self::unchanged(engine, endpoint, path, dialect, body));
        }
        if let Some(&dialect) = engine.backend.generators().iter().find(|dialect| dialect.owns(&body)) {
            if stream {
                dialect.ask_for_stream(&mut body);
            }
            return Ok(Self::unchanged(engine, endpoint, dialect.path(stream), dialect, body));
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
        path: &'static str,
        dialect: &'static dyn Dialect,
        mut body: Object,
    ) -> Self {
        // Any other name is the client's choice, such as one of the engine's adapters.
        let asks_for_endpoint = body.peek::<String>("model").is_none_or(|model| model == endpoint);
        if let Some(model) = engine.model.as_deref().filter(|_| asks_for_endpoint && path.starts_with("/v1/")) {
            body.set("model", model);
        }
        let stream = path == tgi::STREAM_PATH || (path != tgi::PLAIN_PATH && body.peek("stream") == Some(true));
        let prompt = ["inputs", "prompt", "messages", "input"].iter().find_map(|name| body.raw(name));
        let prompt_estimate = Tokens::guess(prompt.map_or(0, Bytes::len));
        let output_limit = dialect.output_limit(&body);
        Self { path, body: body.into_bytes(), dialect, stream, prompt_estimate, output_limit, translation: None }
    }

    fn translated(engine: &Identity, endpoint: &str, request: Generation, full_text: bool) -> Result<Self, ApiError> {
        let dialect = engine.backend.generator();
        if let Some(option) = dialect.lacks(&request.options) {
            return Err(tgi::serve::untranslatable(option));
        }
        // The engine always streams. That shows when its first token comes, and it notices a closed connection sooner.
        let (client_streams, request) = (request.stream, Generation { stream: true, ..request });
        let body = Value::from(dialect.encode(&request, Some(engine.model.as_deref().unwrap_or(endpoint))));
        Ok(Self {
            path: dialect.path(true),
            body: to_json(&body).into(),
            dialect,
            stream: true,
            prompt_estimate: Tokens::guess(request.prompt.len()),
            output_limit: Some(request.max_tokens),
            translation: Some(Translation {
                stream: client_streams,
                lead: if full_text { request.prompt } else { String::new() },
                max_tokens: request.max_tokens,
            }),
        })
    }
}
