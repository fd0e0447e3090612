//! The routes that list, create, change and revoke API keys.
//!
//! A change is in the store (the database) before it is acknowledged. While the store can be read,
//! this gateway follows it at once, and other gateways within a second.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
};
use http::StatusCode;
use jiff::Timestamp;

use super::{
    key_schemas::{CreatedKey, KeyChanges, NewKey},
    key_settings::{JsonObject, apply_changes},
    refusals::{Conflict, Invalid, NotFound, StoreDown, TooLarge, TooSlow, store_down},
};
use crate::{
    config::values,
    gateway::{Gateway, keys::KeyRecord},
    http::request::{PathParam, read_body},
    protocol::{
        error::{ApiError, Cause},
        keys::{KEYS_PATH, KeySettings, KeyStatus},
        schema::KeyName,
        secret::Secret,
    },
    store::StoredKey,
    text::excerpt,
};

/// The route of one key. Its parameter is a wildcard, because a key's name may hold slashes.
pub(super) const KEY_PATH: &str = "/api/keys/{*name}";

/// The most keys, including revoked keys. Every gateway reads all keys after each change.
const MAX_KEYS: usize = 100_000;

/// The largest body of a request, which is far more than a key's settings need.
pub(super) const MAX_BODY_BYTES: usize = 64 * 1024;

/// Lists the API keys.
#[utoipa::path(
    get,
    path = KEYS_PATH,
    operation_id = "listKeys",
    tag = "keys",
    responses(
        (status = 200, body = Vec<KeyStatus>,
            description = "The keys of the config file and of the state, including revoked keys."),
    ),
)]
pub async fn list(State(gateway): State<Arc<Gateway>>) -> Json<Vec<KeyStatus>> {
    Json(gateway.api_keys.statuses())
}

/// Describes an API key.
#[utoipa::path(
    get,
    path = KEY_PATH,
    operation_id = "getKey",
    tag = "keys",
    params(("name" = KeyName, Path)),
    responses(
        (status = 200, description = "The key.", body = KeyStatus),
        (status = 400, response = Invalid),
        (status = 404, response = NotFound),
    ),
)]
pub async fn show(
    State(gateway): State<Arc<Gateway>>,
    PathParam(name): PathParam,
) -> Result<Json<KeyStatus>, ApiError> {
    let status = gateway.api_keys.status(&name);
    status.map(Json).ok_or_else(no_such_key)
}

/// Creates an API key.
#[utoipa::path(
    post,
    path = KEYS_PATH,
    operation_id = "createKey",
    tag = "keys",
    request_body(content = inline(NewKey), example = json!({
        "name": "app", "endpoints": ["llama"], "requests_per_minute": 600,
        "expires_at": "2030-01-31"
    })),
    responses(
        (status = 201, body = inline(CreatedKey),
            description = "The key, with its `secret`, which is not shown again."),
        (status = 400, response = Invalid),
        (status = 408, response = TooSlow),
        (status = 409, response = Conflict),
        (status = 413, response = TooLarge),
        (status = 503, response = StoreDown),
    ),
)]
pub async fn create(
    State(gateway): State<Arc<Gateway>>,
    request: Request,
) -> Result<(StatusCode, Json<KeyStatus>), ApiError> {
    let mut fields = read_fields(request).await?;
    let name = take_name(&mut fields)?;
    if gateway.api_keys.count() >= MAX_KEYS {
        return Err(Cause::Conflict.because(format!("the state has its limit of {MAX_KEYS} keys")));
    }
    let settings = changed_settings(&gateway, &KeySettings::default(), fields)?;
    let secret = new_secret();
    let key = StoredKey {
        name,
        digest: secret.digest(),
        settings,
        created_at: now_in_whole_seconds(),
        revoked_at: None,
        previous_secret: None,
    };

    let name_taken = || {
        let name = &key.name;
        Cause::Conflict.because(format!(
            "there is or was a key `{name}`; choose another name"
        ))
    };
    if gateway.api_keys.is_in_config(&key.name) {
        return Err(name_taken());
    }
    let was_added = gateway.store.add_key(&key).await.map_err(store_down)?;
    if !was_added {
        return Err(name_taken());
    }

    let mut status = finish_change(&gateway, key, "created").await;
    status.secret = Some(secret);
    Ok((StatusCode::CREATED, Json(status)))
}

/// Changes what an API key may do.
///
/// A field that is left out stays as it is, and `null` lifts a restriction.
#[utoipa::path(
    patch,
    path = KEY_PATH,
    operation_id = "updateKey",
    tag = "keys",
    params(("name" = KeyName, Path)),
    request_body(
        content = inline(KeyChanges),
        example = json!({"max_concurrent": 32, "expires_at": null}),
    ),
    responses(
        (status = 200, description = "The key after the change.", body = KeyStatus),
        (status = 400, response = Invalid),
        (status = 404, response = NotFound),
        (status = 408, response = TooSlow),
        (status = 409, response = Conflict),
        (status = 413, response = TooLarge),
        (status = 503, response = StoreDown),
    ),
)]
pub async fn update(
    State(gateway): State<Arc<Gateway>>,
    PathParam(name): PathParam,
    request: Request,
) -> Result<Json<KeyStatus>, ApiError> {
    let fields = read_fields(request).await?;
    let mut key = find_stored_key(&gateway, &name).await?;
    let settings = changed_settings(&gateway, &key.settings, fields)?;
    ensure_not_revoked(&key)?;
    let was_set = gateway.store.set_key_settings(&key, &settings).await;
    if !was_set.map_err(store_down)? {
        let message = format!("the key `{name}` was being changed by someone else; try again");
        return Err(Cause::Conflict.because(message));
    }
    key.settings = settings;
    Ok(Json(finish_change(&gateway, key, "changed").await))
}

