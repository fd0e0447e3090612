//! Tests of the mistakes by which load testers report misleading numbers. The servers are scripted
//! and the clock is paused, so the expected numbers are exact. A stage is a period of the test at
//! one level of load.

use std::sync::Arc;

use http::HeaderMap;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{
    reply::record_read,
    workload::{Lengths, Prompts, Template, Trace, Workload},
    *,
};
use crate::{
    dialect::{Reader, ReaderOptions},
    protocol::backend::Backend,
};

/// A server-sent event of a scripted reply.
#[derive(Clone)]
struct Event {
    /// The time since the previous event, or since the request.
    delay: Duration,
    data: String,
}

/// A streaming chat server whose function gives the events of the reply to each request.
struct ScriptedServer<F>(F);

impl<F> Sender for ScriptedServer<F>
where
    F: Fn(&GenerationRequest) -> Vec<Event> + Send + Sync + 'static,
{
    async fn send(
        &self,
        request: &GenerationRequest,
        sample: &mut RequestSample,
    ) -> Result<(), Failure> {
        let reader_options = ReaderOptions {
            stream: true,
            prompt_bytes: 0,
            stream_text: None,
            max_frame_bytes: 1 << 20,
        };
        let mut reader = Reader::new(
            Backend::OpenAiChat.generator(),
            reader_options,
            &HeaderMap::new(),
        );
        let mut events = self.0(request);
        events.push(Event {
            delay: Duration::ZERO,
            data: "[DONE]".into(),
        });
        for Event { delay, data } in events {
            if !delay.is_zero() {
                sleep(delay).await;
            }
            let chunk = format!("data: {data}\n\n").into();
            record_read(Ok(Some(chunk)), &mut reader, sample)?;
        }
        record_read(Ok(None), &mut reader, sample)?;
        Ok(())
    }
}

/// Returns a server that answers every request with `events`.
fn replying(events: Vec<Event>) -> impl Sender {
    ScriptedServer(move |_: &GenerationRequest| events.clone())
}

/// A server that takes 100 ms for each request and runs one at a time, so it can take 10 a second.
struct SerialServer {
    busy_until: Mutex<Instant>,
}

impl Sender for SerialServer {
    async fn send(&self, _: &GenerationRequest, sample: &mut RequestSample) -> Result<(), Failure> {
        let done_at = {
            let mut busy_until = self.busy_until.lock();
            *busy_until = Instant::now().max(*busy_until) + ms(100);
            *busy_until
        };
        sleep_until(done_at).await;
        sample.ended_at = done_at;
        Ok(())
    }
}

struct NoObserver;

impl Observer for NoObserver {}

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Returns an event that carries `content`, `delay_ms` after the previous event.
fn text_after(delay_ms: u64, content: &str) -> Event {
    let delta = json!({"role": "assistant", "content": content});
    Event {
        delay: ms(delay_ms),
        data: json!({"choices": [{"delta": delta}]}).to_string(),
    }
}

fn default_plan() -> LoadPlan {
    let prompts = Prompts::Synthetic {
        lengths: Lengths::Fixed(4),
        prefixes: 0,
        prefix_tokens: 0,
    };
    LoadPlan::new(Workload::new(prompts, None), 1)
}

fn runner<S: Sender>(plan: LoadPlan, server: S) -> Runner<S> {
    Runner {
        plan: Arc::new(plan),
        sender: Arc::new(server),
        observer: Arc::new(NoObserver),
        label: String::new(),
        stop: CancellationToken::new(),
    }
}

/// Runs one stage against `server`.
async fn run_stage(plan: LoadPlan, spec: StageSpec, server: impl Sender) -> StageResult {
    let run_index = 0;
    let mut stages = runner(plan, server).run_stages(&[spec], run_index).await;
    stages.remove(0)
}

/// Returns a closed loop, in which each client sends again when its reply has ended. It ends after
/// `requests`.
fn closed_loop(concurrency: u32, requests: u64) -> StageSpec {
    StageSpec {
        arrivals: ArrivalPattern::CLOSED,
        concurrency: Some(concurrency),
        requests: Some(requests),
        duration: None,
    }
}

/// Returns a closed loop that ends after `duration`.
fn timed_closed_loop(concurrency: u32, duration: Duration) -> StageSpec {
    StageSpec {
        requests: None,
        duration: Some(duration),
        ..closed_loop(concurrency, 0)
    }
}

/// Returns a stage that sends `rate` evenly spaced requests a second, whatever the replies do.
fn even_rate(rate: f64, seconds: u64) -> StageSpec {
    StageSpec {
        arrivals: ArrivalPattern::Open {
            rate,
            ramp_to: None,
            burstiness: None,
        },
        concurrency: None,
        requests: None,
        duration: Some(Duration::from_secs(seconds)),
    }
}

