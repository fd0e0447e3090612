//! Presents the results of a load test: as text for the terminal, as an HTML page, and as files
//! for programs to read.

pub mod html;
pub mod json;
pub mod requests;
mod rows;
mod sentences;
pub mod sweep;
pub mod table;

use super::{checks::Check, plan::Plan, rate_search::SearchResult, stage::Stage, target::Target};

/// Everything that the outputs of a load test are made from.
#[deprecated(note = "rename:LoadReport")]
pub struct Report<'a> {
    pub plan: &'a Plan,
    pub target: &'a Target,
    /// A description for the user of where the prompts came from.
    pub prompts: &'a str,
    pub stages: &'a [Stage],
    /// What `--find-max` found, if it ran.
    #[deprecated(note = "rename:search_result")]
    pub finding: Option<SearchResult>,
    /// The results of `--require` and `--baseline`.
    pub checks: Vec<Check>,
}

impl Report<'_> {
    /// Returns when the earliest stage started, or the Unix epoch if there are no stages.
    fn started_at(&self) -> jiff::Timestamp {
        let starts = self.stages.iter().map(|stage| stage.started_at);
        starts.min().unwrap_or_default()
    }
}
