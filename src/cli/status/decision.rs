//! The text of `usher status --request`: which worker each attempt of a request got, and why.

use jiff::Timestamp;

use super::MAX_REASON_CHARS;
use crate::{
    protocol::decision::{Candidate, Decision},
    report::table::table,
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

/// Returns a paragraph for each routing decision.
pub fn render_decisions(decisions: &[Decision]) -> String {
    let paragraphs: Vec<_> = decisions.iter().map(render_decision).collect();
    paragraphs.join("\n\n")
}

fn render_decision(decision: &Decision) -> String {
    let time = Timestamp::from_millisecond(decision.unix_ms.cast_signed()).unwrap_or_default();
    let verdict = match &decision.worker {
        Some(worker) => format!("{} chose {worker}", decision.policy),
        None => "it was refused".into(),
    };
    // The tokens "asked for" are the output that the gateway expected, which need not be the
    // client's limit.
    let mut lines = vec![
        format!(
            "{time}: key {} asked {} for {} tokens, on a prompt of about {}.",
            decision.key, decision.endpoint, decision.output_tokens, decision.prompt_tokens
        ),
        format!(
            "After {} ms in the queue, {verdict}: {}.",
            decision.queued_ms, decision.reason
        ),
    ];
    if !decision.candidates.is_empty() {
        let rows = decision.candidates.iter().map(candidate_row);
        lines.push(table(CANDIDATE_HEADINGS, rows));
    }
    if let Some(failure) = &decision.failure {
        let failure = excerpt(failure, MAX_REASON_CHARS);
        lines.push(format!("That attempt failed: {failure}"));
    }
    lines.join("\n")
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
