//! Finds the most output that a request can make, whichever of its limits the engine obeys.
//!
//! A body may hold the limits of several APIs, and an engine ignores those that it does not know. So
//! a request could show a low limit and run to a high one, or to none.

use super::{
    ollama,
    openai::CHAT_PATH,
    output_limit::{NESTED_LIMITS, TOP_LEVEL_LIMITS},
    responses::RESPONSES_PATH,
    tgi,
};
use crate::json::Object;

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
    use serde_json::json;

    use super::*;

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
            let object = Object::parse(body.to_string().into()).unwrap();
            assert_eq!(output_bound(route, &object), bound, "{body}");
        }
    }
}
