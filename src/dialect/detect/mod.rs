//! Asks an engine for all that it tells about itself: its backend (its kind), its model, its slots,
//! its context length, the form of its streams, and the route at which to probe it.
//!
//! [`identify`] decides what to ask and interprets the answers. Its caller makes the calls, as a
//! [`Queryable`].
//!
//! | engine | known by | tells more at | probed at |
//! | --- | --- | --- | --- |
//! | vLLM | `owned_by` in `/v1/models` | | `/health` |
//! | SGLang | the same | `/server_info` | `/ready` |
//! | llama.cpp | the same | `/props` | `/health` |
//! | Ollama | `/api/version` | | `/api/version` |
//! | TGI, LoRAX, text-embeddings-inference | `/info` | `/info` | `/health` |
//! | any other with OpenAI's API | `/v1/models` | | `/health`, `/v1/health/ready` or `/v1/models` |
//!
//! The engines in `probes` serve none of these routes. vLLM's old server (`VllmLegacy`) serves only
//! `/health`, so it is never detected, and the settings must name it.

mod interview;
mod models;
mod probes;

use serde_json::Value;

pub use self::interview::Queryable;
use self::{interview::Interview, models::ModelCards, probes::BackendProbe};
use super::{
    auxiliary::TOKENIZE_PATH,
    engine_error::EngineError,
    identity::{EngineIdentity, ModelDoubt, ProbeRoute},
    ollama,
};
use crate::protocol::{
    backend::{Backend, StreamText},
    models::ModelList,
};

/// The route to probe where another vendor's sidecar, such as Vast's PyWorker, answers in the
/// engine's place.
pub const ROOT: ProbeRoute = ProbeRoute::get("/");
/// The engine's Prometheus page.
pub const METRICS: ProbeRoute = ProbeRoute::get("/metrics");
/// The route at which SGLang lists the flags that it was started with.
pub const SGLANG_INFO: ProbeRoute = ProbeRoute::get("/server_info");
/// The route at which SGLang reports its load.
pub const SGLANG_LOADS: ProbeRoute = ProbeRoute::get("/v1/loads");
/// The route at which Ollama lists its models in memory. It includes those that are still loading.
pub const OLLAMA_MODELS_IN_MEMORY: ProbeRoute = ProbeRoute::get("/api/ps");

const MODELS: ProbeRoute = ProbeRoute::get("/v1/models");
const HEALTH: ProbeRoute = ProbeRoute::get("/health");
/// SGLang's `/health` generates a token, and so waits behind any long prompt. This route does not.
const SGLANG_READY: ProbeRoute = ProbeRoute::get("/ready");
const SGLANG_OLDER_INFO: ProbeRoute = ProbeRoute::get("/get_server_info");
const NIM_READY: ProbeRoute = ProbeRoute::get("/v1/health/ready");
const LLAMA_CPP_PROPS: ProbeRoute = ProbeRoute::get("/props");
const TGI_INFO: ProbeRoute = ProbeRoute::get("/info");
/// TGI asks for its API key only on its POST routes. It checks the key before the method, so this
/// call costs nothing and gets 401 or 405.
const TGI_KEY_CHECK: ProbeRoute = ProbeRoute::get(TOKENIZE_PATH);
const OLLAMA_VERSION: ProbeRoute = ProbeRoute::get(ollama::VERSION_PATH);

/// What is known before the engine is asked.
#[derive(Debug, Default, Clone, Copy)]
pub struct Hints<'a> {
    /// The backend that the settings name. It overrides the detected one.
    pub backend: Option<Backend>,
    /// The model that the settings name.
    pub model: Option<&'a str>,
    /// The name of the endpoint that the engine serves.
    pub endpoint: Option<&'a str>,
    /// The model that was chosen when this engine was last identified.
    pub previous_model: Option<&'a str>,
}

/// Why an engine was not identified. `findings` lists the routes that were called, with their
/// statuses.
#[derive(Debug, PartialEq, Eq)]
pub enum DetectError<E> {
    NoAnswer(E),
    /// The engine answered with an error, as it does while it loads or to a wrong key.
    NotReady(EngineError),
    /// No answer points to a backend, and the settings name none.
    UnknownBackend {
        findings: String,
    },
    /// The backend is known, but the engine has no route that could be probed.
    NoHealthRoute {
        findings: String,
    },
    /// The engine is an Ollama with no model.
    NoModels,
}

/// Finds out what an engine is. It succeeds only if the engine is also ready for requests.
pub async fn identify<R: Queryable>(
    engine: &R,
    hints: Hints<'_>,
) -> Result<EngineIdentity, DetectError<R::Error>> {
    let mut interview = Interview::new(engine);
    let mut identity = match hints.backend.and_then(BackendProbe::of) {
        Some(probe) => match interview.ask(&probe.route).await? {
            Some(answer) => probe.identify(&answer),
            None => {
                let findings = interview.findings();
                return Err(DetectError::NoHealthRoute { findings });
            }
        },
        None => identify_by_common_routes(&mut interview, &hints).await?,
    };
    if let Some(model) = hints.model {
        identity.model = Some(model.into());
    }
    Ok(identity)
}

