//! The simulated engine's handler for requests that generate text. It parses the request, waits for
//! the tokens, and injects the faults that are set.

use std::{ops::Range, sync::Arc};

use axum::{
    Json,
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::StatusCode;
use serde_json::{Value, json};

use super::{
    engine::{Engine, Generation},
    faults::{Faults, StreamFault},
    replies::{Api, LOADING_MESSAGE, ReplyFormat, SIMULATED_FAILURE_MESSAGE, TokenCounts},
};
use crate::http::EVENT_STREAM_HEADERS;

/// The output limit of a request that gives none, as in OpenAI's completions API.
const DEFAULT_MAX_TOKENS: u32 = 16;
/// The highest output limit that is accepted, which bounds the size of a reply.
const MAX_OUTPUT_TOKENS: u64 = 1_000_000;

/// Whether a route streams its replies.
#[derive(Clone, Copy)]
pub enum Streaming {
    Never,
    Always,
    /// The route streams if the body has `"stream": true`.
    IfRequested,
}

/// Answers one request. The engine always generates up to the request's output limit.
pub async fn generate(
    engine: Arc<Engine>,
    api: Api,
    streaming: Streaming,
    body: Bytes,
) -> Response {
    let id = engine.count_request();
    let faults = *engine.faults.borrow();
    if engine.is_loading() {
        return api.error_response(StatusCode::SERVICE_UNAVAILABLE, LOADING_MESSAGE);
    }
    if faults.fail_every.is_some_and(|nth| id % nth == 0) {
        let status = faults
            .fail_status
            .and_then(|status| StatusCode::from_u16(status).ok())
            .unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        return api.error_response(status, SIMULATED_FAILURE_MESSAGE);
    }

    // A body that is not JSON becomes null, and is refused below for its missing prompt.
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    let model = &engine.settings.model;
    if api != Api::Tgi && body["model"].as_str().is_some_and(|asked| asked != model) {
        let message = format!("the only model is `{model}`");
        return api.error_response(StatusCode::NOT_FOUND, &message);
    }
    let request = match GenerateRequest::parse(api, &body) {
        Ok(request) => request,
        Err(message) => return api.error_response(api.invalid_request_status(), message),
    };
    let Some(generation) = engine.accept(id, &request.prompt, request.max_tokens) else {
        return api.error_response(StatusCode::TOO_MANY_REQUESTS, "Model is overloaded");
    };

    let reply = Reply {
        generation,
        format: ReplyFormat {
            api,
            id,
            model: model.clone(),
            wants_counts: request.wants_counts,
            first_position: request.continued_tokens,
        },
        faults,
        tokens_per_event: engine.settings.tokens_per_event,
        max_tokens: request.max_tokens,
        sent_tokens: 0,
    };
    let is_streamed = match streaming {
        Streaming::Never => false,
        Streaming::Always => true,
        Streaming::IfRequested => body["stream"] == true,
    };
    if is_streamed {
        reply.into_stream()
    } else {
        reply.into_whole().await
    }
}

/// The parts of a request's body that the engine heeds.
struct GenerateRequest {
    prompt: String,
    max_tokens: u32,
    /// Whether the request set TGI's `details` or OpenAI's `include_usage`.
    wants_counts: bool,
    /// The tokens of the answer that a chat has supplied itself, and asks to have continued.
    continued_tokens: u32,
}

impl GenerateRequest {
    /// Returns the request, or a message for the client that says what is wrong with it.
    fn parse(api: Api, body: &Value) -> Result<Self, &'static str> {
        let limit = match api {
            Api::Tgi => &body["parameters"]["max_new_tokens"],
            Api::Completions => &body["max_tokens"],
            Api::Chat => body
                .get("max_completion_tokens")
                .unwrap_or(&body["max_tokens"]),
        };
        let max_tokens = match limit.as_u64() {
            Some(limit @ 1..=MAX_OUTPUT_TOKENS) => limit as u32,
            None if limit.is_null() => DEFAULT_MAX_TOKENS,
            _ => return Err("the token limit must be a whole number from 1 to 1000000"),
        };
        let prompt = match api {
            Api::Tgi => body["inputs"].as_str().map(String::from),
            Api::Completions => body["prompt"].as_str().map(String::from),
            Api::Chat => body["messages"]
                .as_array()
                .map(|messages| chat_text(messages)),
        };
        let counts_flag = match api {
            Api::Tgi => "/parameters/details",
            Api::Completions | Api::Chat => "/stream_options/include_usage",
        };
        Ok(Self {
            prompt: prompt.ok_or("the prompt is missing, or is not text")?,
            max_tokens,
            wants_counts: body.pointer(counts_flag) == Some(&json!(true)),
            continued_tokens: continued_tokens(body).unwrap_or(0),
        })
    }
}

