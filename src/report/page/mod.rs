//! Pages that need no network and run no script. maud escapes everything that is put into them.

pub mod chart;

use maud::{DOCTYPE, Markup, PreEscaped, html};

const STYLE: &str = concat!(include_str!("palette.css"), include_str!("page.css"));

pub fn document(title: &str, body: &Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) }
                style { (PreEscaped(STYLE)) }
            }
            body { (body) }
        }
    };
    page.into_string()
}

/// As in the terminal, a heading that starts with `>` is over numbers.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Markup {
    html! {
        table {
            tr { @for heading in headings { th.number[heading.starts_with('>')] { (heading.trim_start_matches('>')) } } }
            @for row in rows {
                tr { @for (cell, heading) in row.iter().zip(headings) { td.number[heading.starts_with('>')] { (cell) } } }
            }
        }
    }
}
