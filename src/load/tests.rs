//! Ways in which load testers mislead, on a paused clock: the figures have to come out exactly.

use http::HeaderMap;
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    listen::listen,
    workload::{Lengths, Prompts},
    *,
};
use crate::{
    dialect::{Reader, Reading},
    protocol::backend::Backend,
};

/// A chat server whose reply to each request is a list of waits and events.
struct Scripted<F>(F);

impl<F: Fn(&Generation) -> Vec<(Duration, String)> + Send + Sync + 'static> Sender for Scripted<F> {
    async fn send(&self, request: &Generation, sample: &mut Sample) -> Result<(), Failure> {
        let reading = Reading {
            stream: true,
            prompt_bytes: 0,
            text: None,
            limit: 1 << 20,
        };
        let mut reader = Reader::new(Backend::OpenAiChat.generator(), reading, &HeaderMap::new());
        for (wait, data) in self.0(request)
            .into_iter()
            .chain([(Duration::ZERO, "[DONE]".into())])
        {
            if !wait.is_zero() {
                sleep(wait).await;
            }
            let _ = listen(
                Ok(Some(format!("data: {data}\n\n").into())),
                &mut reader,
                sample,
            )?;
        }
        listen(Ok(None), &mut reader, sample).map(drop)
    }
}

struct Unobserved;

impl Observer for Unobserved {}

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn text(after_ms: u64, content: &str) -> (Duration, String) {
    (
        ms(after_ms),
        json!({"choices": [{"delta": {"role": "assistant", "content": content}}]}).to_string(),
    )
}

fn plan() -> Plan {
    Plan::new(
        Workload::new(
            Prompts::MadeUp {
                lengths: Lengths::Fixed(4),
                prefixes: 0,
                prefix_tokens: 0,
            },
            None,
        ),
        1,
    )
}

fn run<S: Sender>(plan: Plan, sender: S) -> Run<S> {
    let (plan, sender) = (Arc::new(plan), Arc::new(sender));
    Run {
        plan,
        sender,
        observer: Arc::new(Unobserved),
        label: String::new(),
        stop: CancellationToken::new(),
    }
}

async fn measure(plan: Plan, pace: Pace, sender: impl Sender) -> Stage {
    run(plan, sender).stages(&[pace], 0).await.remove(0)
}

fn closed(concurrency: u32, requests: u64) -> Pace {
    Pace {
        arrivals: Arrivals::CLOSED,
        concurrency: Some(concurrency),
        requests: Some(requests),
        duration: None,
    }
}

fn even(rate: f64, seconds: u64) -> Pace {
    let arrivals = Arrivals::Open {
        rate,
        ramp_to: None,
        burstiness: None,
    };
    Pace {
        arrivals,
        concurrency: None,
        requests: None,
        duration: Some(Duration::from_secs(seconds)),
    }
}

#[track_caller]
fn assert_near(figure: Option<f64>, expected: f64) {
    assert!(
        (figure.unwrap() / expected - 1.0).abs() < 0.01,
        "{figure:?} is not {expected}"
    );
}

#[tokio::test(start_paused = true)]
async fn an_empty_first_event_is_not_the_first_token() {
    let stage = measure(
        plan(),
        closed(4, 20),
        Scripted(|_: &_| vec![text(5, ""), text(295, "Hi")]),
    )
    .await;
    assert_near(stage.stats.ttft.mean_ms(), 300.0);
    assert_eq!(
        (stage.stats.completed, stage.stats.tpot.mean_ms()),
        (20, None)
    );
}

