//! The lines of `usher status` that say what has gone wrong at an endpoint, and how fast it is.
//!
//! A released gateway sends none of these facts, and then there are no lines.

use std::cmp::Reverse;

use jiff::Timestamp;

use super::MAX_REASON_CHARS;
use crate::{
    protocol::{
        status::{EndpointStatus, WorkerStatus},
        trouble::{EndpointHealth, HealthState, KeyErrors, LastError, RecentOutcomes},
    },
    report::table::format_millis,
    text::excerpt,
};

/// How many workers, and how many keys, get a line about their errors. `--json` has the rest.
const MAX_ERROR_LINES: usize = 10;

/// Returns the word for an endpoint's health, or `None` if the gateway has given no verdict.
pub fn health_word(health: &EndpointHealth) -> Option<&'static str> {
    match health.state {
        HealthState::Ok => Some("ok"),
        HealthState::Idle => Some("idle"),
        HealthState::Starting => Some("starting"),
        HealthState::Degraded => Some("DEGRADED"),
        HealthState::Failing => Some("FAILING"),
        HealthState::Stuck => Some("STUCK"),
        HealthState::Down => Some("DOWN"),
        HealthState::Unknown if health.reason.is_empty() => None,
        // A later release may have more states. Its reason still says what is wrong.
        HealthState::Unknown => Some("UNKNOWN"),
    }
}

/// Returns the lines above an endpoint's table of workers: the reason for its health, the last
/// minute's requests, and the latest error.
pub fn summary_lines(endpoint: &EndpointStatus) -> Vec<String> {
    let EndpointStatus { health, recent, .. } = endpoint;
    let mut lines = Vec::new();
    if let Some(word) = health_word(health)
        && !health.reason.is_empty()
    {
        let reason = excerpt(&health.reason, MAX_REASON_CHARS);
        lines.push(format!("{} is {word}: {reason}", endpoint.name));
    }
    if recent.requests > 0 {
        let latency = endpoint.latency;
        let mut parts = vec![describe_outcomes(recent)];
        parts.extend(describe_percentiles(
            "duration",
            latency.duration_p50_ms,
            latency.duration_p95_ms,
        ));
        parts.extend(describe_percentiles(
            "first token",
            latency.ttft_p50_ms,
            latency.ttft_p95_ms,
        ));
        lines.push(format!("Last minute: {}", parts.join("; ")));
    }
    if let Some(error) = &recent.last_error {
        lines.push(format!("Latest error {}", describe_error(error)));
    }
    lines
}

/// Returns a line for each worker and each key that has had errors in the last minute, worst first,
/// and for each worker that is flagged as lacking a route or a model.
pub fn error_lines(endpoint: &EndpointStatus) -> Vec<String> {
    let mut workers: Vec<_> = endpoint
        .workers
        .iter()
        .filter(|worker| worker.errors.failed_recently > 0)
        .collect();
    workers.sort_by_key(|worker| Reverse(worker.errors.failed_recently));
    let mut lines = first_lines(workers.into_iter().map(worker_line), "workers");
    let flagged = endpoint.workers.iter().filter(|worker| is_flagged(worker));
    let flagged: Vec<_> = flagged.map(flagged_line).collect();
    lines.extend(first_lines(flagged.into_iter(), "flagged workers"));
    lines.extend(first_lines(
        endpoint.key_errors.iter().map(key_line),
        "keys",
    ));
    lines
}

/// Returns a paragraph about the requests that have reached no endpoint, if there are any.
pub fn early_refusals_paragraph(refusals: &[KeyErrors]) -> Option<String> {
    let lines = first_lines(refusals.iter().map(key_line), "keys").join("\n");
    let heading = "Refused in the last minute before reaching an endpoint:";
    (!lines.is_empty()).then(|| format!("{heading}\n{lines}"))
}

/// Returns a line that names the endpoints which need an operator, if there are any.
pub fn troubled_endpoints_line(endpoints: &[EndpointStatus]) -> Option<String> {
    let troubled: Vec<_> = endpoints.iter().filter_map(worst_trouble).collect();
    (!troubled.is_empty()).then(|| format!("In trouble: {}", troubled.join(", ")))
}

