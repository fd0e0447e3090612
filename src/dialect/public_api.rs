//! The inference routes that the gateway's proxy serves, and what it reads from their request
//! bodies. The routes are OpenAI's, Anthropic's, TGI's and Ollama's.

use super::{
    EMBEDDINGS_PATH,
    auxiliary::{COUNT_TOKENS_PATH, DETOKENIZE_PATH, TOKENIZE_PATH},
    ollama,
    openai::{CHAT_PATH, COMPLETIONS_PATH},
    output_limit::likely_limit,
    prompt,
    responses::{INPUT_TOKENS_PATH, RESPONSES_PATH},
    tgi,
    unit_work::UNIT_ROUTES,
};
use crate::{json::Object, protocol::route::DEFAULT_COST, request::prefix::Prefix};

/// The proxy's routes whose requests are measured in tokens.
const TOKEN_ROUTES: [&str; 14] = [
    CHAT_PATH,
    COMPLETIONS_PATH,
    EMBEDDINGS_PATH,
    RESPONSES_PATH,
    INPUT_TOKENS_PATH,
    "/v1/messages",
    COUNT_TOKENS_PATH,
    TOKENIZE_PATH,
    DETOKENIZE_PATH,
    ollama::CHAT_PATH,
    ollama::GENERATE_PATH,
    ollama::EMBED_PATH,
    tgi::PLAIN_PATH,
    tgi::STREAM_PATH,
];

/// Lists the POST routes that the proxy forwards to a worker. A route comes before any other that it
/// ends with.
pub fn proxy_routes() -> impl Iterator<Item = &'static str> {
    let unit_routes = UNIT_ROUTES.into_iter().map(|(route, _)| route);
    TOKEN_ROUTES.into_iter().chain(unit_routes)
}

/// Returns `route` as a constant, if it is one of [`proxy_routes`].
pub fn listed_route(route: &str) -> Option<&'static str> {
    proxy_routes().find(|listed| *listed == route)
}

/// Tells whether a route makes embeddings, and so generates no tokens.
pub fn is_embedding(route: &str) -> bool {
    [EMBEDDINGS_PATH, ollama::EMBED_PATH].contains(&route)
}

/// Tells whether a request is sure to be answered with server-sent events, if it succeeds.
pub fn expects_event_stream(route: &str, body: &Object) -> bool {
    if route == tgi::STREAM_PATH {
        // A body in an engine's own dialect gets that dialect's reply.
        return body.has("inputs");
    }
    route.starts_with("/v1/") && asks_for_stream(body)
}

/// Returns how many copies of its prompt a running request may keep in memory. A request to TGI's
/// routes may be translated for its engine, and its reply may have to start with the prompt.
pub fn copies_of_prompt(route: &str) -> usize {
    if [tgi::PLAIN_PATH, tgi::STREAM_PATH].contains(&route) {
        3
    } else {
        1
    }
}

/// Returns the route that a call to `/` stands for. TGI serves both its plain and its streamed
/// route there, and chooses by the body's `stream` field.
pub fn resolve_root(body: &Object) -> &'static str {
    if asks_for_stream(body) {
        tgi::STREAM_PATH
    } else {
        tgi::PLAIN_PATH
    }
}

/// Returns the output tokens that routing expects of a request: its own limit, or a default if it
/// sets none. An embedding generates nothing, and counts as 1.
pub fn expected_output(route: &str, body: &Object) -> u32 {
    if is_embedding(route) {
        1
    } else {
        likely_limit(body).unwrap_or(DEFAULT_COST)
    }
}

/// Returns the hashes of the part of the prompt that an engine's prefix cache may hold. An
/// embedding gets an empty prefix, so that it is routed by load alone.
pub fn cacheable_prefix(route: &str, body: &Object) -> Prefix {
    if is_embedding(route) {
        Prefix::default()
    } else {
        prompt::prefix(body)
    }
}

fn asks_for_stream(body: &Object) -> bool {
    body.peek("stream") == Some(true)
}
