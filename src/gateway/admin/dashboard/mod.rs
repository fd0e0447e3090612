//! Serves the dashboard, a web page that shows a gateway's endpoints and workers.
//!
//! The page's files are compiled into the binary, and it gets all its data from the admin API.

use std::sync::Arc;

use axum::{
    response::{IntoResponse, Response},
    routing::get,
};
use http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use utoipa::{
    OpenApi, PartialSchema, ToSchema,
    openapi::{ObjectBuilder, RefOr, Schema, Type},
};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::refusals::NotFound;
use crate::gateway::Gateway;

/// The Content Security Policy. Text from a worker could not run inline code or load from another
/// origin, even if a mistake let it into the page as markup.
const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'";

const HTML: &str = "text/html; charset=utf-8";
const CSS: &str = "text/css; charset=utf-8";
const JAVASCRIPT: &str = "text/javascript; charset=utf-8";

/// The style sheets, served as one. Their order matters, since a later rule overrides an earlier.
const STYLE_SHEET: &str = concat!(
    include_str!("../../../report/page/palette.css"),
    include_str!("style/elements.css"),
    include_str!("style/shared.css"),
    include_str!("style/header.css"),
    include_str!("style/charts.css"),
    include_str!("style/workers.css"),
    include_str!("style/scaling.css"),
    include_str!("style/narrow.css"),
);

/// The name, content type and text of each file under `/dashboard/`.
const FILES: [(&str, &str, &str); 5] = [
    ("dashboard.css", CSS, STYLE_SHEET),
    ("dashboard.js", JAVASCRIPT, include_str!("dashboard.js")),
    ("charts.js", JAVASCRIPT, include_str!("charts.js")),
    ("dom.js", JAVASCRIPT, include_str!("dom.js")),
    ("workers.js", JAVASCRIPT, include_str!("workers.js")),
];

/// Returns the routes of the page and its files. Each file has a route of its own, so that any
/// other name is an unknown route. The OpenAPI document describes them all as one operation.
pub fn routes() -> OpenApiRouter<Arc<Gateway>> {
    #[derive(OpenApi)]
    #[openapi(paths(file))]
    struct FileOperation;

    let mut router = OpenApiRouter::with_openapi(FileOperation::openapi()).routes(routes!(page));
    for (name, content_type, text) in FILES {
        let handler = get(move || async move { file(content_type, text) });
        router = router.route(&format!("/dashboard/{name}"), handler);
    }
    router
}

/// Returns the dashboard.
#[utoipa::path(
    get,
    path = "/",
    operation_id = "getDashboard",
    tag = "pages",
    responses(
        (status = 200, description = "A page that gets its data from this API.",
            content_type = "text/html"),
    ),
)]
async fn page() -> Response {
    file(HTML, include_str!("index.html"))
}

/// Returns one of the dashboard's files.
#[utoipa::path(
    get,
    path = "/dashboard/{file}",
    operation_id = "getDashboardFile",
    tag = "pages",
    params(("file" = inline(FileName), Path)),
    responses(
        (status = 200, description = "The file.", content(("text/css"), ("text/javascript"))),
        (status = 404, response = NotFound),
    ),
)]
fn file(content_type: &'static str, text: &'static str) -> Response {
    let headers = [
        (CONTENT_TYPE, content_type),
        (CONTENT_SECURITY_POLICY, SECURITY_POLICY),
    ];
    (headers, text).into_response()
}

/// The OpenAPI schema of a file's name, which is one of those in [`FILES`].
struct FileName;

impl ToSchema for FileName {}

impl PartialSchema for FileName {
    fn schema() -> RefOr<Schema> {
        ObjectBuilder::new()
            .schema_type(Type::String)
            .enum_values(Some(FILES.map(|(name, ..)| name)))
            .into()
    }
}
