//! Generates the admin address's OpenAPI document from its routes, and serves it.
//!
//! utoipa derives the operations from the handlers' attributes, and the schemas from the types in
//! `protocol`. This file adds what belongs to no single route. `docs/admin-openapi.json` is a copy
//! for those who have no gateway running, and the test below keeps that copy current.

use std::sync::LazyLock;

use axum::response::IntoResponse;
use http::header::CONTENT_TYPE;
use serde_json::{Value, json};
use utoipa::OpenApi;

use super::{documented_routes, key_rotation, refusals};

/// The document's JSON text. It is made on first use, which on most gateways never comes.
static DOCUMENT: LazyLock<String> = LazyLock::new(generate);

/// Returns this OpenAPI document.
#[utoipa::path(
    get,
    path = "/openapi.json",
    operation_id = "getDocument",
    tag = "pages",
    responses((status = 200, description = "The document, in OpenAPI 3.1.", body = Object)),
)]
pub async fn document() -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], DOCUMENT.as_str())
}

/// Returns the document that the routes are added to.
pub fn without_routes() -> utoipa::openapi::OpenApi {
    #[derive(OpenApi)]
    #[openapi(
        info(
            title = "usher admin",
            description = "The admin address of a gateway (`admin_listen`). Every route needs the \
                `admin_token` if there is one, and off loopback there always is. Pages of other \
                origins are refused, and on loopback so is a `Host` that is neither local nor in \
                `admin_hosts`.\n\nAt its limit of connections the address answers 503 on any \
                route. A key's name may hold slashes, which need no escaping.",
        ),
        servers((url = "/")),
        // The empty requirement stands for a gateway that has no token.
        security(("token" = []), ("password" = []), ()),
        tags(
            (name = "pool", description = "Workers, queues and scaling, as this gateway sees \
                them."),
            (name = "keys", description = "API keys, their usage, and the key that signs tickets. \
                A change is stored before it is acknowledged."),
            (name = "pages", description = "Pages for browsers and tools."),
        ),
    )]
    struct Preamble;

    Preamble::openapi().merge_from(refusals::Refusals::openapi())
}

fn generate() -> String {
    let mut openapi = documented_routes().into_openapi();

    // axum writes a parameter that may hold slashes as `{*name}`. OpenAPI knows only `{name}`.
    let paths = openapi.paths.paths.into_iter();
    openapi.paths.paths = paths
        .map(|(path, item)| (path.replace("{*", "{"), item))
        .collect();

    let mut document = json!(openapi);
    document["components"]["securitySchemes"] = security_schemes();
    key_rotation::correct_path_in_document(&mut document);
    refusals::add_to_document(&mut document);
    format!("{document:#}\n")
}

fn security_schemes() -> Value {
    json!({
        "token": {"type": "http", "scheme": "bearer", "description": "The `admin_token`."},
        "password": {
            "type": "http",
            "scheme": "basic",
            "description": "The `admin_token` as the password of any user name, for browsers.",
        },
    })
}

#[cfg(test)]
mod tests {
    use std::{env, fs};

    use super::*;
    use crate::protocol::policy::Policy;

    #[test]
    fn the_document_lists_the_policies_that_the_config_accepts() {
        let document: serde_json::Value = serde_json::from_str(&DOCUMENT).unwrap();
        assert_eq!(
            document["components"]["schemas"]["Policy"]["enum"],
            serde_json::json!(Policy::ALL.map(Policy::name))
        );
    }

    #[test]
    fn the_copy_in_the_manual_is_current() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/admin-openapi.json");
        if env::var_os("USHER_UPDATE_OPENAPI").is_some() {
            fs::write(path, &*DOCUMENT).unwrap();
        }
        assert!(
            fs::read_to_string(path).is_ok_and(|copy| copy == *DOCUMENT),
            "docs/admin-openapi.json is stale; regenerate it with \
             `USHER_UPDATE_OPENAPI=1 cargo test --lib admin::openapi`"
        );
    }
}
