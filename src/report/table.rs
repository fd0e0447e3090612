//! Tables and figures for the terminal.

use comfy_table::{CellAlignment, ContentArrangement, Table, presets};

/// A heading that starts with `>` makes its column a column of numbers, aligned to the right.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::UTF8_BORDERS_ONLY)
        .set_content_arrangement(ContentArrangement::Dynamic);
    table
        .set_header(headings.map(|heading| heading.trim_start_matches('>')))
        .add_rows(rows);
    for (column, _) in table
        .column_iter_mut()
        .zip(headings)
        .filter(|(_, heading)| heading.starts_with('>'))
    {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table.to_string()
}

/// At least three significant digits, and no decimals that would only be noise.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0]
        .iter()
        .position(|&floor| value.abs() >= floor)
        .unwrap_or(3);
    format!("{value:.decimals$}")
}

/// A spreadsheet runs a cell that starts like a formula.
pub fn spreadsheet_text(text: &str) -> String {
    if text.trim_start().starts_with(['=', '+', '-', '@']) {
        format!("'{text}")
    } else {
        text.to_owned()
    }
}
