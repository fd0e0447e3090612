//! The dispatcher with real keys, pools and a registry, and sidecars that cannot be reached.

use futures_util::FutureExt;

use super::*;
use crate::{
    gateway::testing::{Components, config_with},
    json::Object,
    ticket::TicketVerifier,
};

/// Makes a gateway whose only key may have one request open.
fn gateway() -> Components {
    let mut config = config_with(&["chat"]);
    config.keys[0].settings.limits.max_concurrent = Some(1);
    Components::new(config)
}

fn chat_request(gateway: &Components, dispatcher: &Dispatcher) -> ProxyRequest {
    let key = gateway.key();
    let expected_output_tokens = 10;
    let info = RequestInfo {
        route: "/v1/chat/completions".into(),
        ..dispatcher.new_request(&key, Flow::Proxy, expected_output_tokens)
    };
    ProxyRequest {
        slot: slot_request(info, &gateway.endpoint(), &key, QueueOptions::default()),
        body: RequestBody::Json(Object::parse("{}".into()).unwrap()),
        // Any caller will do here, and a trial's is made without a connection.
        caller: Caller::trial(),
        on_assigned: None,
    }
}

/// Tells whether the key could send another request, and no slot is reserved or waited for.
fn is_all_given_back(gateway: &Components, dispatcher: &Dispatcher) -> bool {
    let next = chat_request(gateway, dispatcher).slot.info;
    let status = gateway.endpoint().status();
    gateway
        .api_keys
        .charge(&next, OpenRequestCounts::default)
        .is_ok()
        && status.queue_depth == 0
        && status.workers.iter().all(|worker| worker.in_flight == 0)
}

#[tokio::test]
async fn a_failed_attempt_moves_to_another_worker_and_leaves_nothing_held() {
    let gateway = gateway();
    let dispatcher = Arc::new(gateway.dispatcher());
    gateway.add_ready_sidecar("a");
    gateway.add_ready_sidecar("b");

    let request = chat_request(&gateway, &dispatcher);
    let request_id = request.caller.request_id().to_owned();
    let error = dispatcher
        .proxy(&gateway.endpoint(), request)
        .await
        .err()
        .unwrap();
    assert_eq!(error.cause, Cause::WorkerFailed);

    // The record stays open for a moment, in case the last worker reports the request.
    let endpoint = gateway.endpoint();
    let attempts = endpoint
        .requests
        .lock()
        .find(&request_id, None, Instant::now());
    assert_eq!(attempts.len(), 2);
    assert_ne!(attempts[0].worker, attempts[1].worker);
    assert!(attempts.iter().all(|attempt| attempt.failure.is_some()));
    assert!(is_all_given_back(&gateway, &dispatcher));
}

#[tokio::test]
async fn a_client_that_hangs_up_in_the_queue_leaves_nothing_held() {
    let gateway = gateway();
    let dispatcher = Arc::new(gateway.dispatcher());
    let endpoint = gateway.endpoint();

    let mut call = Box::pin(dispatcher.proxy(&endpoint, chat_request(&gateway, &dispatcher)));
    assert!(call.as_mut().now_or_never().is_none());
    assert_eq!(endpoint.status().queue_depth, 1);
    assert!(!is_all_given_back(&gateway, &dispatcher));

    drop(call);
    assert!(is_all_given_back(&gateway, &dispatcher));
}

#[tokio::test]
async fn a_stopping_gateway_refuses_new_requests() {
    let gateway = gateway();
    let dispatcher = Arc::new(gateway.dispatcher());
    gateway.add_ready_sidecar("a");
    dispatcher.stop();
    let request = chat_request(&gateway, &dispatcher);
    let error = dispatcher
        .proxy(&gateway.endpoint(), request)
        .await
        .err()
        .unwrap();
    assert!(error.message.contains("shutting down"));
}

#[tokio::test]
async fn a_ticket_is_made_out_to_the_worker_that_has_the_reservation() {
    let gateway = gateway();
    let dispatcher = Arc::new(gateway.dispatcher());
    let worker = gateway.add_ready_sidecar("a");
    let body = Object::parse(r#"{"endpoint": "chat", "cost": 7}"#.into()).unwrap();
    let call = RouteCall {
        asked_endpoint: &worker.endpoint,
        asked_name: "chat",
        model: None,
        opens_only_model: false,
        worker: None,
        headers: &HeaderMap::new(),
        endpoint: &worker.endpoint,
        key: &gateway.key(),
        request: &RouteRequest::parse(&body).unwrap(),
        caller: &Caller::trial(),
    };

    let mut request = dispatcher.slot_request_for(&call);
    let assignment = dispatcher
        .reserve(&call, &mut request, OnRefusal::Charge)
        .await
        .unwrap();
    let ticket = dispatcher.issue_ticket(&call, &request.info, &assignment);

    let verifier = TicketVerifier::new("a", &gateway.signing_keys.trusted());
    let claims = verifier
        .redeem(&ticket.signature, gateway.signing_keys.now_seconds())
        .unwrap();
    assert_eq!(
        (&*claims.sub, claims.cost, claims.proxied),
        ("app", 7, false)
    );
    assert_eq!(ticket.url, worker.spec.url.to_string());
    assert_eq!(worker.endpoint.status().workers[0].reserved, 1);
}
