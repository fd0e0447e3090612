//! Reads a request's limit on output tokens, without knowing its API.
//!
//! A body may hold the limits of several APIs. Routing goes by the one that is likely to apply. Budgets
//! need the highest, which `output_bound.rs` finds.

use crate::json::Object;

/// The APIs' names for the limit, in order of precedence.
pub(super) const TOP_LEVEL_LIMITS: [&str; 5] = [
    "max_completion_tokens",
    "max_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "n_predict",
];
/// The limits that TGI, SGLang and Ollama have inside an object, each after that object's name.
pub(super) const NESTED_LIMITS: [(&str, &str); 3] = [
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
}
