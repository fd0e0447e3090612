//! The results of `usher plan`, with its scenarios side by side: as a table, as JSON and as an HTML
//! page.
//!
//! A scenario is one config, or a variant of it from `--compare`. A request is good if it meets
//! `--slo`, or without that flag if it gets a slot within the first scenario's `target_queue_time`.

use std::time::Duration;

use maud::{Markup, html};
use serde_json::{Value, json};

use super::traffic::PlannedTraffic;
use crate::{
    config::Fallback,
    report::{
        page::{
            self,
            chart::{Chart, Series},
        },
        table::{format_number, table},
    },
    sim::fleet::{Hardware, PoolSetup, ReplayTotals, TimeSlice},
};

/// A leading `>` aligns a column to the right. "settings" is the scenario's name, "cold starts"
/// counts workers started after the traffic began, "found no worker" counts requests that arrived
/// while none was ready, and "most" is the peak number of workers.
const HEADINGS: [&str; 9] = [
    "settings",
    ">dollars",
    ">good %",
    ">failed",
    ">first token p95 s",
    ">cold starts",
    ">found no worker",
    ">mean workers",
    ">most",
];
/// The headings of a second table, which splits the dollars if there are fallbacks.
const FALLBACK_HEADINGS: [&str; 4] = [
    "settings",
    ">sent to fallbacks %",
    ">dollars for fallbacks",
    ">dollars for workers",
];
const SECONDS_PER_HOUR: f64 = 3600.0;
/// The charts count time in minutes for a replay of up to this many seconds, and else in hours.
const MAX_SECONDS_SHOWN_IN_MINUTES: u64 = 3 * 3600;

/// The results of all scenarios, and what they were given.
pub struct PlanReport<'a> {
    pub traffic: &'a PlannedTraffic,
    /// What makes a request good, in words.
    pub goal: String,
    /// A line for each kind of engine and each fallback in the first scenario.
    pub engines: Vec<String>,
    /// Whether any scenario has a fallback.
    pub has_fallbacks: bool,
    pub results: Vec<ScenarioResult>,
}

/// The result of replaying the traffic in one scenario.
pub struct ScenarioResult {
    pub name: String,
    pub totals: ReplayTotals,
}

/// Which scenarios a chart over time shows.
#[derive(Clone, Copy)]
enum Lines {
    /// One line without a label, for a figure that is the same in every scenario.
    Shared,
    PerScenario,
}

