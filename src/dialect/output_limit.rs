//! Reads a request's limit on output tokens, without knowing its API.
//!
//! A body may hold the limits of several APIs, and an engine ignores those that it does not know. So
//! a request could show a low limit and run to a high one, or to none. Routing goes by the limit
//! that is [likely](likely_limit) to apply, and budgets by the [highest](output_bound).

use super::{ollama, openai::CHAT_PATH, responses::RESPONSES_PATH, tgi};
use crate::json::Object;

/// The APIs' names for the limit, in order of precedence.
const TOP_LEVEL_LIMITS: [&str; 5] = [
    "max_completion_tokens",
    "max_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "n_predict",
];
/// The limits that TGI, SGLang and Ollama have inside an object, each after that object's name.
const NESTED_LIMITS: [(&str, &str); 3] = [
    ("parameters", "max_new_tokens"),
    ("sampling_params", "max_new_tokens"),
    ("options", "num_predict"),
];

/// Returns the first limit that a body has, in order of precedence.
pub fn likely_limit(body: &Object) -> Option<u32> {
    let nested_limit = |(object, name): &(&str, &str)| body.child(object).ok()??.peek(name);
    TOP_LEVEL_LIMITS
        .iter()
        .find_map(|name| body.peek(name))
        .or_else(|| NESTED_LIMITS.iter().find_map(nested_limit))
}

/// Returns the largest limit in a body, for one sequence. Returns `None` if the body lacks the limit
/// of the route's own API, or has one that an engine may take for no limit, such as 0 or -1.
pub fn output_bound(route: &str, body: &Object) -> Option<u32> {
    let children = NESTED_LIMITS
        .map(|(field, name)| body.child(field).ok()?.map(|child| (field, child, name)));
    let nested = children.iter().flatten();
    let nested = nested.map(|(field, child, name)| (*field, child, *name));
    let top_level = TOP_LEVEL_LIMITS.map(|name| (name, body, name));

    let mut largest = 0;
    let mut has_own_limit = false;
    for (field, object, name) in nested.chain(top_level) {
        if object.raw(name).is_none_or(|value| value == "null") {
            continue;
        }
        largest = largest.max(object.peek(name).filter(|&limit: &u32| limit > 0)?);
        has_own_limit |= is_own_limit(route, field);
    }
    has_own_limit.then_some(largest)
}

/// Tells whether the top-level `field` is where a route's API has its limit.
fn is_own_limit(route: &str, field: &str) -> bool {
    match route {
        CHAT_PATH => matches!(field, "max_tokens" | "max_completion_tokens"),
        RESPONSES_PATH => field == "max_output_tokens",
        ollama::CHAT_PATH | ollama::GENERATE_PATH => field == "options",
        tgi::PLAIN_PATH | tgi::STREAM_PATH => matches!(field, "parameters" | "sampling_params"),
        _ => field == "max_tokens",
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn object(body: &Value) -> Object {
        Object::parse(body.to_string().into()).unwrap()
    }

    #[test]
    fn the_limit_is_found_at_the_top_level_or_in_an_engines_own_object() {
        for body in [
            json!({"max_output_tokens": 9}),
            json!({"sampling_params": {"max_new_tokens": 9}}),
            json!({"options": {"num_predict": 9}}),
            json!({"max_tokens": null, "parameters": {"max_new_tokens": 9}}),
        ] {
            assert_eq!(likely_limit(&object(&body)), Some(9));
        }
        assert_eq!(likely_limit(&object(&json!({"max_tokens": -1}))), None);
    }

    #[test]
    fn a_limit_that_the_engine_may_ignore_bounds_nothing() {
        for (route, body, bound) in [
            (
                CHAT_PATH,
                json!({"max_tokens": null, "max_completion_tokens": 9}),
                Some(9),
            ),
            (
                CHAT_PATH,
                json!({"max_tokens": 100, "max_completion_tokens": 1}),
                Some(100),
            ),
            (CHAT_PATH, json!({"max_tokens": 1, "n_predict": -1}), None),
            (CHAT_PATH, json!({"max_tokens": "100"}), None),
            ("/v1/completions", json!({"max_completion_tokens": 1}), None),
            (
                "/generate",
                json!({"max_tokens": 1, "parameters": {"max_new_tokens": 100}}),
                Some(100),
            ),
            ("/api/chat", json!({"max_tokens": 1, "options": {}}), None),
        ] {
            assert_eq!(output_bound(route, &object(&body)), bound, "{body}");
        }
    }
}
