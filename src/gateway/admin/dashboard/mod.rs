//! The dashboard's files, which are part of the binary. The page gets all its data from the admin API.

use std::sync::Arc;

use axum::{Router, routing::get};
use http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE};

use crate::gateway::Gateway;

/// A worker's text could not run or load anything, even if a mistake let it in as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; frame-ancestors 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const STYLE: &str = concat!(
    include_str!("../../../report/page/palette.css"),
    include_str!("dashboard.css")
);
const FILES: [(&str, &str, &str); 6] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/dashboard/dashboard.css", "text/css; charset=utf-8", STYLE),
    (
        "/dashboard/dashboard.js",
        SCRIPT,
        include_str!("dashboard.js"),
    ),
    ("/dashboard/charts.js", SCRIPT, include_str!("charts.js")),
    ("/dashboard/dom.js", SCRIPT, include_str!("dom.js")),
    ("/dashboard/workers.js", SCRIPT, include_str!("workers.js")),
];

pub fn router() -> Router<Arc<Gateway>> {
    FILES
        .into_iter()
        .fold(Router::new(), |router, (path, kind, text)| {
            router.route(
                path,
                get((
                    [(CONTENT_TYPE, kind), (CONTENT_SECURITY_POLICY, POLICY)],
                    text,
                )),
            )
        })
}
