//! Parsers for single values, which flags and the config file share so that both read them alike.
//!
//! An error says what is expected. It leaves naming the key to the caller, and never quotes the
//! value.

use std::{
    fmt::Display, net::SocketAddr, ops::RangeInclusive, str::FromStr, sync::Arc, time::Duration,
};

use bytesize::{ByteSize, GIB, KIB};
use jiff::{Timestamp, civil::DateTime, fmt::friendly::SpanParser, tz::TimeZone};

use crate::protocol::{base_url::BaseUrl, ids::WorkerId};

/// A year: long enough for any setting, and short enough that adding it to an `Instant` cannot
/// overflow.
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);
/// The highest price, in dollars per hour. It is far above any real one, and keeps sums finite.
const MAX_PRICE: f64 = 1e6;
/// The largest budget in dollars.
const MAX_BUDGET_DOLLARS: f64 = 1e12;
/// The largest budget in tokens. A double, and so any reader of JSON, holds it exactly.
const MAX_BUDGET_TOKENS: u64 = 1_000_000_000_000_000;
/// The largest value of any setting that counts workers.
pub const MAX_WORKERS: u32 = 10_000;

/// Parses a duration such as `500ms`, `90s` or `1h 30m`, or a bare number of seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_ascii_lowercase();
    let parsed = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => SpanParser::new().parse_unsigned_duration(&text).ok(),
    };
    parsed
        .filter(|duration| *duration <= MAX_DURATION)
        .ok_or_else(|| "not a duration; write it like 500ms, 30s, 5m or 2h".into())
}

/// Parses a [`duration`] of at least a millisecond.
pub fn positive_duration(text: &str) -> Result<Duration, String> {
    duration_at_least(text, Duration::from_millis(1))
}

/// Parses a duration above zero, or `off` as `None`.
pub fn duration_or_off(text: &str) -> Result<Option<Duration>, String> {
    if text.trim().eq_ignore_ascii_case("off") {
        return Ok(None);
    }
    let duration = positive_duration(text).map_err(|why| format!("{why}, or \"off\""))?;
    Ok(Some(duration))
}

/// Parses a [`duration`] of at least `min`.
pub fn duration_at_least(text: &str, min: Duration) -> Result<Duration, String> {
    let duration = duration(text)?;
    if duration < min {
        return Err(format!("must be at least {min:?}"));
    }
    Ok(duration)
}

/// Parses how long a rotated key's old secret goes on working: a [`duration`], or days as in `7d`.
pub fn grace_period(text: &str) -> Result<Duration, String> {
    const DAY: Duration = Duration::from_secs(24 * 3600);
    const MAX_DAYS: u32 = 30;
    let in_days = || {
        let days = text.trim().strip_suffix(['d', 'D'])?;
        Some(DAY * parse_in(days, &(0..=MAX_DAYS))?)
    };
    in_days()
        .or_else(|| duration(text).ok())
        .filter(|grace| *grace <= DAY * MAX_DAYS)
        .ok_or_else(|| format!("must be a duration from 0 to {MAX_DAYS} days, like 15m, 1h or 7d"))
}

/// Parses a time such as `2027-01-31T18:00+01:00`, or a date such as `2027-01-31`, which stands for
/// the start of that day. Without an offset, either is in UTC.
pub fn timestamp(text: &str) -> Result<Timestamp, String> {
    let text = text.trim();
    let without_offset = || {
        let civil: DateTime = text.parse().ok()?;
        Some(civil.to_zoned_datetime(TimeZone::UTC).ok()?.timestamp())
    };
    text.parse()
        .ok()
        .or_else(without_offset)
        .filter(|time| *time >= Timestamp::UNIX_EPOCH)
        .ok_or_else(|| {
            "not a time from 1970 to 9998; write it like 2027-01-31 or 2027-01-31T18:00:00Z".into()
        })
}

/// Parses a [`timestamp`], or a span such as `30d` that counts from `now`: into the future if
/// `direction` is 1, and into the past if it is -1.
pub fn timestamp_or_span(text: &str, now: Timestamp, direction: i64) -> Result<Timestamp, String> {
    if let Ok(span) = SpanParser::new().parse_span(text.trim().to_ascii_lowercase())
        && !span.is_negative()
        && let Ok(time) = now
            .to_zoned_datetime(TimeZone::UTC)
            .checked_add(span * direction)
    {
        return Ok(time.timestamp());
    }
    timestamp(text).map_err(|why| format!("{why}, or as a span like 12h or 30d"))
}

/// Parses an address to listen on: `IP:PORT`, `localhost:PORT`, or a bare port, which is on
/// loopback.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let on_loopback = |port: &str| Some(SocketAddr::from(([127, 0, 0, 1], port.parse().ok()?)));
    let parsed = match text.split_once(':') {
        None => on_loopback(text),
        Some((host, port)) if host.eq_ignore_ascii_case("localhost") => on_loopback(port),
        Some(_) => text.parse().ok(),
    };
    parsed.ok_or_else(|| {
        "not an address; write it like 127.0.0.1:8080, or 0.0.0.0:8080 for every interface".into()
    })
}

