//! The route that gives an API key a new secret under the same name.
//!
//! Limits, usage and budgets all go by the key's name, so a rotation leaves them as they are.

use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    extract::{Request, State},
};
use jiff::Timestamp;
use serde_json::Value;

use super::{
    key_schemas::{CreatedKey, RotationOptions},
    keys::{
        KEY_PATH, MAX_BODY_BYTES, ensure_not_revoked, find_stored_key, finish_change, new_secret,
        parse_fields,
    },
    refusals::{Conflict, Invalid, NotFound, StoreDown, TooLarge, TooSlow, store_down},
};
use crate::{
    config::values,
    gateway::Gateway,
    http::request::{PathParam, read_body},
    protocol::{
        error::{ApiError, Cause},
        keys::{KEYS_PATH, KeyStatus, ROTATE_SUFFIX},
        schema::KeyName,
    },
    store::PreviousSecret,
    text::excerpt,
};

/// Long enough to deploy the new secret, and short enough that a leaked one is soon useless.
const DEFAULT_GRACE: Duration = Duration::from_secs(3600);

/// Gives an API key a new secret.
///
/// The key keeps its name, limits, budgets and usage. Its old secret works until the grace period
/// ends. A secret from before an earlier rotation stops working at once.
// A name may hold slashes, and no route can go on after a wildcard. So this handler gets every
// POST below the keys, and `correct_path_in_document` documents it under its real path.
#[utoipa::path(
    post,
    path = KEY_PATH,
    operation_id = "rotateKey",
    tag = "keys",
    params(("name" = KeyName, Path)),
    request_body(content = inline(Option<RotationOptions>), example = json!({"grace": "15m"})),
    responses(
        (status = 200, body = inline(CreatedKey),
            description = "The key, with its new `secret`, which is not shown again."),
        (status = 400, response = Invalid),
        (status = 404, response = NotFound),
        (status = 408, response = TooSlow),
        (status = 409, response = Conflict),
        (status = 413, response = TooLarge),
        (status = 503, response = StoreDown),
    ),
)]
pub async fn rotate(
    State(gateway): State<Arc<Gateway>>,
    PathParam(path): PathParam,
    request: Request,
) -> Result<Json<KeyStatus>, ApiError> {
    // An escaped slash is part of a name, so the path has to have the suffix as it was sent, too.
    let is_rotation = request.uri().path().ends_with(ROTATE_SUFFIX);
    let Some(name) = path.strip_suffix(ROTATE_SUFFIX).filter(|_| is_rotation) else {
        return Err(Cause::MethodNotAllowed.because(format!(
            "a key does not take POST; use PATCH to change it, or POST {KEYS_PATH}/NAME{ROTATE_SUFFIX}"
        )));
    };
    let grace = parse_grace(&read_body(request.into_body(), MAX_BODY_BYTES).await?)?;
    let mut key = find_stored_key(&gateway, name).await?;
    ensure_not_revoked(&key)?;

    let secret = new_secret();
    let previous = PreviousSecret {
        digest: key.digest,
        expires_at: end_of_grace(Timestamp::now(), grace),
    };
    let was_rotated = gateway
        .store
        .rotate_key(name, previous, secret.digest())
        .await;
    if !was_rotated.map_err(store_down)? {
        return Err(Cause::Conflict.because(format!(
            "someone else has just rotated or revoked the key `{name}`, so this call changed nothing"
        )));
    }
    key.digest = secret.digest();
    key.previous_secret = Some(previous);
    let mut status = finish_change(&gateway, key, "rotated").await;
    status.secret = Some(secret);
    Ok(Json(status))
}

/// Moves [`rotate`] from the path under which it is routed to the path that callers use.
pub fn correct_path_in_document(document: &mut Value) {
    let routed_path = format!("{KEYS_PATH}/{{name}}");
    let paths = &mut document["paths"];
    if let Some(operations) = paths[&routed_path].as_object_mut()
        && let Some(operation) = operations.shift_remove("post")
    {
        paths[routed_path + ROTATE_SUFFIX]["post"] = operation;
    }
}

/// Reads the grace period from a request's body, which may be empty or `null`.
fn parse_grace(body: &[u8]) -> Result<Duration, ApiError> {
    if matches!(body.trim_ascii(), b"" | b"null") {
        return Ok(DEFAULT_GRACE);
    }
    let mut fields = parse_fields(body)?;
    let grace = fields.remove("grace");
    if let Some(name) = fields.keys().next() {
        let name = excerpt(name, 60);
        let message = format!("unknown field `{name}`; the only field is `grace`");
        return Err(Cause::InvalidRequest.because(message));
    }
    let text = match grace {
        None | Some(Value::Null) => return Ok(DEFAULT_GRACE),
        Some(Value::String(text)) => text,
        Some(other) => other.to_string(),
    };
    values::grace_period(&text)
        .map_err(|why| Cause::InvalidRequest.because(format!("grace: {why}")))
}

/// Returns when the old secret stops working, in the whole seconds that the store keeps. Rounding
/// never shortens a grace period, and never makes one out of none.
fn end_of_grace(now: Timestamp, grace: Duration) -> Timestamp {
    let mut second = now.as_second();
    if !grace.is_zero() {
        second += 1 + grace.as_secs_f64().ceil() as i64;
    }
    Timestamp::from_second(second).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_grace_is_optional_and_nothing_else_is_accepted() {
        for (body, seconds) in [
            ("", 3600),
            ("{}", 3600),
            (r#"{"grace": null}"#, 3600),
            (r#"{"grace": 0}"#, 0),
            (r#"{"grace": "2m"}"#, 120),
        ] {
            assert_eq!(parse_grace(body.as_bytes()).unwrap().as_secs(), seconds);
        }
        for body in ["1h", "[]", r#"{"grace": -1}"#, r#"{"grase": 0}"#] {
            assert!(parse_grace(body.as_bytes()).is_err(), "{body}");
        }
    }

    #[test]
    fn a_grace_period_is_never_cut_short_and_none_ends_at_once() {
        let now = Timestamp::from_millisecond(100_900).unwrap();
        let end = |millis| end_of_grace(now, Duration::from_millis(millis)).as_second();
        assert_eq!([end(0), end(500), end(60_000)], [100, 102, 161]);
    }
}
