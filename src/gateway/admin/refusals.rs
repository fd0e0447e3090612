//! The errors that several admin routes share, and their place in the OpenAPI document.
//!
//! Each struct here is a response that a route can name in its `#[utoipa::path]` attribute. The
//! struct's doc comment is the response's description.

#![allow(
    dead_code,
    reason = "the structs only describe responses, and are never built"
)]

use std::collections::BTreeSet;

use serde_json::{Value, json};
use utoipa::{OpenApi, ToResponse};

use crate::protocol::error::{ApiError, Cause, ErrorBody};

/// Every cause for which the admin address refuses a request.
const CAUSES: [Cause; 11] = [
    Cause::InvalidRequest,
    Cause::InvalidKey,
    Cause::ForeignOrigin,
    Cause::NotFound,
    Cause::RouteNotFound,
    Cause::MethodNotAllowed,
    Cause::RequestTimeout,
    Cause::Conflict,
    Cause::TooLarge,
    Cause::NoRoom,
    Cause::StoreDown,
];

/// Turns a failed call to the store (the database) into the refusal that the operator gets.
pub fn store_down(error: anyhow::Error) -> ApiError {
    Cause::StoreDown.because(format!(
        "the state cannot be used just now ({error:#}); mend that, and try again"
    ))
}

/// A value is wrong, or a field or parameter is unknown.
#[derive(ToResponse)]
pub struct Invalid(ErrorBody);

/// The admin token is missing or wrong.
#[derive(ToResponse)]
#[response(headers(("WWW-Authenticate" = String)))]
struct Unauthorized(ErrorBody);

/// The `Host` or the `Origin` is not this address's own.
#[derive(ToResponse)]
struct Foreign(ErrorBody);

/// Nothing has this name.
#[derive(ToResponse)]
pub struct NotFound(ErrorBody);

/// The body did not come within 30 s.
#[derive(ToResponse)]
pub struct TooSlow(ErrorBody);

/// The name is or was taken, the key is revoked or is defined in the config file, another change is
/// under way, or the state has its limit of 100,000 keys.
#[derive(ToResponse)]
pub struct Conflict(ErrorBody);

/// The body is larger than 64 KiB.
#[derive(ToResponse)]
pub struct TooLarge(ErrorBody);

/// The state cannot be read or written at the moment.
#[derive(ToResponse)]
pub struct StoreDown(ErrorBody);

/// The part of the OpenAPI document that defines the responses above.
#[derive(OpenApi)]
#[openapi(components(
    schemas(ErrorBody),
    responses(
        Invalid,
        Unauthorized,
        Foreign,
        NotFound,
        TooSlow,
        Conflict,
        TooLarge,
        StoreDown
    ),
))]
pub struct Refusals;

/// Completes the refusals in a generated OpenAPI document.
pub fn add_to_document(document: &mut Value) {
    // The guard runs before every handler, so every operation can get its two refusals.
    for path in values_of(&mut document["paths"]) {
        for operation in values_of(path) {
            let responses = &mut operation["responses"];
            responses["401"] = json!({"$ref": "#/components/responses/Unauthorized"});
            responses["403"] = json!({"$ref": "#/components/responses/Foreign"});
        }
    }

    // utoipa has no way to say that a header is always sent.
    let components = &mut document["components"];
    let headers = &mut components["responses"]["Unauthorized"]["headers"];
    headers["WWW-Authenticate"]["required"] = json!(true);

    // The public address shares `ErrorBody`, but has other codes, so the type cannot list them.
    let error_types = CAUSES.map(|cause| cause.because("").body().error.error_type);
    let fields = &mut components["schemas"]["ErrorDetail"]["properties"];
    fields["code"]["enum"] = json!(CAUSES.map(Cause::code));
    fields["type"]["enum"] = json!(BTreeSet::from(error_types));
}

fn values_of(object: &mut Value) -> impl Iterator<Item = &mut Value> {
    let fields = object.as_object_mut().into_iter().flatten();
    fields.map(|(_, value)| value)
}
