//! Who gets past a worker's door.

use axum::{Json, response::IntoResponse};
use futures_util::future::join_all;

use crate::support::*;

fn post(ticket: &Value, path: &str, body: &Value) -> reqwest::RequestBuilder {
    HTTP.post(format!("{}{path}", ticket["url"].as_str().unwrap()))
        .json(body)
}

#[tokio::test]
async fn all_three_forms_work_and_the_engine_sees_none() {
    let engine = Mock::start(|_| Json(json!({"choices": []})).into_response()).await;
    let (path, request) = (
        "/v1/completions",
        json!({"model": "adapter", "prompt": "hi", "novel": {"a": [1]}}),
    );
    for way in Way::ALL {
        let (gateway, _sidecar) = way.to(&engine.url, "").await;
        let [mut flat, wrapped, bearer] = [
            gateway.ticket().await,
            gateway.ticket().await,
            gateway.ticket().await,
        ];
        flat.as_object_mut()
            .unwrap()
            .extend(request.as_object().unwrap().clone());
        let envelope = json!({"auth_data": wrapped, "session_id": null, "payload": request});
        // One in the body wins over the header, where Vast's SDK puts its API key.
        let forms = [
            post(&flat, path, &flat),
            post(&wrapped, path, &envelope).bearer_auth(KEY),
            spend(&bearer, path, &request),
        ];
        for form in forms {
            assert_eq!(status_of(form).await, 200, "{way:?}");
            assert_eq!(engine.last().body, request.to_string(), "{way:?}");
            assert!(!engine.last().headers.contains_key("authorization"));
        }
    }
}

#[tokio::test]
async fn of_sixteen_racing_clients_one_gets_in() {
    for way in Way::ALL {
        let engine = Engine::start("").await;
        let (gateway, _sidecar) = way.to(&engine.url, "").await;
        let ticket = gateway.ticket().await;
        let mut statuses =
            join_all((0..16).map(|_| status_of(spend(&ticket, "/generate", &tgi(1))))).await;
        statuses.sort_unstable();
        assert_eq!(
            (statuses[0], &statuses[1..]),
            (200, &[401; 15][..]),
            "{way:?}"
        );
        assert_refused(spend(&ticket, "/generate", &tgi(1)), 401, "has been used").await;
        assert_eq!(engine.stat("received").await, 1);
    }
}

#[tokio::test]
async fn missing_altered_misdirected_and_expired_tickets_never_reach_the_engine() {
    let engine = Engine::start("").await;
    let gateway = Gateway::start(&format!(
        "policy = 'round-robin'\nticket_ttl = '2s'\n[[endpoints.workers]]\nurl = '{}'",
        engine.url
    ))
    .await;
    let _sidecar = Sidecar::start(&gateway.url, &engine.url, "");
    gateway.until_ready(2).await;
    let tickets = [gateway.ticket().await, gateway.ticket().await];

    for (own, other) in [(&tickets[0], &tickets[1]), (&tickets[1], &tickets[0])] {
        let with = |signature: &str| post(own, "/generate", &tgi(1)).bearer_auth(signature);
        let parts = |ticket: &Value| {
            ticket["signature"]
                .as_str()
                .unwrap()
                .split('.')
                .map(String::from)
                .collect::<Vec<_>>()
        };
        let spliced = format!("{}.{}.{}", parts(own)[0], parts(own)[1], parts(other)[2]);
        assert_refused(post(own, "/generate", &tgi(1)), 401, "no ticket").await;
        assert_refused(with(KEY), 401, "not a ticket").await;
        assert_refused(with(&spliced), 401, "does not match").await;
        assert_refused(
            with(other["signature"].as_str().unwrap()),
            401,
            "another worker",
        )
        .await;
    }
    // The reservations last 5 s, so by then both tickets have expired.
    gateway.until("reserved", &[0, 0]).await;
    for ticket in &tickets {
        assert_refused(spend(ticket, "/generate", &tgi(1)), 401, "expired").await;
    }
    assert_eq!(engine.stat("received").await, 0);
}

#[tokio::test]
async fn the_static_token_works_only_where_it_is_switched_on() {
    let engine = Engine::start("--api openai").await;
    let (gateway, lenient) = behind_sidecar(&engine.url, "--static-token fixed").await;
    let strict = Sidecar::start(&gateway.url, &engine.url, "");
    gateway.until_ready(2).await;
    let call = |sidecar: &Sidecar, token| {
        HTTP.post(format!("{}/generate", sidecar.url))
            .json(&json!({"token": token, "prompt": "hi", "max_new_tokens": 3}))
    };
    assert_refused(call(&strict, "fixed"), 401, "--static-token").await;
    assert_refused(call(&lenient, "other"), 401, "not this worker's").await;
    assert_eq!(
        [
            status_of(call(&lenient, "fixed")).await,
            status_of(call(&lenient, "fixed")).await
        ],
        [200; 2]
    );
    gateway
        .until_metric("usher_requests_total{endpoint=\"llm\",outcome=\"completed\"} 2")
        .await;
}

#[tokio::test]
async fn a_sidecar_honours_tickets_while_the_gateway_is_down_and_reports_them_afterwards() {
    let engine = Engine::start("").await;
    let (mut gateway, _sidecar) = behind_sidecar(&engine.url, "").await;
    let ticket = gateway.ticket().await;
    gateway.process.kill();
    assert_eq!(status_of(spend(&ticket, "/generate", &tgi(5))).await, 200);
    gateway.restart().await;
    gateway
        .until_metric("usher_requests_total{endpoint=\"llm\",outcome=\"completed\"} 1")
        .await;
}

#[tokio::test]
async fn whoever_forgets_spent_tickets_in_a_restart_refuses_them_all() {
    let engine = Engine::start("").await;
    for way in Way::ALL {
        let (mut gateway, mut sidecar) = way.to(&engine.url, "").await;
        let (ticket, ids) = (gateway.ticket().await, gateway.workers("id").await);
        match sidecar.as_mut().filter(|_| way == Way::Sidecar) {
            Some(sidecar) => {
                sidecar.process.restart();
                eventually("it has rejoined", async || {
                    !gateway.workers("id").await.contains(&ids[0])
                })
                .await;
            }
            None => gateway.restart().await,
        }
        gateway.until_ready(1).await;
        assert_refused(
            spend(&ticket, "/generate", &tgi(1)),
            401,
            "before a restart",
        )
        .await;
    }
}
