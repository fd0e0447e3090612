//! OpenTelemetry spans for the gateway's requests, sent to a collector as OTLP over HTTP.
//!
//! They are off unless OpenTelemetry's usual variables name a collector. A request's span is a child
//! of the client's `traceparent`. Its own children are the wait in the queue, the pick and each
//! attempt, and an attempt is the parent of the engine's spans.
//!
//! Spans hold names, counts and outcomes. They hold no error message, since an engine's may quote
//! the prompt. A thread of its own sends them from a bounded queue, and drops them when that is
//! full, so a slow collector delays no request.

use std::{
    collections::HashMap,
    env,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime},
};

use http::HeaderMap;
use opentelemetry::{
    Context, Key, KeyValue,
    propagation::TextMapPropagator,
    trace::{Span as _, SpanKind, Status, TraceContextExt, Tracer, TracerProvider},
};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    propagation::TraceContextPropagator,
    trace::{SdkTracer, SdkTracerProvider, SpanData, SpanExporter},
};

use crate::protocol::{
    decision::Decision,
    trouble::{RequestOutcome, RequestSummary, UsedTokens},
};

/// How long the process waits at exit for its last spans to be sent.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// The one way of sending spans that usher has.
const PROTOCOL: &str = "http/protobuf";

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// Sends the queued spans when it is dropped.
pub struct SpanFlushGuard(SdkTracerProvider);

impl Drop for SpanFlushGuard {
    fn drop(&mut self) {
        let _ = self.0.shutdown_with_timeout(FLUSH_TIMEOUT);
    }
}

/// Turns spans on if the environment asks for them. Keep the guard until the process ends.
///
/// A setting that cannot work is only a warning, since a platform may set these variables for all of
/// its programs.
pub fn init() -> Option<SpanFlushGuard> {
    otlp_variable("ENDPOINT")?;
    let has_value = |name, value| env::var(name).is_ok_and(|set| set.eq_ignore_ascii_case(value));
    if has_value("OTEL_SDK_DISABLED", "true") || has_value("OTEL_TRACES_EXPORTER", "none") {
        return None;
    }
    if otlp_variable("PROTOCOL").is_some_and(|protocol| protocol != PROTOCOL) {
        tracing::warn!(
            "spans are off, because usher sends only {PROTOCOL}; set OTEL_EXPORTER_OTLP_PROTOCOL to \
             that, and name the collector's HTTP port, which is usually 4318"
        );
        return None;
    }
    // The error is left out, because it may quote a URL that has a password.
    let Ok(exporter) = opentelemetry_otlp::SpanExporter::builder()
        .with_http()
        .build()
    else {
        tracing::warn!(
            "spans are off; give OTEL_EXPORTER_OTLP_ENDPOINT a URL like http://collector:4318, and \
             set no OTEL_EXPORTER_OTLP_COMPRESSION"
        );
        return None;
    };
    let provider = SdkTracerProvider::builder()
        .with_resource(resource())
        .with_batch_exporter(LoggingExporter {
            exporter,
            is_failing: AtomicBool::new(false),
        })
        .build();
    let _ = TRACER.set(provider.tracer("usher"));
    Some(SpanFlushGuard(provider))
}

/// Reads one of the exporter's variables, for traces or else for all signals.
fn otlp_variable(name: &str) -> Option<String> {
    ["OTEL_EXPORTER_OTLP_TRACES_", "OTEL_EXPORTER_OTLP_"]
        .into_iter()
        .filter_map(|prefix| env::var(format!("{prefix}{name}")).ok())
        .find(|value| !value.is_empty())
}

/// Describes this service as the environment does, and names it `usher` if that gives no name.
fn resource() -> Resource {
    let from_environment = Resource::builder().build();
    let name = from_environment.get(&Key::new("service.name"));
    if name.is_some_and(|name| !name.as_str().starts_with("unknown_service")) {
        return from_environment;
    }
    Resource::builder().with_service_name("usher").build()
}

/// Logs when the collector stops taking spans, and when it takes them again.
#[derive(Debug)]
struct LoggingExporter {
    exporter: opentelemetry_otlp::SpanExporter,
    is_failing: AtomicBool,
}

impl SpanExporter for LoggingExporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let result = self.exporter.export(batch).await;
        let was_failing = self.is_failing.swap(result.is_err(), Ordering::Relaxed);
        if result.is_err() && !was_failing {
            tracing::warn!(
                "the collector takes no spans, so they are dropped; check \
                 OTEL_EXPORTER_OTLP_ENDPOINT and OTEL_EXPORTER_OTLP_HEADERS"
            );
        } else if result.is_ok() && was_failing {
            tracing::info!("the collector takes spans again");
        }
        result
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}

/// The spans of one request. It is empty, and costs nothing, while spans are off.
#[derive(Default)]
pub struct RequestSpans(Option<Box<LiveSpans>>);

struct LiveSpans {
    tracer: &'static SdkTracer,
    /// The context of the request's own span.
    request: Context,
    started_at: SystemTime,
    /// The context of the latest attempt's span, until that is ended.
    attempt: Option<Context>,
}

