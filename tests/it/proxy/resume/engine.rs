//! A mock of vLLM that can continue an answer, and breaks its streams where a test says.
//!
//! Its tokens are characters, and an event has up to three of them. It always writes [`ANSWER`],
//! from wherever its rendered prompt leaves off.

use std::{collections::VecDeque, sync::Arc};

use axum::{body::Body, response::IntoResponse};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use crate::support::*;

pub const ANSWER: &str = "Señor,\nthe 日本語 list:\n\n1. one \n2. two 🙂 and that is all.";
pub const TOKENS_PER_EVENT: usize = 3;
/// The end of a prompt after which the answer starts.
pub const ANSWER_CUE: &str = "<assistant>";

/// What a chat template does with a last message that is to be continued.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Template {
    Continues,
    Trims,
    /// The template trims, and a continued answer leaves [`ANSWER`], as a sampled one may.
    TrimsAndDiverges,
    StartsAnotherTurn,
    /// The engine fails if it is given the start of [`ANSWER`].
    FailsOnAnswer,
}

/// How a stream fails.
#[derive(Clone, Debug)]
pub enum Break {
    /// The connection is cut in the middle of an event.
    Cut,
    ErrorEvent,
    Hang,
    /// The engine sends this delta, and then the connection is cut.
    CutAfter(Value),
}

/// The breaks of the next streams, each with the number of events before it. All the engines of a
/// pool share the list, so that a test need not know which worker comes first.
#[derive(Clone, Default)]
pub struct Breaks(Arc<Mutex<VecDeque<(usize, Break)>>>);

impl Breaks {
    pub fn add(&self, after_events: usize, kind: Break) {
        self.0.lock().push_back((after_events, kind));
    }
}

pub async fn start_engine(model: &str, template: Template, breaks: &Breaks) -> MockEngine {
    let mut pages = vllm_pages();
    pages[2].1["data"][0]["id"] = model.into();
    let breaks = breaks.clone();
    MockEngine::scripted(pages, move |request| {
        let body = request.json();
        let prompt = render(&body, template);
        if template == Template::FailsOnAnswer && prompt.contains("Señ") {
            return std::future::ready(http::StatusCode::INTERNAL_SERVER_ERROR.into_response());
        }
        let events = write_events(&body, &prompt, template);
        // usher's own test requests ask for one token.
        let planned = (body["max_tokens"] != 1).then(|| breaks.0.lock().pop_front());
        std::future::ready(respond(events, planned.flatten()))
    })
    .await
}

/// Returns the prompt as the model sees it.
pub fn render(body: &Value, template: Template) -> String {
    let Some(messages) = body["messages"].as_array() else {
        return body["prompt"].as_str().unwrap().into();
    };
    let mut prompt = String::new();
    for message in messages {
        let content = message["content"].as_str().unwrap();
        let content = match template {
            Template::Trims | Template::TrimsAndDiverges => content.trim(),
            _ => content,
        };
        prompt += &format!("<{}>{content}<end>", message["role"].as_str().unwrap());
    }
    if body["continue_final_message"] == true && template != Template::StartsAnotherTurn {
        assert_eq!(body["add_generation_prompt"], false);
        prompt.strip_suffix("<end>").unwrap().into()
    } else {
        prompt + ANSWER_CUE
    }
}

fn write_events(body: &Value, prompt: &str, template: Template) -> Vec<String> {
    let written = prompt.rsplit(ANSWER_CUE).next().unwrap();
    let mut rest: Vec<char> = ANSWER.chars().skip(written.chars().count()).collect();
    if template == Template::TrimsAndDiverges && !written.is_empty() {
        rest.insert(0, '?');
    }
    let is_chat = body["messages"].is_array();
    let default_limit = if is_chat { 1000 } else { 16 };
    let limit = body["max_tokens"].as_u64().unwrap_or(default_limit) as usize;
    assert!(limit > 0);
    let output = &rest[..rest.len().min(limit)];

    let id = rand::random::<u32>();
    let event = |choices: Value| json!({"id": id.to_string(), "created": id, "choices": choices});
    let choice = |text: String, finish: Value| match is_chat {
        true => json!([{"delta": {"content": text}, "finish_reason": finish}]),
        false => json!([{"text": text, "finish_reason": finish}]),
    };
    let mut events = Vec::new();
    if is_chat {
        events.push(event(
            json!([{"delta": {"role": "assistant", "content": ""}}]),
        ));
    }
    for tokens in output.chunks(TOKENS_PER_EVENT) {
        events.push(event(choice(tokens.iter().collect(), Value::Null)));
    }
    // The token that ends the text counts as output.
    let (finish, output_tokens) = match output.len() == limit {
        true => ("length", output.len()),
        false => ("stop", output.len() + 1),
    };
    events.push(event(choice(String::new(), finish.into())));
    if body["stream_options"]["include_usage"] == true {
        let prompt_tokens = prompt.chars().count();
        let mut usage_event = event(json!([]));
        usage_event["usage"] = json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": prompt_tokens},
        });
        events.push(usage_event);
    }
    let data = events.iter().map(Value::to_string).chain(["[DONE]".into()]);
    data.map(|data| format!("data: {data}\n\n")).collect()
}

fn respond(mut events: Vec<String>, planned: Option<(usize, Break)>) -> axum::response::Response {
    let cut = || stream::iter([Ok("data: {\"choi".into()), Err("cut")]).boxed();
    let mut ending = stream::empty().boxed();
    if let Some((after_events, kind)) = planned {
        events.truncate(after_events);
        match kind {
            Break::Cut => ending = cut(),
            Break::Hang => ending = stream::pending().boxed(),
            Break::ErrorEvent => {
                let error = json!({"error": {"message": "the core died", "code": 500}});
                events.push(format!("data: {error}\n\ndata: [DONE]\n\n"));
            }
            Break::CutAfter(delta) => {
                events.push(format!(
                    "data: {}\n\n",
                    json!({"choices": [{"delta": delta}]})
                ));
                ending = cut();
            }
        }
    }
    let pieces = stream::iter(events)
        .map(Ok)
        .chain(ending)
        .then(async |piece| {
            // Yielding lets the server flush the previous piece.
            tokio::task::yield_now().await;
            piece
        });
    let headers = [("content-type", "text/event-stream")];
    (headers, Body::from_stream(pieces)).into_response()
}
