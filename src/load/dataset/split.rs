//! Cuts a file into rows, each with the line that it starts on, holding only one at a time.

use std::io::{BufRead, Read};

use super::DatasetError;

pub const MAX_ROW: usize = 32 << 20;

pub fn too_long(line: u64) -> DatasetError {
    DatasetError::Unusable(format!(
        "line {line}: a row is larger than the limit of 32 MiB; is a quote or bracket left open?"
    ))
}

/// Nothing, DOS's end-of-file mark, or the fence that closes a pasted code block.
pub fn is_filler(text: &[u8]) -> bool {
    matches!(text, b"" | b"\x1a" | b"\x1a\x1a" | b"```")
}

/// Every line that is not blank.
pub fn lines(
    mut text: impl BufRead,
    line_end: u8,
    first_line: u64,
    mut take: impl FnMut(u64, &[u8]) -> Result<(), DatasetError>,
) -> Result<(), DatasetError> {
    let mut row = Vec::new();
    for line in first_line.. {
        row.clear();
        match text
            .by_ref()
            .take(MAX_ROW as u64 + 1)
            .read_until(line_end, &mut row)?
        {
            0 => break,
            length if length > MAX_ROW => return Err(too_long(line)),
            // Files that were joined with `cat` have a mark at the start of each part.
            _ => match row
                .strip_prefix(b"\xef\xbb\xbf")
                .unwrap_or(&row)
                .trim_ascii()
            {
                row if is_filler(row) => {}
                row => take(line, row)?,
            },
        }
    }
    Ok(())
}

/// Every item of a JSON array, or every value of a sequence. It only finds where they end; serde reads them.
pub fn values(
    mut text: impl BufRead,
    line_end: u8,
    first_line: u64,
    mut take: impl FnMut(u64, &[u8]) -> Result<(), DatasetError>,
) -> Result<(), DatasetError> {
    let (mut row, mut line, mut row_line) = (Vec::new(), first_line, first_line);
    let (mut depth, mut in_string, mut escaped, mut in_array) = (0usize, false, false, false);
    loop {
        let block = text.fill_buf()?;
        let (mut at, length) = (0, block.len());
        while at < length {
            if in_string && !escaped {
                // Nearly all of such a file is inside strings, so this is what makes it quick.
                let plain =
                    memchr::memchr3(b'"', b'\\', line_end, &block[at..]).unwrap_or(length - at);
                row.extend_from_slice(&block[at..at + plain]);
                at += plain;
            }
            let Some(&byte) = block.get(at) else { break };
            at += 1;
            line += u64::from(byte == line_end);
            if row.is_empty() {
                row_line = line;
                match byte {
                    b'[' | b']' if in_array != (byte == b'[') => in_array = byte == b'[',
                    b',' | b' ' | b'\t' | b'\r' | b'\n' | 0x1a | b'`' => {}
                    b'{' | b'"' => row.push(byte),
                    _ => {
                        return Err(DatasetError::Unusable(format!(
                            "line {line}: expected a JSON object here"
                        )));
                    }
                }
                (depth, in_string) = (usize::from(byte == b'{'), byte == b'"');
                continue;
            }
            row.push(byte);
            match byte {
                _ if escaped => escaped = false,
                b'\\' if in_string => escaped = true,
                b'"' => in_string = !in_string,
                b'{' | b'[' if !in_string => depth += 1,
                b'}' | b']' if !in_string => depth -= 1,
                _ => {}
            }
            if depth == 0 && !in_string {
                take(row_line, &row)?;
                row.clear();
            }
        }
        if row.len() > MAX_ROW {
            return Err(too_long(row_line));
        } else if length == 0 && (in_array || !row.is_empty()) {
            return Err(DatasetError::Unusable(format!(
                "line {row_line}: the file ends inside its JSON; was it cut short?"
            )));
        } else if length == 0 {
            return Ok(());
        }
        text.consume(length);
    }
}
