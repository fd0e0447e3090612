//! Tables: Azure and BurstGPT traces, and lists of prompts. Columns are found by name.

use std::{io::Read, time::Duration};

use super::{DatasetError, Format, Row, values};
use crate::text::excerpt;

const SEPARATORS: [u8; 4] = *b",;\t|";
/// The time, the prompt's length and the reply's.
const TRACES: [(Format, [&str; 3]); 2] = [
    (
        Format::Azure,
        ["TIMESTAMP", "ContextTokens", "GeneratedTokens"],
    ),
    (
        Format::BurstGpt,
        ["Timestamp", "Request tokens", "Response tokens"],
    ),
];

pub struct Table {
    separator: u8,
    header: Vec<String>,
    columns: Columns,
}

enum Columns {
    Trace(Format, [usize; 3]),
    Prompts {
        text: usize,
        max_tokens: Option<usize>,
    },
}

impl Table {
    /// `None` if the line is not a header.
    pub fn from_header(line: &str, is_first: bool) -> Result<Option<Self>, String> {
        let separator = SEPARATORS
            .into_iter()
            .rev()
            .max_by_key(|&separator| line.bytes().filter(|&b| b == separator).count());
        let separator = separator.unwrap_or(b',');
        let mut in_quotes = false;
        let ends_cell = |c: char| {
            in_quotes ^= c == '"';
            c == char::from(separator) && !in_quotes
        };
        let header: Vec<String> = line
            .split(ends_cell)
            .map(|cell| column_name(cell).into())
            .collect();
        let find = |wanted: &str| {
            let wanted = wanted.replace([' ', '_'], "").to_lowercase();
            let mut found =
                (0..header.len()).filter(|&column| values::is_named(&header[column], &wanted));
            match (found.next(), found.next()) {
                (Some(column), Some(_)) => Err(format!(
                    "two columns are named `{}`; remove one",
                    excerpt(&header[column], 40)
                )),
                (column, _) => Ok(column),
            }
        };
        for (format, names) in TRACES {
            let found = [find(names[0])?, find(names[1])?, find(names[2])?];
            if let [Some(time), Some(input), Some(output)] = found {
                return Ok(Some(Self {
                    separator,
                    header,
                    columns: Columns::Trace(format, [time, input, output]),
                }));
            } else if found[1].or(found[2]).is_some() {
                return Err(format!(
                    "the header lacks one of the columns {}",
                    names.join(", ")
                ));
            }
        }
        let max_tokens = find("output_tokens")?.or(find("max_tokens")?);
        // Further down a text file, the word "prompt" may well stand alone or between commas.
        let is_header = |_: &usize| {
            (is_first && header.iter().all(|name| name.split(' ').count() <= 3))
                || max_tokens.is_some()
        };
        let text = if header.len() > 1 && is_first {
            find("text")?.or(find("inputs")?)
        } else {
            None
        };
        let columns = find("prompt")?
            .or(text)
            .filter(is_header)
            .map(|text| Columns::Prompts { text, max_tokens });
        Ok(columns.map(|columns| Self {
            separator,
            header,
            columns,
        }))
    }

    /// `text` starts with the header.
    pub(super) fn read(
        &self,
        text: impl Read,
        line_end: u8,
        first_line: u64,
        mut take: impl FnMut(u64, Result<(Format, Row), String>) -> Result<(), DatasetError>,
    ) -> Result<(), DatasetError> {
        // A quote that is never closed swallows the rest of the file without an error, and this line with it.
        let end_mark = [line_end, 0x1a, 0x1a];
        let mut builder = csv::ReaderBuilder::new();
        // With one column there is nothing to separate, and people leave its commas unquoted.
        builder.delimiter(if self.header.len() > 1 {
            self.separator
        } else {
            0x1f
        });
        let mut reader = builder
            .terminator(csv::Terminator::Any(line_end))
            .flexible(true)
            .has_headers(false)
            .from_reader(Lines::new(text.chain(&end_mark[..]), line_end));
        let mut record = csv::ByteRecord::new();
        while reader
            .read_byte_record(&mut record)
            .map_err(|error| DatasetError::Unusable(error.to_string()))?
        {
            let end = reader.position().byte();
            let line = first_line + reader.get_mut().line_of_row(end, &record);
            if record.iter().any(|cell| cell.ends_with(&end_mark)) {
                return Err(DatasetError::Unusable(format!(
                    "line {line}: a quote is opened and never closed"
                )));
            }
            record.trim();
            let is_header = record
                .iter()
                .zip(&self.header)
                .all(|(cell, name)| column_name(&String::from_utf8_lossy(cell)) == name);
            if !is_header && !record.iter().all(super::split::is_filler) {
                take(line, self.row(&record))?;
            }
        }
        Ok(())
    }