/// Returns, for each client, the seconds at which it sent its requests.
fn send_times(stage: &StageResult) -> Vec<Vec<f64>> {
    let clients = stage.stats.frame_times.as_ref().unwrap().values();
    clients
        .map(|requests| requests.iter().map(|times| times[0]).collect())
        .collect()
}

/// Asserts that a number was measured, and is within 1% of `expected`.
#[track_caller]
fn assert_near(found: Option<f64>, expected: f64) {
    let error = found.unwrap() / expected - 1.0;
    assert!(error.abs() < 0.01, "{found:?} is not {expected}");
}

#[tokio::test(start_paused = true)]
async fn an_empty_first_event_is_not_the_first_token() {
    let server = replying(vec![text_after(5, ""), text_after(295, "Hi")]);
    let stats = run_stage(default_plan(), closed_loop(4, 20), server)
        .await
        .stats;
    assert_near(stats.ttft.mean_ms(), 300.0);
    assert_eq!(stats.completed, 20);
    assert_eq!(stats.tpot.mean_ms(), None);
}

#[tokio::test(start_paused = true)]
async fn an_event_may_hold_several_tokens() {
    let mut events = vec![text_after(40, " a b c d"); 100];
    let usage = json!({"prompt_tokens": 4, "completion_tokens": 400});
    events.push(Event {
        delay: Duration::ZERO,
        data: json!({"choices": [], "usage": usage}).to_string(),
    });
    let stage = run_stage(default_plan(), closed_loop(1, 1), replying(events)).await;
    assert_eq!(stage.stats.output_tokens, 400);
    assert_near(stage.stats.tpot.mean_ms(), 10.0);
    assert_near(stage.stats.itl.mean_ms(), 40.0);
    assert_near(Some(stage.per_second(stage.stats.output_tokens)), 100.0);
    assert_near(stage.peak_tokens_per_second(), 100.0);
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_a_free_client_counts_as_latency() {
    let spec = StageSpec {
        concurrency: Some(1),
        requests: Some(8),
        duration: None,
        ..even_rate(10.0, 0)
    };
    let server = replying(vec![text_after(500, "Hi")]);
    let stats = run_stage(default_plan(), spec, server).await.stats;
    // Request n, from 0, is due at 100n ms and ends at 500(n + 1) ms.
    assert_near(stats.end_to_end.mean_ms(), 1900.0);
    assert_near(stats.end_to_end.percentile_ms(100.0), 3300.0);
    assert_near(stats.service_time.mean_ms(), 500.0);
    assert_eq!(
        stats.send_lag.mean_ms(),
        Some(0.0),
        "a concurrency limit that the user set is not the tester's fault"
    );
}

#[tokio::test(start_paused = true)]
async fn requests_keep_coming_while_the_server_is_frozen() {
    let start = Instant::now();
    let server = ScriptedServer(move |_: &GenerationRequest| {
        let now_ms = start.elapsed().as_millis() as u64;
        let is_frozen = (2000..7000).contains(&now_ms);
        let delay_ms = if is_frozen { 7000 - now_ms } else { 10 };
        vec![text_after(delay_ms, "Hi")]
    });
    let stats = run_stage(default_plan(), even_rate(100.0, 10), server)
        .await
        .stats;
    // Half of the requests meet the freeze, and their waits are spread evenly up to 5 s.
    assert_eq!(stats.completed, 1000);
    assert_near(stats.end_to_end.percentile_ms(75.0), 2500.0);
    assert_near(stats.end_to_end.percentile_ms(99.0), 4900.0);
}

#[tokio::test(start_paused = true)]
async fn requests_that_never_got_a_free_client_miss_the_slo() {
    let plan = LoadPlan {
        slo: "e2el=1h".parse().ok(),
        ..default_plan()
    };
    let spec = StageSpec {
        concurrency: Some(1),
        ..even_rate(10.0, 10)
    };
    let server = replying(vec![text_after(501, "Hi")]);
    let stats = run_stage(plan, spec, server).await.stats;
    assert_eq!(stats.completed, 20);
    assert_eq!(stats.unsent, 80);
    assert_eq!(stats.slo_attainment(), 0.2);
}

#[tokio::test(start_paused = true)]
async fn a_stagger_spaces_the_starts_without_counting_as_latency() {
    let plan = LoadPlan {
        keep_frame_times: true,
        ..default_plan()
    };
    let spec = StageSpec {
        arrivals: ArrivalPattern::Closed { stagger: ms(300) },
        ..closed_loop(3, 6)
    };
    let stage = run_stage(plan, spec, replying(vec![text_after(1000, "Hi")])).await;
    assert_eq!(send_times(&stage), [[0.0, 1.0], [0.3, 1.3], [0.6, 1.6]]);
    assert_near(stage.stats.end_to_end.percentile_ms(100.0), 1000.0);
}

#[tokio::test(start_paused = true)]
async fn streams_that_are_cut_at_the_deadline_count_their_tokens_so_far() {
    let plan = LoadPlan {
        cut_at_deadline: true,
        ..default_plan()
    };
    let server = replying(vec![text_after(100, "a"); 7]);
    let stage = run_stage(plan, timed_closed_loop(2, ms(1050)), server).await;
    // Each client completes a reply of 7 tokens, and gets 3 tokens of its next reply.
    assert_eq!(stage.stats.completed, 2);
    assert_eq!(stage.stats.cut, 2);
    assert_eq!(stage.stats.output_tokens, 20);
    assert_eq!(stage.duration, ms(1050));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_cut_with_its_first_token_overdue_misses_the_slo() {
    let plan = LoadPlan {
        cut_at_deadline: true,
        slo: "ttft=300ms".parse().ok(),
        ..default_plan()
    };
    let start = Instant::now();
    let server = ScriptedServer(move |_: &GenerationRequest| {
        let is_first_request = start.elapsed().is_zero();
        let delay_ms = if is_first_request { 10 } else { 5000 };
        vec![text_after(delay_ms, "a")]
    });
    let stats = run_stage(plan, timed_closed_loop(1, ms(1000)), server)
        .await
        .stats;
    assert_eq!(stats.cut_before_first_token, 1);
    assert_eq!(stats.slo_attainment(), 0.5);
}

#[tokio::test(start_paused = true)]
async fn a_conversation_repeats_its_history_and_waits_between_turns() {
    let prompts = Arc::new(Mutex::new(Vec::new()));
    let received = prompts.clone();
    let server = ScriptedServer(move |request: &GenerationRequest| {
        received.lock().push(request.prompt.clone());
        vec![text_after(10, "Yes")]
    });
    let workload = Workload {
        turns: 2,
        ..Workload::new(Prompts::Fixed("Hi".into()), None)
    };
    let plan = LoadPlan {
        template: Some(Template::Llama),
        think_time: ms(1000),
        ..LoadPlan::new(workload, 1)
    };
    let stage = run_stage(plan, closed_loop(1, 3), server).await;
    assert_eq!(
        *prompts.lock(),
        [
            "<s>[INST] Hi [/INST]",
            "<s>[INST] Hi [/INST]Yes</s><s>[INST] Hi [/INST]",
            "<s>[INST] Hi [/INST]"
        ]
    );
    // The think time comes only between the turns of one conversation, so it passes once.
    assert_eq!(stage.duration, ms(1030));
    assert_eq!(stage.stats.end_to_end.mean_ms(), Some(10.0));
}

#[tokio::test(start_paused = true)]
async fn a_trace_is_replayed_at_its_own_times_divided_by_the_speed() {
    let mut trace = Trace::default();
    for arrival_ms in [0, 4000, 4000, 10_000] {
        trace.push(ms(arrival_ms), 5, 1, &[]);
    }
    let workload = Workload::new(Prompts::Trace { trace, scale: 1.0 }, None);
    let plan = LoadPlan {
        keep_frame_times: true,
        ..LoadPlan::new(workload, 1)
    };
    let spec = StageSpec {
        arrivals: ArrivalPattern::Replay { speed: 4.0 },
        concurrency: None,
        requests: None,
        duration: None,
    };
    let stage = run_stage(plan, spec, replying(vec![text_after(9000, "a")])).await;
    assert_eq!(send_times(&stage), [[0.0], [1.0], [1.0], [2.5]]);
}

#[tokio::test(start_paused = true)]
async fn the_search_finds_a_servers_capacity() {
    let plan = LoadPlan {
        slo: "e2el=300ms".parse().ok(),
        ..default_plan()
    };
    let server = SerialServer {
        busy_until: Mutex::new(Instant::now()),
    };
    let (stages, result) = runner(plan, server)
        .find_max_rate(even_rate(1.0, 20), 0.95)
        .await;
    let max_rate = result.max_rate.unwrap();
    assert!((9.4..=10.2).contains(&max_rate), "{result:?}");
    assert!(stages.len() < 10, "{result:?}");
}

#[tokio::test(start_paused = true)]
async fn the_concurrency_holds_after_the_first_requests_end() {
    let server = replying(vec![text_after(5000, "a")]);
    let stage = run_stage(default_plan(), closed_loop(320, 1280), server).await;
    for second in &stage.stats.timeline.seconds()[..20] {
        assert_eq!(second.open_requests, 320.0);
    }
}
