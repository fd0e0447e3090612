//! Tests of who may use the admin address.

use crate::support::*;

/// The `Host` check (on a loopback address) and the `Origin` check keep web pages out, against DNS
/// rebinding and cross-site requests. If `admin_token` is set, every route needs that token too.
#[tokio::test]
async fn the_admin_address_refuses_other_hosts_origins_and_tokens() {
    let gateway = Gateway::start("").await;
    let create_key = || {
        HTTP.post(format!("{}/api/keys", gateway.admin_url))
            .body(r#"{"name": "mine"}"#)
    };
    assert_refused(
        create_key().header("host", "rebound.example:8081"),
        403,
        "admin_hosts",
    )
    .await;
    assert_refused(
        create_key().header("origin", "http://page.example"),
        403,
        "other origins",
    )
    .await;

    gateway.reload_with("[[keys]]", "admin_token = 'sesame'\n[[keys]]");
    gateway.process.wait_for_output("has been reloaded").await;
    for path in [
        "/",
        "/dashboard/dashboard.js",
        "/metrics",
        "/api/keys",
        "/api/usage",
        "/api/history",
        "/openapi.json",
    ] {
        let get = || HTTP.get(format!("{}{path}", gateway.admin_url));
        assert_eq!(
            (
                status_of(get()).await,
                status_of(get().basic_auth("me", Some("sesame"))).await
            ),
            (401, 200),
            "{path}"
        );
    }
    assert_eq!(
        status_of(
            create_key()
                .bearer_auth("sesame")
                .header("origin", &gateway.admin_url)
        )
        .await,
        201
    );
}
