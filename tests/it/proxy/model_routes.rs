//! The routes for reranking, audio and images, whose requests are measured in units.

use axum::{Json, response::IntoResponse};

use super::*;

const TRANSCRIPTIONS: &str = "/v1/audio/transcriptions";
/// Bytes that are neither UTF-8 nor JSON.
const BINARY: [u8; 6] = [0xff, 0xfb, 0x00, b'\r', b'\n', 0x90];

async fn engine() -> MockEngine {
    MockEngine::scripted(vllm_pages(), async |request| match request.path.as_str() {
        "/v1/audio/speech" => ([("content-type", "audio/mpeg")], BINARY).into_response(),
        TRANSCRIPTIONS => Json(json!({"text": "Hi", "usage": {"type": "duration", "seconds": 42}}))
            .into_response(),
        path => Json(json!({"path": path, "usage": {"total_tokens": 11}})).into_response(),
    })
    .await
}

/// Returns a form whose `model` fields follow its file.
fn form_bytes(models: &[&str]) -> Vec<u8> {
    let part = |disposition: &str, content: &[u8]| {
        let head = format!("--cut\r\nContent-Disposition: form-data; {disposition}\r\n\r\n");
        [head.as_bytes(), content, b"\r\n"].concat()
    };
    let mut form = part(r#"name="file"; filename="a.mp3""#, &BINARY.repeat(10_000));
    form.extend(
        models
            .iter()
            .flat_map(|model| part(r#"name="model""#, model.as_bytes())),
    );
    form.extend(b"--cut--\r\n");
    form
}

fn with_form(request: RequestBuilder, models: &[&str]) -> RequestBuilder {
    request
        .header("content-type", "multipart/form-data; boundary=cut")
        .body(form_bytes(models))
}

#[tokio::test]
async fn a_form_is_routed_by_its_model_and_billed_by_the_second() {
    for topology in Topology::ALL {
        let engine = engine().await;
        let (gateway, _sidecar) = topology.start(&engine.url, "aliases = ['whisper-1']").await;
        let ticket = gateway.ticket().await;
        let url = format!("{}{TRANSCRIPTIONS}", ticket["url"].as_str().unwrap());
        let ticketed = HTTP
            .post(url)
            .bearer_auth(ticket["signature"].as_str().unwrap());
        for request in [gateway.post_as(API_KEY, TRANSCRIPTIONS), ticketed] {
            assert_eq!(
                json_of(with_form(request, &["whisper-1"])).await["text"],
                "Hi"
            );
            let received = engine.last_request();
            assert!(received.body == form_bytes(&["engine-model"]));
            assert_eq!(
                received.headers["content-type"],
                "multipart/form-data; boundary=cut"
            );
        }
        gateway.wait_for_usage("units", json!(84)).await;
        assert_eq!(gateway.usage().await[0]["completion_tokens"], 0);
        assert!(gateway.worker_fields("seconds_per_unit").await[0].is_f64());

        let proxied = |models| with_form(gateway.post_as(API_KEY, TRANSCRIPTIONS), models);
        assert_refused(proxied(&["other"]), 404, "use one of llm, whisper-1").await;
        assert_refused(proxied(&["llm", "other"]), 400, "several `model` fields").await;
        assert_eq!(engine.request_count(), 2);
    }
}

#[tokio::test]
async fn documents_speech_and_images_pass_and_are_counted() {
    for topology in TOPOLOGIES {
        let engine = engine().await;
        let (gateway, _sidecar) = topology.start(&engine.url, "").await;
        let rerank = json!({"model": "llm", "query": "river", "documents": ["lake", "sea", "sky"]});
        assert_eq!(
            json_of(gateway.post("/v1/rerank", &rerank)).await["path"],
            "/v1/rerank"
        );
        assert_eq!(engine.last_request().json()["model"], "engine-model");
        gateway.wait_for_usage("units", json!(3)).await;
        assert_eq!(gateway.usage().await[0]["prompt_tokens"], 11);

        let classify = gateway.post("/v1/classify", &json!({"input": "Good"}));
        assert_eq!(json_of(classify).await["path"], "/classify");
        let speech = gateway.post("/v1/audio/speech", &json!({"input": "Hello"}));
        let speech = speech.send().await.unwrap();
        assert_eq!(speech.headers()["content-type"], "audio/mpeg");
        assert_eq!(speech.bytes().await.unwrap(), BINARY[..]);
        let images = gateway.post(
            "/v1/images/generations",
            &json!({"prompt": "A cat", "n": 2}),
        );
        assert_eq!(status_of(images).await, 200);
        let edit = with_form(gateway.post_as(API_KEY, "/models/llm/v1/images/edits"), &[]);
        assert_eq!(json_of(edit).await["path"], "/v1/images/edits");
        gateway
            .wait_for_usage("units", json!(3 + 1 + 5 + 2 + 1))
            .await;
    }
}
