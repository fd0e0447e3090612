//! Single values, read the same way from a flag and from a file.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use jiff::{Timestamp, civil::DateTime, fmt::friendly::SpanParser, tz::TimeZone};

use crate::protocol::{base_url::BaseUrl, ids::WorkerId};

/// Long enough for anything, and short enough that adding it to an instant cannot overflow.
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

/// `500ms`, `90s`, `1h 30m`, or a bare number of seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_ascii_lowercase();
    let parsed = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => SpanParser::new().parse_unsigned_duration(&text).ok(),
    };
    parsed
        .filter(|span| *span <= MAX_DURATION)
        .ok_or_else(|| "not a duration; write it like 500ms, 30s, 5m or 2h".into())
}

pub fn positive_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|span| span.as_millis() > 0)
        .ok_or_else(|| "must be at least 1ms".into())
}

/// `2027-01-31` (its start, in UTC), or `2027-01-31T18:00+01:00`. A time without an offset is in UTC too.
pub fn moment(text: &str) -> Result<Timestamp, String> {
    let in_utc = |_| {
        text.trim()
            .parse::<DateTime>()?
            .to_zoned_datetime(TimeZone::UTC)
            .map(|time| time.timestamp())
    };
    let time = text
        .trim()
        .parse()
        .or_else(in_utc)
        .ok()
        .filter(|time| *time >= Timestamp::UNIX_EPOCH);
    time.ok_or_else(|| {
        "not a time from 1970 to 9998; write it like 2027-01-31 or 2027-01-31T18:00:00Z".into()
    })
}

/// A [`moment`], or a span like `30d` after `now` (`direction` 1) or before it (-1).
pub fn moment_around(text: &str, now: Timestamp, direction: i64) -> Result<Timestamp, String> {
    let span = SpanParser::new()
        .parse_span(text.trim().to_ascii_lowercase())
        .ok()
        .filter(|span| !span.is_negative());
    let moved = span.and_then(|span| {
        now.to_zoned_datetime(TimeZone::UTC)
            .checked_add(span * direction)
            .ok()
    });
    moved
        .map_or_else(|| moment(text), |time| Ok(time.timestamp()))
        .map_err(|why| format!("{why}, or as a span like 12h or 30d"))
}

/// `HOST:PORT`, or a bare port for loopback.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let on = |ip: IpAddr, port: &str| port.parse().ok().map(|port| SocketAddr::new(ip, port));
    let parsed = match text.split_once(':') {
        None => on([127, 0, 0, 1].into(), text),
        Some((host, port)) if host.eq_ignore_ascii_case("localhost") => {
            on([127, 0, 0, 1].into(), port)
        }
        Some(_) => text.parse().ok(),
    };
    parsed.ok_or_else(|| {
        "not an address; write it like 127.0.0.1:8080, or 0.0.0.0:8080 for every interface".into()
    })
}

/// A host's name, of which any scheme and port are dropped.
pub fn host(text: &str) -> Result<String, String> {
    text.parse::<BaseUrl>()
        .ok()
        .and_then(|url| url.host())
        .ok_or_else(|| "not a host; write it like usher.example.com".into())
}

/// Dollars per hour.
pub fn price(text: &str) -> Result<f64, String> {
    let price = text
        .trim()
        .trim_start_matches('$')
        .parse()
        .ok()
        .filter(|&price| is_price(price));
    price.ok_or_else(|| "not a price; write dollars per hour, like 0.40".into())
}

pub fn is_price(price: f64) -> bool {
    (0.0..=1e6).contains(&price)
}

pub fn count(text: &str) -> Result<u32, String> {
    text.trim()
        .parse()
        .map_err(|_| format!("must be a whole number from 0 to {}", u32::MAX))
}

pub fn positive_count(text: &str) -> Result<u32, String> {
    count(text)
        .ok()
        .filter(|&n| n > 0)
        .ok_or_else(|| format!("must be a whole number from 1 to {}", u32::MAX))
}

pub const MAX_WORKERS: u32 = 10_000;

pub fn workers(text: &str) -> Result<u32, String> {
    count(text)
        .ok()
        .filter(|&n| n <= MAX_WORKERS)
        .ok_or_else(|| format!("must be a whole number from 0 to {MAX_WORKERS}"))
}

