//! Serves the dashboard, a web page that shows a gateway's endpoints, requests and spend.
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

/// The page's frame, followed by the templates of what goes into it.
const PAGE: &str = concat!(
    include_str!("index.html"),
    include_str!("templates/overview.html"),
    include_str!("templates/endpoint.html"),
    include_str!("templates/key_errors.html"),
    include_str!("templates/requests.html"),
    include_str!("templates/spend.html"),
);

/// The style sheets, served as one. Their order matters, since a later rule overrides an earlier.
const STYLE_SHEET: &str = concat!(
    include_str!("../../../report/page/palette.css"),
    include_str!("style/elements.css"),
    include_str!("style/shared.css"),
    include_str!("style/header.css"),
    include_str!("style/charts.css"),
    include_str!("style/tables.css"),
    include_str!("style/workers.css"),
    include_str!("style/trouble.css"),
    include_str!("style/spend.css"),
    include_str!("style/scaling.css"),
    include_str!("style/narrow.css"),
);

/// The name, content type and text of each file under `/dashboard/`.
const FILES: [(&str, &str, &str); 22] = [
    ("dashboard.css", CSS, STYLE_SHEET),
    ("dashboard.js", JAVASCRIPT, include_str!("dashboard.js")),
    ("api.js", JAVASCRIPT, include_str!("api.js")),
    ("attempts.js", JAVASCRIPT, include_str!("attempts.js")),
    ("chart_specs.js", JAVASCRIPT, include_str!("chart_specs.js")),
    ("charts.js", JAVASCRIPT, include_str!("charts.js")),
    ("dom.js", JAVASCRIPT, include_str!("dom.js")),
    ("endpoint.js", JAVASCRIPT, include_str!("endpoint.js")),
    ("fallbacks.js", JAVASCRIPT, include_str!("fallbacks.js")),
    ("formats.js", JAVASCRIPT, include_str!("formats.js")),
    ("gateway.js", JAVASCRIPT, include_str!("gateway.js")),
    ("header.js", JAVASCRIPT, include_str!("header.js")),
    ("health.js", JAVASCRIPT, include_str!("health.js")),
    ("links.js", JAVASCRIPT, include_str!("links.js")),
    ("models.js", JAVASCRIPT, include_str!("models.js")),
    ("outcomes.js", JAVASCRIPT, include_str!("outcomes.js")),
    ("overview.js", JAVASCRIPT, include_str!("overview.js")),
    ("requests.js", JAVASCRIPT, include_str!("requests.js")),
    ("scaling.js", JAVASCRIPT, include_str!("scaling.js")),
    ("spend.js", JAVASCRIPT, include_str!("spend.js")),
    ("table.js", JAVASCRIPT, include_str!("table.js")),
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
    file(HTML, PAGE)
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
