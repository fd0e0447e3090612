//! No repeat of a sidecar's report is billed twice. The tests play the sidecar.

use super::*;

/// A sidecar that has joined a gateway.
struct Reporter {
    url: String,
    secret: String,
    gateway_id: String,
}

impl Reporter {
    async fn join(gateway: &Gateway, id_secret: &str) -> Self {
        let request = json!({
            "protocol": 1, "endpoint": "llm", "worker": "w", "claim": id_secret,
            "listen": unique_address(), "relay": false, "price": 0.0,
        });
        let call = HTTP
            .post(format!("{}/workers/join", gateway.url))
            .bearer_auth(JOIN_TOKEN);
        let joined = json_of(call.json(&request)).await;
        Self {
            url: format!("{}/workers/w/report", gateway.url),
            secret: joined["secret"].as_str().unwrap().into(),
            gateway_id: joined["gateway"].as_str().unwrap().into(),
        }
    }

    /// Reports that the requests 1 to `last` have finished, until that is acknowledged. A process
    /// that has just handed over may still get a report, and acknowledges nothing new.
    async fn report(&self, state: &str, last: u64) {
        eventually("the requests are acknowledged", async || {
            let response = self
                .send(state, last, finished(&self.gateway_id, last), Vec::new())
                .await;
            response["acknowledged"] == last
        })
        .await;
    }

    async fn send(
        &self,
        state: &str,
        number: u64,
        finished: Vec<Value>,
        orphaned: Vec<Value>,
    ) -> Value {
        let report = json!({
            "number": number, "condition": {"state": state, "reason": ""}, "engine": null,
            "max_waiting": 0, "open": [], "finished": finished, "bequeathed": orphaned,
        });
        let call = HTTP.post(&self.url).bearer_auth(&self.secret).json(&report);
        call.send().await.unwrap().json().await.unwrap()
    }
}

/// Makes the finished requests 1 to `last`, of 10 output tokens each.
fn finished(issuer: &str, last: u64) -> Vec<Value> {
    let request = |number: u64| {
        json!({
            "number": number, "ticket": format!("{number:032x}"), "key": "app", "issuer": issuer,
            "outcome": "completed", "measure": {"output_tokens": 10},
        })
    };
    (1..=last).map(request).collect()
}

#[tokio::test]
async fn a_repeat_is_not_billed_after_a_new_join_a_handover_or_a_crash() {
    let mut service = Service::start("").await;
    let reporter = Reporter::join(&service, "first run").await;
    reporter.report("ready", 2).await;
    reporter.report("ready", 2).await;
    reporter.report("stopped", 3).await;
    let reporter = Reporter::join(&service, "first run").await;
    reporter.report("ready", 4).await;

    let old = service.hand_over().await;
    reporter.report("ready", 5).await;
    service.wait_for_exit(old).await;
    service.wait_for_bill(5, 50).await;

    service.signal(Signal::SIGKILL);
    service.wait_for_exit(service.main_pid).await;
    service.gateway.restart().await;
    Reporter::join(&service, "first run")
        .await
        .report("stopped", 6)
        .await;
    service.wait_for_bill(6, 60).await;

    // Another process with the same id counts from 1 again.
    Reporter::join(&service, "second run")
        .await
        .report("ready", 1)
        .await;
    service.wait_for_bill(7, 70).await;
}

#[tokio::test]
async fn the_requests_of_a_gateway_that_has_gone_are_billed_only_if_it_had_not() {
    let service = Service::start("").await;
    let state = format!("state = '{}'", service.path_of("usher.db").display());
    let gone = Gateway::start_at(unique_address(), &state, "").await;
    let at_gone = Reporter::join(&gone, "run").await;
    at_gone.report("ready", 2).await;
    assert_eq!(gone.usage().await[0]["requests"], 2);
    drop(gone);

    let reporter = Reporter::join(&service, "run").await;
    for number in [1, 1, 2] {
        reporter
            .send(
                "ready",
                number,
                Vec::new(),
                finished(&at_gone.gateway_id, 3),
            )
            .await;
    }
    service.wait_for_bill(3, 30).await;
}

#[tokio::test]
async fn a_stream_that_the_old_process_resumes_is_billed_as_one_request() {
    let flags = "--step 20ms --per-request 0ms";
    let engines = [Engine::start(flags).await, Engine::start(flags).await];
    let mut service = Service::start("backend = 'vllm'").await;
    let _first = Sidecar::start(&service.url, &engines[0].url, "");
    service.wait_for_ready(1).await;
    let messages = json!([{"role": "user", "content": "one two three"}]);
    let body = json!({"model": "llm", "messages": messages, "max_tokens": 40, "stream": true});
    let request = HTTP
        .post(format!("{}/v1/chat/completions", service.url))
        .bearer_auth(API_KEY);
    let response = request.json(&body).send().await.unwrap();
    engines[0].pause().await;

    // The old process has to learn of the second worker from the new one.
    let old = service.hand_over().await;
    let _second = Sidecar::start(&service.url, &engines[1].url, "");
    // The old process hears of a worker a few milliseconds after the new one, and only its log
    // shows that. Each process logs each of the two workers as ready.
    eventually("both processes have both workers ready", async || {
        service.process.output().matches("INFO ready ").count() == 4
    })
    .await;
    engines[0].process.signal(Signal::SIGKILL);
    let stream = read_stream(response).await;
    assert!(
        stream.ended_cleanly && stream.events.iter().all(|event| event["error"].is_null()),
        "{:?}",
        stream.events.last()
    );
    service.wait_for_exit(old).await;
    service.wait_for_bill(1, 40).await;
}
