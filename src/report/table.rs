//! Formats tables and numbers for the terminal, and text for CSV files.

use comfy_table::{CellAlignment, ContentArrangement, Table, presets};

/// A heading that starts with this is over a column of numbers, which is aligned to the right. The
/// mark itself is not shown.
pub(super) const NUMBER_COLUMN_MARK: char = '>';

/// Renders a table that fits the terminal's width, if there is a terminal. A heading that starts
/// with `>`, such as `">count"`, aligns its column to the right.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::UTF8_BORDERS_ONLY)
        .set_content_arrangement(ContentArrangement::Dynamic)
        .set_header(headings.map(|heading| heading.trim_start_matches(NUMBER_COLUMN_MARK)))
        .add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    for (column, heading) in table.column_iter_mut().zip(headings) {
        if heading.starts_with(NUMBER_COLUMN_MARK) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.to_string()
}

/// Formats a number with at least three significant digits, but never more than three decimals:
/// `1234`, `12.3`, `1.23`, `0.012`.
pub fn format_number(value: f64) -> String {
    let decimals = match value.abs() {
        100.0.. => 0,
        10.0.. => 1,
        1.0.. => 2,
        _ => 3,
    };
    format!("{value:.decimals$}")
}

/// Formats a time in milliseconds, as `250 ms` or `1.50 s`.
pub fn format_millis(millis: u64) -> String {
    if millis < 1000 {
        format!("{millis} ms")
    } else {
        format!("{} s", format_number(millis as f64 / 1000.0))
    }
}

/// Tells whether a character could move a terminal's cursor, start an escape sequence, or reverse
/// the text after it. A line feed does not count.
pub fn controls_terminal(c: char) -> bool {
    let sets_direction = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    sets_direction || (c.is_control() && c != '\n')
}

/// Makes untrusted text safe for a terminal, with a space for each character that could control it.
pub fn printable(text: &str) -> String {
    text.replace(controls_terminal, " ")
}

/// Makes untrusted text safe for a CSV cell. A spreadsheet would run text that starts like a
/// formula (CSV injection), so such text gets an apostrophe before it.
pub fn escape_formula(text: &str) -> String {
    if text.trim_start().starts_with(['=', '+', '-', '@']) {
        format!("'{text}")
    } else {
        text.to_owned()
    }
}