impl RequestSpans {
    /// Starts the span of a request that arrived `age` ago. `headers` gives the client's headers.
    pub fn start(age: Duration, headers: impl FnOnce() -> HeaderMap) -> Self {
        let Some(tracer) = TRACER.get() else {
            return Self(None);
        };
        let carrier: HashMap<String, String> = headers()
            .iter()
            .filter_map(|(name, value)| Some((name.to_string(), value.to_str().ok()?.to_owned())))
            .collect();
        let parent = TraceContextPropagator::new().extract(&carrier);
        let started_at = SystemTime::now() - age;
        let span = tracer
            .span_builder("usher.request")
            .with_kind(SpanKind::Server)
            .with_start_time(started_at)
            .start_with_context(tracer, &parent);
        Self(Some(Box::new(LiveSpans {
            tracer,
            request: parent.with_span(span),
            started_at,
            attempt: None,
        })))
    }

    /// Records a wait for a slot that has just ended, and the pick if it has ended with a worker.
    /// That also starts the attempt's span, after ending that of the `previous` attempt.
    ///
    /// Returns the `traceparent` header for the worker.
    pub fn record_decision(
        &mut self,
        decision: &Decision,
        waited: Duration,
        previous: Option<&Decision>,
    ) -> Option<String> {
        let live = self.0.as_mut()?;
        live.end_attempt(previous);
        let now = SystemTime::now();
        live.start_child("usher.queue", SpanKind::Internal, now - waited, Vec::new())
            .end_with_timestamp(now);

        let worker = KeyValue::new("usher.worker", decision.worker.as_ref()?.to_string());
        let pick = vec![
            worker.clone(),
            KeyValue::new("usher.policy", decision.policy.clone()),
            KeyValue::new("usher.reason", decision.reason.clone()),
            KeyValue::new("usher.candidates", decision.candidates.len() as i64),
        ];
        live.start_child("usher.pick", SpanKind::Internal, now, pick)
            .end_with_timestamp(now);

        let span = live.start_child("usher.attempt", SpanKind::Client, now, vec![worker]);
        let attempt = live.attempt.insert(live.request.with_span(span));
        let mut carrier = HashMap::new();
        TraceContextPropagator::new().inject_context(attempt, &mut carrier);
        carrier.remove("traceparent")
    }

    /// Ends the spans of a closed request, whose latest attempt is `last_attempt`.
    pub fn finish(self, summary: &RequestSummary, last_attempt: Option<&Decision>) {
        let Some(mut live) = self.0 else { return };
        live.end_attempt(last_attempt);
        live.request.span().set_attributes([
            KeyValue::new("usher.request_id", summary.request_id.clone()),
            KeyValue::new("usher.endpoint", summary.endpoint.clone()),
            KeyValue::new("usher.key", summary.key.clone()),
            KeyValue::new("usher.attempts", i64::from(summary.attempts)),
        ]);
        let ending = Ending {
            outcome: summary.outcome,
            usage: summary.usage,
            ttft_ms: summary.ttft_ms,
            duration_ms: Some(summary.duration_ms),
        };
        live.end(&live.request, ending);
    }
}

/// How a request or an attempt has ended. The times count from the request's arrival.
struct Ending {
    outcome: RequestOutcome,
    usage: Option<UsedTokens>,
    ttft_ms: Option<u64>,
    duration_ms: Option<u64>,
}

impl LiveSpans {
    fn start_child(
        &self,
        name: &'static str,
        kind: SpanKind,
        start: SystemTime,
        attributes: Vec<KeyValue>,
    ) -> opentelemetry_sdk::trace::Span {
        self.tracer
            .span_builder(name)
            .with_kind(kind)
            .with_start_time(start)
            .with_attributes(attributes)
            .start_with_context(self.tracer, &self.request)
    }

    fn end_attempt(&mut self, attempt: Option<&Decision>) {
        if let Some((context, attempt)) = self.attempt.take().zip(attempt) {
            let ending = Ending {
                outcome: attempt.outcome,
                usage: attempt.usage,
                ttft_ms: attempt.ttft_ms,
                duration_ms: attempt.duration_ms,
            };
            self.end(&context, ending);
        }
    }

    fn end(&self, context: &Context, ending: Ending) {
        use RequestOutcome::{Failed, Refused, Stalled};
        let span = context.span();
        span.set_attribute(KeyValue::new("usher.outcome", ending.outcome.name()));
        if matches!(ending.outcome, Failed | Stalled | Refused) {
            span.set_status(Status::error(ending.outcome.name()));
        }
        if let Some(usage) = ending.usage {
            span.set_attributes([
                KeyValue::new("gen_ai.usage.input_tokens", i64::from(usage.prompt_tokens)),
                KeyValue::new(
                    "gen_ai.usage.output_tokens",
                    i64::from(usage.completion_tokens),
                ),
                KeyValue::new("usher.usage.estimated", usage.estimated),
            ]);
        }
        if let Some(ttft_ms) = ending.ttft_ms {
            span.set_attribute(KeyValue::new("usher.ttft_ms", ttft_ms as i64));
        }
        // A duration is rounded down, so a millisecond is added to keep the end after the start.
        let since_arrival = |millis: u64| Duration::from_millis(millis.saturating_add(1));
        let end = ending
            .duration_ms
            .and_then(|millis| self.started_at.checked_add(since_arrival(millis)));
        span.end_with_timestamp(end.unwrap_or_else(SystemTime::now));
    }
}