impl PlanReport<'_> {
    /// Returns the table for the terminal.
    pub fn table(&self) -> String {
        let requests = self
            .results
            .first()
            .map_or(0, |result| result.totals.requests);
        let mut tables = table(HEADINGS, self.rows());
        if self.has_fallbacks {
            tables = format!(
                "{tables}\n{}",
                table(FALLBACK_HEADINGS, self.fallback_rows())
            );
        }
        format!("{tables}\n{requests} requests. Every figure is simulated.")
    }

    /// Returns the content of the `--json` file.
    pub fn json(&self) -> Value {
        json!({
            "simulated": true,
            "traffic": self.traffic.description,
            "duration": self.traffic.duration().as_secs_f64(),
            "slo": self.goal,
            "scenarios": Value::from_iter(self.results.iter().map(ScenarioResult::json)),
        })
    }

    /// Returns the content of the `--html` file.
    pub fn page(&self) -> String {
        let request_rate = |slice: &TimeSlice| slice.requests as f64 / slice.seconds;
        let percent_not_good = |slice: &TimeSlice| {
            100.0 * (slice.requests - slice.good) as f64 / slice.requests.max(1) as f64
        };
        let hourly_cost = |slice: &TimeSlice| slice.dollars / slice.seconds * SECONDS_PER_HOUR;
        let percent_spilled =
            |slice: &TimeSlice| 100.0 * slice.spilled as f64 / slice.requests.max(1) as f64;
        let mut charts = vec![
            self.time_chart("Requests a second", Lines::Shared, request_rate),
            self.time_chart(
                "Workers, starting ones included",
                Lines::PerScenario,
                TimeSlice::mean_workers,
            ),
            self.time_chart(
                "Not good, % of requests",
                Lines::PerScenario,
                percent_not_good,
            ),
            self.time_chart("Dollars an hour", Lines::PerScenario, hourly_cost),
            self.cost_chart(),
        ];
        if self.has_fallbacks {
            let title = "Sent to fallbacks, % of requests";
            charts.push(self.time_chart(title, Lines::PerScenario, percent_spilled));
        }
        let body = html! {
            header {
                h1 { "What the pool would cost" }
                p { "Simulated: " (self.traffic.description) }
            }
            div.card {
                (page::table(HEADINGS, self.rows()))
                p.note { "A request is good with " (self.goal) "." }
            }
            @if self.has_fallbacks {
                div.card { (page::table(FALLBACK_HEADINGS, self.fallback_rows())) }
            }
            div.charts.wide { @for chart in &charts { (chart) } }
            h2 { "Engines" }
            div.card { @for engine in &self.engines { p { (engine) } } }
        };
        page::document("usher plan", &body)
    }

    fn rows(&self) -> impl Iterator<Item = [String; 9]> {
        self.results.iter().map(ScenarioResult::row)
    }

    fn fallback_rows(&self) -> impl Iterator<Item = [String; 4]> {
        self.results.iter().map(ScenarioResult::fallback_row)
    }

    /// Draws `value` over the time of the replay.
    fn time_chart(&self, title: &str, lines: Lines, value: impl Fn(&TimeSlice) -> f64) -> Markup {
        let (x_label, seconds_per_unit) =
            if self.traffic.duration().as_secs() > MAX_SECONDS_SHOWN_IN_MINUTES {
                ("hours", SECONDS_PER_HOUR)
            } else {
                ("minutes", 60.0)
            };
        let mut series = Vec::new();
        for (colour, ScenarioResult { name, totals }) in self.results.iter().enumerate() {
            let name = match lines {
                Lines::PerScenario => name.clone(),
                Lines::Shared if series.is_empty() => String::new(),
                Lines::Shared => break,
            };
            let mut points = Vec::new();
            for (index, slice) in totals.timeline.iter().enumerate() {
                if slice.seconds > 0.0 {
                    let middle = (index as f64 + 0.5) * totals.slice_length.as_secs_f64();
                    points.push((middle / seconds_per_unit, value(slice)));
                }
            }
            series.push(Series {
                name,
                colour,
                points,
            });
        }
        let chart = Chart {
            title,
            x_label,
            series,
            lines: true,
            ..Chart::default()
        };
        chart.render()
    }

    /// Draws a dot for each scenario, to show the trade-off between cost and service.
    fn cost_chart(&self) -> Markup {
        let series = self.results.iter().enumerate().map(|(colour, result)| {
            let percent_not_good = 100.0 * (1.0 - result.totals.attainment());
            Series {
                name: result.name.clone(),
                colour,
                points: vec![(result.totals.dollars, percent_not_good)],
            }
        });
        let chart = Chart {
            title: "Not good, % of requests, against cost",
            x_label: "dollars",
            series: series.collect(),
            dots: true,
            ..Chart::default()
        };
        chart.render()
    }
}

impl ScenarioResult {
    fn row(&self) -> [String; 9] {
        let totals = &self.totals;
        let hours: f64 = totals
            .timeline
            .iter()
            .map(|slice| slice.seconds / SECONDS_PER_HOUR)
            .sum();
        let p95_seconds = totals.first_token_ms(0.95).map(|ms| ms as f64 / 1e3);
        [
            self.name.clone(),
            format_dollars(totals.dollars),
            format!("{:.1}", 100.0 * totals.attainment()),
            totals.failed.to_string(),
            p95_seconds.map(format_number).unwrap_or_default(),
            totals.cold_starts.to_string(),
            totals.found_no_worker.to_string(),
            format!("{:.1}", totals.worker_hours / hours),
            totals.peak_workers.to_string(),
        ]
    }

