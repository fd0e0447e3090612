//! The simulated engine's HTTP routes, and the handlers of all that do not generate text.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use bytes::Bytes;
use http::StatusCode;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    engine::Engine,
    faults::Faults,
    generate::{Streaming, generate},
    replies::{Api, LOADING_MESSAGE, SIMULATED_FAILURE_MESSAGE},
};

/// Raised from axum's 2 MiB, so that very long prompts can be tested.
const MAX_BODY_BYTES: usize = 64 << 20;

pub fn router(engine: Arc<Engine>) -> Router {
    let generator = |api, streaming| {
        post(move |State(engine): State<Arc<Engine>>, body| generate(engine, api, streaming, body))
    };
    let mut router = Router::new()
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .route("/sim/stats", get(stats))
        .route("/sim/faults", post(set_faults));
    if engine.settings.serves_tgi {
        router = router
            .route("/info", get(tgi_info))
            .route("/generate", generator(Api::Tgi, Streaming::Never))
            .route("/generate_stream", generator(Api::Tgi, Streaming::Always));
    }
    if engine.settings.serves_openai {
        router = router
            .route("/v1/models", get(openai_models))
            .route(
                "/v1/completions",
                generator(Api::Completions, Streaming::IfRequested),
            )
            .route(
                "/v1/chat/completions",
                generator(Api::Chat, Streaming::IfRequested),
            );
    }
    router
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(engine)
}

/// Answers a probe (a health call). If the `failing_probes` fault has any left, this uses one up
/// and fails.
async fn health(State(engine): State<Arc<Engine>>) -> Response {
    let mut faults = Faults::default();
    engine.faults.send_modify(|current| {
        faults = *current;
        current.failing_probes = current.failing_probes.saturating_sub(1);
    });
    sleep(Duration::from_millis(faults.probe_delay_ms.into())).await;
    if engine.is_loading() {
        Api::Chat.error_response(StatusCode::SERVICE_UNAVAILABLE, LOADING_MESSAGE)
    } else if faults.failing_probes > 0 {
        Api::Chat.error_response(StatusCode::SERVICE_UNAVAILABLE, SIMULATED_FAILURE_MESSAGE)
    } else {
        Json(json!({"status": "ok"})).into_response()
    }
}

async fn tgi_info(State(engine): State<Arc<Engine>>) -> Json<Value> {
    Json(json!({
        "model_id": engine.settings.model,
        "max_concurrent_requests": engine.settings.hardware.slots,
    }))
}

async fn openai_models(State(engine): State<Arc<Engine>>) -> Json<Value> {
    Json(json!({
        "object": "list",
        "data": [{"id": engine.settings.model, "object": "model", "owned_by": "usher"}],
    }))
}

/// Returns the engine's load in Prometheus's text format, under vLLM's metric names.
async fn metrics(State(engine): State<Arc<Engine>>) -> String {
    let state = engine.state.lock();
    format!(
        "vllm:num_requests_running {}\n\
         vllm:num_requests_waiting {}\n\
         vllm:generation_tokens_total {}\n",
        state.model.running(),
        state.model.waiting(),
        state.stats.output_tokens,
    )
}

/// Returns the engine's own counts, its load and its current faults.
async fn stats(State(engine): State<Arc<Engine>>) -> Json<Value> {
    let state = engine.state.lock();
    let mut stats = json!(state.stats);
    stats["running"] = state.model.running().into();
    stats["waiting"] = state.model.waiting().into();
    stats["faults"] = json!(*engine.faults.borrow());
    Json(stats)
}

/// Replaces all faults with those in the body, so `{}` clears them.
async fn set_faults(State(engine): State<Arc<Engine>>, body: Bytes) -> Response {
    match serde_json::from_slice(&body) {
        Ok(faults) => {
            engine.faults.send_replace(faults);
            Json(faults).into_response()
        }
        Err(error) => Api::Chat.error_response(StatusCode::BAD_REQUEST, &error.to_string()),
    }
}
