//! Reads datasets in CSV and its relatives: Azure and BurstGPT traces, and lists of prompts.
//! Columns are found by their names in the header, so their order does not matter. A trace is a
//! recording of real requests' times and lengths, without their text.

use std::{io::Read, time::Duration};

use csv::ByteRecord;

use super::{
    DatasetError, DatasetFormat, ParsedRow, Row,
    line_counter::LineCounter,
    split::{DOS_EOF, is_filler},
    values,
};
use crate::text::excerpt;

/// The separators that a table may use, in order of preference.
const SEPARATORS: [u8; 4] = *b",;\t|";
/// ASCII's unit separator, which stands in for "no separator" because text does not contain it.
const UNUSED_SEPARATOR: u8 = 0x1f;
/// The most words in a cell of a header of prompts, unless it has a column for the output limit.
const MAX_WORDS_IN_COLUMN_NAME: usize = 3;

/// Each trace's column names for the arrival time, the input tokens and the output tokens.
const TRACE_HEADERS: [(DatasetFormat, [&str; 3]); 2] = [
    (
        DatasetFormat::Azure,
        ["TIMESTAMP", "ContextTokens", "GeneratedTokens"],
    ),
    (
        DatasetFormat::BurstGpt,
        ["Timestamp", "Request tokens", "Response tokens"],
    ),
];

/// How to read the rows of a table, as learned from its header.
pub struct Table {
    separator: u8,
    /// The name of each column.
    header: Vec<String>,
    columns: Columns,
}

/// The indexes of the columns that are used.
enum Columns {
    Trace {
        format: DatasetFormat,
        time: usize,
        input: usize,
        output: usize,
    },
    Prompts {
        text: usize,
        max_tokens: Option<usize>,
    },
}

impl Table {
    /// Returns the table whose header is `line`, or `None` if the line is no known header. Fails if
    /// the header lacks or repeats a column. `is_first` says that only blank lines are above it.
    pub fn from_header(line: &str, is_first: bool) -> Result<Option<Self>, String> {
        let separator = most_frequent_separator(line);
        let header = split_header(line, separator);
        let columns = match trace_columns(&header)? {
            Some(columns) => Some(columns),
            None => prompt_columns(&header, is_first)?,
        };
        Ok(columns.map(|columns| Self {
            separator,
            header,
            columns,
        }))
    }

    /// Calls `on_row` with the line number and the parsed form of each row. `text` starts with the
    /// header, which is on line `first_line`, and `line_end` is the byte that ends a line.
    pub(super) fn for_each_row(
        &self,
        text: impl Read,
        line_end: u8,
        first_line: u64,
        mut on_row: impl FnMut(u64, ParsedRow) -> Result<(), DatasetError>,
    ) -> Result<(), DatasetError> {
        // The CSV reader lets an unclosed quote swallow the rest of the file without an error. This
        // extra last line reveals that, by ending up inside a cell.
        let sentinel = [line_end, DOS_EOF, DOS_EOF];
        // With one column there is nothing to separate, and people leave its commas unquoted.
        let separator = if self.header.len() > 1 {
            self.separator
        } else {
            UNUSED_SEPARATOR
        };
        let mut reader = csv::ReaderBuilder::new()
            .delimiter(separator)
            .terminator(csv::Terminator::Any(line_end))
            .flexible(true)
            .has_headers(false)
            .from_reader(LineCounter::new(text.chain(&sentinel[..]), line_end));

        let mut record = ByteRecord::new();
        while reader
            .read_byte_record(&mut record)
            .map_err(|error| DatasetError::Unusable(error.to_string()))?
        {
            let row_end = reader.position().byte();
            let line = first_line + reader.get_mut().pass_row(&record, row_end);
            if record.iter().any(|cell| cell.ends_with(&sentinel)) {
                return Err(DatasetError::Unusable(format!(
                    "line {line}: a quote is opened and never closed"
                )));
            }
            record.trim();
            if !self.is_header(&record) && !record.iter().all(is_filler) {
                on_row(line, self.parse_row(&record))?;
            }
        }
        Ok(())
    }

    /// Returns whether `record` is the header, which files that were joined with `cat` repeat.
    fn is_header(&self, record: &ByteRecord) -> bool {
        record
            .iter()
            .zip(&self.header)
            .all(|(cell, name)| column_name(&String::from_utf8_lossy(cell)) == name)
    }

