//! Tests of the ticket check, which decides whether a request may reach a worker's engine.
//!
//! A ticket's `signature` field holds the whole signed token, a JWT.

use axum::{Json, response::IntoResponse};
use futures_util::future::join_all;

use crate::support::*;

/// Builds a request to the ticket's worker that has no `Authorization` header.
fn post_without_header(ticket: &Value, path: &str, body: &Value) -> reqwest::RequestBuilder {
    HTTP.post(format!("{}{path}", ticket["url"].as_str().unwrap()))
        .json(body)
}

/// A ticket may be merged into the body (flat), sent beside the request in Vast's envelope
/// (wrapped), or sent as a bearer token.
#[tokio::test]
async fn a_ticket_works_in_all_three_forms_and_never_reaches_the_engine() {
    let engine = MockEngine::start(|_| Json(json!({"choices": []})).into_response()).await;
    let path = "/v1/completions";
    let request = json!({"model": "adapter", "prompt": "hi", "novel": {"a": [1]}});
    for topology in Topology::ALL {
        let (gateway, _sidecar) = topology.start(&engine.url, "").await;
        let [mut flat, wrapped, bearer] = [
            gateway.ticket().await,
            gateway.ticket().await,
            gateway.ticket().await,
        ];
        flat.as_object_mut()
            .unwrap()
            .extend(request.as_object().unwrap().clone());
        let envelope = json!({"auth_data": wrapped, "session_id": null, "payload": request});
        // A ticket in the body wins over the header, where Vast's SDK puts its API key.
        let forms = [
            post_without_header(&flat, path, &flat),
            post_without_header(&wrapped, path, &envelope).bearer_auth(API_KEY),
            post_with_ticket(&bearer, path, &request),
        ];
        for form in forms {
            assert_eq!(status_of(form).await, 200, "{topology:?}");
            assert_eq!(
                engine.last_request().body,
                request.to_string(),
                "{topology:?}"
            );
            assert!(!engine.last_request().headers.contains_key("authorization"));
        }
    }
}

#[tokio::test]
async fn of_sixteen_clients_racing_with_one_ticket_only_one_is_served() {
    for topology in Topology::ALL {
        let engine = Engine::start("").await;
        let (gateway, _sidecar) = topology.start(&engine.url, "").await;
        let ticket = gateway.ticket().await;
        let mut statuses = join_all(
            (0..16).map(|_| status_of(post_with_ticket(&ticket, "/generate", &tgi_body(1)))),
        )
        .await;
        statuses.sort_unstable();
        assert_eq!(
            (statuses[0], &statuses[1..]),
            (200, &[401; 15][..]),
            "{topology:?}"
        );
        assert_refused(
            post_with_ticket(&ticket, "/generate", &tgi_body(1)),
            401,
            "has been used",
        )
        .await;
        assert_eq!(engine.stat("received").await, 1);
    }
}