    fn fallback_row(&self) -> [String; 4] {
        let totals = &self.totals;
        let worker_dollars = (totals.dollars - totals.fallback_dollars).max(0.0);
        [
            self.name.clone(),
            format!("{:.1}", 100.0 * totals.spilled_share()),
            format_dollars(totals.fallback_dollars),
            format_dollars(worker_dollars),
        ]
    }

    fn json(&self) -> Value {
        let totals = &self.totals;
        let timeline = totals.timeline.iter().enumerate().map(|(index, slice)| {
            json!({
                "at": index as u64 * totals.slice_length.as_secs(),
                "requests": slice.requests,
                "good": slice.good,
                "fallback_requests": slice.spilled,
                "workers": slice.mean_workers(),
                "dollars": slice.dollars,
            })
        });
        let dollars_by_group = totals
            .groups
            .iter()
            .map(|group| (group.name.clone(), group.dollars));
        let dollars_per_million_tokens =
            (totals.output_tokens > 0).then(|| totals.dollars / totals.output_tokens as f64 * 1e6);
        json!({
            "name": self.name,
            "dollars": totals.dollars,
            "dollars_by_group": Value::from_iter(dollars_by_group),
            "dollars_per_million_tokens": dollars_per_million_tokens,
            "slo_attainment": totals.attainment(),
            "requests": totals.requests,
            "failed": totals.failed,
            "fallback_requests": totals.spilled,
            "fallback_share": totals.spilled_share(),
            "fallback_dollars": totals.fallback_dollars,
            "p50_ttft_ms": totals.first_token_ms(0.5),
            "p95_ttft_ms": totals.first_token_ms(0.95),
            "p99_ttft_ms": totals.first_token_ms(0.99),
            "cold_starts": totals.cold_starts,
            "resumes": totals.resumes,
            "found_no_worker": totals.found_no_worker,
            "worker_hours": totals.worker_hours,
            "peak_workers": totals.peak_workers,
            "timeline": Value::from_iter(timeline),
        })
    }
}

fn format_dollars(dollars: f64) -> String {
    let decimals = if dollars < 1.0 { 3 } else { 2 };
    format!("{dollars:.decimals$}")
}

/// Returns a line for each group (a kind of worker that the scaler starts) and each bare engine
/// (one that the config lists by URL), with its price and its simulated speeds, and one for each
/// fallback.
pub fn describe_engines(setup: &PoolSetup) -> Vec<String> {
    let mut lines = Vec::new();
    for (group, hardware) in setup.scaling.groups.iter().zip(&setup.group_hardware) {
        lines.push(format!(
            "  {}: ${:.2}/h, starts in {:?}, {}",
            group.name,
            group.price,
            PoolSetup::start_time(group),
            describe_speeds(hardware)
        ));
    }
    for bare in &setup.bare_engines {
        lines.push(format!(
            "  {}: ${:.2}/h, always on, {}",
            bare.id,
            bare.price,
            describe_speeds(&bare.hardware)
        ));
    }
    lines.extend(setup.fallbacks.iter().map(describe_fallback));
    lines
}

fn describe_fallback(fallback: &Fallback) -> String {
    let Fallback { name, after, .. } = fallback;
    let Some(api) = fallback.hosted() else {
        return format!("  {name}: fallback after {after:?}, an endpoint whose cost is left out");
    };
    let mut line = format!(
        "  {name}: fallback after {after:?}, ${} a million tokens in and ${} out",
        api.prices.input, api.prices.output
    );
    if let Some(cap) = api.dollars_per_day {
        line += &format!(", at most ${cap} a day");
    }
    line
}

/// States an engine's decode speed with one request and with all slots busy, and its prefill speed,
/// which the text calls "reads".
fn describe_speeds(hardware: &Hardware) -> String {
    // The floor of a nanosecond avoids a division by zero.
    let per_second = |time: Duration| hardware.speed / time.as_secs_f64().max(1e-9);
    let slots = hardware.slots;
    let alone = per_second(hardware.step + hardware.per_request);
    let full = f64::from(slots) * per_second(hardware.step + hardware.per_request * slots);
    let prefill = per_second(hardware.per_prefill_token);
    format!("{slots} slots, {alone:.0} tokens/s alone and {full:.0} full, reads {prefill:.0}/s")
}