#[tokio::test(start_paused = true)]
async fn an_event_may_hold_several_tokens() {
    let usage =
        json!({"choices": [], "usage": {"prompt_tokens": 4, "completion_tokens": 400}}).to_string();
    let script = move |_: &_| {
        [
            vec![text(40, " a b c d"); 100],
            vec![(ms(0), usage.clone())],
        ]
        .concat()
    };
    let stage = measure(plan(), closed(1, 1), Scripted(script)).await;
    assert_eq!(stage.stats.output_tokens, 400);
    assert_near(stage.stats.tpot.mean_ms(), 10.0);
    assert_near(stage.stats.itl.mean_ms(), 40.0);
    assert_near(Some(stage.per_second(stage.stats.output_tokens)), 100.0);
    assert_near(stage.peak_tokens_per_second(), 100.0);
}

#[tokio::test(start_paused = true)]
async fn the_wait_behind_the_testers_own_cap_counts() {
    let pace = Pace {
        concurrency: Some(1),
        requests: Some(8),
        duration: None,
        ..even(10.0, 0)
    };
    let stage = measure(plan(), pace, Scripted(|_: &_| vec![text(500, "Hi")])).await;
    assert_near(stage.stats.end_to_end.mean_ms(), 1900.0);
    assert_near(stage.stats.end_to_end.percentile_ms(100.0), 3300.0);
    assert_near(stage.stats.service.mean_ms(), 500.0);
    assert_eq!(
        stage.stats.send_lag.mean_ms(),
        Some(0.0),
        "a cap that the user set is not the tester's fault"
    );
}

#[tokio::test(start_paused = true)]
async fn a_frozen_server_is_sampled_all_through_its_pause() {
    let start = Instant::now();
    let script = move |_: &_| {
        let now = start.elapsed().as_millis() as u64;
        vec![text(
            if (2000..7000).contains(&now) {
                7000 - now
            } else {
                10
            },
            "Hi",
        )]
    };
    let stage = measure(plan(), even(100.0, 10), Scripted(script)).await;
    assert_eq!(stage.stats.completed, 1000);
    assert_near(stage.stats.end_to_end.percentile_ms(75.0), 2500.0);
    assert_near(stage.stats.end_to_end.percentile_ms(99.0), 4900.0);
}

#[tokio::test(start_paused = true)]
async fn requests_that_the_cap_kept_from_being_sent_miss_the_slo() {
    let plan = Plan {
        slo: "e2el=1h".parse().ok(),
        ..plan()
    };
    let pace = Pace {
        concurrency: Some(1),
        ..even(10.0, 10)
    };
    let stage = measure(plan, pace, Scripted(|_: &_| vec![text(501, "Hi")])).await;
    assert_eq!(
        (
            stage.stats.completed,
            stage.stats.unsent,
            stage.stats.attainment()
        ),
        (20, 80, 0.2)
    );
}

#[tokio::test(start_paused = true)]
async fn a_stagger_spaces_the_starts_without_counting_as_latency() {
    let pace = Pace {
        arrivals: Arrivals::Closed { stagger: ms(300) },
        ..closed(3, 6)
    };
    let stage = measure(
        Plan {
            keep_ticks: true,
            ..plan()
        },
        pace,
        Scripted(|_: &_| vec![text(1000, "Hi")]),
    )
    .await;
    let starts: Vec<Vec<f64>> = stage
        .stats
        .raw_ticks
        .unwrap()
        .values()
        .map(|client| client.iter().map(|t| t[0]).collect())
        .collect();
    assert_eq!(starts, [[0.0, 1.0], [0.3, 1.3], [0.6, 1.6]]);
    assert_near(stage.stats.end_to_end.percentile_ms(100.0), 1000.0);
}

