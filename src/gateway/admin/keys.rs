//! Makes, changes and revokes keys. A change is in the state before it is acknowledged.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
};
use http::StatusCode;
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::store_down;
use crate::{
    config::values,
    gateway::{Gateway, keys::KeyRecord},
    http::request::{Named, read_body},
    protocol::{
        error::{ApiError, Cause},
        keys::{KeySettings, KeyStatus, Rotation},
        secret::Secret,
    },
    store::StoredKey,
    text::{excerpt, suggest},
};

/// Revoked ones included. Every gateway reads them all after each change.
const MAX_KEYS: usize = 100_000;
const MAX_BODY: usize = 64 << 10;

type Fields = Map<String, Value>;

pub async fn list(State(gateway): State<Arc<Gateway>>) -> Json<Vec<KeyStatus>> {
    Json(gateway.api_keys.statuses())
}

pub async fn show(
    State(gateway): State<Arc<Gateway>>,
    Named(name): Named,
) -> Result<Json<KeyStatus>, ApiError> {
    gateway
        .api_keys
        .status(&name)
        .map(Json)
        .ok_or_else(no_such_key)
}

pub async fn create(
    State(gateway): State<Arc<Gateway>>,
    request: Request,
) -> Result<(StatusCode, Json<KeyStatus>), ApiError> {
    let mut fields = fields_of(request).await?;
    let name = fields.remove("name").unwrap_or_default();
    let name = values::key_name(name.as_str().unwrap_or_default())
        .map_err(|why| invalid(format!("name: {why}")))?;
    // It has to stand in a URL, on a command line and in a spreadsheet.
    if !name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        return Err(invalid("name: must start with a letter or a digit".into()));
    } else if gateway.api_keys.count() >= MAX_KEYS {
        return Err(Cause::Conflict.because(format!("the state has its limit of {MAX_KEYS} keys")));
    }
    let (terms, secret) = (
        gateway.amend(&KeySettings::default(), fields)?,
        Secret::from_random("usher-", rand::random()),
    );
    let created_at = this_second();
    let key = StoredKey {
        name,
        digest: secret.digest(),
        settings: terms,
        created_at,
        revoked_at: None,
    };
    if gateway.api_keys.is_in_config(&key.name)
        || !gateway.store.add_key(&key).await.map_err(store_down)?
    {
        return Err(Cause::Conflict.because(format!(
            "there is or was a key `{}`; choose another name",
            key.name
        )));
    }
    let status = gateway.acknowledge(key, "created").await;
    Ok((
        StatusCode::CREATED,
        Json(KeyStatus {
            secret: Some(secret),
            ..status
        }),
    ))
}

pub async fn update(
    State(gateway): State<Arc<Gateway>>,
    Named(name): Named,
    request: Request,
) -> Result<Json<KeyStatus>, ApiError> {
    let (fields, key) = (fields_of(request).await?, gateway.stored_key(&name).await?);
    let terms = gateway.amend(&key.settings, fields)?;
    if key.revoked_at.is_some() {
        return Err(Cause::Conflict.because(format!(
            "the key `{name}` has been revoked for good; create another"
        )));
    } else if !gateway
        .store
        .set_key_settings(&key, &terms)
        .await
        .map_err(store_down)?
    {
        return Err(Cause::Conflict.because(format!(
            "the key `{name}` was being changed by someone else; try again"
        )));
    }
    Ok(Json(
        gateway
            .acknowledge(
                StoredKey {
                    settings: terms,
                    ..key
                },
                "changed",
            )
            .await,
    ))
}

pub async fn revoke(
    State(gateway): State<Arc<Gateway>>,
    Named(name): Named,
) -> Result<Json<KeyStatus>, ApiError> {
    let (key, now) = (gateway.stored_key(&name).await?, this_second());
    gateway
        .store
        .revoke_key(&name, now)
        .await
        .map_err(store_down)?;
    Ok(Json(
        gateway
            .acknowledge(
                StoredKey {
                    revoked_at: key.revoked_at.or(Some(now)),
                    ..key
                },
                "revoked",
            )
            .await,
    ))
}

