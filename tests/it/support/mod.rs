mod mock;
mod pool;
mod process;
mod valve;

use std::{sync::LazyLock, time::Duration};

use reqwest::{Client, RequestBuilder, Response};
pub use serde_json::{Value, json};

pub use self::{mock::*, pool::*, process::*, valve::*};

/// Only a test that is about to fail waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// No connection is kept, since each test has a runtime of its own and servers restart.
pub static HTTP: LazyLock<Client> = LazyLock::new(|| {
    Client::builder()
        .no_proxy()
        .pool_max_idle_per_host(0)
        .timeout(PATIENCE)
        .build()
        .unwrap()
});

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let waiting = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(15)).await;
        }
    };
    tokio::time::timeout(PATIENCE, waiting)
        .await
        .unwrap_or_else(|_| panic!("waited in vain until {what}"));
}

pub async fn get_json(url: String) -> Value {
    HTTP.get(url).send().await.unwrap().json().await.unwrap()
}

pub fn tgi(max_new_tokens: u32) -> Value {
    json!({"inputs": "one two three", "parameters": {"max_new_tokens": max_new_tokens, "details": true}})
}

/// A request to the ticket's worker, with the ticket as its bearer.
pub fn spend(ticket: &Value, path: &str, body: &Value) -> RequestBuilder {
    let url = format!("{}{path}", ticket["url"].as_str().unwrap());
    HTTP.post(url)
        .bearer_auth(ticket["signature"].as_str().unwrap())
        .json(body)
}

pub async fn status_of(request: RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

/// Checks that a request is refused in usher's shape, with this status and a message that holds `words`.
pub async fn assert_refused(request: RequestBuilder, status: u16, words: &str) {
    let response = request.send().await.unwrap();
    let (actual, body) = (
        response.status().as_u16(),
        response.json::<Value>().await.unwrap(),
    );
    let error = &body["error"];
    assert!(
        error["code"].is_string() && error["type"].is_string(),
        "{body}"
    );
    assert!(
        actual == status && error["message"].as_str().unwrap().contains(words),
        "{actual} {body}"
    );
}

/// The events of a stream, and whether its body ended cleanly.
pub async fn events(mut response: Response) -> (Vec<Value>, bool) {
    assert_eq!(response.status(), 200);
    let mut bytes = Vec::new();
    let clean = loop {
        match response.chunk().await {
            Ok(Some(chunk)) => bytes.extend(chunk),
            end => break end.is_ok(),
        }
    };
    let text = String::from_utf8(bytes).unwrap();
    let data = text
        .lines()
        .filter_map(|line| line.strip_prefix("data: "))
        .filter(|data| *data != "[DONE]");
    (
        data.map(|data| serde_json::from_str(data).unwrap())
            .collect(),
        clean,
    )
}

pub fn token_text(events: &[Value]) -> String {
    events
        .iter()
        .filter_map(|event| event["token"]["text"].as_str())
        .collect()
}

/// Runs a request to its end in the background. Aborting the task hangs up.
pub fn in_background(request: RequestBuilder) -> tokio::task::JoinHandle<(Vec<Value>, bool)> {
    tokio::spawn(async { events(request.send().await.unwrap()).await })
}
