//! Tests the requests that usher writes and translates, and the routes that clients may call.

use serde_json::json;

use super::{tgi::Tgi, *};
use crate::protocol::backend::Backend;

fn object(body: Value) -> Object {
    Object::parse(body.to_string().into()).unwrap()
}

#[test]
fn each_backend_is_asked_in_its_own_dialect() {
    let options = Options {
        temperature: Some(0.0),
        stop: vec!["x".into()],
        ignore_eos: true,
        ..Options::default()
    };
    let request = GenerationRequest {
        history: Vec::new(),
        prompt: "Say".into(),
        max_tokens: 2,
        stream: true,
        options,
    };
    let cases = [
        (
            Backend::Lorax,
            "/generate_stream",
            json!({
                "inputs": "Say",
                "parameters": {
                    "max_new_tokens": 2,
                    "details": true,
                    "stop": ["x"],
                    "ignore_eos_token": true,
                },
            }),
        ),
        (
            Backend::VllmLegacy,
            "/generate",
            json!({
                "prompt": "Say",
                "max_tokens": 2,
                "stream": true,
                "temperature": 0.0,
                "stop": ["x"],
                "ignore_eos": true,
            }),
        ),
        (
            Backend::TensorRtLlm,
            "/v2/models/m/generate_stream",
            json!({
                "text_input": "Say",
                "max_tokens": 2,
                "stream": true,
                "exclude_input_in_output": true,
                "temperature": 0.0,
                "stop_words": ["x"],
                "min_tokens": 2,
                "min_length": 2,
            }),
        ),
        (
            Backend::DeepSpeedMii,
            "/mii/m",
            json!({
                "prompts": "Say",
                "max_new_tokens": 2,
                "do_sample": true,
                "temperature": 0.01,
                "top_p": 1.0,
                "stop": ["x"],
                "ignore_eos": true,
            }),
        ),
        (
            Backend::Ooba,
            "/api/v1/stream",
            json!({
                "prompt": "Say",
                "max_new_tokens": 2,
                "do_sample": false,
                "stopping_strings": ["x"],
                "ban_eos_token": true,
            }),
        ),
        (
            Backend::Sglang,
            "/generate",
            json!({
                "text": "Say",
                "stream": true,
                "sampling_params": {
                    "max_new_tokens": 2,
                    "temperature": 0.0,
                    "stop": ["x"],
                    "ignore_eos": true,
                },
            }),
        ),
    ];
    for (backend, path, body) in cases {
        let dialect = backend.generator();
        assert_eq!(dialect.missing_feature(&request.options, true), None);
        assert_eq!(
            (
                &*dialect.path(true, Some("m")),
                Value::from(dialect.encode(&request, Some("m")))
            ),
            (path, body)
        );
    }
}

#[test]
fn search_options_are_refused_where_they_would_be_ignored() {
    #[derive(PartialEq)]
    enum Search {
        BestOf,
        Beam,
    }
    let supporting = |search: Search, mode: Mode| {
        let options = Options {
            best_of: Some(2),
            beam_search: search == Search::Beam,
            ..Options::default()
        };
        let supporting = Backend::ALL.into_iter().filter(|backend| {
            backend
                .generator()
                .missing_feature(&options, mode == Streamed)
                .is_none()
        });
        supporting.map(Backend::name).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(
        supporting(Search::BestOf, Plain),
        "openai vllm-legacy tgi lorax fastchat"
    );
    assert_eq!(
        supporting(Search::BestOf, Streamed),
        "openai vllm-legacy fastchat"
    );
    assert_eq!(
        supporting(Search::Beam, Plain),
        "vllm vllm-legacy fastchat ooba"
    );
}

#[test]
fn a_bare_tgi_body_stays_greedy_in_translation() {
    let (request, _) = tgi::serve::parse_request(&object(json!({"inputs": "Hi"})), false).unwrap();
    let body = Value::from(Backend::Vllm.generator().encode(&request, Some("m")));
    assert_eq!(
        body,
        json!({
            "model": "m",
            "prompt": "Hi",
            "max_tokens": 256,
            "stream": false,
            "temperature": 0.0,
        })
    );
}

#[test]
fn an_ooba_body_becomes_one_that_tgi_accepts() {
    let body = json!({
        "prompt": "Hi",
        "max_new_tokens": 8,
        "top_p": 1,
        "top_k": 0,
        "seed": -1,
        "stopping_strings": ["x"],
    });
    let request = ooba::parse_request(&object(body), true).unwrap();
    let parameters =
        json!({"max_new_tokens": 8, "details": true, "stop": ["x"], "do_sample": true});
    assert_eq!(
        Value::from(Tgi::STANDARD.encode(&request, None)),
        json!({"inputs": "Hi", "parameters": parameters})
    );
}

#[test]
fn admin_routes_are_on_no_allow_list() {
    let admin = [
        "/",
        "/metrics",
        "/info",
        "/props",
        "/slots",
        "/invocations",
        "/sleep",
        "/v1/load_lora_adapter",
    ];
    let backend_specific = [
        "/v2/models/m/config",
        "/v2/models/../repository/generate",
        "/v2/repository/index",
        "/terminate",
        "/api/v1/model",
        "/api/v1/stream",
        "/worker_get_status",
        "/flush_cache",
    ];
    assert!(
        !admin
            .iter()
            .chain(&backend_specific)
            .any(|path| Backend::any_serves(path))
    );
    for backend in Backend::ALL {
        assert!(
            backend
                .routes(Some("m"))
                .all(|(path, _)| !admin.contains(&&*path)),
            "{backend}"
        );
    }
}
