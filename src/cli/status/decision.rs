//! The text of `usher status --request`: which worker each attempt of a request got and why, and
//! its outcome beside the forecast.

use jiff::Timestamp;

use super::MAX_REASON_CHARS;
use crate::{
    protocol::{
        decision::{Candidate, Decision},
        trouble::RequestOutcome,
    },
    report::table::{format_millis, printable, table},
    text::excerpt,
};

/// A leading `>` aligns a column to the right. Three headings differ from the fields of
/// [`Candidate`]: "slot" is `tier` (free, crowded or full), "load" is `in_flight`, and "warm
/// tokens" is `cached_tokens`.
const CANDIDATE_HEADINGS: [&str; 7] = [
    "worker",
    "slot",
    ">score",
    ">wait s",
    ">finish s",
    ">load",
    ">warm tokens",
];
/// The last three columns are in tokens.
const COMPARISON_HEADINGS: [&str; 7] = [
    "",
    ">queue",
    ">first token",
    ">duration",
    ">prompt",
    ">cached",
    ">output",
];

/// Returns a paragraph for each routing decision.
pub fn render_decisions(decisions: &[Decision]) -> String {
    let mut paragraphs: Vec<_> = decisions.iter().map(render_decision).collect();
    if decisions.iter().any(has_comparison) {
        paragraphs.push(
            "A forecast counts from the choice of the worker, and an outcome from the request's \
             arrival. ~ marks an estimate."
                .into(),
        );
    }
    printable(&paragraphs.join("\n\n"))
}

fn render_decision(decision: &Decision) -> String {
    let verdict = match &decision.worker {
        Some(worker) => format!("{} chose {worker}", decision.policy),
        None if decision.outcome == RequestOutcome::Cancelled => "the client left".into(),
        None if decision.outcome == RequestOutcome::Open => "it has no worker".into(),
        None => "it was refused".into(),
    };
    let reason = excerpt(&decision.reason, MAX_REASON_CHARS);
    let mut lines = vec![
        describe_request(decision),
        format!(
            "After {} ms in the queue, {verdict}: {}.",
            decision.queued_ms,
            reason.trim_end_matches('.')
        ),
    ];
    if !decision.candidates.is_empty() {
        let rows = decision.candidates.iter().map(candidate_row);
        lines.push(table(CANDIDATE_HEADINGS, rows));
    }
    // A released gateway gives no outcome.
    if decision.outcome != RequestOutcome::Unknown {
        let after = decision
            .duration_ms
            .filter(|_| decision.outcome != RequestOutcome::Unused)
            .map(|millis| format!(", after {}", format_millis(millis)));
        let outcome = decision.outcome.name();
        lines.push(format!("Outcome: {outcome}{}.", after.unwrap_or_default()));
    }
    // A refusal's failure may only repeat its reason.
    if let Some(failure) = &decision.failure
        && (decision.worker.is_some() || *failure != decision.reason)
    {
        let failure = excerpt(failure, MAX_REASON_CHARS);
        lines.push(format!("That attempt failed: {failure}"));
    }
    if has_comparison(decision) {
        let rows = [forecast_row(decision), outcome_row(decision)];
        lines.push(table(COMPARISON_HEADINGS, rows));
    }
    lines.join("\n")
}

fn has_comparison(decision: &Decision) -> bool {
    decision.worker.is_some() && decision.outcome != RequestOutcome::Unknown
}

/// Says who asked for what, as far as the gateway knew that before any refusal.
fn describe_request(decision: &Decision) -> String {
    let time = Timestamp::from_millisecond(decision.unix_ms.cast_signed()).unwrap_or_default();
    let caller = match &*decision.key {
        "" => "a client with no valid key".into(),
        key => format!("key {key}"),
    };
    let endpoint = excerpt(&decision.endpoint, MAX_REASON_CHARS);
    let deed = match (decision.output_tokens, decision.prompt_tokens) {
        _ if endpoint.is_empty() => "made a request".into(),
        (0, 0) => format!("made a request to {endpoint}"),
        // The tokens "asked for" are the output that the gateway expected, which need not be the
        // client's limit.
        (output, 0) => format!("asked {endpoint} for {output} tokens"),
        (output, prompt) => {
            format!("asked {endpoint} for {output} tokens, on a prompt of about {prompt}")
        }
    };
    format!("{time}: {caller} {deed}.")
}

fn forecast_row(decision: &Decision) -> [String; 7] {
    let chosen = decision.candidates.first();
    let duration = chosen.map(|chosen| format_millis((chosen.finish * 1000.0).round() as u64));
    let cached = chosen.map(|chosen| chosen.cached_tokens.to_string());
    [
        "forecast".into(),
        String::new(),
        String::new(),
        duration.unwrap_or_default(),
        decision.prompt_tokens.to_string(),
        cached.unwrap_or_default(),
        decision.output_tokens.to_string(),
    ]
}

fn outcome_row(decision: &Decision) -> [String; 7] {
    let [prompt, cached, output] = decision.usage.map_or_else(Default::default, |usage| {
        let mark = if usage.estimated { "~" } else { "" };
        let cached = usage.cached_tokens.map(|tokens| tokens.to_string());
        [
            format!("{mark}{}", usage.prompt_tokens),
            cached.unwrap_or_default(),
            format!("{mark}{}", usage.completion_tokens),
        ]
    });
    [
        "outcome".into(),
        format_millis(decision.queued_ms),
        decision.ttft_ms.map(format_millis).unwrap_or_default(),
        decision.duration_ms.map(format_millis).unwrap_or_default(),
        prompt,
        cached,
        output,
    ]
}

fn candidate_row(candidate: &Candidate) -> [String; 7] {
    [
        candidate.worker.to_string(),
        candidate.tier.name().into(),
        format!("{:.3}", candidate.score),
        format!("{:.3}", candidate.wait),
        format!("{:.3}", candidate.finish),
        candidate.in_flight.to_string(),
        candidate.cached_tokens.to_string(),
    ]
}
