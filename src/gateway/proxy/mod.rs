//! The front door: OpenAI's, Anthropic's and TGI's routes, on one URL. The gateway gets the ticket and spends it.

mod attempts;
mod models;

use std::sync::Arc;

use axum::{
    Extension, Router,
    body::Body,
    extract::{Request, State},
    response::Response,
    routing::{get, post},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, request::Parts};

use super::{Directory, Gateway, endpoint::Endpoint};
use crate::{
    config::{Key, values},
    dialect::{EMBEDDINGS_PATH, prompt, tgi},
    http::request::{Caller, bearer, read_body},
    json::Object,
    protocol::{
        error::{ApiError, Cause},
        route::{DEFAULT_COST, Urgency},
    },
    request::prefix::Prefix,
    routing::SlotRequest,
};

const CHAT_PATH: &str = "/v1/chat/completions";
const COMPLETIONS_PATH: &str = "/v1/completions";
const PATHS: [&str; 7] = [
    CHAT_PATH,
    COMPLETIONS_PATH,
    EMBEDDINGS_PATH,
    "/v1/responses",
    "/v1/messages",
    tgi::PLAIN_PATH,
    tgi::STREAM_PATH,
];
/// TGI's clients name no model, so every route is also served under this and an endpoint's name.
const BY_NAME: &str = "/models/";

pub fn router() -> Router<Arc<Gateway>> {
    let paths = PATHS.into_iter().chain(["/", "/models/{*endpoint}"]);
    let router = paths.fold(Router::new(), |router, path| {
        router.route(path, post(proxy))
    });
    router
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*model}", get(models::describe))
}

/// A request on its way to a worker.
struct Job<'a> {
    /// On the worker.
    path: &'a str,
    body: Object,
    demand: SlotRequest,
    caller: Caller,
}

async fn proxy(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Response, ApiError> {
    let ((head, body), directory) = (request.into_parts(), gateway.directory());
    let (counters, answer) = match gateway.receive(&directory, &head, body, caller).await {
        Ok((endpoint, job, as_list)) => {
            let answer = gateway.run(endpoint, job).await;
            (
                &endpoint.counters.doors.proxied,
                answer.map(|reply| if as_list { in_a_list(reply) } else { reply }),
            )
        }
        Err(error) => (&gateway.unrouted.proxied, Err(error)),
    };
    counters.record(answer.as_ref().err().map(|error| error.cause));
    answer
}

impl Gateway {
    /// Also returns whether the answer is to be a list of one, as TGI's is at its root.
    async fn receive<'a>(
        &self,
        directory: &'a Directory,
        head: &'a Parts,
        body: Body,
        caller: Caller,
    ) -> Result<(&'a Arc<Endpoint>, Job<'a>, bool), ApiError> {
        // The key comes first, so that a stranger's body takes no memory.
        let key = self.accounts.authenticate(api_key(&head.headers))?;
        let bytes = read_body(body, directory.max_body).await?;
        let (size, mut body) = (bytes.len(), Object::parse(bytes)?);
        let (named, path) = split(head.uri.path());
        let endpoint = directory.choose_endpoint(named, &body, &key)?;
        // Any other name would reach the engine, which may have a model of that name that this key may not use.
        if let Some(name) = named.filter(|_| body.has("model")) {
            body.set("model", name);
        }
        let streams = body.peek("stream") == Some(true);
        let (path, as_list) = match path {
            "/" if streams => (tgi::STREAM_PATH, false),
            "/" => (tgi::PLAIN_PATH, true),
            path => (path, false),
        };
        if endpoint.settings().ask_for_usage
            && streams
            && [CHAT_PATH, COMPLETIONS_PATH].contains(&path)
        {
            let mut options = body
                .child("stream_options")?
                .map_or_else(|| Object::parse("{}".into()), Ok)?;
            options.set("include_usage", true);
            body.set_raw("stream_options", options.into_bytes());
        }

        let embeds = path == EMBEDDINGS_PATH;
        let cost = if embeds {
            1
        } else {
            prompt::output_limit(&body).unwrap_or(DEFAULT_COST)
        };
        let mut demand = endpoint.demand(&key, cost, urgency(&head.headers)?);
        demand.info = crate::request::RequestInfo {
            flow: crate::request::Flow::Proxy,
            route: path.to_owned().into(),
            model: body.peek("model"),
            prompt_tokens: prompt::tokens(&body),
            prefix: if embeds {
                Prefix::default()
            } else {
                prompt::prefix(&body)
            },
            body_bytes: size,
            ..demand.info
        };
        Ok((
            endpoint,
            Job {
                path,
                body,
                demand,
                caller,
            },
            as_list,
        ))
    }
}

impl Directory {
    /// A request that names no endpoint gets the only one that its key may use.
    fn choose_endpoint(
        &self,
        in_path: Option<&str>,
        body: &Object,
        key: &Key,
    ) -> Result<&Arc<Endpoint>, ApiError> {
        let model = body.get::<String>("model", "a string")?;
        if let Some(name) = in_path.or(model.as_deref()) {
            return self.endpoint_for(name, key);
        }
        let mut usable = self
            .endpoints
            .values()
            .filter(|endpoint| key.may_use(&endpoint.name));
        usable.next().filter(|_| usable.next().is_none()).ok_or_else(|| {
            let hint = format!("name one as `model`, or call TGI's routes under {BY_NAME}NAME; /v1/models lists them");
            Cause::InvalidRequest.because(format!("this key may use several endpoints, or none: {hint}"))
        })
    }
}

/// The endpoint that a path names, and the rest of it.
fn split(path: &str) -> (Option<&str>, &str) {
    let Some(rest) = path
        .strip_prefix(BY_NAME)
        .map(|rest| rest.trim_end_matches('/'))
    else {
        return (None, path);
    };
    let routed = PATHS
        .into_iter()
        .find_map(|route| Some((rest.strip_suffix(route)?, route)));
    let (name, route) = routed.unwrap_or((rest, "/"));
    (Some(name), route)
}

/// Anthropic's SDKs send the key in a header of their own.
fn api_key(headers: &HeaderMap) -> Option<&str> {
    bearer(headers).or_else(|| headers.get("x-api-key")?.to_str().ok())
}

fn urgency(headers: &HeaderMap) -> Result<Urgency, ApiError> {
    fn read<T>(
        headers: &HeaderMap,
        name: &str,
        parser: fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, ApiError> {
        let value = headers
            .get(name)
            .map(|value| parser(value.to_str().unwrap_or_default()))
            .transpose();
        value.map_err(|why| Cause::InvalidRequest.because(format!("the header {name}: {why}")))
    }
    Ok(Urgency {
        priority: read(headers, "x-usher-priority", values::priority)?,
        max_wait: read(headers, "x-usher-max-wait", values::duration)?,
    })
}

fn in_a_list(reply: Response) -> Response {
    if !reply.status().is_success() {
        return reply;
    }
    let bracket = |text: &'static str| stream::iter([Ok(Bytes::from(text))]);
    reply.map(|body| {
        Body::from_stream(
            bracket("[")
                .chain(body.into_data_stream())
                .chain(bracket("]")),
        )
    })
}
