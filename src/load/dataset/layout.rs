//! Detects from the first lines of a dataset file whether it is JSON, a table or plain text.
//!
//! The first line that starts JSON or is a known table header decides the layout, and any lines
//! above it are taken for a title. A file without such a line near its top ([`MAX_TITLE_LINES`]) is
//! plain text, with a prompt on each line. Since any text would pass as prompts, a file that is
//! evidently something else is refused.

use super::table::Table;

/// How many lines of title or notes may stand above the data, not counting blank lines.
const MAX_TITLE_LINES: usize = 12;
/// A NUL among this many first bytes marks a binary file, or UTF-16 without a byte order mark.
const NUL_CHECK_BYTES: usize = 1024;
/// The first bytes of binary formats in which datasets are often published, with their names.
const BINARY_SIGNATURES: [(&[u8], &str); 4] = [
    (b"\x1f\x8b", "gzip"),
    (b"PK\x03\x04", "zip or Excel"),
    (b"PAR1", "Parquet"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
];

/// How a file is divided into rows.
pub enum Layout {
    /// A JSON value on each line.
    JsonLines,
    /// A JSON array, or a sequence of objects that span several lines.
    JsonValues,
    /// CSV or a relative of it, with a header.
    Table(Table),
    /// A prompt on each line.
    Text,
}

pub struct DetectedLayout {
    pub layout: Layout,
    /// The number of lines above the data, blank lines included.
    pub title_lines: u64,
}

/// A line that is not blank.
struct Line<'a> {
    text: &'a str,
    /// The number of lines above this line, blank lines included.
    lines_above: u64,
}

/// Returns the byte that ends a line: `\r` if `head` has only those, as old Mac files do, or `\n`.
pub fn line_end(head: &[u8]) -> u8 {
    if head.contains(&b'\r') && !head.contains(&b'\n') {
        b'\r'
    } else {
        b'\n'
    }
}

/// Detects the layout of the file that starts with `head`. An error is a message for the user,
/// which follows the file's name, so its "it" is the file.
pub fn detect(head: &[u8]) -> Result<DetectedLayout, String> {
    check_is_text(head)?;
    let line_end = char::from(line_end(head));
    let head = String::from_utf8_lossy(head);
    let lines: Vec<Line> = (0..)
        .zip(head.split(line_end))
        .map(|(lines_above, text)| Line { text, lines_above })
        .filter(|line| !line.text.trim().is_empty())
        .take(MAX_TITLE_LINES + 1)
        .collect();

    for (index, line) in lines.iter().enumerate() {
        let is_first = index == 0;
        let next_line = lines.get(index + 1).map(|next| next.text.trim());
        let layout = if let Some(layout) = json_layout(line.text.trim(), next_line, is_first) {
            layout
        } else if let Some(table) = Table::from_header(line.text, is_first)? {
            Layout::Table(table)
        } else {
            continue;
        };
        return Ok(DetectedLayout {
            layout,
            title_lines: line.lines_above,
        });
    }

    // Sending rows of numbers as prompts would work, but would measure the wrong thing.
    if is_mostly_numbers(&lines) {
        let message = "it looks like a table, but has no header that usher knows; an Azure trace \
                       has TIMESTAMP,ContextTokens,GeneratedTokens, and a table of prompts has a \
                       `prompt` column";
        return Err(message.into());
    }
    Ok(DetectedLayout {
        layout: Layout::Text,
        title_lines: 0,
    })
}

/// Refuses a binary file or a Git LFS pointer, with advice on how to get the data from it.
fn check_is_text(head: &[u8]) -> Result<(), String> {
    for (signature, kind) in BINARY_SIGNATURES {
        if head.starts_with(signature) {
            return Err(format!(
                "it is a {kind} file; unpack it, or export it as CSV or JSON lines"
            ));
        }
    }
    if head.iter().take(NUL_CHECK_BYTES).any(|&byte| byte == 0) {
        return Err("it is not UTF-8 text; save it as UTF-8".into());
    }
    if head.starts_with(b"version https://git-lfs") {
        return Err("it is a Git LFS pointer and not the data; run `git lfs pull`".into());
    }
    Ok(())
}

/// Returns the layout if JSON data starts at `line`. Both lines are trimmed and not blank.
fn json_layout(line: &str, next_line: Option<&str>, is_first: bool) -> Option<Layout> {
    // Further down a text file, a lone line of JSON is a prompt like any other.
    let json_may_follow = next_line.is_none_or(|next| next.starts_with(['{', '"']));
    if !is_first && !json_may_follow {
        return None;
    }

    // What follows the bracket tells JSON from a prompt like "[INST] …" or "{name} is …".
    let after_bracket = match line.strip_prefix(['[', '{'])?.trim_start() {
        "" => next_line.unwrap_or_default(),
        rest => rest,
    };
    if line.starts_with('[') {
        let is_array = after_bracket.starts_with(['{', '"', '[', ']']);
        return is_array.then_some(Layout::JsonValues);
    }
    if !after_bracket.starts_with(['"', '\'']) {
        return None;
    }

    let object_ends_here = line.trim_end_matches(',').ends_with('}');
    let key_follows = next_line.is_some_and(|next| next.starts_with('"'));
    if !object_ends_here && key_follows {
        Some(Layout::JsonValues)
    } else {
        Some(Layout::JsonLines)
    }
}

/// Returns whether at least half of the lines are rows with two or more numbers. The first line
/// does not count as such a row, since it may be an unknown header.
fn is_mostly_numbers(lines: &[Line]) -> bool {
    let has_two_numbers = |line: &&Line| {
        let cells = line.text.split([',', ';', '\t', '|']);
        let numbers = cells.filter(|cell| cell.trim().trim_matches('"').parse::<f64>().is_ok());
        numbers.count() >= 2
    };
    let numeric_rows = lines.iter().skip(1).filter(has_two_numbers).count();
    lines.len() > 1 && numeric_rows * 2 >= lines.len()
}
