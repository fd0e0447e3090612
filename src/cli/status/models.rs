//! The lines of `usher status` that list an endpoint's models and adapters.

use std::{cmp::Reverse, collections::BTreeMap};

use crate::{
    protocol::{models::untagged, status::WorkerStatus},
    report::table::table,
    text::excerpt,
};

/// "loaded" counts the workers that have the model in memory, and "context" is the most tokens that
/// any worker can hold with it.
const HEADINGS: [&str; 5] = ["model", ">workers", ">loaded", ">context", "adapter of"];
/// How many models get a row. A pool may have thousands of adapters, and `--json` has them all.
const MAX_ROWS: usize = 20;
/// A model's name is cut to this many characters, since it may be a long path.
const MAX_NAME_CHARS: usize = 60;

/// How the workers of one pool have one model.
#[derive(Default)]
struct ModelSummary<'a> {
    base: Option<&'a str>,
    workers: usize,
    loaded: usize,
    max_model_len: Option<u32>,
}

/// Returns a table of the workers' models. It is left out if no worker lists several, because the
/// table of workers then names them all.
pub fn model_lines(workers: &[WorkerStatus]) -> Vec<String> {
    let lists_several = |worker: &WorkerStatus| worker.models.iter().nth(1).is_some();
    if !workers.iter().any(lists_several) {
        return Vec::new();
    }
    let models = summarize(workers);
    let mut lines = vec![table(HEADINGS, models.iter().take(MAX_ROWS).map(row))];
    let left_out = models.len().saturating_sub(MAX_ROWS);
    if left_out > 0 {
        lines.push(format!("More models and adapters: {left_out}; see --json"));
    }
    lines
}

/// Lists models before adapters, and within each the ones that most workers have first.
fn summarize(workers: &[WorkerStatus]) -> Vec<(&str, ModelSummary<'_>)> {
    let mut by_name = BTreeMap::<&str, ModelSummary>::new();
    for model in workers.iter().flat_map(|worker| worker.models.iter()) {
        let summary = by_name.entry(untagged(&model.name)).or_default();
        summary.base = summary.base.or(model.base.as_deref());
        summary.workers += 1;
        summary.loaded += usize::from(model.loaded);
        summary.max_model_len = summary.max_model_len.max(model.max_model_len);
    }
    let mut models: Vec<_> = by_name.into_iter().collect();
    models.sort_by_key(|(_, summary)| (summary.base.is_some(), Reverse(summary.workers)));
    models
}

fn row((name, summary): &(&str, ModelSummary)) -> [String; 5] {
    let context = summary.max_model_len.map(|tokens| tokens.to_string());
    [
        excerpt(name, MAX_NAME_CHARS),
        summary.workers.to_string(),
        summary.loaded.to_string(),
        context.unwrap_or_default(),
        excerpt(summary.base.unwrap_or_default(), MAX_NAME_CHARS),
    ]
}