pub async fn rotate(
    State(gateway): State<Arc<Gateway>>,
) -> Result<(StatusCode, Json<Rotation>), ApiError> {
    let under_way = || {
        Cause::Conflict
            .because("the last new signing key has not begun to sign; try again in a few seconds")
    };
    let rotation = gateway
        .signing_keys
        .rotate(&gateway.store, &gateway.endpoints.snapshot().config)
        .await
        .map_err(store_down)?
        .ok_or_else(under_way)?;
    tracing::info!(
        kid = rotation.kid,
        "a new signing key signs from {}",
        rotation.signs_from
    );
    Ok((StatusCode::CREATED, Json(rotation)))
}

impl Gateway {
    async fn stored_key(&self, name: &str) -> Result<StoredKey, ApiError> {
        values::key_name(name).map_err(|_| no_such_key())?;
        if self.api_keys.is_in_config(name) {
            return Err(Cause::Conflict.because(format!(
                "the key `{name}` is in the config file; change it there, and send SIGHUP"
            )));
        }
        self.store
            .key(name)
            .await
            .map_err(store_down)?
            .ok_or_else(no_such_key)
    }

    /// This gateway follows the change at once, and the others within a second.
    async fn acknowledge(&self, key: StoredKey, what: &str) -> KeyStatus {
        tracing::info!(key = &*key.name, "a key was {what}");
        self.store_errors.record(
            "read the keys",
            self.key_loader.load_if_changed(&self.store).await,
        );
        KeyRecord::from(key).status()
    }

    fn amend(&self, terms: &KeySettings, changes: Fields) -> Result<KeySettings, ApiError> {
        let directory = self.endpoints.snapshot();
        amend(
            terms,
            changes,
            &directory
                .endpoints
                .keys()
                .map(|name| &**name)
                .collect::<Vec<_>>(),
        )
        .map_err(invalid)
    }
}

/// A field that is left out stays as it is, and `null` lifts a restriction.
fn amend(terms: &KeySettings, changes: Fields, endpoints: &[&str]) -> Result<KeySettings, String> {
    let Value::Object(mut fields) = json!(terms) else {
        return Ok(terms.clone());
    };
    for (name, value) in changes {
        let names: Vec<_> = fields.keys().map(String::as_str).collect();
        let text = value
            .as_str()
            .map_or_else(|| value.to_string(), String::from);
        let known = |item: &Value| match item.as_str() {
            Some(name) if endpoints.contains(&name) => Ok(item.clone()),
            name => Err(format!(
                "there is no endpoint {}; {}",
                excerpt(&item.to_string(), 60),
                suggest(name.unwrap_or_default(), endpoints)
            )),
        };
        let checked = match (&*name, &value) {
            _ if !names.contains(&&*name) => {
                return Err(format!(
                    "unknown field `{}`; {}",
                    excerpt(&name, 60),
                    suggest(&name, &names)
                ));
            }
            ("priority", _) => values::priority(&text).map(Value::from),
            (_, Value::Null) => Ok(Value::Null),
            ("expires_at", _) => values::timestamp(&text).map(|time| json!(time)),
            ("endpoints", Value::Array(items)) => items.iter().map(known).collect(),
            ("endpoints", _) => Err("must be a list of names, or null for all".into()),
            _ => values::positive_count(&text).map(Value::from),
        };
        fields.insert(
            name.clone(),
            checked.map_err(|why| format!("{name}: {why}"))?,
        );
    }
    serde_json::from_value(fields.into()).map_err(|error| error.to_string())
}

async fn fields_of(request: Request) -> Result<Fields, ApiError> {
    serde_json::from_slice(&read_body(request.into_body(), MAX_BODY).await?).map_err(|error| {
        invalid(format!(
            "the body must be a JSON object: {}",
            excerpt(&error.to_string(), 200)
        ))
    })
}

/// The state keeps whole seconds, and an answer should show what will be read back.
fn this_second() -> Timestamp {
    Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default()
}

fn invalid(message: String) -> ApiError {
    Cause::InvalidRequest.because(message)
}

/// The name is not repeated, since people give a key's secret in its place.
fn no_such_key() -> ApiError {
    Cause::NotFound.because("there is no key of this name; `usher keys list` gives the names")
}