    fn row(&self, record: &csv::ByteRecord) -> Result<(Format, Row), String> {
        // An unquoted 4,808 or 1,5 shifts every later cell, and would still read as numbers.
        if record
            .iter()
            .skip(self.header.len())
            .any(|cell| !cell.is_empty())
        {
            return Err(format!(
                "it has {} cells under a header of {}",
                record.len(),
                self.header.len()
            ));
        }
        let cell = |column: usize| {
            Ok::<_, String>(values::text(record.get(column).unwrap_or_default())?.trim_matches('"'))
        };
        let tokens = |column: usize| values::tokens(&self.header[column], cell(column)?);
        match self.columns {
            Columns::Trace(format, [time, input, output]) => {
                let at = match format {
                    Format::Azure => values::date(&self.header[time], cell(time)?),
                    _ => values::offset(&self.header[time], cell(time)?, Duration::from_secs(1)),
                };
                Ok((
                    format,
                    Row::Arrival {
                        at: at?,
                        input: tokens(input)?,
                        output: tokens(output)?,
                        blocks: Vec::new(),
                    },
                ))
            }
            Columns::Prompts { text, max_tokens } => {
                let max_tokens = max_tokens
                    .filter(|&column| cell(column) != Ok(""))
                    .map(tokens)
                    .transpose()?;
                Ok((
                    Format::Prompts,
                    Row::Prompt {
                        text: values::text(record.get(text).unwrap_or_default())?.into(),
                        max_tokens,
                    },
                ))
            }
        }
    }
}

/// Files that were joined with `cat` repeat their header, with a byte order mark before it.
fn column_name(cell: &str) -> &str {
    cell.trim_matches(|c: char| c.is_whitespace() || c == '"' || c == '\u{feff}')
}

/// Notes where lines end as the CSV reader goes by, since that one's own count is off after a blank line. It also puts
/// a bound on a row, which an open quote would otherwise stretch to the end of the file.
struct Lines<R> {
    text: R,
    line_end: u8,
    read: u64,
    ends: std::collections::VecDeque<u64>,
    passed: u64,
    row_start: u64,
}

impl<R> Lines<R> {
    fn new(text: R, line_end: u8) -> Self {
        Self {
            text,
            line_end,
            read: 0,
            ends: Default::default(),
            passed: 0,
            row_start: 0,
        }
    }

    /// The line, from 0, on which the row that ends at this byte began.
    fn line_of_row(&mut self, end: u64, row: &csv::ByteRecord) -> u64 {
        self.row_start = end;
        while self.ends.pop_front_if(|at| *at + 1 < end).is_some() {
            self.passed += 1;
        }
        self.passed
            .saturating_sub(memchr::memchr_iter(self.line_end, row.as_slice()).count() as u64)
    }
}

impl<R: Read> Read for Lines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        if self.read - self.row_start > super::split::MAX_ROW as u64 {
            return Err(std::io::Error::other(super::split::too_long(
                self.passed + 2,
            )));
        }
        let length = self.text.read(buffer)?;
        self.ends.extend(
            memchr::memchr_iter(self.line_end, &buffer[..length]).map(|at| self.read + at as u64),
        );
        self.read += length as u64;
        Ok(length)
    }
}
