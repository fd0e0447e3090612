//! The inference routes that the gateway's proxy serves, and what it reads from or adds to their
//! request bodies. The routes are OpenAI's, Anthropic's and TGI's.

use super::{EMBEDDINGS_PATH, prompt, tgi};
use crate::{
    json::{JsonError, Object},
    protocol::route::DEFAULT_COST,
    request::prefix::Prefix,
};

const CHAT_PATH: &str = "/v1/chat/completions";
const COMPLETIONS_PATH: &str = "/v1/completions";

/// The POST routes that the proxy forwards to a worker under the same path.
pub const PROXY_ROUTES: [&str; 7] = [
    CHAT_PATH,
    COMPLETIONS_PATH,
    EMBEDDINGS_PATH,
    "/v1/responses",
    "/v1/messages",
    tgi::PLAIN_PATH,
    tgi::STREAM_PATH,
];

/// Edits a streamed chat or completion so that the engine ends it with its token counts. This sets
/// `stream_options.include_usage`, even if the client set it to false. Leaves any other request as
/// it is.
pub fn ask_for_usage(route: &str, body: &mut Object) -> Result<(), JsonError> {
    if ![CHAT_PATH, COMPLETIONS_PATH].contains(&route) || !asks_for_stream(body) {
        return Ok(());
    }
    let mut options = match body.child("stream_options")? {
        Some(options) => options,
        None => Object::parse("{}".into())?,
    };
    options.set("include_usage", true);
    body.set_raw("stream_options", options.into_bytes());
    Ok(())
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
    if route == EMBEDDINGS_PATH {
        1
    } else {
        prompt::output_limit(body).unwrap_or(DEFAULT_COST)
    }
}

/// Returns the hashes of the part of the prompt that an engine's prefix cache may hold. An
/// embedding gets an empty prefix, so that it is routed by load alone.
pub fn cacheable_prefix(route: &str, body: &Object) -> Prefix {
    if route == EMBEDDINGS_PATH {
        Prefix::default()
    } else {
        prompt::prefix(body)
    }
}

fn asks_for_stream(body: &Object) -> bool {
    body.peek("stream") == Some(true)
}
