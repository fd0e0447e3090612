//! Finds out an engine's backend (its kind), its model and its slots. This module says what to ask
//! and interprets the answers, and its caller makes the calls.
//!
//! Most engines are identified by routes that they have in common:
//!
//! 1. [`HEALTH`] shows whether the engine is ready.
//! 2. [`MODELS_PATH`] lists its models. vLLM, SGLang and llama.cpp name themselves there, in
//!    `owned_by`. See [`ModelList`].
//! 3. A [`DetailsRoute`] gives llama.cpp's slots, or shows that the engine is TGI or LoRAX.
//!
//! FastChat, TensorRT-LLM, oobabooga and DeepSpeed-MII serve none of these, and each has a
//! [`BackendProbe`]. That probe is used at once if the settings name the backend. If they name none
//! and the common routes show nothing, all but DeepSpeed-MII's are tried in turn. vLLM's old server
//! (`VllmLegacy`) serves only `/health`, so like DeepSpeed-MII it is never detected, and the
//! settings must name it.

use http::{Method, StatusCode};
use serde_json::Value;

use super::identity::{EngineIdentity, ProbeRoute};
use crate::protocol::backend::Backend;

/// The health route of most engines.
pub const HEALTH: ProbeRoute = ProbeRoute::get("/health");
/// The route to probe where another vendor's sidecar, such as Vast's PyWorker, answers in the
/// engine's place.
pub const ROOT: ProbeRoute = ProbeRoute::get("/");
/// The engine's Prometheus page.
pub const METRICS: ProbeRoute = ProbeRoute::get("/metrics");
/// OpenAI's route for the list of models.
pub const MODELS_PATH: &str = "/v1/models";

/// The fields of a details document that limit the requests that run at once. `total_slots` is
/// llama.cpp's, and the others are TGI's and LoRAX's.
const SLOT_FIELDS: [&str; 3] = ["total_slots", "max_batch_size", "max_concurrent_requests"];

/// Why the common routes did not identify an engine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DetectError {
    /// No answer points to a backend, and the settings name none.
    UnknownBackend,
    /// The backend is known, but the engine has no route that could be probed.
    NoHealthRoute,
}

/// Tells whether a status means that the engine has no such route, as opposed to being unwell.
pub fn means_no_such_route(status: StatusCode) -> bool {
    // The range is every redirect (usher follows none) and 400, Bad Request. A probe has no body or
    // parameters that could be bad, so a 400 is taken to be about its route.
    matches!(status.as_u16(), 300..=400 | 404 | 405 | 501)
}

/// A GET route at which an engine says more about itself than its list of models does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DetailsRoute {
    pub path: &'static str,
    /// Whether the engine is only suspected to have the route, so that a failed call means nothing.
    pub is_speculative: bool,
}

/// An engine's answer at [`MODELS_PATH`].
pub struct ModelList<'a> {
    /// Whether the answer was a list of models in OpenAI's format.
    is_served: bool,
    /// The list's entry for the model that usher will use, or `null` if there is none.
    model: &'a Value,
}

impl<'a> ModelList<'a> {
    /// Reads the answer, which is `null` if the engine has no such route. Of several models,
    /// `preferred` is chosen if it is listed, and otherwise the first.
    pub fn new(answer: &'a Value, preferred: Option<&str>) -> Self {
        let models = answer["data"].as_array().map(Vec::as_slice);
        let listed = models.unwrap_or_default();
        let preferred = listed
            .iter()
            .find(|model| model["id"].as_str() == preferred);
        Self {
            is_served: models.is_some(),
            model: preferred.or(listed.first()).unwrap_or(&Value::Null),
        }
    }

    /// Returns the route to ask next, or `None` if the list says all that the engine will tell.
    pub fn details_route(&self) -> Option<DetailsRoute> {
        match self.owner() {
            Some(Backend::LlamaCpp) => Some(DetailsRoute {
                path: "/props",
                is_speculative: false,
            }),
            Some(_) => None,
            None => Some(DetailsRoute {
                path: "/info",
                is_speculative: true,
            }),
        }
    }

