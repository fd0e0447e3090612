//! Presents the results of a load test: as text for the terminal, as an HTML page, and as files
//! for programs to read.

pub mod html;
pub mod json;
pub mod requests;
mod rows;
mod sentences;
pub mod sweep;
pub mod table;

use super::{
    checks::Check, plan::LoadPlan, rate_search::SearchResult, stage::StageResult,
    target::LoadTarget,
};

/// Everything that the outputs of a load test are made from.
pub struct LoadReport<'a> {
    pub plan: &'a LoadPlan,
    /// The servers under test. With `--split-stages`, this is only the first URL.
    pub target: &'a LoadTarget,
    /// A description for the user of where the prompts came from.
    pub prompts: &'a str,
    /// The result of each stage, which is a period at one level of load.
    pub stages: &'a [StageResult],
    /// What `--find-max` found, if it ran.
    pub search_result: Option<SearchResult>,
    /// The results of `--require` and `--baseline`.
    pub checks: Vec<Check>,
}

impl LoadReport<'_> {
    /// Returns when the earliest stage started, or the Unix epoch if there are no stages.
    fn started_at(&self) -> jiff::Timestamp {
        let starts = self.stages.iter().map(|stage| stage.started_at);
        starts.min().unwrap_or_default()
    }
}
