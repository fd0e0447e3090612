//! The replays side by side: as a table, as JSON and as a page.

use maud::{Markup, html};
use serde_json::{Value, json};

use super::traffic::Traffic;
use crate::{
    report::{
        page::{
            self,
            chart::{Chart, Series},
        },
        table::{figure, table},
    },
    sim::fleet::{Outcome, Slice},
};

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

pub struct Report<'a> {
    pub traffic: &'a Traffic,
    /// What makes a request good.
    pub goal: String,
    pub engines: Vec<String>,
    pub outcomes: Vec<(String, Outcome)>,
}

impl Report<'_> {
    pub fn table(&self) -> String {
        let requests = self
            .outcomes
            .first()
            .map_or(0, |(_, outcome)| outcome.requests);
        format!(
            "{}\n{requests} requests. Every figure is simulated.",
            table(HEADINGS, self.rows())
        )
    }

    pub fn json(&self) -> Value {
        let scenario = |(name, outcome): &(String, Outcome)| {
            let slice = |(index, slice): (usize, &Slice)| {
                json!({
                    "at": index as u64 * outcome.slice.as_secs(),
                    "requests": slice.requests,
                    "good": slice.good,
                    "workers": slice.worker_seconds / slice.seconds,
                    "dollars": slice.dollars,
                })
            };
            let tokens = Some(outcome.output_tokens as f64).filter(|&tokens| tokens > 0.0);
            json!({
                "name": name,
                "dollars": outcome.dollars,
                "dollars_by_group": Value::from_iter(outcome.groups.iter().cloned()),
                "dollars_per_million_tokens": tokens.map(|tokens| outcome.dollars / tokens * 1e6),
                "slo_attainment": outcome.attainment(),
                "requests": outcome.requests,
                "failed": outcome.failed,
                "p50_ttft_ms": outcome.first_token_ms(0.5),
                "p95_ttft_ms": outcome.first_token_ms(0.95),
                "p99_ttft_ms": outcome.first_token_ms(0.99),
                "cold_starts": outcome.cold_starts,
                "resumes": outcome.resumes,
                "found_no_worker": outcome.found_no_worker,
                "worker_hours": outcome.worker_hours,
                "peak_workers": outcome.peak_workers,
                "timeline": Value::from_iter(outcome.timeline.iter().enumerate().map(slice)),
            })
        };
        json!({
            "simulated": true,
            "traffic": self.traffic.description,
            "duration": self.traffic.duration.as_secs_f64(),
            "slo": self.goal,
            "scenarios": Value::from_iter(self.outcomes.iter().map(scenario)),
        })
    }

    pub fn page(&self) -> String {
        let late = |slice: &Slice| {
            100.0 * (slice.requests - slice.good) as f64 / slice.requests.max(1) as f64
        };
        let bargains = self
            .outcomes
            .iter()
            .enumerate()
            .map(|(colour, (name, outcome))| Series {
                name: name.clone(),
                colour,
                points: vec![(outcome.dollars, 100.0 * (1.0 - outcome.attainment()))],
            });
        let bargains = Chart {
            title: "Not good, % of requests, against cost",
            x_label: "dollars",
            series: bargains.collect(),
            dots: true,
            ..Chart::default()
        };
        let body = html! {
            header { h1 { "What the pool would cost" } p { "Simulated: " (self.traffic.description) } }
            div.card { (page::table(HEADINGS, self.rows())) p.note { "A request is good with " (self.goal) "." } }
            div.charts.wide {
                (self.timeline("Requests a second", 1, |slice| slice.requests as f64 / slice.seconds))
                (self.timeline("Workers, starting ones included", usize::MAX, |slice| slice.worker_seconds / slice.seconds))
                (self.timeline("Not good, % of requests", usize::MAX, late))
                (self.timeline("Dollars an hour", usize::MAX, |slice| slice.dollars / slice.seconds * 3600.0))
                (bargains.render())
            }
            h2 { "Engines" }
            div.card { @for engine in &self.engines { p { (engine) } } }
        };
        page::document("usher plan", &body)
    }

    fn rows(&self) -> impl Iterator<Item = [String; 9]> {
        self.outcomes.iter().map(|(name, outcome)| {
            let hours: f64 = outcome
                .timeline
                .iter()
                .map(|slice| slice.seconds / 3600.0)
                .sum();
            [
                name.clone(),
                format!(
                    "{:.*}",
                    if outcome.dollars < 1.0 { 3 } else { 2 },
                    outcome.dollars
                ),
                format!("{:.1}", 100.0 * outcome.attainment()),
                outcome.failed.to_string(),
                outcome
                    .first_token_ms(0.95)
                    .map(|ms| figure(ms as f64 / 1e3))
                    .unwrap_or_default(),
                outcome.cold_starts.to_string(),
                outcome.found_no_worker.to_string(),
                format!("{:.1}", outcome.worker_hours / hours),
                outcome.peak_workers.to_string(),
            ]
        })
    }

    /// For the first `count` replays.
    fn timeline(&self, title: &str, count: usize, value: impl Fn(&Slice) -> f64) -> Markup {
        let (x_label, unit) = if self.traffic.duration.as_secs() > 3 * 3600 {
            ("hours", 3600.0)
        } else {
            ("minutes", 60.0)
        };
        let series =
            self.outcomes
                .iter()
                .take(count)
                .enumerate()
                .map(|(colour, (name, outcome))| {
                    let point = |(index, slice)| {
                        (
                            (index as f64 + 0.5) * outcome.slice.as_secs_f64() / unit,
                            value(slice),
                        )
                    };
                    let points = outcome
                        .timeline
                        .iter()
                        .enumerate()
                        .filter(|(_, slice)| slice.seconds > 0.0)
                        .map(point)
                        .collect();
                    Series {
                        name: if count > 1 {
                            name.clone()
                        } else {
                            String::new()
                        },
                        colour,
                        points,
                    }
                });
        Chart {
            title,
            x_label,
            series: series.collect(),
            lines: true,
            ..Chart::default()
        }
        .render()
    }
}