/// Asks an engine for its present models. Returns `None` if it gives no list.
pub async fn list_models(engine: &impl Queryable) -> Option<ModelList> {
    let answer = engine.ask(&MODELS).await.ok()?.ok()?;
    Some(ModelCards::parse(&answer)?.to_list())
}

async fn identify_by_common_routes<R: Queryable>(
    interview: &mut Interview<'_, R>,
    hints: &Hints<'_>,
) -> Result<EngineIdentity, DetectError<R::Error>> {
    let models_answer = interview.ask(&MODELS).await?;
    // A web server that answers every path with a page would pass any backend's probe.
    let answers_everything = models_answer == Some(Value::Null);
    let models_answer = models_answer.unwrap_or_default();
    let models = ModelCards::parse(&models_answer);
    let owner = models.as_ref().and_then(ModelCards::owner);
    let named_backend = owner.and_then(backend_named_by);

    let is_sglang = [named_backend, hints.backend].contains(&Some(Backend::Sglang));
    let mut health_route = None;
    if is_sglang && interview.ask(&SGLANG_READY).await?.is_some() {
        health_route = Some(SGLANG_READY);
    } else if interview.ask(&HEALTH).await?.is_some() {
        health_route = Some(HEALTH);
    }

    let detected = match named_backend {
        Some(Backend::LlamaCpp) => Some(describe_llama_cpp(interview).await?),
        _ if is_sglang => Some(describe_sglang(interview).await?),
        Some(backend) => Some(EngineIdentity::assumed(backend, None)),
        None => {
            // Other servers have `/api/version` too, but Ollama has no `/health`.
            let may_be_ollama = health_route.is_none() || owner == Some("library");
            recognize_unnamed(interview, models.is_some() && may_be_ollama).await?
        }
    };
    let any_openai_server = models.as_ref().map(|_| Backend::OpenAi);
    let assumed = hints.backend.or(any_openai_server);
    let assumed = assumed.map(|backend| EngineIdentity::assumed(backend, None));
    let Some(mut identity) = detected.or(assumed) else {
        if answers_everything {
            let findings = interview.findings();
            return Err(DetectError::UnknownBackend { findings });
        }
        return identify_by_backend_probes(interview).await;
    };
    // The quirks are those of what the engine really is, whatever API the settings choose.
    identity.backend = hints.backend.unwrap_or(identity.backend);
    identity.quirks.gives_usage |= identity.backend.gives_usage() || owner == Some("tensorrt_llm");

    identity.health_route = identity.health_route.or(health_route);
    if identity.health_route.is_none() {
        let has_nim_route = interview.ask(&NIM_READY).await?.is_some();
        identity.health_route = Some(match models {
            _ if has_nim_route => NIM_READY,
            Some(_) => MODELS,
            None => {
                let findings = interview.findings();
                return Err(DetectError::NoHealthRoute { findings });
            }
        });
    }

    identity.models = models.as_ref().map(ModelCards::to_list).unwrap_or_default();
    identity.quirks.wants_base_of_adapter |=
        is_sglang && identity.models.iter().any(|model| model.base.is_some());
    let choice = models.map(|list| list.choose(hints)).unwrap_or_default();
    identity.model = choice.name.or(identity.model);
    identity.context_length = choice.context_length.or(identity.context_length);
    // SGLang and llama.cpp answer under any name, so an unlisted one does no harm there.
    let checks_names = identity.quirks.is_ollama || named_backend == Some(Backend::Vllm);
    let matters = |doubt: &ModelDoubt| checks_names || matches!(doubt, ModelDoubt::Guessed { .. });
    identity.model_doubt = choice.doubt.filter(matters);
    if identity.quirks.is_ollama && identity.model.is_none() {
        return Err(DetectError::NoModels);
    }
    Ok(identity)
}

/// Returns the backend that gives this name as the owner of its models.
fn backend_named_by(owner: &str) -> Option<Backend> {
    match owner {
        "llamacpp" => Some(Backend::LlamaCpp),
        "vllm" | "vllm-frontend-rs" => Some(Backend::Vllm),
        "sglang" => Some(Backend::Sglang),
        _ => None,
    }
}

