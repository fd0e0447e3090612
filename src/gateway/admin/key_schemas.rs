//! The OpenAPI schemas of the bodies that create, change and rotate API keys.
//!
//! No message type fits these bodies, because the handlers read a request field by field.

#![allow(
    dead_code,
    reason = "the structs only describe JSON, and are never built"
)]

use utoipa::{
    PartialSchema, ToSchema,
    openapi::{ObjectBuilder, RefOr, Schema, Type, schema::SchemaType},
};

use crate::protocol::{
    keys::KeyStatus,
    schema::{DollarBudget, Expiry, Limit, Priority, Scope, Team, TokenBudget},
};

/// The settings of an API key. Every field may be left out.
#[derive(ToSchema)]
#[serde(deny_unknown_fields)]
pub struct KeyChanges {
    #[schema(required = false)]
    endpoints: Scope,
    #[schema(required = false)]
    priority: Priority,
    #[schema(required = false)]
    requests_per_minute: Limit,
    #[schema(required = false)]
    tokens_per_minute: Limit,
    #[schema(required = false)]
    max_concurrent: Limit,
    #[schema(required = false)]
    max_unused_tickets: Limit,
    #[schema(required = false)]
    team: Team,
    #[schema(required = false)]
    dollars_per_day: DollarBudget,
    #[schema(required = false)]
    dollars_per_month: DollarBudget,
    #[schema(required = false)]
    tokens_per_day: TokenBudget,
    #[schema(required = false)]
    tokens_per_month: TokenBudget,
    #[schema(required = false)]
    expires_at: Expiry,
    /// Whether the key's requests may be sent to an endpoint's fallbacks. A new key's may.
    #[schema(required = false)]
    allow_fallback: bool,
}

/// The fields of [`KeyChanges`], and a name. `#[serde(flatten)]` cannot say this: it gives an
/// `allOf`, one part of which would refuse the name as an unknown field.
pub struct NewKey;

impl ToSchema for NewKey {}

impl PartialSchema for NewKey {
    fn schema() -> RefOr<Schema> {
        let name = ObjectBuilder::new()
            .schema_type(Type::String)
            .pattern(Some("^[A-Za-z0-9][A-Za-z0-9._:/@+-]{0,63}$"))
            .description(Some("The key's name. It can never be used again."));
        let mut schema = KeyChanges::schema();
        if let RefOr::T(Schema::Object(object)) = &mut schema {
            object.description = Some("The name and the settings of a new API key.".into());
            object
                .properties
                .shift_insert(0, "name".into(), name.into());
            object.required.push("name".into());
        }
        schema
    }
}

/// How to rotate an API key. The body may be left out.
#[derive(ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RotationOptions {
    #[schema(required = false, inline)]
    grace: Grace,
}

/// A duration as text, or in seconds.
struct Grace;

impl ToSchema for Grace {}

impl PartialSchema for Grace {
    fn schema() -> RefOr<Schema> {
        let types = [Type::String, Type::Number, Type::Null];
        ObjectBuilder::new()
            .schema_type(SchemaType::from_iter(types))
            .description(Some(
                "How long the old secret goes on working, from `0` to `30d`: a duration such as \
                 `15m` or `7d`, or a number of seconds. The default is `1h`.",
            ))
            .into()
    }
}

/// An API key that has just been created or rotated.
#[derive(ToSchema)]
pub struct CreatedKey {
    #[serde(flatten)]
    key: KeyStatus,
    /// The key's secret.
    secret: String,
}
