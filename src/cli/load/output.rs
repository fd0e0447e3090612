//! Carries out the output flags of `usher load`: checks the result files before the test, and
//! writes them after it.

use std::io::Write;

use anyhow::Context;
use parking_lot::Mutex;

use super::{
    args::{OutputArgs, Print},
    terminal::TerminalObserver,
};
use crate::{
    cli::output_file::{cannot_write, check_writable, save},
    load::report::{LoadReport, html, json, requests::RequestFile, sweep},
};

impl OutputArgs {
    /// Opens the result files, so that a wrong path does not fail after an hour's test. This
    /// empties the `--per-request` file. For `--result-dir`, it only creates the folder. Returns
    /// the observer that shows the test's progress and writes the `--per-request` file.
    pub(super) fn prepare(&self) -> anyhow::Result<TerminalObserver> {
        for path in [&self.json, &self.html].into_iter().flatten() {
            check_writable(path)?;
        }
        if let Some(folder) = &self.result_dir {
            std::fs::create_dir_all(folder).with_context(|| cannot_write(folder))?;
        }
        let mut terminal = TerminalObserver::new();
        terminal.print_requests = self.print.contains(&Print::Requests);
        terminal.print_text = self.print.contains(&Print::Text);
        if let Some(path) = &self.per_request {
            let file = RequestFile::create(path).with_context(|| cannot_write(path))?;
            terminal.request_file = Some(Mutex::new(Ok(file)));
        }
        Ok(terminal)
    }

    /// Writes every result file that can be written, and then returns the first error.
    pub(super) fn write_results(&self, report: &LoadReport) -> anyhow::Result<()> {
        let json_saved = save(self.json.as_deref(), |file| {
            Ok(serde_json::to_writer_pretty(file, &json::document(report))?)
        });
        let html_saved = save(self.html.as_deref(), |file| {
            file.write_all(html::page(report).as_bytes())
        });
        let sweep_path = self
            .result_dir
            .as_ref()
            .map(|folder| folder.join(sweep::file_name(report)));
        let sweep_saved = save(sweep_path.as_deref(), |file| {
            Ok(serde_json::to_writer(file, &sweep::document(report))?)
        });
        json_saved.and(html_saved).and(sweep_saved)
    }
}