/// The pool has a sidecar and a bare engine (one with no sidecar), and round robin gives a ticket
/// for each. So both the gateway's check and the sidecar's are tested.
#[tokio::test]
async fn missing_altered_misdirected_and_expired_tickets_never_reach_the_engine() {
    let engine = Engine::start("").await;
    let gateway = Gateway::start(&format!(
        "policy = 'round-robin'\nticket_ttl = '2s'\n[[endpoints.workers]]\nurl = '{}'",
        engine.url
    ))
    .await;
    let _sidecar = Sidecar::start(&gateway.url, &engine.url, "");
    gateway.wait_for_ready(2).await;
    let tickets = [gateway.ticket().await, gateway.ticket().await];

    for (own, other) in [(&tickets[0], &tickets[1]), (&tickets[1], &tickets[0])] {
        let with_bearer = |signature: &str| {
            post_without_header(own, "/generate", &tgi_body(1)).bearer_auth(signature)
        };
        let jwt_parts = |ticket: &Value| {
            ticket["signature"]
                .as_str()
                .unwrap()
                .split('.')
                .map(String::from)
                .collect::<Vec<_>>()
        };
        // This token has the header and claims of one ticket, and the signature of the other.
        let spliced = format!(
            "{}.{}.{}",
            jwt_parts(own)[0],
            jwt_parts(own)[1],
            jwt_parts(other)[2]
        );
        assert_refused(
            post_without_header(own, "/generate", &tgi_body(1)),
            401,
            "no ticket",
        )
        .await;
        assert_refused(with_bearer(API_KEY), 401, "not a ticket").await;
        assert_refused(with_bearer(&spliced), 401, "does not match").await;
        assert_refused(
            with_bearer(other["signature"].as_str().unwrap()),
            401,
            "another worker",
        )
        .await;
    }
    // An unused ticket stays `reserved` for 5 s (`ticket_hold`). So once none is, both tickets are
    // past their 2 s of validity.
    gateway.wait_for_workers("reserved", &[0, 0]).await;
    for ticket in &tickets {
        assert_refused(
            post_with_ticket(ticket, "/generate", &tgi_body(1)),
            401,
            "expired",
        )
        .await;
    }
    assert_eq!(engine.stat("received").await, 0);
}

/// A sidecar with `--static-token` takes that token in place of a ticket, any number of times.
#[tokio::test]
async fn the_static_token_works_only_where_it_is_switched_on() {
    let engine = Engine::start("--api openai").await;
    let (gateway, with_token) = gateway_and_sidecar(&engine.url, "--static-token fixed").await;
    let without_token = Sidecar::start(&gateway.url, &engine.url, "");
    gateway.wait_for_ready(2).await;
    let call = |sidecar: &Sidecar, token| {
        HTTP.post(format!("{}/generate", sidecar.url))
            .json(&json!({"token": token, "prompt": "hi", "max_new_tokens": 3}))
    };
    assert_refused(call(&without_token, "fixed"), 401, "--static-token").await;
    assert_refused(call(&with_token, "other"), 401, "not this worker's").await;
    assert_eq!(
        [
            status_of(call(&with_token, "fixed")).await,
            status_of(call(&with_token, "fixed")).await
        ],
        [200; 2]
    );
    gateway
        .wait_for_metric("usher_requests_total{endpoint=\"llm\",outcome=\"completed\"} 2")
        .await;
}

#[tokio::test]
async fn a_sidecar_honours_tickets_while_the_gateway_is_down_and_reports_them_afterwards() {
    let engine = Engine::start("").await;
    let (mut gateway, _sidecar) = gateway_and_sidecar(&engine.url, "").await;
    let ticket = gateway.ticket().await;
    gateway.process.kill();
    assert_eq!(
        status_of(post_with_ticket(&ticket, "/generate", &tgi_body(5))).await,
        200
    );
    gateway.restart().await;
    gateway
        .wait_for_metric("usher_requests_total{endpoint=\"llm\",outcome=\"completed\"} 1")
        .await;
}

/// The record of used tickets is lost in a restart, so the process that checks tickets cannot tell
/// whether an older ticket has been used.
#[tokio::test]
async fn tickets_from_before_a_restart_are_refused() {
    let engine = Engine::start("").await;
    for topology in Topology::ALL {
        let (mut gateway, mut sidecar) = topology.start(&engine.url, "").await;
        let ticket = gateway.ticket().await;
        let ids = gateway.worker_fields("id").await;
        // A sidecar that clients call directly checks its own tickets. Otherwise the gateway does.
        if topology == Topology::Sidecar {
            sidecar.as_mut().unwrap().process.restart();
            eventually("the sidecar has rejoined", async || {
                !gateway.worker_fields("id").await.contains(&ids[0])
            })
            .await;
        } else {
            gateway.restart().await;
        }
        gateway.wait_for_ready(1).await;
        assert_refused(
            post_with_ticket(&ticket, "/generate", &tgi_body(1)),
            401,
            "before a restart",
        )
        .await;
    }
}
