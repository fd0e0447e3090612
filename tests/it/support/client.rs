//! The tests' HTTP client, with helpers that build requests and read replies.

use std::sync::LazyLock;

use reqwest::{Client, RequestBuilder, Response};
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use super::wait::TEST_TIMEOUT;

/// An output length, in tokens, that keeps a request open until the test hangs up.
pub const ENDLESS_TOKENS: u32 = 100_000;

/// The client that all tests share. It keeps no idle connections, because each test has a runtime
/// of its own and because servers restart.
pub static HTTP: LazyLock<Client> = LazyLock::new(|| {
    Client::builder()
        .no_proxy()
        .pool_max_idle_per_host(0)
        .timeout(TEST_TIMEOUT)
        .build()
        .unwrap()
});

pub async fn get_json(url: String) -> Value {
    json_of(HTTP.get(url)).await
}

/// Sends a request and returns the reply's JSON body.
pub async fn json_of(request: RequestBuilder) -> Value {
    request.send().await.unwrap().json().await.unwrap()
}

/// Returns a request body in the dialect of TGI (Text Generation Inference). The simulated engine
/// counts its prompt as three tokens.
pub fn tgi_body(max_new_tokens: u32) -> Value {
    json!({
        "inputs": "one two three",
        "parameters": {"max_new_tokens": max_new_tokens, "details": true},
    })
}

/// Builds a request to the worker that `ticket` names, with the ticket as its bearer token.
/// `ticket` is the JSON reply of the gateway's `/route/`, whose `signature` field is the whole
/// signed token.
pub fn post_with_ticket(ticket: &Value, path: &str, body: &Value) -> RequestBuilder {
    let url = format!("{}{path}", ticket["url"].as_str().unwrap());
    HTTP.post(url)
        .bearer_auth(ticket["signature"].as_str().unwrap())
        .json(body)
}

/// Sends a request and returns the reply's HTTP status.
pub async fn status_of(request: RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

/// Checks that a request is refused in usher's JSON error format, with this status and with a
/// message that contains `message`.
pub async fn assert_refused(request: RequestBuilder, status: u16, message: &str) {
    let response = request.send().await.unwrap();
    let actual = response.status().as_u16();
    let body: Value = response.json().await.unwrap();
    let error = &body["error"];
    assert!(
        error["code"].is_string() && error["type"].is_string(),
        "{body}"
    );
    assert!(
        actual == status && error["message"].as_str().unwrap().contains(message),
        "{actual} {body}"
    );
}

/// A stream of server-sent events that has been read to its end.
pub struct EndedStream {
    /// The JSON of each `data:` line, without OpenAI's closing `[DONE]`.
    pub events: Vec<Value>,
    /// True if the HTTP body ended properly, and false if the connection was cut.
    pub ended_cleanly: bool,
}

/// Checks that a streamed reply has status 200, and reads it to its end.
pub async fn read_stream(mut response: Response) -> EndedStream {
    assert_eq!(response.status(), 200);
    let mut bytes = Vec::new();
    let ended_cleanly = loop {
        match response.chunk().await {
            Ok(Some(chunk)) => bytes.extend(chunk),
            Ok(None) => break true,
            Err(_) => break false,
        }
    };
    let events = String::from_utf8(bytes)
        .unwrap()
        .lines()
        .filter_map(|line| line.strip_prefix("data: "))
        .filter(|data| *data != "[DONE]")
        .map(|data| serde_json::from_str(data).unwrap())
        .collect();
    EndedStream {
        events,
        ended_cleanly,
    }
}

/// Sends a request and reads its stream in a task of its own. Aborting the task hangs up.
pub fn spawn_stream(request: RequestBuilder) -> JoinHandle<EndedStream> {
    tokio::spawn(async { read_stream(request.send().await.unwrap()).await })
}

/// Joins the text of the tokens in a TGI stream.
pub fn token_text(events: &[Value]) -> String {
    events
        .iter()
        .filter_map(|event| event["token"]["text"].as_str())
        .collect()
}