#[tokio::test(start_paused = true)]
async fn streams_that_are_cut_at_the_deadline_count_as_far_as_they_got() {
    let pace = Pace {
        requests: None,
        duration: Some(ms(1050)),
        ..closed(2, 0)
    };
    let stage = measure(
        Plan {
            cut_at_deadline: true,
            ..plan()
        },
        pace,
        Scripted(|_: &_| vec![text(100, "a"); 7]),
    )
    .await;
    assert_eq!(
        (
            stage.stats.completed,
            stage.stats.cut,
            stage.stats.output_tokens,
            stage.duration
        ),
        (2, 2, 20, ms(1050))
    );
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_cut_while_it_starves_has_missed_the_slo() {
    let start = Instant::now();
    let plan = Plan {
        cut_at_deadline: true,
        slo: "ttft=300ms".parse().ok(),
        ..plan()
    };
    let pace = Pace {
        requests: None,
        duration: Some(ms(1000)),
        ..closed(1, 0)
    };
    let stage = measure(
        plan,
        pace,
        Scripted(move |_: &_| vec![text(if start.elapsed().is_zero() { 10 } else { 5000 }, "a")]),
    )
    .await;
    assert_eq!((stage.stats.starved, stage.stats.attainment()), (1, 0.5));
}

#[tokio::test(start_paused = true)]
async fn a_conversation_repeats_what_was_said_and_waits_between_turns() {
    let seen = Arc::new(parking_lot::Mutex::new(Vec::new()));
    let record = seen.clone();
    let script = move |request: &Generation| {
        record.lock().push(request.prompt.clone());
        vec![text(10, "Yes")]
    };
    let workload = Workload {
        turns: 2,
        ..Workload::new(Prompts::Fixed("Hi".into()), None)
    };
    let plan = Plan {
        template: Some(Template::Llama),
        think_time: ms(1000),
        ..Plan::new(workload, 1)
    };
    let stage = measure(plan, closed(1, 3), Scripted(script)).await;
    assert_eq!(
        *seen.lock(),
        [
            "<s>[INST] Hi [/INST]",
            "<s>[INST] Hi [/INST]Yes</s><s>[INST] Hi [/INST]",
            "<s>[INST] Hi [/INST]"
        ]
    );
    assert_eq!(
        (stage.duration, stage.stats.end_to_end.mean_ms()),
        (ms(1030), Some(10.0))
    );
}

#[tokio::test(start_paused = true)]
async fn a_trace_is_replayed_on_its_own_times() {
    let mut trace = workload::Trace::default();
    [0, 4000, 4000, 10_000]
        .into_iter()
        .for_each(|at| trace.push(ms(at), 5, 1, &[]));
    let plan = Plan {
        keep_ticks: true,
        ..Plan::new(Workload::new(Prompts::Trace { trace, scale: 1.0 }, None), 1)
    };
    let pace = Pace {
        arrivals: Arrivals::Replay { speed: 4.0 },
        concurrency: None,
        requests: None,
        duration: None,
    };
    let stage = measure(plan, pace, Scripted(|_: &_| vec![text(9000, "a")])).await;
    let starts: Vec<f64> = stage
        .stats
        .raw_ticks
        .unwrap()
        .values()
        .map(|client| client[0][0])
        .collect();
    assert_eq!(starts, [0.0, 1.0, 1.0, 2.5]);
}

/// Serves one request at a time, in 100 ms.
struct OneAtATime(parking_lot::Mutex<Instant>);

impl Sender for OneAtATime {
    async fn send(&self, _: &Generation, sample: &mut Sample) -> Result<(), Failure> {
        let done = {
            let mut free = self.0.lock();
            *free = Instant::now().max(*free) + ms(100);
            *free
        };
        sleep_until(done).await;
        sample.ended = done;
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn the_search_finds_a_servers_capacity() {
    let run = run(
        Plan {
            slo: "e2el=300ms".parse().ok(),
            ..plan()
        },
        OneAtATime(Instant::now().into()),
    );
    let (stages, finding) = run.find_max(even(1.0, 20), 0.95).await;
    assert!(
        (9.4..=10.2).contains(&finding.max_rate.unwrap()) && stages.len() < 10,
        "{finding:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn the_concurrency_stays_up_after_the_first_wave() {
    let stage = measure(
        plan(),
        closed(320, 1280),
        Scripted(|_: &_| vec![text(5000, "a")]),
    )
    .await;
    assert!(
        stage.stats.timeline[..20]
            .iter()
            .all(|second| second.open == 320.0)
    );
}
