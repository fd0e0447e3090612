//! Tells from a file's first lines how it is laid out.

use super::table::Table;

/// How many lines of title, notes or blanks may stand above the data.
const MAX_TITLE_LINES: usize = 12;

pub enum Layout {
    /// An object on each line.
    JsonLines,
    /// An array, or objects that span lines.
    JsonValues,
    Table(Table),
    Text,
}

/// Returns the layout, and how many lines stand above the data.
pub fn layout(head: &[u8]) -> Result<(Layout, u64), String> {
    let packed = [
        (&b"\x1f\x8b"[..], "gzip"),
        (b"PK\x03\x04", "zip or Excel"),
        (b"PAR1", "Parquet"),
        (b"\x28\xb5\x2f\xfd", "zstd"),
    ];
    if let Some((_, kind)) = packed.iter().find(|(magic, _)| head.starts_with(magic)) {
        return Err(format!(
            "it is a {kind} file; unpack it, or export it as CSV or JSON lines"
        ));
    } else if head.iter().take(1024).any(|&byte| byte == 0) {
        return Err("it is not UTF-8 text; save it as UTF-8".into());
    } else if head.starts_with(b"version https://git-lfs") {
        return Err("it is a Git LFS pointer and not the data; run `git lfs pull`".into());
    }
    let head = String::from_utf8_lossy(head);
    let lines = head
        .split(if head.contains('\n') { '\n' } else { '\r' })
        .zip(0u64..);
    let lines: Vec<_> = lines
        .filter(|(line, _)| !line.trim().is_empty())
        .take(MAX_TITLE_LINES + 1)
        .collect();

    for (index, &(line, above)) in lines.iter().enumerate() {
        let (next, trimmed) = (
            lines.get(index + 1).map(|(next, _)| next.trim()),
            line.trim(),
        );
        // What follows a bracket tells JSON from a prompt like "[INST] …" or "{name} is …".
        let opens = |bracket: char, then: &[char]| {
            let rest = trimmed.strip_prefix(bracket).map(str::trim_start);
            rest.is_some_and(|rest| {
                if rest.is_empty() {
                    next.unwrap_or_default()
                } else {
                    rest
                }
                .starts_with(then)
            })
        };
        // Among prompts, one line of JSON is a prompt like any other.
        let is_data = index == 0 || next.is_none_or(|next| next.starts_with(['{', '"']));
        if is_data && opens('[', &['{', '"', '[', ']']) {
            return Ok((Layout::JsonValues, above));
        } else if is_data && opens('{', &['"', '\'']) {
            let spans_lines = !trimmed.trim_end_matches(',').ends_with('}')
                && next.is_some_and(|next| next.starts_with('"'));
            return Ok((
                if spans_lines {
                    Layout::JsonValues
                } else {
                    Layout::JsonLines
                },
                above,
            ));
        } else if let Some(table) = Table::from_header(line, index == 0)? {
            return Ok((Layout::Table(table), above));
        }
    }
    // Sending rows of figures as prompts would run, and measure the wrong thing.
    let is_figures = |line: &str| {
        let cells = line
            .split([',', ';', '\t', '|'])
            .map(|cell| cell.trim().trim_matches('"'));
        cells.filter(|cell| cell.parse::<f64>().is_ok()).count() >= 2
    };
    if lines.len() > 1
        && lines[1..]
            .iter()
            .filter(|(line, _)| is_figures(line))
            .count()
            * 2
            >= lines.len()
    {
        return Err("it looks like a table, but has no header that usher knows; an Azure trace has \
                    TIMESTAMP,ContextTokens,GeneratedTokens, and a table of prompts has a `prompt` column"
            .into());
    }
    Ok((Layout::Text, 0))
}