pub fn port(text: &str) -> Result<u16, String> {
    text.trim()
        .parse()
        .ok()
        .filter(|&port| port > 0)
        .ok_or_else(|| "must be a port from 1 to 65535".into())
}

pub fn switch(text: &str) -> Result<bool, String> {
    text.trim()
        .to_ascii_lowercase()
        .parse()
        .map_err(|_| "must be true or false".into())
}

/// An index or a UUID, as `nvidia-smi -L` prints them.
pub fn gpu(text: &str) -> Result<String, String> {
    let plain = !text.is_empty()
        && text
            .bytes()
            .all(|b| b.is_ascii_alphanumeric() || b"-/:".contains(&b));
    plain
        .then(|| text.into())
        .ok_or_else(|| "list each GPU by itself, by index or UUID, like [0, 1]".into())
}

pub fn priority(text: &str) -> Result<i8, String> {
    let priority = text
        .trim()
        .parse()
        .ok()
        .filter(|priority| (-100..=100).contains(priority));
    priority.ok_or_else(|| "must be a whole number from -100 to 100".into())
}

pub fn positive_number(text: &str) -> Result<f64, String> {
    let number = text
        .trim()
        .parse()
        .ok()
        .filter(|number| (1e-6..=1e9).contains(number));
    number.ok_or_else(|| "must be a number above 0, like 2.5".into())
}

pub fn number_in(text: &str, range: std::ops::RangeInclusive<f64>) -> Result<f64, String> {
    let number = text
        .trim()
        .parse()
        .ok()
        .filter(|number| range.contains(number));
    number.ok_or_else(|| format!("must be a number from {} to {}", range.start(), range.end()))
}

/// `95%`, as a share. The sign is needed, since a bare 0.5 could be either.
pub fn percent(text: &str) -> Result<f64, String> {
    let percent = text
        .trim()
        .strip_suffix('%')
        .and_then(|number| number_in(number, 0.0..=100.0).ok());
    percent
        .map(|percent| percent / 100.0)
        .ok_or_else(|| "must be from 0% to 100%, with the sign".into())
}

/// `64KiB`, `32 MB`, or a bare number of bytes.
pub fn size(text: &str) -> Result<usize, String> {
    let size = text
        .trim()
        .parse::<bytesize::ByteSize>()
        .ok()
        .map(|size| size.as_u64());
    let size = size.filter(|size| (1 << 10..=1 << 30).contains(size));
    size.map(|size| size as usize)
        .ok_or_else(|| "must be a size from 1KiB to 1GiB, like 32MiB".into())
}

/// An endpoint is named like a model, so `org/Model-7B:latest` has to fit.
pub fn endpoint_name(text: &str) -> Result<Arc<str>, String> {
    name(text, 128)
}

/// A key's name rides in every ticket and report.
pub fn key_name(text: &str) -> Result<Arc<str>, String> {
    name(text, 64)
}

/// A group's name starts the names of its workers and containers.
pub fn group_name(text: &str) -> Result<Arc<str>, String> {
    let fits = text.len() <= 32 && text.parse::<WorkerId>().is_ok();
    fits.then(|| text.into()).ok_or_else(|| {
        "a name is 1 to 32 letters, digits, `-`, `_` or `.`, and starts with a letter or digit"
            .into()
    })
}

fn name(text: &str, max_len: usize) -> Result<Arc<str>, String> {
    let plain = text
        .bytes()
        .all(|b| b.is_ascii_alphanumeric() || b"-_.:/@+".contains(&b));
    if plain && (1..=max_len).contains(&text.len()) {
        Ok(text.into())
    } else {
        Err(format!(
            "a name is 1 to {max_len} letters, digits or any of - _ . : / @ +"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations() {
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
    fn moments() {
        let at = |text, direction| {
            moment_around(text, "2027-01-31T00:00Z".parse().unwrap(), direction)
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
    fn addresses() {
        for text in ["8080", "localhost:8080", "127.0.0.1:8080"] {
            assert_eq!(address(text), Ok(([127, 0, 0, 1], 8080).into()));
        }
        assert!(address("[::]:80").is_ok());
        assert!(
            address(":8080").is_err(),
            "it could mean loopback or everywhere"
        );
    }

    #[test]
    fn prices() {
        assert_eq!(price("$0.40"), Ok(0.4));
        assert!(
            ["-1", "nan", "inf", "0,40"]
                .iter()
                .all(|text| price(text).is_err())
        );
    }
}
