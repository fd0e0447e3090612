//! The simulated engine's HTTP API.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::Body,
    extract::{DefaultBodyLimit, State},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::StatusCode;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    Engine, Faults, Generating,
    faults::Mishap,
    replies::{Api, Counts, Replies},
};
use crate::http::EVENT_STREAM_HEADERS;

const MAX_BODY: usize = 64 << 20;
const MAX_OUTPUT: u64 = 1_000_000;

type Shared = State<Arc<Engine>>;

pub fn router(engine: Arc<Engine>) -> Router {
    let generate =
        |api, stream| post(move |State(engine): Shared, body| generate(engine, api, stream, body));
    let mut router = Router::new()
        .route("/health", get(health))
        .route("/metrics", get(gauges))
        .route("/sim/stats", get(stats))
        .route("/sim/faults", post(set_faults));
    if engine.settings.serves_tgi {
        router = router
            .route("/info", get(info))
            .route("/generate", generate(Api::Tgi, Some(false)))
            .route("/generate_stream", generate(Api::Tgi, Some(true)));
    }
    if engine.settings.serves_openai {
        router = router
            .route("/v1/models", get(models))
            .route("/v1/completions", generate(Api::Completions, None))
            .route("/v1/chat/completions", generate(Api::Chat, None));
    }
    router
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .with_state(engine)
}

fn refuse(api: Api, status: StatusCode, message: &str) -> Response {
    (status, Json(api.error(message))).into_response()
}

async fn health(State(engine): Shared) -> Response {
    let mut faults = Faults::default();
    engine.faults.send_modify(|current| {
        faults = *current;
        current.failing_probes = current.failing_probes.saturating_sub(1);
    });
    sleep(Duration::from_millis(faults.probe_delay_ms.into())).await;
    if Instant::now() < engine.ready_at {
        refuse(Api::Chat, StatusCode::SERVICE_UNAVAILABLE, "Loading model")
    } else if faults.failing_probes > 0 {
        refuse(
            Api::Chat,
            StatusCode::SERVICE_UNAVAILABLE,
            "a simulated failure",
        )
    } else {
        Json(json!({"status": "ok"})).into_response()
    }
}

async fn info(State(engine): Shared) -> Json<Value> {
    Json(
        json!({"model_id": engine.settings.model, "max_concurrent_requests": engine.settings.hardware.slots}),
    )
}

async fn models(State(engine): Shared) -> Json<Value> {
    Json(
        json!({"object": "list", "data": [{"id": engine.settings.model, "object": "model", "owned_by": "usher"}]}),
    )
}

/// Under vLLM's names.
async fn gauges(State(engine): Shared) -> String {
    let state = engine.state.lock();
    let (running, waiting, tokens) = (
        state.model.running(),
        state.model.waiting(),
        state.record.output_tokens,
    );
    format!(
        "vllm:num_requests_running {running}\nvllm:num_requests_waiting {waiting}\nvllm:generation_tokens_total {tokens}\n"
    )
}

async fn stats(State(engine): Shared) -> Json<Value> {
    let state = engine.state.lock();
    let mut stats = json!(state.record);
    (stats["running"], stats["waiting"]) =
        (state.model.running().into(), state.model.waiting().into());
    stats["faults"] = json!(*engine.faults.borrow());
    Json(stats)
}

async fn set_faults(State(engine): Shared, body: Bytes) -> Response {
    match serde_json::from_slice(&body) {
        Ok(faults) => {
            engine.faults.send_replace(faults);
            Json(faults).into_response()
        }
        Err(error) => refuse(Api::Chat, StatusCode::BAD_REQUEST, &error.to_string()),
    }
}

/// The prompt, the output limit, and whether counts were asked for.
fn read(api: Api, body: &Value) -> Result<(String, u32, bool), &'static str> {
    let (prompt, limit, with_counts) = match api {
        Api::Tgi => (
            body["inputs"].as_str().map(String::from),
            &body["parameters"]["max_new_tokens"],
            "/parameters/details",
        ),
        Api::Completions => (
            body["prompt"].as_str().map(String::from),
            &body["max_tokens"],
            "/stream_options/include_usage",
        ),
        Api::Chat => {
            let text = |message: &Value| {
                let parts = message["content"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .map(|part| &part["text"]);
                parts
                    .chain([&message["content"]])
                    .filter_map(Value::as_str)
                    .flat_map(|text| [text, " "])
                    .collect::<String>()
            };
            let limit = body
                .get("max_completion_tokens")
                .unwrap_or(&body["max_tokens"]);
            (
                body["messages"]
                    .as_array()
                    .map(|all| all.iter().map(text).collect()),
                limit,
                "/stream_options/include_usage",
            )
        }
    };
    let limit = if limit.is_null() {
        Some(16)
    } else {
        limit
            .as_u64()
            .filter(|limit| (1..=MAX_OUTPUT).contains(limit))
    };
    let limit = limit.ok_or("the token limit must be a whole number from 1 to 1000000")?;
    Ok((
        prompt.ok_or("the prompt is missing, or is not text")?,
        limit as u32,
        body.pointer(with_counts) == Some(&json!(true)),
    ))
}

