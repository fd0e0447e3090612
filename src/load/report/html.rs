//! `--html`: the run as one page.

use maud::{Markup, html};

use super::{
    LATENCY_HEADINGS, Report, optional,
    table::{OVERVIEW, overview},
};
use crate::{
    load::{Stage, Stats, stats::Second, summary::Summary},
    report::{
        page::{
            chart::{Chart, Series, legend},
            document, table,
        },
        table::figure,
    },
};

const PERCENTILES: [f64; 6] = [10.0, 50.0, 75.0, 90.0, 95.0, 99.0];
/// A longer timeline is averaged down to this many points.
const MAX_POINTS: usize = 400;
const MAX_WORKER_ROWS: usize = 100;

type Latency = (&'static str, fn(&Stats) -> &Summary);
const LATENCIES: [Latency; 3] = [
    ("First token, ms", |s| &s.ttft),
    ("Per token, ms", |s| &s.tpot),
    ("End to end, ms", |s| &s.end_to_end),
];

pub fn page(report: &Report) -> String {
    let Report {
        plan,
        target,
        stages,
        ..
    } = report;
    let model = target.model.as_deref().unwrap_or(target.backend.name());
    let found = stages.iter().find(|stage| {
        report
            .finding
            .is_some_and(|f| f.max_rate.is_some() && f.max_rate == stage.pace.arrivals.rate())
    });
    let standing = |stage: &&Stage| {
        let rates = [stage.stats.good, stage.stats.output_tokens]
            .map(|count| stage.per_second(count).to_bits());
        (stage.invalid_because().is_none(), rates)
    };
    let best = found.or(stages.iter().max_by_key(standing));
    let body = html! {
        header {
            h1 { "Load test of " (model) }
            p { (target.place) @if let Some(first) = stages.first() { " · " (first.began.strftime("%Y-%m-%d %H:%M UTC")) } }
        }
        (verdicts(report))
        @if let Some(best) = best { (tiles(best, stages.len() > 1)) }
        h2 { "Latency against throughput" }
        div.charts { (against_throughput(stages)) }
        div.card { (table(OVERVIEW, stages.iter().map(overview))) p.note { "Times are in ms, from when a request was due." } }
        h2 { "Percentiles" }
        (stage_legend(stages))
        div.charts { @for latency in LATENCIES { (percentiles(stages, latency)) } }
        h2 { "Timeline" }
        (stage_legend(stages))
        div.charts { (timeline(stages)) }
        @if let Some(best) = best.filter(|best| !best.stats.workers.is_empty()) {
            h2 { "Workers" @if stages.len() > 1 { " at " (best.name) } }
            div.card { (workers(best)) }
        }
        (failures(stages))
        h2 { "Details" }
        @for stage in *stages {
            details open[stages.len() == 1] {
                summary { (stage.name) ": " (stage.outcome()) }
                @for fact in stage.facts() { p { (fact) } }
                (table(LATENCY_HEADINGS, stage.latency_rows()))
            }
        }
        dl.card {
            dt { "Backend" } dd { (target.backend) }
            dt { "Prompts" } dd { (report.prompts) }
            @if let Some(slo) = plan.slo { dt { "SLO" } dd { (slo) } }
            @if let Some(tokenizer) = &plan.tokenizer { dt { "Tokenizer" } dd { (tokenizer.name) } }
            dt { "Seed" } dd { (plan.seed) }
            dt { "usher" } dd { (env!("CARGO_PKG_VERSION")) }
        }
    };
    document(&format!("usher load: {model}"), &body)
}

fn verdicts(report: &Report) -> Markup {
    html! {
        @if let Some(finding) = report.finding { p.card { b { (finding.sentence()) } } }
        @for stage in report.stages {
            @if let Some(reason) = stage.invalid_because() { p.card.bad { b { (stage.name) " is invalid: " } (reason) } }
        }
        @for check in report.checks.iter().filter(|check| !check.passed) {
            p.card.bad { b { "Failed at " (check.stage) ": " } (check.check) ", but found " (check.found) }
        }
    }
}

fn tiles(stage: &Stage, is_one_of_many: bool) -> Markup {
    let stats = &stage.stats;
    let tiles = [
        (
            Some(stage.per_second(stats.output_tokens)),
            if stage.roughly().is_empty() {
                "output tokens/s"
            } else {
                "output tokens/s, estimated"
            },
        ),
        (Some(stage.per_second(stats.completed)), "requests/s"),
        (stats.ttft.percentile_ms(50.0), "ms to first token, p50"),
        (stats.tpot.percentile_ms(50.0), "ms per token, p50"),
        (stats.end_to_end.percentile_ms(99.0), "ms end to end, p99"),
        (
            stats.has_slo().then(|| stats.attainment() * 100.0),
            "% met the SLO",
        ),
        (stage.pool_token_price(), "$ per million tokens"),
    ];
    html! {
        h2 { @if is_one_of_many { "The highest " (if stats.good > 0 { "goodput" } else { "throughput" }) ": " } (stage.name) }
        div.tiles {
            @for (value, label) in tiles { @if let Some(value) = value { div { b { (figure(value)) } span { (label) } } } }
            div { b.bad[stats.failed > 0] { (stats.failed) } span { "failed, of " (stats.sent) } }
        }
    }
}

/// A point for each stage. One stage would be one point, so it gets one for each of its seconds.
fn against_throughput(stages: &[Stage]) -> Markup {
    let x_label = "output tokens/s";
    if let [stage] = stages {
        let points = averaged(stage, 1)
            .filter_map(|(_, second)| Some((second.output_tokens.into(), wait_ms(&second)?)));
        let series = vec![Series {
            name: "one second of the run".into(),
            colour: 0,
            points: points.collect(),
        }];
        return Chart {
            title: "Wait for output, ms",
            x_label,
            series,
            dots: true,
            ..Chart::default()
        }
        .render();
    }
    let mut by_load: Vec<&Stage> = stages.iter().collect();
    let load = |stage: &Stage| {
        stage
            .pace
            .arrivals
            .rate()
            .or(stage.pace.concurrency.map(f64::from))
            .unwrap_or(0.0)
    };
    by_load.sort_by(|a, b| load(a).total_cmp(&load(b)));
    let series = |latency: fn(&Stats) -> &Summary, percent: f64, colour| {
        let point = |s: &&Stage| {
            Some((
                s.per_second(s.stats.output_tokens),
                latency(&s.stats).percentile_ms(percent)?,
            ))
        };
        Series {
            name: format!("p{percent}"),
            colour,
            points: by_load.iter().filter_map(point).collect(),
        }
    };
    html! {
        @for (title, latency) in LATENCIES {
            @let series = vec![series(latency, 50.0, 0), series(latency, 99.0, 1)];
            (Chart { title, x_label, series, lines: true, dots: true, ..Chart::default() }.render())
        }
    }
}

fn percentiles(stages: &[Stage], (title, latency): Latency) -> Markup {
    let series = stages.iter().enumerate().map(|(colour, stage)| {
        let points = (0..).zip(PERCENTILES).filter_map(|(place, at)| {
            Some((place.into(), latency(&stage.stats).percentile_ms(at)?))
        });
        Series {
            name: String::new(),
            colour,
            points: points.collect(),
        }
    });
    let x_names = &["p10", "p50", "p75", "p90", "p95", "p99"];
    Chart {
        title,
        x_label: "percentile",
        x_names,
        series: series.collect(),
        lines: true,
        dots: true,
    }
    .render()
}

fn timeline(stages: &[Stage]) -> Markup {
    let start = stages
        .iter()
        .map(|stage| stage.began)
        .min()
        .unwrap_or_default();
    let chart = |title, value: fn(&Second) -> Option<f64>| {
        let series = stages.iter().enumerate().map(|(colour, stage)| {
            let offset = stage.began.duration_since(start).as_secs_f64();
            let points = averaged(stage, stages.len())
                .filter_map(|(at, second)| Some((offset + at, value(&second)?)));
            Series {
                name: String::new(),
                colour,
                points: points.collect(),
            }
        });
        Chart {
            title,
            x_label: "seconds",
            series: series.collect(),
            lines: true,
            ..Chart::default()
        }
        .render()
    };
    html! {
        (chart("Output tokens/s", |second| Some(second.output_tokens.into())))
        (chart("Open requests", |second| Some(second.open.into())))
        (chart("Wait for output, ms", wait_ms))
        @if stages.iter().any(|stage| stage.stats.failed > 0) { (chart("Failures/s", |second| Some(second.failed.into()))) }
    }
}

/// A stage's seconds, averaged in groups if there are many, each with the time of its middle.
fn averaged(stage: &Stage, stages: usize) -> impl Iterator<Item = (f64, Second)> {
    // The last second is only a part of one, and would look like a collapse.
    let seconds = &stage.stats.timeline[..(stage.duration.as_secs() as usize)
        .max(1)
        .min(stage.stats.timeline.len())];
    let size = (seconds.len() * stages).div_ceil(MAX_POINTS).max(1);
    seconds.chunks(size).enumerate().map(move |(index, group)| {
        let mean = |of: fn(&Second) -> f32| group.iter().map(of).sum::<f32>() / group.len() as f32;
        let (output_tokens, failed, open) = (
            mean(|s| s.output_tokens),
            mean(|s| s.failed),
            mean(|s| s.open),
        );
        let second = Second {
            output_tokens,
            failed,
            open,
            wait: mean(|s| s.wait),
            waits: mean(|s| s.waits),
        };
        ((index * size) as f64 + group.len() as f64 / 2.0, second)
    })
}

fn wait_ms(second: &Second) -> Option<f64> {
    (second.waits > 0.0).then(|| f64::from(second.wait / second.waits) * 1e3)
}

fn stage_legend(stages: &[Stage]) -> Markup {
    legend(
        stages
            .iter()
            .map(|stage| stage.name.as_str())
            .enumerate()
            .filter(|_| stages.len() > 1),
    )
}

fn workers(stage: &Stage) -> Markup {
    let rows = stage.workers();
    let largest = rows.first().map_or(1.0, |row| row.share).max(f64::EPSILON);
    html! {
        table {
            tr {
                th { "worker" } th { "share of requests" }
                @for name in ["failed", "tokens/s", "per request", "$/h", "$ per million tokens"] { th.number { (name) } }
            }
            @for row in rows.iter().take(MAX_WORKER_ROWS) {
                tr {
                    td { (row.worker) }
                    td { span.bar.c0 style={ "width:" ((row.share / largest * 200.0).round()) "px" } {} ((row.share * 100.0).round()) "%" }
                    td.number { (row.failed) }
                    @for value in [Some(row.output_throughput), row.request_tokens_per_s, row.price_per_hour, row.dollars_per_million_tokens] {
                        td.number { (optional(value)) }
                    }
                }
            }
        }
        @if rows.len() > MAX_WORKER_ROWS { p.note { "The busiest " (MAX_WORKER_ROWS) " of " (rows.len()) "." } }
    }
}

fn failures(stages: &[Stage]) -> Markup {
    let rows = stages.iter().flat_map(|stage| {
        let failures = stage.stats.failures.iter();
        failures.map(|(cause, all)| {
            [
                stage.name.clone(),
                cause.clone(),
                all.count.to_string(),
                all.example.clone(),
            ]
        })
    });
    html! {
        @if stages.iter().any(|stage| stage.stats.failed > 0) {
            h2 { "Failures" }
            div.card { (table(["stage", "cause", ">count", "example"], rows)) }
        }
    }
}
