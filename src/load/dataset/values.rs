//! Single values of a row. Where one could mean two things, it is refused and not guessed at.

use std::time::Duration;

use jiff::{Timestamp, civil::DateTime, tz::Offset};

use crate::{load::workload::MAX_TOKENS, text::excerpt};

/// A column's or key's name, however it was spelled: `Request tokens` and `request_tokens` are the same.
pub fn is_named(name: &str, wanted: &str) -> bool {
    name.bytes()
        .filter(u8::is_ascii_alphanumeric)
        .map(|byte| byte.to_ascii_lowercase())
        .eq(wanted.bytes())
}

pub fn text(bytes: &[u8]) -> Result<&str, String> {
    str::from_utf8(bytes).map_err(|_| "it is not UTF-8 (save the file as UTF-8)".into())
}

/// `4808`, `4808.0`, or with its thousands set apart: `4,808`, `4.808`, `4 808`. A count has no fraction, so these
/// cannot mean anything else. `4.000` could, and is refused.
pub fn tokens(name: &str, text: &str) -> Result<u32, String> {
    let text = text.trim();
    let refusal = || {
        complaint(
            name,
            text,
            &format!("plainly a count from 0 to {MAX_TOKENS}"),
        )
    };
    // A spreadsheet's 4.808E+03.
    if let Some(count) = text
        .parse::<f64>()
        .ok()
        .filter(|_| text.contains(['e', 'E']))
    {
        return (count.fract() == 0.0 && (0.0..=MAX_TOKENS.into()).contains(&count))
            .then_some(count as u32)
            .ok_or_else(refusal);
    }
    let whole = match text.rsplit_once(['.', ',']) {
        Some((whole, "000")) if text.contains('.') && whole.len() <= 3 => return Err(refusal()),
        Some((whole, zeros)) if zeros.len() != 3 && zeros.bytes().all(|digit| digit == b'0') => {
            whole
        }
        _ => text,
    };
    let groups: Vec<&str> = whole
        .split([',', '.', ' ', '\'', '\u{a0}', '\u{202f}'])
        .collect();
    let grouped_well = groups[1..].iter().all(|group| {
        group.len() == 3 && (1..=3).contains(&groups[0].len()) && !groups[0].starts_with('0')
    });
    groups
        .concat()
        .parse()
        .ok()
        .filter(|&count| grouped_well && count <= MAX_TOKENS)
        .ok_or_else(refusal)
}

/// A number of `unit`s.
pub fn offset(name: &str, text: &str, unit: Duration) -> Result<Duration, String> {
    let text = text.trim();
    let number = match text.split_once(',') {
        // A decimal comma, unless it could set thousands apart.
        Some((whole, fraction)) if fraction.len() != 3 => {
            format!("{whole}.{fraction}").parse::<f64>()
        }
        _ => text.parse(),
    };
    let seconds = number
        .ok()
        .map(|number| number * unit.as_secs_f64())
        .filter(|seconds| (0.0..1e12).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| complaint(name, text, "a plain number like 1234.5"))
}

/// `2023-11-16 18:17:03.9799600`, with or without a zone, as time since 1970.
pub fn date(name: &str, text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let iso = text.replace('/', "-");
    let time = iso
        .parse::<Timestamp>()
        .ok()
        .or_else(|| Offset::UTC.to_timestamp(iso.parse::<DateTime>().ok()?).ok());
    // A spreadsheet that drops the seconds would turn a trace into one burst a minute.
    let time = time
        .filter(|_| iso.matches(':').count() >= 2)
        .and_then(|time| time.as_duration().try_into().ok());
    time.ok_or_else(|| complaint(name, text, "a time like 2023-11-16 18:17:03.98"))
}

/// A column's name comes from the file too.
fn complaint(name: &str, text: &str, expected: &str) -> String {
    format!(
        "{} is `{}`, which is not {expected}",
        excerpt(name, 40),
        excerpt(text, 40)
    )
}
