//! The lines of `usher status` that show how much an endpoint's fallbacks are used.

use super::MAX_REASON_CHARS;
use crate::{protocol::status::FallbackStatus, text::excerpt};

/// Returns a line for each fallback in order of preference, and one more for each that has a problem.
pub fn fallback_lines(fallbacks: &[FallbackStatus]) -> Vec<String> {
    let mut lines = Vec::new();
    for fallback in fallbacks {
        let name = excerpt(&fallback.name, MAX_REASON_CHARS);
        lines.push(format!("Fallback {name} {}", describe_use(fallback)));
        if let Some(problem) = &fallback.problem {
            let problem = excerpt(problem, MAX_REASON_CHARS);
            lines.push(format!("Fallback {name} has a PROBLEM: {problem}"));
        }
    }
    lines
}

/// Returns a text such as "(hosted): 12 requests, $1.20 of $50.00 today".
fn describe_use(fallback: &FallbackStatus) -> String {
    let plural = if fallback.requests == 1 { "" } else { "s" };
    let requests = format!("{} request{plural}", fallback.requests);
    if !fallback.hosted {
        return format!("(endpoint): {requests}");
    }
    match (fallback.dollars_today, fallback.dollars_per_day) {
        (Some(spent), Some(cap)) => format!(
            "(hosted): {requests}, {} of {} today",
            format_spend(spent),
            format_spend(cap)
        ),
        _ => format!("(hosted): {requests}, no daily cap"),
    }
}

/// Formats dollars, with more digits for an amount that would otherwise show as nothing.
fn format_spend(dollars: f64) -> String {
    let decimals = if dollars > 0.0 && dollars < 0.01 {
        4
    } else {
        2
    };
    format!("${dollars:.decimals$}")
}
