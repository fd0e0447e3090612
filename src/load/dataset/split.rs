//! Cuts a dataset file into rows, and holds only one row in memory at a time.
//!
//! Each function calls `on_row` with the number of the line on which a row starts, and the row's
//! bytes. `line_end` is the byte that ends a line, and `first_line` is the number of the line at
//! which `text` starts.

use std::io::{BufRead, Read};

use super::DatasetError;

/// The size limit of a row. Without it, an unclosed quote would pull the whole file into memory.
pub const MAX_ROW_BYTES: usize = 32 << 20;
/// Ctrl-Z, which DOS programs write at the end of a file.
pub const DOS_EOF: u8 = 0x1a;
const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

/// Returns the error for a row that is larger than [`MAX_ROW_BYTES`].
pub fn row_too_large(line: u64) -> DatasetError {
    DatasetError::Unusable(format!(
        "line {line}: a row is larger than the limit of 32 MiB; is a quote or bracket left open?"
    ))
}

/// Returns whether a line or cell holds no data: it is empty, an end-of-file mark, or the fence
/// that closes a pasted Markdown code block.
pub fn is_filler(text: &[u8]) -> bool {
    matches!(text, b"" | [DOS_EOF] | [DOS_EOF, DOS_EOF] | b"```")
}

/// Calls `on_row` with each line that holds data, trimmed.
pub fn for_each_line(
    mut text: impl BufRead,
    line_end: u8,
    first_line: u64,
    mut on_row: impl FnMut(u64, &[u8]) -> Result<(), DatasetError>,
) -> Result<(), DatasetError> {
    let mut buffer = Vec::new();
    for line in first_line.. {
        buffer.clear();
        let mut bounded = text.by_ref().take(MAX_ROW_BYTES as u64 + 1);
        let length = bounded.read_until(line_end, &mut buffer)?;
        if length == 0 {
            break;
        }
        if length > MAX_ROW_BYTES {
            return Err(row_too_large(line));
        }
        // Files that were joined with `cat` have a byte order mark at the start of each part.
        let row = buffer
            .strip_prefix(UTF8_BOM)
            .unwrap_or(&buffer)
            .trim_ascii();
        if !is_filler(row) {
            on_row(line, row)?;
        }
    }
    Ok(())
}

/// Calls `on_row` with each object or string of a JSON array, or of a sequence of JSON values. It
/// only finds where each value ends, and leaves the parsing to the caller.
pub fn for_each_json_value(
    mut text: impl BufRead,
    line_end: u8,
    first_line: u64,
    mut on_row: impl FnMut(u64, &[u8]) -> Result<(), DatasetError>,
) -> Result<(), DatasetError> {
    let mut scanner = JsonScanner {
        line_end,
        line: first_line,
        row_line: first_line,
        ..JsonScanner::default()
    };
    loop {
        let block = text.fill_buf()?;
        if block.is_empty() {
            return scanner.finish();
        }
        scanner.scan(block, &mut on_row)?;
        if scanner.row.len() > MAX_ROW_BYTES {
            return Err(row_too_large(scanner.row_line));
        }
        let length = block.len();
        text.consume(length);
    }
}

/// Finds the ends of JSON values by following their brackets and quotes.
#[derive(Default)]
struct JsonScanner {
    line_end: u8,
    /// The number of the line that is being scanned.
    line: u64,
    /// The bytes of the current value so far. It is empty between values.
    row: Vec<u8>,
    /// The number of the line on which `row` starts.
    row_line: u64,
    /// The number of brackets that are open within `row`.
    depth: usize,
    in_string: bool,
    /// Whether the previous byte was a backslash that escapes the next.
    escaped: bool,
    /// Whether the array that holds the rows is open.
    in_outer_array: bool,
}

impl JsonScanner {
    /// Scans the next block of the file, and calls `on_row` for each value that ends in it.
    fn scan(
        &mut self,
        mut block: &[u8],
        on_row: &mut impl FnMut(u64, &[u8]) -> Result<(), DatasetError>,
    ) -> Result<(), DatasetError> {
        loop {
            if self.in_string && !self.escaped {
                // Nearly all of a dataset is inside strings, so copying these in bulk is what makes
                // the scan fast.
                let special = memchr::memchr3(b'"', b'\\', self.line_end, block);
                let (ordinary, rest) = block.split_at(special.unwrap_or(block.len()));
                self.row.extend_from_slice(ordinary);
                block = rest;
            }
            let Some((&byte, rest)) = block.split_first() else {
                return Ok(());
            };
            block = rest;
            if byte == self.line_end {
                self.line += 1;
            }

            if self.row.is_empty() {
                self.scan_between_rows(byte)?;
                continue;
            }
            self.scan_within_row(byte);
            if self.depth == 0 && !self.in_string {
                on_row(self.row_line, &self.row)?;
                self.row.clear();
            }
        }
    }

    fn scan_between_rows(&mut self, byte: u8) -> Result<(), DatasetError> {
        self.row_line = self.line;
        match byte {
            b'[' if !self.in_outer_array => self.in_outer_array = true,
            b']' if self.in_outer_array => self.in_outer_array = false,
            b',' | b' ' | b'\t' | b'\r' | b'\n' | DOS_EOF | b'`' => {}
            b'{' => {
                self.row.push(byte);
                self.depth = 1;
            }
            b'"' => {
                self.row.push(byte);
                self.in_string = true;
            }
            _ => {
                let message = format!("line {}: expected a JSON object here", self.line);
                return Err(DatasetError::Unusable(message));
            }
        }
        Ok(())
    }

    fn scan_within_row(&mut self, byte: u8) {
        self.row.push(byte);
        match byte {
            _ if self.escaped => self.escaped = false,
            b'\\' if self.in_string => self.escaped = true,
            b'"' => self.in_string = !self.in_string,
            b'{' | b'[' if !self.in_string => self.depth += 1,
            b'}' | b']' if !self.in_string => self.depth -= 1,
            _ => {}
        }
    }

    /// Checks, at the end of the file, that no value or array is left open.
    fn finish(self) -> Result<(), DatasetError> {
        if self.in_outer_array || !self.row.is_empty() {
            return Err(DatasetError::Unusable(format!(
                "line {}: the file ends inside its JSON; was it cut short?",
                self.row_line
            )));
        }
        Ok(())
    }
}