/// Returns a clause such as "chat is DOWN". A flagged worker and a fallback's problem count too,
/// although no request may have suffered yet.
fn worst_trouble(endpoint: &EndpointStatus) -> Option<String> {
    let name = &endpoint.name;
    let is_healthy = matches!(
        endpoint.health.state,
        HealthState::Ok | HealthState::Idle | HealthState::Starting
    );
    if !is_healthy && let Some(word) = health_word(&endpoint.health) {
        return Some(format!("{name} is {word}"));
    }
    if endpoint.workers.iter().any(is_flagged) {
        return Some(format!("{name} has a worker that lacks a route or model"));
    }
    let mut fallbacks = endpoint.fallbacks.iter();
    let has_problem = fallbacks.any(|fallback| fallback.problem.is_some());
    has_problem.then(|| format!("{name} has a fallback with a problem"))
}

fn is_flagged(worker: &WorkerStatus) -> bool {
    !worker.lacks.is_empty()
}

fn flagged_line(worker: &WorkerStatus) -> String {
    format!(
        "Worker {} keeps answering 404, so other workers get its requests for: {}",
        display_name(worker),
        excerpt(&worker.lacks.join(", "), MAX_REASON_CHARS)
    )
}

fn first_lines(lines: impl ExactSizeIterator<Item = String>, noun: &str) -> Vec<String> {
    let left_out = lines.len().saturating_sub(MAX_ERROR_LINES);
    let mut shown: Vec<_> = lines.take(MAX_ERROR_LINES).collect();
    if left_out > 0 {
        shown.push(format!("More {noun} with errors: {left_out}; see --json"));
    }
    shown
}

/// Returns a launched worker's short name, or any other worker's id. It does not read the status's
/// `name`, which a released gateway does not send.
pub(super) fn display_name(worker: &WorkerStatus) -> String {
    match &worker.launch {
        Some(launch) => launch.display_name(),
        None => worker.id.to_string(),
    }
}

fn worker_line(worker: &WorkerStatus) -> String {
    format!(
        "Worker {}: {} failed in the last minute{}",
        display_name(worker),
        worker.errors.failed_recently,
        latest_error_clause(worker.errors.last_error.as_ref())
    )
}

fn key_line(KeyErrors { key, recent }: &KeyErrors) -> String {
    let caller = match &**key {
        "" => "No valid key".into(),
        key => format!("Key {key}"),
    };
    format!(
        "{caller}: {}{}",
        describe_outcomes(recent),
        latest_error_clause(recent.last_error.as_ref())
    )
}

fn latest_error_clause(error: Option<&LastError>) -> String {
    error.map_or_else(String::new, |error| {
        format!("; the latest {}", describe_error(error))
    })
}

/// Returns a text such as "120 requests, 40 failed, 2 invalid".
fn describe_outcomes(recent: &RecentOutcomes) -> String {
    let plural = if recent.requests == 1 { "" } else { "s" };
    let mut parts = vec![format!("{} request{plural}", recent.requests)];
    for (count, what) in [
        (recent.failed, "failed"),
        (recent.refused, "refused"),
        (recent.limited, "over a limit or budget"),
        (recent.invalid, "invalid"),
    ] {
        if count > 0 {
            parts.push(format!("{count} {what}"));
        }
    }
    parts.join(", ")
}

fn describe_percentiles(what: &str, p50_ms: Option<u64>, p95_ms: Option<u64>) -> Option<String> {
    let median = format_millis(p50_ms?);
    let p95 = format_millis(p95_ms?);
    Some(format!("{what} p50 {median}, p95 {p95}"))
}

/// Returns a text such as "at 10:19:08Z (request 6612): the engine answered 500". It gives a time
/// and not an age, because this machine's clock may differ from the gateway's.
fn describe_error(error: &LastError) -> String {
    let time = Timestamp::from_millisecond(error.unix_ms.cast_signed()).unwrap_or_default();
    let request = match &error.request_id {
        Some(id) => format!(" (request {})", excerpt(id, MAX_REASON_CHARS)),
        None => String::new(),
    };
    let message = excerpt(&error.message, MAX_REASON_CHARS);
    format!("at {}{request}: {message}", time.strftime("%H:%M:%SZ"))
}
