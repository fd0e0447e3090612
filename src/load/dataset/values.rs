//! Parses the single values in a dataset's row: names, token counts and times.
//!
//! Files pass through spreadsheets in many locales, so several spellings are accepted. Each error
//! is a message for the user, which follows "line N: ", and `name` is the column or key that it
//! mentions.

use std::time::Duration;

use jiff::{Timestamp, civil::DateTime, tz::Offset};

use crate::{load::workload::MAX_LENGTH_TOKENS, text::excerpt};

/// The most characters of a name or value that an error message quotes.
pub const MAX_QUOTED_CHARS: usize = 40;
/// The characters that set thousands apart in some locale. The last two are no-break spaces.
const THOUSANDS_SEPARATORS: [char; 6] = [',', '.', ' ', '\'', '\u{a0}', '\u{202f}'];
/// The bound on a recorded request's time. It keeps the time within a `u64` of microseconds.
const MAX_OFFSET_SECONDS: f64 = 1e12;

/// Returns whether a column or key has the name `wanted`, which is in lower-case letters only. Case
/// and punctuation are ignored, so `Request tokens` and `request_tokens` match `requesttokens`.
pub fn name_matches(name: &str, wanted: &str) -> bool {
    name.bytes()
        .filter(u8::is_ascii_alphanumeric)
        .map(|byte| byte.to_ascii_lowercase())
        .eq(wanted.bytes())
}

pub fn parse_utf8(bytes: &[u8]) -> Result<&str, String> {
    str::from_utf8(bytes).map_err(|_| "it is not UTF-8 (save the file as UTF-8)".into())
}

/// Parses a token count from 0 to [`MAX_LENGTH_TOKENS`]: `4808`, `4808.0`, `4.808E+03`, or with its
/// thousands set apart as `4,808`, `4.808` or `4 808`. `4,000` is read as 4000, but `4.000` could
/// well be 4, and is refused.
pub fn parse_token_count(name: &str, text: &str) -> Result<u32, String> {
    let text = text.trim();
    let count = if text.contains(['e', 'E']) {
        parse_scientific(text)
    } else {
        strip_zero_fraction(text).and_then(parse_grouped)
    };
    match count {
        Some(count) if count <= MAX_LENGTH_TOKENS => Ok(count),
        _ => {
            let expected = format!("plainly a count from 0 to {MAX_LENGTH_TOKENS}");
            Err(invalid_value(name, text, &expected))
        }
    }
}

/// Parses a whole number in a spreadsheet's scientific notation, such as `4.808E+03`.
fn parse_scientific(text: &str) -> Option<u32> {
    let number: f64 = text.parse().ok()?;
    (number.fract() == 0.0 && number >= 0.0).then_some(number as u32)
}

/// Removes a fraction that is all zeros, such as `.0` or `,00`. Three zeros stay, as a group of
/// thousands. Returns `None` for text such as `4.000`, where they could be either.
fn strip_zero_fraction(text: &str) -> Option<&str> {
    let Some((whole, tail)) = text.rsplit_once(['.', ',']) else {
        return Some(text);
    };
    if tail == "000" && text.contains('.') && whole.len() <= 3 {
        return None;
    }
    let is_zero_fraction = tail.len() != 3 && tail.bytes().all(|digit| digit == b'0');
    Some(if is_zero_fraction { whole } else { text })
}

/// Parses a whole number, whose digits may be in groups of three.
fn parse_grouped(text: &str) -> Option<u32> {
    let groups: Vec<&str> = text.split(THOUSANDS_SEPARATORS).collect();
    let (first, rest) = groups.split_first()?;
    let first_can_lead = (1..=3).contains(&first.len()) && !first.starts_with('0');
    let is_well_grouped = first_can_lead && rest.iter().all(|group| group.len() == 3);
    if !rest.is_empty() && !is_well_grouped {
        return None;
    }
    groups.concat().parse().ok()
}

/// Parses a time that is given as a number of `unit`s, such as `1234.5` or `1234,5`.
pub fn parse_offset(name: &str, text: &str, unit: Duration) -> Result<Duration, String> {
    let text = text.trim();
    let number = match text.split_once(',') {
        // A comma is a decimal comma, unless three digits follow and it could set thousands apart.
        Some((whole, fraction)) if fraction.len() != 3 => {
            format!("{whole}.{fraction}").parse::<f64>()
        }
        _ => text.parse(),
    };
    match number.map(|number| number * unit.as_secs_f64()) {
        Ok(seconds) if (0.0..MAX_OFFSET_SECONDS).contains(&seconds) => {
            Ok(Duration::from_secs_f64(seconds))
        }
        _ => Err(invalid_value(name, text, "a plain number like 1234.5")),
    }
}

/// Parses a date and time such as `2023-11-16 18:17:03.9799600`, and returns the time since 1970.
/// A time without a zone is taken as UTC.
pub fn parse_date(name: &str, text: &str) -> Result<Duration, String> {
    let text = text.trim();
    parse_iso_date(&text.replace('/', "-"))
        .ok_or_else(|| invalid_value(name, text, "a time like 2023-11-16 18:17:03.98"))
}

fn parse_iso_date(text: &str) -> Option<Duration> {
    // A spreadsheet that drops the seconds would turn a trace into one burst a minute.
    let has_seconds = text.matches(':').count() >= 2;
    if !has_seconds {
        return None;
    }
    let timestamp = match text.parse::<Timestamp>() {
        Ok(timestamp) => timestamp,
        Err(_) => {
            let without_zone: DateTime = text.parse().ok()?;
            Offset::UTC.to_timestamp(without_zone).ok()?
        }
    };
    timestamp.as_duration().try_into().ok()
}

/// Returns the message for a value that is not what was `expected`. The name comes from the file
/// just as the value does, so both are shortened and made safe to print.
fn invalid_value(name: &str, text: &str, expected: &str) -> String {
    format!(
        "{} is `{}`, which is not {expected}",
        excerpt(name, MAX_QUOTED_CHARS),
        excerpt(text, MAX_QUOTED_CHARS)
    )
}
