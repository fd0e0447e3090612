//! The charts of a load test's HTML page. A stage is a period of the test at one level of load.
//! Where a chart has a line for each stage, the stage's index is its colour, and [`stage_legend`]
//! names the colours.

use jiff::Timestamp;
use maud::{Markup, html};

use crate::{
    load::{histogram::DurationHistogram, stage::StageResult, stats::StageStats, timeline::Second},
    report::page::chart::{Chart, Series, legend},
};

/// The percentiles along the x axis of a percentile chart, and their labels.
const PERCENTILES: [f64; 6] = [10.0, 50.0, 75.0, 90.0, 95.0, 99.0];
const PERCENTILE_LABELS: [&str; 6] = ["p10", "p50", "p75", "p90", "p95", "p99"];
/// The timelines of all stages together are averaged down to about this many points, about one for
/// each pixel of a chart's width.
const MAX_POINTS: usize = 400;

const THROUGHPUT_LABEL: &str = "output tokens/s";
/// The wait is the mean time to first output. For an unstreamed reply, that is its whole time.
const WAIT_TITLE: &str = "Wait for output, ms";

/// A latency that gets a chart of its own.
struct ChartedLatency {
    title: &'static str,
    histogram: fn(&StageStats) -> &DurationHistogram,
}

const LATENCIES: [ChartedLatency; 3] = [
    ChartedLatency {
        title: "First token, ms",
        histogram: |stats| &stats.ttft,
    },
    ChartedLatency {
        title: "Per token, ms",
        histogram: |stats| &stats.tpot,
    },
    ChartedLatency {
        title: "End to end, ms",
        histogram: |stats| &stats.end_to_end,
    },
];

impl ChartedLatency {
    fn percentile_ms(&self, stage: &StageResult, percent: f64) -> Option<f64> {
        (self.histogram)(&stage.stats).percentile_ms(percent)
    }
}

/// Renders the stages' names in their colours. It is empty for a single stage.
pub fn stage_legend(stages: &[StageResult]) -> Markup {
    let named = if stages.len() > 1 { stages } else { &[] };
    legend(named.iter().map(|stage| stage.name.as_str()).enumerate())
}

/// Plots each latency's p50 and p99 against throughput, with a point for each stage. A lone stage
/// gets one chart of its waits instead.
pub fn latency_against_throughput(stages: &[StageResult]) -> Markup {
    if let [stage] = stages {
        return wait_against_throughput(stage);
    }
    // The lines join the stages from the lightest to the heaviest, whatever order they ran in.
    let mut by_load: Vec<&StageResult> = stages.iter().collect();
    by_load.sort_by(|a, b| requested_load(a).total_cmp(&requested_load(b)));

    let series = |latency: &ChartedLatency, percent: f64, colour: usize| {
        let points = by_load.iter().filter_map(|stage| {
            let throughput = stage.per_second(stage.stats.output_tokens);
            Some((throughput, latency.percentile_ms(stage, percent)?))
        });
        Series {
            name: format!("p{percent}"),
            colour,
            points: points.collect(),
        }
    };
    let charts = LATENCIES.iter().map(|latency| Chart {
        title: latency.title,
        x_label: THROUGHPUT_LABEL,
        series: vec![series(latency, 50.0, 0), series(latency, 99.0, 1)],
        lines: true,
        dots: true,
        ..Chart::default()
    });
    html! { @for chart in charts { (chart.render()) } }
}

/// Returns the rate that a stage asked for, or else its concurrency.
fn requested_load(stage: &StageResult) -> f64 {
    let concurrency = stage.spec.concurrency.map(f64::from);
    stage.spec.arrivals.rate().or(concurrency).unwrap_or(0.0)
}