    /// Concludes what the engine is. `configured` is the backend that the settings name, which
    /// overrides the detected one.
    pub fn identify(
        &self,
        answers: OtherAnswers,
        configured: Option<Backend>,
    ) -> Result<EngineIdentity, DetectError> {
        let details = answers.details;
        let (detected, details) = match self.owner() {
            Some(owner) => (Some(owner), details),
            // Only LoRAX has this field, though it may be null. LoRAX has TGI's field too, so it
            // must be tested first.
            None if details.get("request_logger_url").is_some() => (Some(Backend::Lorax), details),
            None if details["max_concurrent_requests"].is_u64() => (Some(Backend::Tgi), details),
            // Whatever answered at `/info` is neither TGI nor LoRAX, so its fields mean nothing.
            None => (self.is_served.then_some(Backend::OpenAi), &Value::Null),
        };
        let backend = configured.or(detected).ok_or(DetectError::UnknownBackend)?;
        let health_route = if answers.serves_health {
            HEALTH
        } else if self.is_served {
            ProbeRoute::get(MODELS_PATH)
        } else {
            return Err(DetectError::NoHealthRoute);
        };
        let model = self.model["id"].as_str().or(details["model_id"].as_str());
        Ok(EngineIdentity {
            slots: slots_in(details),
            health_route: Some(health_route),
            closes_after_stream: detected == Some(Backend::LlamaCpp),
            ..EngineIdentity::assumed(backend, model.map(String::from))
        })
    }

    /// Returns the backend that names itself as the model's owner.
    fn owner(&self) -> Option<Backend> {
        match self.model["owned_by"].as_str()? {
            "llamacpp" => Some(Backend::LlamaCpp),
            "vllm" => Some(Backend::Vllm),
            "sglang" => Some(Backend::Sglang),
            _ => None,
        }
    }
}

/// What an engine answered at the common routes, apart from its list of models.
#[derive(Debug, Clone, Copy)]
pub struct OtherAnswers<'a> {
    /// Whether the engine has the route [`HEALTH`].
    pub serves_health: bool,
    /// The document at [`ModelList::details_route`], or `null` if there is none.
    pub details: &'a Value,
}

/// Returns the tightest limit on concurrent requests in a details document. A limit of 0 is none.
fn slots_in(details: &Value) -> Option<u32> {
    let limits = SLOT_FIELDS.iter().filter_map(|name| details[name].as_u64());
    limits.filter(|&limit| limit > 0).min()?.try_into().ok()
}

/// How to probe a backend that serves neither `/health` nor `/v1/models`.
#[derive(Debug)]
pub struct BackendProbe {
    backend: Backend,
    pub route: ProbeRoute,
    /// The JSON pointer to the model's name in the answer, if the answer has it.
    model_pointer: Option<&'static str>,
    /// The slots that every engine of this backend has, if that is fixed.
    slots: Option<u32>,
    /// Whether an answer at this route is a sign of this backend.
    is_distinctive: bool,
}

static BACKEND_PROBES: [BackendProbe; 4] = [
    BackendProbe {
        backend: Backend::FastChat,
        route: ProbeRoute {
            method: Method::POST,
            path: "/worker_get_status",
        },
        model_pointer: Some("/model_names/0"),
        slots: None,
        is_distinctive: true,
    },
    BackendProbe {
        backend: Backend::TensorRtLlm,
        route: ProbeRoute::get("/v2/health/ready"),
        model_pointer: None,
        slots: None,
        is_distinctive: true,
    },
    BackendProbe {
        backend: Backend::Ooba,
        route: ProbeRoute::get("/api/v1/model"),
        model_pointer: Some("/result"),
        // oobabooga runs one generation at a time, behind a lock.
        slots: Some(1),
        is_distinctive: true,
    },
    BackendProbe {
        backend: Backend::DeepSpeedMii,
        route: ProbeRoute::get("/healthz"),
        model_pointer: None,
        slots: None,
        // All kinds of servers answer at `/healthz`.
        is_distinctive: false,
    },
];

