//! An endpoint's `split`: which share of its conversations goes to which other endpoints.
//!
//! Each conversation has a fixed position from 0% to 100%, which is a hash of its id. The first
//! target takes the positions from 0% up, and the others take theirs from 100% down. So with one or
//! two targets, raising a share only moves conversations from the endpoint itself to that target.
//!
//! For example, `{ a = 10, b = 5 }` sends the positions below 10% to `a`, those from 95% on to `b`,
//! and keeps the rest.

use std::{fmt, str::FromStr, sync::Arc};

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The targets, in the order in which the file lists them. Their shares add up to 100% at most.
#[derive(Debug, Clone, Default)]
pub struct Split(pub Vec<SplitTarget>);

#[derive(Debug, Clone)]
pub struct SplitTarget {
    pub endpoint: Arc<str>,
    pub share: Share,
}

/// A share of conversations, in hundredths of a percent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Share(u64);

impl Share {
    pub const ALL: Self = Self(10_000);

    pub fn percent(self) -> f64 {
        self.0 as f64 / 100.0
    }
}

impl Split {
    /// Returns the target that gets a conversation, or `None` if the conversation stays at
    /// `endpoint`, whose split this is.
    pub fn target_of(&self, endpoint: &str, conversation: u64) -> Option<&Arc<str>> {
        // With the name in the hash, a target's own split is independent of this one.
        let position = xxh3_64_with_seed(endpoint.as_bytes(), conversation) % Share::ALL.0;
        let (first, others) = self.0.split_first()?;
        if position < first.share.0 {
            return Some(&first.endpoint);
        }
        let mut start = Share::ALL.0;
        for target in others {
            start = start.saturating_sub(target.share.0);
            if position >= start {
                return Some(&target.endpoint);
            }
        }
        None
    }

    /// Lists the names of the targets.
    pub fn endpoints(&self) -> impl Iterator<Item = &Arc<str>> {
        self.0.iter().map(|target| &target.endpoint)
    }

    /// Returns the share that goes to any of the targets.
    pub fn total(&self) -> Share {
        Share(self.0.iter().map(|target| target.share.0).sum())
    }
}

impl FromStr for Share {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const MISTAKE: &str =
            "a share is a percentage from 0 to 100 with at most two decimals, like 10 or 0.25";
        let percent: f64 = text.trim().trim_end_matches('%').parse().or(Err(MISTAKE))?;
        let hundredths = (percent * 100.0).round();
        if (0.0..=100.0).contains(&percent) && hundredths / 100.0 == percent {
            Ok(Self(hundredths as u64))
        } else {
            Err(MISTAKE)
        }
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.percent())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONVERSATIONS: u64 = 20_000;

    /// Returns the side of each conversation, as `a`, `b`, `c`, or `-` for the endpoint itself.
    fn sides(endpoint: &str, shares: &[&str]) -> Vec<char> {
        let names = ["a", "b", "c"].into_iter();
        let targets = names.zip(shares).map(|(name, share)| SplitTarget {
            endpoint: name.into(),
            share: share.parse().unwrap(),
        });
        let split = Split(targets.collect());
        let side = |conversation| {
            let target = split.target_of(endpoint, conversation);
            target.map_or('-', |name| name.chars().next().unwrap())
        };
        (0..CONVERSATIONS).map(side).collect()
    }

    fn percent_at(side: char, sides: &[char]) -> f64 {
        let count = sides.iter().filter(|actual| **actual == side).count();
        100.0 * count as f64 / sides.len() as f64
    }

    #[test]
    fn each_target_gets_its_share() {
        let sides = sides("chat", &["10", "2.5", "30%"]);
        for (side, share) in [('a', 10.0), ('b', 2.5), ('c', 30.0), ('-', 57.5)] {
            assert!((percent_at(side, &sides) - share).abs() < 1.0, "{side}");
        }
    }

    #[test]
    fn none_and_all_are_exact() {
        assert_eq!(percent_at('-', &sides("chat", &["0", "0"])), 100.0);
        assert_eq!(percent_at('a', &sides("chat", &["100"])), 100.0);
        assert_eq!(percent_at('-', &sides("chat", &["40", "60"])), 0.0);
    }

    #[test]
    fn raising_a_share_moves_conversations_only_to_its_target() {
        let before = sides("chat", &["10", "10"]);
        for (raised, shares) in [('a', ["50", "10"]), ('b', ["10", "50"])] {
            for (&old, new) in before.iter().zip(sides("chat", &shares)) {
                assert!(old == new || (old, new) == ('-', raised));
            }
        }
    }

    #[test]
    fn a_targets_own_split_is_independent() {
        let both = sides("chat", &["50"]).into_iter().zip(sides("a", &["50"]));
        let second: Vec<_> = both.filter(|(first, _)| *first == 'a').collect();
        let second: Vec<_> = second.into_iter().map(|(_, side)| side).collect();
        assert!((percent_at('a', &second) - 50.0).abs() < 2.0);
    }
}