/// Plots a lone stage, which would be a single point, with a point for each group of seconds.
fn wait_against_throughput(stage: &StageResult) -> Markup {
    let points = downsampled_timeline(stage, 1)
        .filter_map(|(_, second)| Some((second.output_tokens.into(), second.mean_wait_ms()?)));
    let series = Series {
        name: "one second of the run".into(),
        colour: 0,
        points: points.collect(),
    };
    let chart = Chart {
        title: WAIT_TITLE,
        x_label: THROUGHPUT_LABEL,
        series: vec![series],
        dots: true,
        ..Chart::default()
    };
    chart.render()
}

/// Plots the percentiles of each latency, with a line for each stage.
pub fn percentiles(stages: &[StageResult]) -> Markup {
    let charts = LATENCIES.iter().map(|latency| Chart {
        title: latency.title,
        x_label: "percentile",
        x_names: &PERCENTILE_LABELS,
        series: series_per_stage(stages, |stage| percentile_points(stage, latency)),
        lines: true,
        dots: true,
    });
    html! { @for chart in charts { (chart.render()) } }
}

fn percentile_points(stage: &StageResult, latency: &ChartedLatency) -> Vec<(f64, f64)> {
    let mut points = Vec::new();
    for (index, percent) in PERCENTILES.into_iter().enumerate() {
        if let Some(millis) = latency.percentile_ms(stage, percent) {
            points.push((index as f64, millis));
        }
    }
    points
}

/// Plots throughput, open requests, waits and any failures over the seconds since `run_start`.
pub fn timelines(stages: &[StageResult], run_start: Timestamp) -> Markup {
    let chart = |title, value: fn(&Second) -> Option<f64>| {
        let series = series_per_stage(stages, |stage| {
            let stage_start = stage.started_at.duration_since(run_start).as_secs_f64();
            downsampled_timeline(stage, stages.len())
                .filter_map(|(time, second)| Some((stage_start + time, value(&second)?)))
                .collect()
        });
        let chart = Chart {
            title,
            x_label: "seconds",
            series,
            lines: true,
            ..Chart::default()
        };
        chart.render()
    };
    html! {
        (chart("Output tokens/s", |second| Some(second.output_tokens.into())))
        (chart("Open requests", |second| Some(second.open_requests.into())))
        (chart(WAIT_TITLE, Second::mean_wait_ms))
        @if stages.iter().any(|stage| stage.stats.failed > 0) {
            (chart("Failures/s", |second| Some(second.failed.into())))
        }
    }
}

/// Returns an unnamed series for each stage, in the stage's colour.
fn series_per_stage(
    stages: &[StageResult],
    points: impl Fn(&StageResult) -> Vec<(f64, f64)>,
) -> Vec<Series> {
    let series = stages.iter().enumerate().map(|(colour, stage)| Series {
        name: String::new(),
        colour,
        points: points(stage),
    });
    series.collect()
}

/// Averages a stage's seconds in groups, so that `stage_count` such stages fit [`MAX_POINTS`].
/// Yields the time of each group's middle, in seconds from the stage's start, and its mean.
fn downsampled_timeline(
    stage: &StageResult,
    stage_count: usize,
) -> impl Iterator<Item = (f64, Second)> {
    // The last second is incomplete, and would look like a collapse, unless it is the only one.
    let complete_seconds = (stage.duration.as_secs() as usize).max(1);
    let seconds = stage.stats.timeline.seconds();
    let seconds = &seconds[..complete_seconds.min(seconds.len())];
    let group_size = (seconds.len() * stage_count).div_ceil(MAX_POINTS).max(1);
    let groups = seconds.chunks(group_size).enumerate();
    groups.map(move |(index, group)| {
        let middle = (index * group_size) as f64 + group.len() as f64 / 2.0;
        (middle, mean_second(group))
    })
}

fn mean_second(group: &[Second]) -> Second {
    let mean =
        |field: fn(&Second) -> f32| group.iter().map(field).sum::<f32>() / group.len() as f32;
    Second {
        output_tokens: mean(|second| second.output_tokens),
        failed: mean(|second| second.failed),
        open_requests: mean(|second| second.open_requests),
        wait_sum: mean(|second| second.wait_sum),
        wait_count: mean(|second| second.wait_count),
    }
}
