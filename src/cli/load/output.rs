//! The files that a run writes.

use std::{
    fs::{File, OpenOptions},
    io::{BufWriter, Write},
    path::Path,
};

use anyhow::Context;

use super::{
    Terminal,
    args::{Output, Print},
};
use crate::load::report::{Report, html, json, requests::RequestFile, sweep};

impl Output {
    /// Tries every file now, and not after an hour's run.
    pub(super) fn prepare(&self) -> anyhow::Result<Terminal> {
        self.json
            .iter()
            .chain(&self.html)
            .try_for_each(|path| check_writable(path))?;
        self.result_dir.iter().try_for_each(|folder| {
            std::fs::create_dir_all(folder).with_context(|| cannot_write(folder))
        })?;
        let requests = self
            .per_request
            .as_deref()
            .map(|path| RequestFile::create(path).with_context(|| cannot_write(path)));
        let mut terminal = Terminal::new();
        terminal.requests = requests.transpose()?.map(|file| Ok(file).into());
        (terminal.print_requests, terminal.print_text) = (
            self.print.contains(&Print::Requests),
            self.print.contains(&Print::Text),
        );
        Ok(terminal)
    }

    /// Writes all that it can, and then returns the first error.
    pub(super) fn write(&self, report: &Report) -> anyhow::Result<()> {
        let sweep_file = self
            .result_dir
            .as_ref()
            .map(|folder| folder.join(sweep::file_name(report)));
        let results = [
            save(self.json.as_deref(), |file| {
                Ok(serde_json::to_writer_pretty(file, &json::document(report))?)
            }),
            save(self.html.as_deref(), |file| {
                file.write_all(html::page(report).as_bytes())
            }),
            save(sweep_file.as_deref(), |file| {
                Ok(serde_json::to_writer(file, &sweep::document(report))?)
            }),
        ];
        results.into_iter().collect()
    }
}

/// An earlier result stays until there is a new one.
pub fn check_writable(path: &Path) -> anyhow::Result<()> {
    OpenOptions::new()
        .append(true)
        .create(true)
        .open(path)
        .map(drop)
        .with_context(|| cannot_write(path))
}

pub fn save(
    path: Option<&Path>,
    write: impl FnOnce(&mut BufWriter<File>) -> std::io::Result<()>,
) -> anyhow::Result<()> {
    let Some(path) = path else { return Ok(()) };
    let saved = File::create(path)
        .map(BufWriter::new)
        .and_then(|mut file| write(&mut file).and_then(|()| file.flush()));
    saved.with_context(|| cannot_write(path))?;
    say!("Wrote {}", path.display());
    Ok(())
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
