//! Named schemas for the admin API's OpenAPI document.
//!
//! A message's field has a plain Rust type, such as `Option<u32>`. Where the API promises more than
//! that type says, the field names one of these with `#[schema(value_type = ...)]`. The names and
//! the doc comments are published, and generated clients depend on the names.

#![allow(
    dead_code,
    reason = "the types only describe JSON, and are never built"
)]

use utoipa::{
    PartialSchema, ToSchema,
    openapi::{
        KnownFormat, ObjectBuilder, RefOr, Schema, SchemaFormat, Type, schema::AnyOfBuilder,
    },
};

/// A whole number that is not negative.
#[derive(ToSchema)]
pub struct Count(u64);

/// The name of an API key.
#[derive(ToSchema)]
#[schema(pattern = "^[A-Za-z0-9._:/@+-]{1,64}$", examples("app"))]
pub struct KeyName(String);

/// The names of the endpoints that an API key may use, or `null` for all.
#[derive(ToSchema)]
pub struct Scope(Option<Vec<String>>);

/// An API key's priority. A higher priority goes first in the queue, and a new key has 0.
#[derive(ToSchema)]
#[schema(minimum = -100, maximum = 100)]
pub struct Priority(i8);

/// A limit on an API key at each gateway, over all endpoints, or `null` for no limit.
#[derive(ToSchema)]
#[schema(minimum = 1, maximum = 4_294_967_295_i64)]
pub struct Limit(Option<u64>);

/// The name of one of the config's teams, or `null` for none.
#[derive(ToSchema)]
#[schema(pattern = "^[A-Za-z0-9._:/@+-]{1,64}$")]
pub struct Team(Option<String>);

/// The most dollars in a calendar period in UTC, over all endpoints and gateways, or `null` for no
/// limit.
#[derive(ToSchema)]
#[schema(exclusive_minimum = 0, maximum = 1_000_000_000_000_i64)]
pub struct DollarBudget(Option<f64>);

/// The most prompt and output tokens in a calendar period in UTC, over all endpoints and gateways,
/// or `null` for no limit.
#[derive(ToSchema)]
#[schema(minimum = 1, maximum = 1_000_000_000_000_000_i64)]
pub struct TokenBudget(Option<u64>);

/// When an API key stops working, or `null` for never.
#[derive(ToSchema)]
pub struct Expiry(Option<Moment>);

/// A time as a request may write it. A derived schema cannot allow two formats.
pub struct Moment;

impl ToSchema for Moment {}

impl PartialSchema for Moment {
    fn schema() -> RefOr<Schema> {
        let string_in = |format| {
            ObjectBuilder::new()
                .schema_type(Type::String)
                .format(Some(SchemaFormat::KnownFormat(format)))
        };
        AnyOfBuilder::new()
            .item(string_in(KnownFormat::DateTime))
            .item(string_in(KnownFormat::Date))
            .description(Some(
                "A time, or the start of a day. Without an offset it is in UTC.",
            ))
            .examples(["2027-01-31T18:00:00Z"])
            .into()
    }
}
