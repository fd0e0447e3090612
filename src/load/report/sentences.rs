//! The lines of prose that a load test's terminal and HTML outputs share.
//!
//! A stage is a period of the test at one level of load. A request is cut when the tester drops it,
//! as on Ctrl-C. The SLO is the latency limits of `--slo`.

use crate::{
    load::{rate_search::SearchResult, sample::CountSource, stage::StageResult},
    report::table::format_number,
};

/// Returns a stage's headline, such as `98 completed, 2 failed, in 12.5 s`.
pub fn headline(stage: &StageResult) -> String {
    let stats = &stage.stats;
    let mut line = format!("{} completed, {} failed", stats.completed, stats.failed);
    if stats.cut > 0 {
        line += &format!(", {} cut short", stats.cut);
    }
    line += &format!(", in {:.1} s", stage.duration.as_secs_f64());
    if stage.interrupted {
        line += " (interrupted)";
    }
    line
}

/// Returns a line for each of the stage's totals, and for anything that qualifies them.
pub fn details(stage: &StageResult) -> Vec<String> {
    let stats = &stage.stats;
    let mut lines = Vec::new();
    if stats.output_tokens + stats.completed > 0 {
        lines.push(throughput(stage));
    }
    lines.extend(achieved_load(stage));
    if stats.cut_before_first_token > 0 {
        let count = stats.cut_before_first_token;
        lines.push(format!(
            "{count} were cut before a first token, so the latencies understate"
        ));
    }
    if stats.empty_replies > 0 {
        lines.push(format!("{} replies had no output", stats.empty_replies));
    }
    if stats.unsent > 0 {
        let count = stats.unsent;
        lines.push(format!(
            "{count} more were due but never sent, so the latencies understate"
        ));
    }
    if stats.has_slo() {
        // Goodput is the rate of requests that met the SLO.
        let goodput = format_number(stage.per_second(stats.met_slo));
        let percent = stats.slo_attainment() * 100.0;
        lines.push(format!(
            "goodput {goodput} requests/s: {percent:.1}% met the SLO"
        ));
    }
    if let Some(share) = stats.cached_share()
        && share > 0.0
    {
        let percent = share * 100.0;
        lines.push(format!("{percent:.1}% of prompt tokens were cached"));
    }
    if let Some(dollars) = stage.pool_dollars_per_million_tokens() {
        let dollars = format_number(dollars);
        lines.push(format!(
            "${dollars} per million output tokens, over the workers used"
        ));
    }
    lines
}

fn throughput(stage: &StageResult) -> String {
    let stats = &stage.stats;
    format!(
        "{} requests/s, {} output tokens/s; {} tokens in{}, {} out{}",
        format_number(stage.per_second(stats.completed)),
        format_number(stage.per_second(stats.output_tokens)),
        stats.input_tokens,
        source_note(stats.input_source),
        stats.output_tokens,
        source_note(stats.output_source),
    )
}

/// Returns the note that follows a token count that did not come from the engine.
fn source_note(source: CountSource) -> &'static str {
    match source {
        CountSource::Engine => "",
        CountSource::Tokenizer => " (by tokenizer)",
        CountSource::Estimate => " (estimated)",
    }
}

/// Describes the rate that a stage with a set rate achieved. For any other stage, it says so if the
/// stage never reached its concurrency.
fn achieved_load(stage: &StageResult) -> Option<String> {
    let peak_open = stage.stats.peak_open;
    if stage.spec.arrivals.rate().is_some() {
        let rate = format_number(stage.achieved_rate());
        return Some(format!(
            "sent {rate} requests/s, with at most {peak_open} open"
        ));
    }
    let concurrency = u64::from(stage.spec.concurrency?);
    (peak_open < concurrency).then(|| format!("only {peak_open} were ever open at once"))
}

/// Returns the conclusion of `--find-max`.
pub fn search_conclusion(result: &SearchResult) -> String {
    let goal = format!("{}% of requests within the SLO", result.slo_target * 100.0);
    let Some(rate) = result.max_rate else {
        return format!("No rate that was tried had {goal}.");
    };
    if result.limited_by_tester {
        format!("At least {rate} requests/s have {goal}; the tester could not go higher.")
    } else if let Some(failed) = result.failed_rate
        && result.finished
    {
        format!("The highest rate with {goal} is {rate} requests/s; {failed} was too many.")
    } else {
        format!("At least {rate} requests/s have {goal}; the search ended there.")
    }
}