    fn parse_row(&self, record: &ByteRecord) -> ParsedRow {
        // An unquoted 4,808 or 1,5 shifts every later cell, and the row would still parse.
        let mut extra_cells = record.iter().skip(self.header.len());
        if extra_cells.any(|cell| !cell.is_empty()) {
            return Err(format!(
                "it has {} cells under a header of {}",
                record.len(),
                self.header.len()
            ));
        }
        match self.columns {
            Columns::Trace {
                format,
                time,
                input,
                output,
            } => {
                let name = &self.header[time];
                let time = unquoted_cell(record, time)?;
                let arrival = match format {
                    DatasetFormat::Azure => values::parse_date(name, time)?,
                    _ => values::parse_offset(name, time, Duration::from_secs(1))?,
                };
                let row = Row::Traced {
                    arrival,
                    input_tokens: self.token_count(record, input)?,
                    output_tokens: self.token_count(record, output)?,
                    block_ids: Vec::new(),
                };
                Ok((format, row))
            }
            Columns::Prompts { text, max_tokens } => {
                let max_tokens = match max_tokens {
                    Some(column) if !unquoted_cell(record, column)?.is_empty() => {
                        Some(self.token_count(record, column)?)
                    }
                    _ => None,
                };
                let text = cell(record, text)?.into();
                Ok((DatasetFormat::Prompts, Row::Prompt { text, max_tokens }))
            }
        }
    }

    fn token_count(&self, record: &ByteRecord, column: usize) -> Result<u32, String> {
        values::parse_token_count(&self.header[column], unquoted_cell(record, column)?)
    }
}

/// Returns the text of a cell, which is empty if the row is too short to have it.
fn cell(record: &ByteRecord, column: usize) -> Result<&str, String> {
    values::parse_utf8(record.get(column).unwrap_or_default())
}

/// Returns a cell without the quotes that the CSV reader leaves in when a space is before them.
fn unquoted_cell(record: &ByteRecord, column: usize) -> Result<&str, String> {
    Ok(cell(record, column)?.trim_matches('"'))
}

fn most_frequent_separator(line: &str) -> u8 {
    let occurrences = |separator: &u8| line.bytes().filter(|byte| byte == separator).count();
    // `max_by_key` returns the last of equals, so reversing lets the preferred separator win a tie.
    let most_frequent = SEPARATORS.into_iter().rev().max_by_key(occurrences);
    most_frequent.unwrap_or(b',')
}

/// Splits a header line into column names, at each `separator` that is not inside quotes.
fn split_header(line: &str, separator: u8) -> Vec<String> {
    let mut names = Vec::new();
    let mut cell_start = 0;
    let mut in_quotes = false;
    for (index, byte) in line.bytes().enumerate() {
        if byte == b'"' {
            in_quotes = !in_quotes;
        } else if byte == separator && !in_quotes {
            names.push(column_name(&line[cell_start..index]).into());
            cell_start = index + 1;
        }
    }
    names.push(column_name(&line[cell_start..]).into());
    names
}

/// Trims spaces and quotes from a header's cell, and also the byte order mark that stands before a
/// repeated header in files that were joined with `cat`.
fn column_name(cell: &str) -> &str {
    cell.trim_matches(|c: char| c.is_whitespace() || c == '"' || c == '\u{feff}')
}

/// Returns the index of the column called `name`. Fails if two columns are.
fn find_column(header: &[String], name: &str) -> Result<Option<usize>, String> {
    let wanted = name.replace([' ', '_'], "").to_lowercase();
    let mut matches =
        (0..header.len()).filter(|&column| values::name_matches(&header[column], &wanted));
    let Some(column) = matches.next() else {
        return Ok(None);
    };
    if matches.next().is_some() {
        let name = excerpt(&header[column], values::MAX_QUOTED_CHARS);
        return Err(format!("two columns are named `{name}`; remove one"));
    }
    Ok(Some(column))
}

/// Finds the columns of a trace. Fails if the header has a trace's token column but not all three.
fn trace_columns(header: &[String]) -> Result<Option<Columns>, String> {
    for (format, names) in TRACE_HEADERS {
        let [time_name, input_name, output_name] = names;
        let time = find_column(header, time_name)?;
        let input = find_column(header, input_name)?;
        let output = find_column(header, output_name)?;
        if let (Some(time), Some(input), Some(output)) = (time, input, output) {
            return Ok(Some(Columns::Trace {
                format,
                time,
                input,
                output,
            }));
        }
        if input.is_some() || output.is_some() {
            let names = names.join(", ");
            return Err(format!("the header lacks one of the columns {names}"));
        }
    }
    Ok(None)
}

/// Finds the columns of a list of prompts.
fn prompt_columns(header: &[String], is_first: bool) -> Result<Option<Columns>, String> {
    let find = |name| find_column(header, name);
    let max_tokens = find("output_tokens")?.or(find("max_tokens")?);
    // These two are ordinary words, so they count only in a first line of several columns.
    let other_text_column = if is_first && header.len() > 1 {
        find("text")?.or(find("inputs")?)
    } else {
        None
    };
    let Some(text) = find("prompt")?.or(other_text_column) else {
        return Ok(None);
    };

    // In a plain text file, the word "prompt" may well stand alone or between commas. So a header
    // must also be a first line of short names, or have a column for the output limit.
    let is_short = |name: &String| name.split(' ').count() <= MAX_WORDS_IN_COLUMN_NAME;
    let is_header = (is_first && header.iter().all(is_short)) || max_tokens.is_some();
    Ok(is_header.then_some(Columns::Prompts { text, max_tokens }))
}