/// Revokes an API key for good.
///
/// The key's name and its usage stay. Revoking it again changes nothing.
#[utoipa::path(
    delete,
    path = KEY_PATH,
    operation_id = "revokeKey",
    tag = "keys",
    params(("name" = KeyName, Path)),
    responses(
        (status = 200, description = "The revoked key.", body = KeyStatus),
        (status = 400, response = Invalid),
        (status = 404, response = NotFound),
        (status = 409, response = Conflict),
        (status = 503, response = StoreDown),
    ),
)]
pub async fn revoke(
    State(gateway): State<Arc<Gateway>>,
    PathParam(name): PathParam,
) -> Result<Json<KeyStatus>, ApiError> {
    let mut key = find_stored_key(&gateway, &name).await?;
    let now = now_in_whole_seconds();
    let revoked = gateway.store.revoke_key(&name, now).await;
    revoked.map_err(store_down)?;
    key.revoked_at.get_or_insert(now);
    Ok(Json(finish_change(&gateway, key, "revoked").await))
}

pub(super) fn new_secret() -> Secret {
    Secret::from_random("usher-", rand::random())
}

pub(super) fn ensure_not_revoked(key: &StoredKey) -> Result<(), ApiError> {
    if key.revoked_at.is_none() {
        return Ok(());
    }
    let name = &key.name;
    let message = format!("the key `{name}` has been revoked for good; create another");
    Err(Cause::Conflict.because(message))
}

/// Reads a request's body as a JSON object.
async fn read_fields(request: Request) -> Result<JsonObject, ApiError> {
    parse_fields(&read_body(request.into_body(), MAX_BODY_BYTES).await?)
}

pub(super) fn parse_fields(body: &[u8]) -> Result<JsonObject, ApiError> {
    serde_json::from_slice(body).map_err(|error| {
        Cause::InvalidRequest.because(format!(
            "the body must be a JSON object: {}",
            excerpt(&error.to_string(), 200)
        ))
    })
}

/// Removes the new key's name from `fields`, and checks that name.
fn take_name(fields: &mut JsonObject) -> Result<Arc<str>, ApiError> {
    let name = fields.remove("name").unwrap_or_default();
    let name = values::key_name(name.as_str().unwrap_or_default())
        .map_err(|why| Cause::InvalidRequest.because(format!("name: {why}")))?;
    // Leading punctuation has a meaning in a URL, on a command line and in a spreadsheet.
    if !name.starts_with(|first: char| first.is_ascii_alphanumeric()) {
        return Err(Cause::InvalidRequest.because("name: must start with a letter or a digit"));
    }
    Ok(name)
}

/// Reads a key from the store. A key from the config file is refused, since it can be changed only
/// there.
pub(super) async fn find_stored_key(gateway: &Gateway, name: &str) -> Result<StoredKey, ApiError> {
    if values::key_name(name).is_err() {
        return Err(no_such_key());
    }
    if gateway.api_keys.is_in_config(name) {
        return Err(Cause::Conflict.because(format!(
            "the key `{name}` is in the config file; change it there, and send SIGHUP"
        )));
    }
    let key = gateway.store.key(name).await.map_err(store_down)?;
    key.ok_or_else(no_such_key)
}

/// Returns `settings` with a request's changes, which may name only the config's endpoints and
/// teams.
fn changed_settings(
    gateway: &Gateway,
    settings: &KeySettings,
    changes: JsonObject,
) -> Result<KeySettings, ApiError> {
    let snapshot = gateway.endpoints.snapshot();
    apply_changes(settings, changes, &snapshot.config)
        .map_err(|why| Cause::InvalidRequest.because(why))
}

/// Logs a change that has been stored, puts it into effect at this gateway, and describes the key.
pub(super) async fn finish_change(gateway: &Gateway, key: StoredKey, verb: &str) -> KeyStatus {
    tracing::info!(key = &*key.name, "a key was {verb}");
    let loaded = gateway.key_loader.load_if_changed(&gateway.store).await;
    gateway.store_errors.record("read the keys", loaded);
    KeyRecord::from(key).status()
}

/// Returns the time as the store keeps it, so that an answer shows what will be read back later.
fn now_in_whole_seconds() -> Timestamp {
    Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default()
}

/// The message does not quote the name, because people sometimes give a key's secret in its place.
fn no_such_key() -> ApiError {
    Cause::NotFound.because("there is no key of this name; `usher keys list` gives the names")
}
