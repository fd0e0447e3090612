//! Self-contained HTML pages, which load nothing from the network and run no script. The `maud`
//! templates escape all text that is put into them, so it may come from a server or a file.

mod axis;
pub mod chart;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::table::NUMBER_COLUMN_MARK;

const STYLE: &str = concat!(include_str!("palette.css"), include_str!("page.css"));
/// Lets the browser apply inline styles, and nothing else.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

/// Returns a whole HTML document around `body`, with the style sheet inline.
pub fn document(title: &str, body: &Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(CONTENT_SECURITY_POLICY);
                title { (title) }
                style { (PreEscaped(STYLE)) }
            }
            body { (body) }
        }
    };
    page.into_string()
}

/// Renders an HTML table. A heading that starts with `>`, such as `">count"`, aligns its column to
/// the right, as it does in a terminal table.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Markup {
    let is_number = |heading: &str| heading.starts_with(NUMBER_COLUMN_MARK);
    html! {
        table {
            tr {
                @for heading in headings {
                    th.number[is_number(heading)] {
                        (heading.trim_start_matches(NUMBER_COLUMN_MARK))
                    }
                }
            }
            @for row in rows {
                tr {
                    @for (cell, heading) in row.iter().zip(headings) {
                        td.number[is_number(heading)] { (cell) }
                    }
                }
            }
        }
    }
}
