//! Reads prompts and traces from a file, recognising its format from its content.
//!
//! The file is read as a stream, and only what a run can use is kept.

mod collect;
mod json;
mod sniff;
mod split;
mod table;
mod values;

use std::{
    collections::BTreeMap,
    fmt,
    io::{BufRead, BufReader, Cursor, Read},
    time::Duration,
};

use self::{collect::Collector, sniff::Layout};
use super::workload::{Trace, TraceRow};

/// How much of a file's start decides its format.
const HEAD: u64 = 256 << 10;

/// What the run needs of the file.
#[derive(Clone, Copy)]
pub struct Wants<'a> {
    /// Conversations, at most.
    pub rows: usize,
    pub turns: u32,
    /// The run sets its own output limit.
    pub fixed_output: bool,
    pub skip_bad_rows: bool,
    pub tokenizer: Option<&'a dyn CountTokens>,
    pub seed: u64,
}

pub trait CountTokens {
    fn count(&self, text: &str) -> Option<u32>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    ShareGpt,
    Prompts,
    Text,
    Azure,
    BurstGpt,
    Mooncake,
}

#[derive(Debug)]
pub struct Dataset {
    pub format: Format,
    pub content: Content,
    /// Every row of the file, used or not.
    pub rows: u64,
    /// By reason: how many, and the line of the first.
    pub skipped: BTreeMap<&'static str, (u64, u64)>,
}

#[derive(Debug, PartialEq)]
pub enum Content {
    Texts(Vec<Vec<TextTurn>>),
    Trace(Trace),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TextTurn {
    pub text: String,
    pub tokens: u32,
    pub max_tokens: Option<u32>,
}

/// One row of any format.
#[derive(Debug)]
enum Row {
    /// What each side said, in turn.
    Conversation(Vec<String>),
    Prompt {
        text: String,
        max_tokens: Option<u32>,
    },
    Arrival {
        at: Duration,
        input: u32,
        output: u32,
        blocks: Vec<u64>,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum DatasetError {
    #[error("line {0}: {1}; mend it, or pass over such rows with --skip-bad-rows")]
    BadRow(u64, String),
    #[error("{0}")]
    Unusable(String),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

pub fn read(file: impl Read, wants: Wants) -> Result<Dataset, DatasetError> {
    // UTF-16 is recognised by its mark. Anything else has to be UTF-8, which each row is checked for.
    let text = encoding_rs_io::DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(file);
    // Asked for under four bytes at the end of a damaged file, the decoder gives only part of a character.
    let mut text = BufReader::with_capacity(1 << 18, text);
    let mut head = Vec::new();
    text.by_ref().take(HEAD).read_to_end(&mut head)?;
    let (layout, title_lines) = sniff::layout(&head).map_err(DatasetError::Unusable)?;
    let line_end = if head.contains(&b'\n') || !head.contains(&b'\r') {
        b'\n'
    } else {
        b'\r'
    };
    let mut text = Cursor::new(head).chain(text);

    let mut collector = Collector::new(wants);
    for line in 1..=title_lines {
        let mut title = Vec::new();
        text.read_until(line_end, &mut title)?;
        if title.iter().any(u8::is_ascii_alphanumeric) {
            collector.skip(line, "stood above the data");
        }
    }
    let first = title_lines + 1;
    match layout {
        Layout::JsonLines => split::lines(text, line_end, first, |line, row| {
            collector.take(line, json::row(row))
        }),
        Layout::JsonValues => split::values(text, line_end, first, |line, row| {
            collector.take(line, json::row(row))
        }),
        Layout::Table(table) => {
            table.read(text, line_end, first, |line, row| collector.take(line, row))
        }
        Layout::Text => split::lines(text, line_end, first, |line, row| {
            let prompt = values::text(row).map(|text| Row::Prompt {
                text: text.trim().into(),
                max_tokens: None,
            });
            collector.take(line, prompt.map(|prompt| (Format::Text, prompt)))
        }),
    }?;
    collector.finish()
}

impl fmt::Display for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format = match self.format {
            Format::ShareGpt => "ShareGPT conversations",
            Format::Prompts => "a list of prompts",
            Format::Text => "plain text, a prompt a line",
            Format::Azure => "an Azure trace",
            Format::BurstGpt => "a BurstGPT trace",
            Format::Mooncake => "a Mooncake trace",
        };
        write!(f, "{format}: {} rows, ", self.rows)?;
        match &self.content {
            Content::Texts(rows) => write!(f, "{} kept for this run", rows.len()),
            Content::Trace(Trace { rows, .. }) => {
                let sum = |tokens: fn(&TraceRow) -> u32| {
                    rows.iter().map(|row| u64::from(tokens(row))).sum::<u64>()
                };
                let (span, input, output) = (
                    rows.last().map_or(0.0, |row| row.at().as_secs_f64()),
                    sum(|r| r.input),
                    sum(|r| r.output),
                );
                write!(
                    f,
                    "{} requests over {span:.1} s, {input} tokens in, {output} out",
                    rows.len()
                )
            }
        }?;
        self.skipped.iter().try_for_each(|(why, (count, line))| {
            write!(
                f,
                "\n  skipped {count} that {why} (the first at line {line})"
            )
        })
    }
}

#[cfg(test)]
mod tests;