impl BackendProbe {
    /// Returns a backend's own probe, or `None` if the backend serves the common routes.
    pub fn of(backend: Backend) -> Option<&'static Self> {
        BACKEND_PROBES.iter().find(|probe| probe.backend == backend)
    }

    /// Lists the probes to try, in order, on an engine whose backend is unknown.
    pub fn candidates() -> impl Iterator<Item = &'static Self> {
        BACKEND_PROBES.iter().filter(|probe| probe.is_distinctive)
    }

    /// Describes an engine that is known to be of this backend, from the body of its 2xx answer.
    pub fn identify(&self, answer: &[u8]) -> EngineIdentity {
        let answer: Value = serde_json::from_slice(answer).unwrap_or_default();
        let model = self
            .model_pointer
            .and_then(|pointer| answer.pointer(pointer)?.as_str());
        EngineIdentity {
            slots: self.slots,
            health_route: Some(self.route.clone()),
            ..EngineIdentity::assumed(self.backend, model.map(String::from))
        }
    }

    /// Describes an engine of unknown backend, if its 2xx answer looks like this backend's. An
    /// answer that should name a model has to do so.
    pub fn recognize(&self, answer: &[u8]) -> Option<EngineIdentity> {
        let identity = self.identify(answer);
        let lacks_model = self.model_pointer.is_some() && identity.model.is_none();
        if lacks_model { None } else { Some(identity) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn models_owned_by(owner: &str) -> Value {
        json!({"data": [{"id": "a", "owned_by": owner}, {"id": "b", "owned_by": owner}]})
    }

    /// Identifies an engine that serves `/health`, with no backend in the settings.
    fn identify(models: &Value, details: &Value) -> Result<EngineIdentity, DetectError> {
        ModelList::new(models, None).identify(
            OtherAnswers {
                serves_health: true,
                details,
            },
            None,
        )
    }

    #[test]
    fn the_owner_of_the_model_gives_the_backend_and_the_next_question() {
        for (owner, backend, next_path) in [
            ("llamacpp", Backend::LlamaCpp, Some("/props")),
            ("vllm", Backend::Vllm, None),
            ("sglang", Backend::Sglang, None),
            ("someone", Backend::OpenAi, Some("/info")),
        ] {
            let models = models_owned_by(owner);
            let route = ModelList::new(&models, None).details_route();
            assert_eq!(route.map(|route| route.path), next_path);
            assert_eq!(identify(&models, &Value::Null).unwrap().backend, backend);
        }
    }

    #[test]
    fn the_preferred_model_is_chosen_if_it_is_listed() {
        let models = models_owned_by("vllm");
        assert_eq!(ModelList::new(&models, Some("b")).model["id"], "b");
        assert_eq!(ModelList::new(&models, Some("c")).model["id"], "a");
    }

    #[test]
    fn llama_cpp_keeps_its_slots_and_its_quirk_under_a_configured_backend() {
        let models = models_owned_by("llamacpp");
        let answers = OtherAnswers {
            serves_health: true,
            details: &json!({"total_slots": 4}),
        };
        let identity = ModelList::new(&models, None)
            .identify(answers, Some(Backend::OpenAiChat))
            .unwrap();
        assert_eq!(identity.backend, Backend::OpenAiChat);
        assert_eq!(identity.slots, Some(4));
        assert!(identity.closes_after_stream);
    }

    #[test]
    fn tgi_and_lorax_are_known_by_their_info_and_get_its_tightest_limit() {
        let mut info =
            json!({"model_id": "m", "max_concurrent_requests": 128, "max_batch_size": 8});
        let tgi = identify(&Value::Null, &info).unwrap();
        assert_eq!(tgi.backend, Backend::Tgi);
        assert_eq!(tgi.model.as_deref(), Some("m"));
        assert_eq!(tgi.slots, Some(8));

        info["request_logger_url"] = Value::Null;
        info["max_batch_size"] = json!(0);
        let lorax = identify(&Value::Null, &info).unwrap();
        assert_eq!(lorax.backend, Backend::Lorax);
        assert_eq!(lorax.slots, Some(128));
    }

    #[test]
    fn another_servers_info_is_ignored() {
        let info = json!({"max_batch_size": 8});
        assert_eq!(identify(&models_owned_by("x"), &info).unwrap().slots, None);
        assert_eq!(
            identify(&Value::Null, &info),
            Err(DetectError::UnknownBackend)
        );
    }

    #[test]
    fn the_list_of_models_stands_in_for_a_missing_health_route() {
        let answers = OtherAnswers {
            serves_health: false,
            details: &Value::Null,
        };
        let identify =
            |models: &Value| ModelList::new(models, None).identify(answers, Some(Backend::Vllm));
        let identity = identify(&models_owned_by("vllm")).unwrap();
        assert_eq!(identity.health_route, Some(ProbeRoute::get(MODELS_PATH)));
        assert_eq!(identify(&Value::Null), Err(DetectError::NoHealthRoute));
    }

    #[test]
    fn deepspeed_mii_is_probed_only_when_it_is_configured() {
        let tried: Vec<_> = BackendProbe::candidates()
            .map(|probe| probe.backend)
            .collect();
        assert_eq!(
            tried,
            [Backend::FastChat, Backend::TensorRtLlm, Backend::Ooba]
        );
        assert!(BackendProbe::of(Backend::DeepSpeedMii).is_some());
        assert!(BackendProbe::of(Backend::Vllm).is_none());
    }

    #[test]
    fn an_answer_is_recognized_only_if_it_names_the_model_that_it_should() {
        let ooba = BackendProbe::of(Backend::Ooba).unwrap();
        assert_eq!(ooba.recognize(b"<html>"), None);
        let identity = ooba.recognize(br#"{"result": "m"}"#).unwrap();
        assert_eq!(identity.model.as_deref(), Some("m"));
        assert_eq!(identity.slots, Some(1));

        let triton = BackendProbe::of(Backend::TensorRtLlm).unwrap();
        assert_eq!(triton.recognize(b"").unwrap().model_or("endpoint"), None);
    }
}