async fn describe_llama_cpp<R: Queryable>(
    interview: &mut Interview<'_, R>,
) -> Result<EngineIdentity, DetectError<R::Error>> {
    let props = interview.ask(&LLAMA_CPP_PROPS).await?.unwrap_or_default();
    let mut identity = EngineIdentity::assumed(Backend::LlamaCpp, None);
    identity.slots = positive(&props["total_slots"]);
    identity.context_length = positive(&props["default_generation_settings"]["n_ctx"]);
    identity.version = text(&props["build_info"]);
    identity.quirks.closes_after_stream = true;
    identity.quirks.loads_on_demand = props["role"] == "router";
    Ok(identity)
}

async fn describe_sglang<R: Queryable>(
    interview: &mut Interview<'_, R>,
) -> Result<EngineIdentity, DetectError<R::Error>> {
    let info = match interview.ask_ignoring_status(&SGLANG_INFO).await? {
        Some(info) => Some(info),
        None => interview.ask_ignoring_status(&SGLANG_OLDER_INFO).await?,
    };
    let info = info.unwrap_or_default();
    // Each data-parallel replica has a limit of its own, which may be below the flag's.
    let replicas = info["internal_states"].as_array().into_iter().flatten();
    let effective_slots = replicas
        .filter_map(|replica| positive(&replica["effective_max_running_requests_per_dp"]))
        .reduce(u32::saturating_add);
    // `stream_output` is the flag's older name.
    let is_incremental = info["incremental_streaming_output"]
        .as_bool()
        .or(info["stream_output"].as_bool());

    let mut identity = EngineIdentity::assumed(Backend::Sglang, None);
    identity.slots = effective_slots.or(positive(&info["max_running_requests"]));
    identity.context_length = positive(&info["context_length"]);
    identity.version = text(&info["version"]);
    identity.stream_text = (is_incremental == Some(true)).then_some(StreamText::Delta);
    identity.quirks.only_embeds = info["is_embedding"] == true;
    identity.quirks.may_run_fewer_than_slots = true;
    identity.quirks.wants_base_of_adapter = info["enable_lora"] == true;
    Ok(identity)
}

/// Recognises the engines that do not name themselves in their list of models.
async fn recognize_unnamed<R: Queryable>(
    interview: &mut Interview<'_, R>,
    may_be_ollama: bool,
) -> Result<Option<EngineIdentity>, DetectError<R::Error>> {
    // A call that times out is not taken for a "no", or a busy Ollama would become another backend.
    if may_be_ollama
        && let Some(answer) = interview.ask_ignoring_status(&OLLAMA_VERSION).await?
        && let Some(version) = text(&answer["version"])
    {
        return Ok(Some(EngineIdentity {
            version: Some(version),
            health_route: Some(OLLAMA_VERSION),
            ..EngineIdentity::assumed(Backend::Ollama, None)
        }));
    }
    let info = interview
        .ask_ignoring_failure(&TGI_INFO)
        .await
        .unwrap_or_default();
    let Some(identity) = describe_tgi_family(&info) else {
        return Ok(None);
    };
    if identity.backend == Backend::Tgi {
        interview.ask(&TGI_KEY_CHECK).await?;
    }
    Ok(Some(identity))
}

/// Reads the `/info` of TGI, LoRAX or text-embeddings-inference. Returns `None` for any other.
fn describe_tgi_family(info: &Value) -> Option<EngineIdentity> {
    // text-embeddings-inference has TGI's fields, but OpenAI's API and no route that generates.
    let only_embeds = info.get("model_type").is_some() && info.get("max_total_tokens").is_none();
    // Only LoRAX has this field, though it may be null.
    let backend = if info.get("request_logger_url").is_some() {
        Backend::Lorax
    } else if !info["max_concurrent_requests"].is_u64() {
        return None;
    } else if only_embeds {
        Backend::OpenAi
    } else {
        Backend::Tgi
    };
    let limits = [&info["max_batch_size"], &info["max_concurrent_requests"]];
    let mut identity = EngineIdentity::assumed(backend, text(&info["model_id"]));
    identity.slots = limits.into_iter().filter_map(positive).min();
    identity.context_length =
        positive(&info["max_total_tokens"]).or(positive(&info["max_input_length"]));
    identity.version = text(&info["version"]);
    identity.quirks.only_embeds = only_embeds;
    Some(identity)
}

/// Tries the probe of each backend that lacks the common routes.
async fn identify_by_backend_probes<R: Queryable>(
    interview: &mut Interview<'_, R>,
) -> Result<EngineIdentity, DetectError<R::Error>> {
    for probe in BackendProbe::candidates() {
        if let Some(answer) = interview.ask_ignoring_failure(&probe.route).await
            && let Some(identity) = probe.recognize(&answer)
        {
            return Ok(identity);
        }
    }
    let findings = interview.findings();
    Err(DetectError::UnknownBackend { findings })
}

/// Reads a limit. Engines write 0 or `null` where they have none.
fn positive(value: &Value) -> Option<u32> {
    let number = u32::try_from(value.as_u64()?).ok()?;
    (number > 0).then_some(number)
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(String::from)
}