async fn generate(engine: Arc<Engine>, api: Api, stream: Option<bool>, body: Bytes) -> Response {
    let id = {
        let record = &mut engine.state.lock().record;
        record.received += 1;
        record.received
    };
    let faults = *engine.faults.borrow();
    if Instant::now() < engine.ready_at {
        return refuse(api, StatusCode::SERVICE_UNAVAILABLE, "Loading model");
    } else if faults.fail_every.is_some_and(|nth| id % nth == 0) {
        let status = faults
            .fail_status
            .and_then(|status| StatusCode::from_u16(status).ok());
        return refuse(
            api,
            status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
            "a simulated failure",
        );
    }
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    if api != Api::Tgi
        && body["model"]
            .as_str()
            .is_some_and(|model| model != engine.settings.model)
    {
        return refuse(
            api,
            StatusCode::NOT_FOUND,
            &format!("the only model is `{}`", engine.settings.model),
        );
    }
    let (prompt, limit, with_counts) = match read(api, &body) {
        Ok(request) => request,
        Err(why) if api == Api::Tgi => return refuse(api, StatusCode::UNPROCESSABLE_ENTITY, why),
        Err(why) => return refuse(api, StatusCode::BAD_REQUEST, why),
    };
    let Some(generating) = engine.accept(id, &prompt, limit) else {
        return refuse(api, StatusCode::TOO_MANY_REQUESTS, "Model is overloaded");
    };
    let replies = Replies {
        api,
        id,
        model: engine.settings.model.clone(),
        with_counts,
    };
    let reply = Reply {
        generating,
        replies,
        faults,
        limit,
        sent: 0,
    };
    if stream.unwrap_or(body["stream"] == true) {
        reply.stream()
    } else {
        reply.whole().await
    }
}

struct Reply {
    generating: Generating,
    replies: Replies,
    /// As they were when the request came.
    faults: Faults,
    limit: u32,
    sent: u32,
}

impl Reply {
    async fn counts_at(&mut self, output: u32) -> Counts {
        let cached = self
            .generating
            .written(output)
            .await
            .map_or(0, |progress| progress.cached_tokens);
        Counts {
            prompt: self.generating.prompt_tokens,
            cached,
            output,
        }
    }

    async fn whole(mut self) -> Response {
        let counts = self.counts_at(self.limit).await;
        if self.faults.mishap(self.limit).is_some() {
            return refuse(
                self.replies.api,
                StatusCode::INTERNAL_SERVER_ERROR,
                "a simulated failure",
            );
        }
        let headers = [
            ("x-prompt-tokens", counts.prompt.to_string()),
            ("x-generated-tokens", counts.output.to_string()),
        ];
        (
            Some(headers).filter(|_| self.replies.api == Api::Tgi),
            Json(self.replies.whole(counts)),
        )
            .into_response()
    }

    fn stream(self) -> Response {
        let opening = stream::iter(self.replies.opening().map(Ok));
        let events = stream::unfold(Some(self), async |reply| reply?.next().await);
        (
            EVENT_STREAM_HEADERS,
            Body::from_stream(opening.chain(events)),
        )
            .into_response()
    }

    async fn next(mut self) -> Option<(Result<String, &'static str>, Option<Self>)> {
        let tokens = self.sent
            ..self
                .sent
                .saturating_add(self.generating.engine.settings.tokens_per_event)
                .min(self.limit);
        let counts = self.counts_at(tokens.end).await;
        match self.faults.mishap(self.sent) {
            Some(Mishap::Error) => return Some((Ok(self.replies.error_event()), None)),
            Some(Mishap::Cut) => {
                // Lets the tokens before the cut leave first.
                tokio::task::yield_now().await;
                return Some((Err("a simulated cut"), None));
            }
            Some(Mishap::Truncation) => return None,
            None => self.sent = tokens.end,
        }
        let is_last = self.sent == self.limit;
        Some((
            Ok(self.replies.events(tokens, is_last.then_some(counts))),
            (!is_last).then_some(self),
        ))
    }
}
