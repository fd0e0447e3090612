//! Reads a load test's prompts or trace from a file, and recognises the format from the content. A
//! trace is a recording of real requests' times and lengths, without their text.
//!
//! The file is read as a stream, and only what the run can use is kept, so a file of prompts may be
//! far larger than memory. The steps are:
//!
//! 1. `layout` looks at the start of the file to tell JSON, a table and plain text apart.
//! 2. `split` cuts the file into rows, and `json` parses each. `table` does both for CSV.
//! 3. `collect` keeps the usable rows, and counts the others by the reason for skipping them.
//!
//! `tests/fuzz` compiles this folder without the rest of the crate, so it must import little.

mod collect;
mod json;
mod layout;
mod line_counter;
mod split;
mod table;
mod values;

use std::{
    collections::BTreeMap,
    fmt,
    io::{BufRead, BufReader, Cursor, Read},
    time::Duration,
};

use self::{collect::Collector, layout::Layout};
pub use super::workload::CountTokens;
use super::workload::{TextTurn, Trace};

/// How much of a file's start is looked at to detect its layout.
const HEAD_BYTES: u64 = 256 << 10;
const READ_BUFFER_BYTES: usize = 256 << 10;

/// What the run needs of a dataset.
#[derive(Clone, Copy)]
pub struct ReadOptions<'a> {
    /// The most prompts or conversations to keep. Fewer are kept if their text passes 64 MiB. A
    /// trace is always kept whole.
    pub rows: usize,
    /// The most turns to keep of each conversation.
    pub turns: u32,
    /// Whether the run sets its own output limit, so that only a trace's rows are skipped for their
    /// output length.
    pub fixed_output: bool,
    /// Whether to count a malformed row and go on. Otherwise the first malformed row is an error.
    pub skip_bad_rows: bool,
    /// Counts the tokens of conversations. Without it, they are estimated from their size.
    pub tokenizer: Option<&'a dyn CountTokens>,
    /// Seeds the random choice of conversations.
    pub seed: u64,
}

/// The kinds of dataset that can be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DatasetFormat {
    /// JSON conversations, or chat requests.
    ShareGpt,
    /// JSON or CSV with a prompt in each row.
    Prompts,
    /// Plain text with a prompt on each line.
    Text,
    /// Azure's LLM inference trace, a CSV file.
    Azure,
    /// The BurstGPT trace, a CSV file.
    BurstGpt,
    /// A Mooncake trace, in JSON lines. It also records which prompts share a prefix.
    Mooncake,
}

/// What was read from a file. Its `Display` is a summary for the user.
#[derive(Debug)]
pub struct Dataset {
    pub format: DatasetFormat,
    pub content: Content,
    /// The number of rows in the file, whether or not they were kept.
    pub rows: u64,
    /// For each reason to skip a row: the number of such rows, and the line of the first.
    pub skipped: BTreeMap<SkipReason, (u64, u64)>,
}

/// Why rows were skipped, as words that complete "skipped 3 that …", such as "have no output".
type SkipReason = &'static str;

/// The rows that were kept. There is at least one.
#[derive(Debug, PartialEq)]
pub enum Content {
    /// The turns of each conversation. A lone prompt is a conversation of one turn.
    Texts(Vec<Vec<TextTurn>>),
    Trace(Trace),
}

/// One row of a file of any format.
#[derive(Debug)]
enum Row {
    /// The messages of a conversation, taken to be prompts and replies in turn.
    Conversation(Vec<String>),
    Prompt {
        text: String,
        max_tokens: Option<u32>,
    },
    /// One request of a trace.
    Traced {
        arrival: Duration,
        input_tokens: u32,
        output_tokens: u32,
        /// An id for each 512-token block of the prompt, if the trace has them. Equal ids mean
        /// equal text.
        block_ids: Vec<u64>,
    },
}

/// A row and the format that it belongs to, or a message that says why the row is malformed.
type ParsedRow = Result<(DatasetFormat, Row), String>;

#[derive(Debug, thiserror::Error)]
pub enum DatasetError {
    /// One row is malformed. The fields are its line and what is wrong with it.
    #[error("line {0}: {1}; mend it, or pass over such rows with --skip-bad-rows")]
    BadRow(u64, String),
    /// The file cannot be used, even if bad rows are skipped.
    #[error("{0}")]
    Unusable(String),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// Reads a dataset of any [`DatasetFormat`].
pub fn read(file: impl Read, options: ReadOptions) -> Result<Dataset, DatasetError> {
    // The decoder converts UTF-16 that has a byte order mark. It passes anything else through, and
    // each row is later checked to be UTF-8, so that an error can name its line.
    let decoder = encoding_rs_io::DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(file);
    // The buffer also keeps reads large. Asked for under four bytes at the end of a damaged file,
    // the decoder would return only part of a character.
    let mut text = BufReader::with_capacity(READ_BUFFER_BYTES, decoder);

    let mut head = Vec::new();
    text.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    let detected = layout::detect(&head).map_err(DatasetError::Unusable)?;
    let line_end = layout::line_end(&head);
    let mut text = Cursor::new(head).chain(text);

    let mut collector = Collector::new(options);
    for line in 1..=detected.title_lines {
        let mut title = Vec::new();
        text.read_until(line_end, &mut title)?;
        if title.iter().any(u8::is_ascii_alphanumeric) {
            collector.count_skipped(line, "stood above the data");
        }
    }

    let first_line = detected.title_lines + 1;
    match detected.layout {
        Layout::JsonLines => split::for_each_line(text, line_end, first_line, |line, bytes| {
            collector.add(line, json::parse_row(bytes))
        })?,
        Layout::JsonValues => {
            split::for_each_json_value(text, line_end, first_line, |line, bytes| {
                collector.add(line, json::parse_row(bytes))
            })?;
        }
        Layout::Table(table) => table.for_each_row(text, line_end, first_line, |line, row| {
            collector.add(line, row)
        })?,
        Layout::Text => split::for_each_line(text, line_end, first_line, |line, bytes| {
            collector.add(line, parse_text_row(bytes))
        })?,
    }
    collector.finish()
}

/// Parses one line of a plain text file as a prompt.
fn parse_text_row(bytes: &[u8]) -> ParsedRow {
    let prompt = Row::Prompt {
        text: values::parse_utf8(bytes)?.trim().into(),
        max_tokens: None,
    };
    Ok((DatasetFormat::Text, prompt))
}

impl fmt::Display for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format = match self.format {
            DatasetFormat::ShareGpt => "ShareGPT conversations",
            DatasetFormat::Prompts => "a list of prompts",
            DatasetFormat::Text => "plain text, a prompt a line",
            DatasetFormat::Azure => "an Azure trace",
            DatasetFormat::BurstGpt => "a BurstGPT trace",
            DatasetFormat::Mooncake => "a Mooncake trace",
        };
        write!(f, "{format}: {} rows, ", self.rows)?;
        match &self.content {
            Content::Texts(rows) => write!(f, "{} kept for this run", rows.len())?,
            Content::Trace(Trace { rows, .. }) => {
                let requests = rows.len();
                let seconds = rows.last().map_or(0.0, |row| row.at().as_secs_f64());
                let input: u64 = rows.iter().map(|row| u64::from(row.input)).sum();
                let output: u64 = rows.iter().map(|row| u64::from(row.output)).sum();
                write!(
                    f,
                    "{requests} requests over {seconds:.1} s, {input} tokens in, {output} out"
                )?;
            }
        }
        for (reason, (count, first_line)) in &self.skipped {
            write!(
                f,
                "\n  skipped {count} that {reason} (the first at line {first_line})"
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
