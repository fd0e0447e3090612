//! The ids of workers, launches and tickets.

use std::{borrow::Borrow, fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use utoipa::ToSchema;

/// A worker's id: 1 to 64 letters, digits, `-`, `_` or `.`. It appears in URLs, metric labels and
/// logs, and needs escaping in none of them.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "String")]
#[schema(
    pattern = "^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$",
    examples("w-3fa85f64c2d1")
)]
pub struct WorkerId(Arc<str>);

impl WorkerId {
    const MAX_LEN: usize = 64;

    /// Makes an id from the last 64 characters of any text, with `-` in place of everything but
    /// ASCII letters and digits.
    pub fn sanitized(text: &str) -> Self {
        let name: String = text
            .chars()
            .map(|c| if c.is_ascii_alphanumeric() { c } else { '-' })
            .collect();
        let name = name[name.len().saturating_sub(Self::MAX_LEN)..].trim_start_matches('-');
        let name = if name.is_empty() { "worker" } else { name };
        Self(name.into())
    }

    /// Returns this id with a random suffix, shortened as needed to fit. A sidecar takes a new
    /// suffix at each start, which voids the tickets issued for its earlier starts.
    pub fn with_suffix(&self, random: u64) -> Self {
        // The top 48 bits make 12 hex digits.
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
        let is_plain = text
            .bytes()
            .all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
        if is_plain
            && text.len() <= Self::MAX_LEN
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        {
            Ok(Self(text.into()))
        } else {
            Err(
                "a worker's name is 1 to 64 letters, digits, `-`, `_` or `.`, \
                 and starts with a letter or digit",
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

/// The id of a launch, which is one worker that the scaler has ordered.
///
/// The id is the group's name, `-`, an owner tag of 8 hex digits and a serial number of 6, as in
/// `a100-9f3c01ab00002a`. The owner tag is a hash of the id of the gateway's store (its database)
/// and of the endpoint's name, so an endpoint can tell its own workers from all others that a
/// provider lists.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LaunchId(pub WorkerId);

impl LaunchId {
    const SERIAL_DIGITS: usize = 6;

    /// Builds an id. Only the low 24 bits of `serial` are used.
    pub fn new(group: &str, owner_tag: u32, serial: u32) -> Self {
        Self(WorkerId(
            format!("{group}-{owner_tag:08x}{:06x}", serial & 0xff_ffff).into(),
        ))
    }

    /// Returns the name of the launch's group.
    pub fn group(&self) -> &str {
        self.as_str()
            .rsplit_once('-')
            .map_or("", |(group, _)| group)
    }

    /// Returns the id without its owner tag, which is the same for all of an endpoint's launches.
    pub fn display_name(&self) -> String {
        let id = self.as_str();
        let serial = &id[id.len().saturating_sub(Self::SERIAL_DIGITS)..];
        format!("{}-{serial}", self.group())
    }

    /// Returns the name of the launch's group, or `None` unless the id has this owner tag.
    pub fn group_if_owned_by(&self, owner_tag: u32) -> Option<&str> {
        let (group, tail) = self.as_str().rsplit_once('-')?;
        let serial = tail.strip_prefix(&format!("{owner_tag:08x}"))?;
        (serial.len() == Self::SERIAL_DIGITS).then_some(group)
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

/// The id of a ticket (its `jti` claim): 128 random bits, written in hex. Reports name a request by
/// it, so a request that needs no ticket gets one too. It is not the `X-Request-Id`.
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
