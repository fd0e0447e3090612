//! The request fields that no client may set, because an engine trusts them as its own router's.

use super::responses::RESPONSES_PATH;
use crate::{
    json::Object,
    protocol::{
        backend::Backend,
        error::{ApiError, Cause},
    },
    request::form::Form,
};

/// The fields by which vLLM, SGLang and TensorRT-LLM are told to fetch a prompt's cache from
/// another engine. They name a host, which the engine then calls.
const PEER_FIELDS: [&str; 6] = [
    "kv_transfer_params",
    "ec_transfer_params",
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    "disaggregated_params",
];
/// vLLM also reads those fields inside these objects.
const NESTING_FIELDS: [&str; 2] = ["vllm_xargs", "extra_args"];
/// SGLang's own ids are 32 random hex digits, so none starts with a given text of this length.
const MIN_RID_BYTES: usize = 16;

/// Refuses a body that has a reserved field.
pub fn check(route: &str, body: &Object) -> Result<(), ApiError> {
    let nested: Vec<Object> = NESTING_FIELDS
        .iter()
        .filter_map(|name| body.child(name).ok()?)
        .collect();
    let is_present = |name: &&str| body.has(name) || nested.iter().any(|child| child.has(name));
    if let Some(name) = PEER_FIELDS.into_iter().find(is_present) {
        return Err(Cause::InvalidRequest.because(format!(
            "`{name}` would make the engine call another host, which clients may not ask for; \
             leave it out"
        )));
    }
    // When a client leaves, SGLang aborts every request whose id starts with that client's `rid`.
    if body.has("rid")
        && body
            .peek::<String>("rid")
            .is_none_or(|rid| rid.len() < MIN_RID_BYTES)
    {
        return Err(Cause::InvalidRequest.because(format!(
            "`rid` must be a string of at least {MIN_RID_BYTES} characters, or other requests' ids \
             could start with it; lengthen it, or leave it out"
        )));
    }
    // vLLM and SGLang store the response under this id, even in place of another key's.
    if route == RESPONSES_PATH && body.has("request_id") {
        return Err(Cause::InvalidRequest.because(
            "`request_id` would choose the response's id, which clients may not do; \
             send an X-Request-Id header instead",
        ));
    }
    Ok(())
}

/// Tells whether a hosted API could choose a dearer model or tier by a field of this name than the one
/// whose price is known. Servers in Go take a name in any letter case, so `Model` would replace `model`.
fn is_price_option(name: &str) -> bool {
    let names = ["model", "models", "provider", "service_tier"];
    name != "model" && names.contains(&name.to_uppercase().to_lowercase().as_str())
}

/// Removes the price options from a body for a hosted API.
pub(super) fn drop_price_options(body: &mut Object) {
    let names = body.names().filter(|name| is_price_option(name));
    for name in names.map(String::from).collect::<Vec<_>>() {
        body.remove(&name);
    }
}

/// Refuses a form for a hosted API that has a price option, since a form's parts are passed as they are.
pub(super) fn refuse_price_options(form: &Form) -> Result<(), ApiError> {
    match form.names().find(|name| is_price_option(name)) {
        Some(name) => Err(Cause::InvalidRequest.because(format!(
            "`{name}` could change what the fallback charges; leave it out"
        ))),
        None => Ok(()),
    }
}

/// Removes a `priority`, by which a request would pass those of other keys in the engine's queue, or
/// make the engine pause them. The request then runs like any other.
///
/// A priority of 0 or more stays for vLLM, where it can only put the request further back. In
/// SGLang a flag decides which way the numbers count, and any may rank above a request without one.
pub(super) fn drop_priority(backend: Backend, body: &mut Object) {
    let only_yields = backend == Backend::Vllm && body.peek::<u32>("priority").is_some();
    if !only_yields {
        body.remove("priority");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_priority_stays_only_where_it_cannot_put_a_request_first() {
        for (backend, body, expected) in [
            (Backend::Vllm, r#"{"priority":5}"#, r#"{"priority":5}"#),
            (Backend::Vllm, r#"{"priority":-1,"n":1}"#, r#"{"n":1}"#),
            (Backend::Vllm, r#"{"priority":1,"priority":"-1"}"#, "{}"),
            (Backend::Sglang, r#"{"priority":5}"#, "{}"),
            (Backend::OpenAi, r#"{"priority":0}"#, "{}"),
        ] {
            let mut object = Object::parse(body.into()).unwrap();
            drop_priority(backend, &mut object);
            assert_eq!(object.into_bytes(), expected);
        }
    }

    #[test]
    fn a_price_option_is_dropped_in_any_letter_case() {
        let body = r#"{"model":"a","Model":"b","Service_Tier":"c","ſervice_tier":"d","n":1}"#;
        let mut object = Object::parse(body.into()).unwrap();
        drop_price_options(&mut object);
        assert_eq!(object.into_bytes(), r#"{"model":"a","n":1}"#);
    }

    #[test]
    fn a_reserved_field_is_refused_wherever_the_engine_would_read_it() {
        for (route, body, is_allowed) in [
            ("/v1/messages", r#"{"kv_transfer_params": {}}"#, false),
            ("/generate", r#"{"bootstrap\u005fhost": "h"}"#, false),
            (
                "/v1/completions",
                r#"{"vllm_xargs": {"kv_transfer_params": 1}}"#,
                false,
            ),
            ("/generate", r#"{"rid": "a"}"#, false),
            ("/generate", r#"{"rid": "0123456789abcdef"}"#, true),
            ("/v1/responses", r#"{"request_id": "resp_1"}"#, false),
            ("/v1/completions", r#"{"request_id": "mine"}"#, true),
            ("/v1/completions", r#"{"kv_transfer_params": null}"#, true),
            ("/v1/completions", r#"{"prompt": "bootstrap_host"}"#, true),
        ] {
            let object = Object::parse(body.into()).unwrap();
            assert_eq!(check(route, &object).is_ok(), is_allowed, "{body}");
        }
    }
}