/// Counts the words of a chat's last message, if vLLM's `continue_final_message` is set.
fn continued_tokens(body: &Value) -> Option<u32> {
    let messages = body["messages"].as_array()?;
    let last = messages
        .last()
        .filter(|_| body["continue_final_message"] == true)?;
    last["content"]
        .as_str()?
        .split_whitespace()
        .count()
        .try_into()
        .ok()
}

/// Joins the text of all chat messages. A message's content is a string or a list of parts.
fn chat_text(messages: &[Value]) -> String {
    let mut texts = Vec::new();
    for message in messages {
        match &message["content"] {
            Value::String(text) => texts.push(text.as_str()),
            Value::Array(parts) => {
                texts.extend(parts.iter().filter_map(|part| part["text"].as_str()));
            }
            _ => {}
        }
    }
    texts.join(" ")
}

/// A reply in progress.
struct Reply {
    generation: Generation,
    format: ReplyFormat,
    /// The engine's faults when the request arrived.
    faults: Faults,
    tokens_per_event: u32,
    max_tokens: u32,
    sent_tokens: u32,
}

/// A piece of a streamed body. An `Err` makes the HTTP server break the connection.
type Chunk = Result<String, &'static str>;

impl Reply {
    /// Waits until `output_tokens` have been generated, and returns the counts at that point.
    async fn wait_for_counts(&mut self, output_tokens: u32) -> TokenCounts {
        let latest_token = self.generation.wait_for_tokens(output_tokens).await;
        TokenCounts {
            prompt: self.generation.prompt_tokens,
            cached: latest_token.map_or(0, |token| token.cached_tokens),
            output: output_tokens,
        }
    }

    /// Waits for the last token, and answers with one JSON body. If a fault is set to break streams
    /// within that many tokens, the answer is a 500.
    async fn into_whole(mut self) -> Response {
        let counts = self.wait_for_counts(self.max_tokens).await;
        let api = self.format.api;
        if self.faults.stream_fault(self.max_tokens).is_some() {
            return api
                .error_response(StatusCode::INTERNAL_SERVER_ERROR, SIMULATED_FAILURE_MESSAGE);
        }
        let body = Json(self.format.whole_body(counts));
        if api != Api::Tgi {
            return body.into_response();
        }
        // TGI gives the counts of a whole reply in these headers, even without `details`.
        let headers = [
            ("x-prompt-tokens", counts.prompt.to_string()),
            ("x-generated-tokens", counts.output.to_string()),
        ];
        (headers, body).into_response()
    }

    /// Answers at once with a stream of server-sent events.
    fn into_stream(self) -> Response {
        let opening = stream::iter(self.format.opening_event().map(Ok));
        let chunks = stream::unfold(Some(self), async |reply| reply?.next_chunk().await);
        let body = Body::from_stream(opening.chain(chunks));
        (EVENT_STREAM_HEADERS, body).into_response()
    }

    /// Returns the positions in the output of the tokens that the next event carries.
    fn next_tokens(&self) -> Range<u32> {
        let end = self.sent_tokens.saturating_add(self.tokens_per_event);
        self.sent_tokens..end.min(self.max_tokens)
    }

    /// Waits for the next chunk, and returns it with the reply if more chunks follow. Returns
    /// `None` to end the body without a chunk.
    async fn next_chunk(mut self) -> Option<(Chunk, Option<Self>)> {
        let tokens = self.next_tokens();
        let counts = self.wait_for_counts(tokens.end).await;
        match self.faults.stream_fault(self.sent_tokens) {
            Some(StreamFault::ErrorEvent) => Some((Ok(self.format.error_event()), None)),
            Some(StreamFault::ConnectionCut) => {
                // Yielding lets the server flush the earlier tokens before the cut.
                tokio::task::yield_now().await;
                Some((Err("a simulated cut"), None))
            }
            Some(StreamFault::Truncation) => None,
            None if tokens.end == self.max_tokens => {
                Some((Ok(self.format.token_events(tokens, Some(counts))), None))
            }
            None => {
                self.sent_tokens = tokens.end;
                Some((Ok(self.format.token_events(tokens, None)), Some(self)))
            }
        }
    }
}