/// Parses a host name, and drops any scheme and port that come with it.
pub fn host(text: &str) -> Result<String, String> {
    text.parse::<BaseUrl>()
        .ok()
        .and_then(|url| url.host())
        .ok_or_else(|| "not a host; write it like usher.example.com".into())
}

/// Parses a price in dollars per hour, with or without a `$`.
pub fn price(text: &str) -> Result<f64, String> {
    match text.trim().trim_start_matches('$').parse() {
        Ok(price) if is_price(price) => Ok(price),
        _ => Err("not a price; write dollars per hour, like 0.40".into()),
    }
}

/// Tells whether a number is acceptable as dollars per hour.
pub fn is_price(price: f64) -> bool {
    (0.0..=MAX_PRICE).contains(&price)
}

/// Parses a price in dollars per million tokens, with or without a `$`.
pub fn token_price(text: &str) -> Result<f64, String> {
    // `abs` turns a price of -0 into 0, which would otherwise show its sign in every bill.
    price(text)
        .map(f64::abs)
        .map_err(|_| "not a price; write dollars per million tokens, like 0.40".into())
}

/// Parses a budget in dollars, with or without a `$`.
pub fn dollar_budget(text: &str) -> Result<f64, String> {
    let number = text.trim().trim_start_matches('$');
    parse_in(number, &(f64::MIN_POSITIVE..=MAX_BUDGET_DOLLARS)).ok_or_else(|| {
        format!("must be dollars above 0 and up to {MAX_BUDGET_DOLLARS}, like 500 or 2.50")
    })
}

/// Parses a budget in tokens.
pub fn token_budget(text: &str) -> Result<u64, String> {
    whole_number_in(text, 1..=MAX_BUDGET_TOKENS)
}

/// Parses a whole number from 0 up.
pub fn count(text: &str) -> Result<u32, String> {
    whole_number_in(text, 0..=u32::MAX)
}

/// Parses a whole number from 1 up.
pub fn positive_count(text: &str) -> Result<u32, String> {
    whole_number_in(text, 1..=u32::MAX)
}

/// Parses a number of workers.
pub fn worker_count(text: &str) -> Result<u32, String> {
    whole_number_in(text, 0..=MAX_WORKERS)
}

/// Parses an API key's priority.
pub fn priority(text: &str) -> Result<i8, String> {
    whole_number_in(text, -100..=100)
}

/// Parses a TCP port other than 0.
pub fn port(text: &str) -> Result<u16, String> {
    parse_in(text, &(1..=u16::MAX)).ok_or_else(|| "must be a port from 1 to 65535".into())
}

/// Parses `true` or `false`, in any letter case.
pub fn boolean(text: &str) -> Result<bool, String> {
    text.trim()
        .to_ascii_lowercase()
        .parse()
        .map_err(|_| "must be true or false".into())
}

/// Parses one GPU's index or UUID, as `nvidia-smi -L` prints them.
pub fn gpu(text: &str) -> Result<String, String> {
    if text.is_empty() || !is_alphanumeric_or(text, b"-/:") {
        return Err("list each GPU by itself, by index or UUID, like [0, 1]".into());
    }
    Ok(text.into())
}

/// Parses a number above 0, within bounds that make it safe to multiply and divide by.
pub fn positive_number(text: &str) -> Result<f64, String> {
    parse_in(text, &(1e-6..=1e9)).ok_or_else(|| "must be a number above 0, like 2.5".into())
}

/// Parses a number that must lie in `range`.
pub fn number_in(text: &str, range: RangeInclusive<f64>) -> Result<f64, String> {
    parse_in(text, &range)
        .ok_or_else(|| format!("must be a number from {} to {}", range.start(), range.end()))
}

/// Parses `95%` as 0.95. The sign is required, since a bare 0.5 could mean 50% or 0.5%.
pub fn percent(text: &str) -> Result<f64, String> {
    text.trim()
        .strip_suffix('%')
        .and_then(|number| parse_in(number, &(0.0..=100.0)))
        .map(|percent| percent / 100.0)
        .ok_or_else(|| "must be from 0% to 100%, with the sign".into())
}

/// Parses a size such as `64KiB` or `32 MB`, or a bare number of bytes. Returns bytes.
pub fn size(text: &str) -> Result<usize, String> {
    match text.trim().parse::<ByteSize>() {
        Ok(size) if (KIB..=GIB).contains(&size.as_u64()) => Ok(size.as_u64() as usize),
        _ => Err("must be a size from 1KiB to 1GiB, like 32MiB".into()),
    }
}

/// Parses an amount of memory, which may be larger than a [`size`]. Returns bytes.
pub fn memory(text: &str) -> Result<usize, String> {
    match text.trim().parse::<ByteSize>() {
        Ok(size) if (KIB..=1024 * GIB).contains(&size.as_u64()) => Ok(size.as_u64() as usize),
        _ => Err("must be a size of up to 1TiB, like 2GiB".into()),
    }
}

