//! Reads the `--dataset` file of `usher load` and `usher plan`. It holds prompts, or a trace: a
//! recording of requests' times and lengths, without text.

use std::{fs::File, path::Path};

use anyhow::{Context, anyhow, ensure};

use crate::load::dataset::{self, Content, DatasetFormat, ReadOptions};

/// A file with one of these extensions is never taken as plain text with a prompt on each line. If
/// its format is not recognised, the user has probably misnamed a column.
const STRUCTURED_EXTENSIONS: [&str; 4] = ["csv", "tsv", "json", "jsonl"];

/// Returns the prompts or the trace in a file, and a description of the file for the user. Fails if
/// `options` asks for several turns and the file holds no conversations.
pub fn read_dataset(path: &Path, options: ReadOptions) -> anyhow::Result<(Content, String)> {
    let name = path.display();
    let file = File::open(path).with_context(|| format!("cannot read {name}"))?;
    let dataset = dataset::read(file, options).map_err(|error| anyhow!("{name}: {error}"))?;
    let has_structured_extension = path.extension().is_some_and(|extension| {
        STRUCTURED_EXTENSIONS
            .iter()
            .any(|structured| extension.eq_ignore_ascii_case(structured))
    });
    ensure!(
        dataset.format != DatasetFormat::Text || !has_structured_extension,
        "{name} has no `prompt` column, trace header or JSON rows; \
         if each line is a prompt, name it .txt"
    );
    let description = format!("{name} is {dataset}");
    ensure!(
        options.turns == 1 || dataset.format == DatasetFormat::ShareGpt,
        "--turns needs conversations, and {description}"
    );
    Ok((dataset.content, description))
}
