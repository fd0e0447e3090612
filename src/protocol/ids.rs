//! Names of workers and tickets.

use std::{borrow::Borrow, fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Names a worker. It stands in URLs, labels and logs, so it needs escaping in none of them.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct WorkerId(Arc<str>);

impl WorkerId {
    const MAX_LEN: usize = 64;

    /// A name made of the end of any text, with `-` for each character that cannot stand in one.
    pub fn lossy(text: &str) -> Self {
        let name: String = text
            .chars()
            .map(|c| if c.is_ascii_alphanumeric() { c } else { '-' })
            .collect();
        let name = name[name.len().saturating_sub(Self::MAX_LEN)..].trim_start_matches('-');
        Self(if name.is_empty() { "worker" } else { name }.into())
    }

    /// This name with a suffix that is new at each start, which voids the tickets of earlier starts.
    pub fn with_suffix(&self, random: u64) -> Self {
        let suffix = format!("-{:012x}", random >> 16);
        let name: String = self.0.chars().take(Self::MAX_LEN - suffix.len()).collect();
        Self((name + &suffix).into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for WorkerId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let plain = text
            .bytes()
            .all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
        if plain
            && text.len() <= Self::MAX_LEN
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        {
            Ok(Self(text.into()))
        } else {
            Err(
                "a worker's name is 1 to 64 letters, digits, `-`, `_` or `.`, and starts with a letter or digit",
            )
        }
    }
}

impl TryFrom<String> for WorkerId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl Borrow<str> for WorkerId {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for WorkerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Names one launch of a worker: `GROUP-`, the mark of the endpoint and state that own it, and a serial number.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LaunchId(pub WorkerId);

impl LaunchId {
    const SERIAL_DIGITS: usize = 6;

    pub fn new(group: &str, mark: u32, serial: u32) -> Self {
        Self(WorkerId(
            format!("{group}-{mark:08x}{:06x}", serial & 0xff_ffff).into(),
        ))
    }

    pub fn group(&self) -> &str {
        self.as_str()
            .rsplit_once('-')
            .map_or("", |(group, _)| group)
    }

    /// Its group, if it has this mark.
    pub fn group_under(&self, mark: u32) -> Option<&str> {
        let (group, tail) = self.as_str().rsplit_once('-')?;
        tail.strip_prefix(&format!("{mark:08x}"))
            .filter(|serial| serial.len() == Self::SERIAL_DIGITS)
            .map(|_| group)
    }

    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }
}

impl FromStr for LaunchId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}

impl fmt::Display for LaunchId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A ticket's `jti`, and the name of the request that it admits: 128 random bits, written in hex.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TicketId(pub(crate) u128);

impl fmt::Display for TicketId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl Serialize for TicketId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for TicketId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let hex = String::deserialize(deserializer)?;
        u128::from_str_radix(&hex, 16)
            .map(Self)
            .map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_would_need_escaping_are_refused() {
        for name in ["", "..", "a/b", "a b", "a\"b", "a@b", "é", &"a".repeat(65)] {
            assert!(name.parse::<WorkerId>().is_err(), "{name:?}");
        }
    }

    #[test]
    fn the_longest_name_still_takes_a_suffix() {
        let id = "a"
            .repeat(64)
            .parse::<WorkerId>()
            .unwrap()
            .with_suffix(u64::MAX);
        assert_eq!(id.as_str().parse(), Ok(id.clone()));
        assert!(id.as_str().ends_with("a-ffffffffffff"));
    }
}