/// Parses an endpoint's name. Endpoints are named like models, so `org/Model-7B:latest` has to fit.
pub fn endpoint_name(text: &str) -> Result<Arc<str>, String> {
    name(text, 128)
}

/// Parses an alias: a name like an endpoint's, in which `*` stands for any text.
pub fn alias(text: &str) -> Result<Arc<str>, String> {
    match endpoint_name(&text.replace('*', "x")) {
        Ok(_) => Ok(text.into()),
        Err(rule) => Err(format!("{rule}, and `*` stands for any text")),
    }
}

/// Parses an API key's name, which is kept short because every ticket and report carries it.
pub fn key_name(text: &str) -> Result<Arc<str>, String> {
    name(text, 64)
}

/// Parses a team's name, which follows the rules for a key's.
pub fn team_name(text: &str) -> Result<Arc<str>, String> {
    if text.eq_ignore_ascii_case("none") {
        return Err("`--team none` takes a key out of its team, so choose another name".into());
    }
    key_name(text)
}

/// Parses a group's name. The ids of the group's workers and containers start with this name, so it
/// follows the rules for a worker's id, and leaves room for the rest.
pub fn group_name(text: &str) -> Result<Arc<str>, String> {
    if text.len() > 32 || text.parse::<WorkerId>().is_err() {
        return Err(
            "a name is 1 to 32 letters, digits, `-`, `_` or `.`, and starts with a letter or digit"
                .into(),
        );
    }
    Ok(text.into())
}

fn name(text: &str, max_len: usize) -> Result<Arc<str>, String> {
    if !is_alphanumeric_or(text, b"-_.:/@+") || !(1..=max_len).contains(&text.len()) {
        return Err(format!(
            "a name is 1 to {max_len} letters, digits or any of - _ . : / @ +"
        ));
    }
    Ok(text.into())
}

/// Tells whether `text` has nothing but ASCII letters, digits and the bytes of `punctuation`.
fn is_alphanumeric_or(text: &str, punctuation: &[u8]) -> bool {
    text.bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || punctuation.contains(&byte))
}

fn whole_number_in<T>(text: &str, range: RangeInclusive<T>) -> Result<T, String>
where
    T: FromStr + PartialOrd + Display,
{
    parse_in(text, &range).ok_or_else(|| {
        format!(
            "must be a whole number from {} to {}",
            range.start(),
            range.end()
        )
    })
}

/// Returns the number in `text`, or `None` if there is none or it lies outside `range`.
fn parse_in<T: FromStr + PartialOrd>(text: &str, range: &RangeInclusive<T>) -> Option<T> {
    let number = text.trim().parse().ok()?;
    range.contains(&number).then_some(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_takes_a_unit_or_bare_seconds() {
        for (text, millis) in [
            ("500ms", 500),
            ("0.8s", 800),
            ("5M", 300_000),
            ("1h 30m", 5_400_000),
            (" 2.5", 2500),
        ] {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "-1s", "-1", "soon", "inf", "NaN", "1e30", "99999999h"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_grace_period_is_from_nothing_to_thirty_days() {
        for (text, hours) in [("0", 0), ("0s", 0), ("1h", 1), ("7d", 168), ("720h", 720)] {
            assert_eq!(grace_period(text), Ok(Duration::from_secs(hours * 3600)));
        }
        for text in ["", "d", "-1", "-1d", "31d", "721h", "inf", "true"] {
            assert!(grace_period(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_time_is_absolute_or_a_span_from_now() {
        let at = |text, direction| {
            timestamp_or_span(text, "2027-01-31T00:00Z".parse().unwrap(), direction)
                .map(|time| time.to_string())
        };
        assert_eq!(
            [at("30D", 1), at("12h", -1)],
            ["2027-03-02T00:00:00Z", "2027-01-30T12:00:00Z"].map(|text| Ok(text.into()))
        );
        for text in ["2027-02-01", "2027-02-01 00:00", "2027-02-01T01:00+01:00"] {
            assert_eq!(at(text, 1).unwrap(), "2027-02-01T00:00:00Z", "{text}");
        }
        assert!(
            ["", "30", "-1d", "01/02/2027", "19000y"]
                .iter()
                .all(|text| at(text, 1).is_err())
        );
    }

    #[test]
    fn an_address_without_a_host_is_on_loopback() {
        for text in ["8080", "localhost:8080", "127.0.0.1:8080"] {
            assert_eq!(address(text), Ok(([127, 0, 0, 1], 8080).into()));
        }
        assert!(address("[::]:80").is_ok());
        assert!(
            address(":8080").is_err(),
            "`:8080` could mean loopback or everywhere"
        );
    }

    #[test]
    fn a_price_is_finite_and_not_negative() {
        assert_eq!(price("$0.40"), Ok(0.4));
        assert!(
            ["-1", "nan", "inf", "0,40"]
                .iter()
                .all(|text| price(text).is_err())
        );
    }
}
