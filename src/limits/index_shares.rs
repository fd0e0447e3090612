//! Decides what to drop from several indexes, such as one for each endpoint, so that together they
//! fit one capacity.
//!
//! Idle entries go first. Then the API keys that have the most are cut down to a common level, and
//! a key below that level loses nothing (max-min fairness). A key that is cut loses the same
//! fraction in each index. Only its busy indexes grow back, so they end up with its share.
//!
//! For example, with room for 100, key A has 10 entries, and key B has 120 in one index and 60 in
//! another. The level is 90, so A keeps all, and B keeps 60 and 30.

use std::sync::Arc;

use foldhash::HashMap;

/// What one key has in one index.
#[derive(Debug, Clone)]
pub struct KeyUse {
    pub key: Arc<str>,
    pub entries: usize,
    /// Whether the entries have been unused for so long that they are worth less than any others.
    pub is_idle: bool,
}

/// An order to drop a key's oldest entries from one index.
#[derive(Debug, PartialEq)]
pub struct Cut {
    /// The index's position in the list that was given.
    pub index: usize,
    pub key: Arc<str>,
    /// The most entries that the key may keep there.
    pub keep: usize,
}

/// Returns the cuts after which `indexes` have at most `capacity` entries together.
pub fn fair_cuts(indexes: &[Vec<KeyUse>], capacity: usize) -> Vec<Cut> {
    let mut total: usize = indexes.iter().flatten().map(|used| used.entries).sum();
    let mut cuts = Vec::new();
    let mut remaining = Vec::new();
    let mut totals_by_key = HashMap::<&str, usize>::default();
    for (index, uses) in indexes.iter().enumerate() {
        for used in uses {
            if used.is_idle && total > capacity {
                let keep = used.entries.saturating_sub(total - capacity);
                total -= used.entries - keep;
                let key = used.key.clone();
                cuts.push(Cut { index, key, keep });
            } else {
                *totals_by_key.entry(&used.key).or_default() += used.entries;
                remaining.push((index, used));
            }
        }
    }
    if total <= capacity {
        return cuts;
    }

    let level = fair_level(totals_by_key.values().copied().collect(), capacity);
    for (index, used) in remaining {
        let of_key = totals_by_key[&*used.key];
        if of_key > level {
            let keep = (used.entries as u64 * level as u64 / of_key as u64) as usize;
            let key = used.key.clone();
            cuts.push(Cut { index, key, keep });
        }
    }
    cuts
}

/// Returns the highest level such that `sizes`, each cut down to it, fit `capacity`.
fn fair_level(mut sizes: Vec<usize>, capacity: usize) -> usize {
    sizes.sort_unstable();
    let mut room = capacity;
    for (position, &size) in sizes.iter().enumerate() {
        let equal_share = room / (sizes.len() - position);
        if size > equal_share {
            return equal_share;
        }
        room -= size;
    }
    capacity
}

#[cfg(test)]
mod tests {
    use super::*;

    fn used(key: &str, entries: usize) -> KeyUse {
        KeyUse {
            key: key.into(),
            entries,
            is_idle: false,
        }
    }

    fn cut(index: usize, key: &str, keep: usize) -> Cut {
        let key = key.into();
        Cut { index, key, keep }
    }

    #[test]
    fn only_keys_above_the_level_are_cut_however_many_indexes_they_use() {
        let indexes = [vec![used("a", 10), used("b", 120)], vec![used("b", 60)]];
        assert_eq!(fair_cuts(&indexes, 190), []);
        assert_eq!(fair_cuts(&indexes, 100), [cut(0, "b", 60), cut(1, "b", 30)]);
    }

    #[test]
    fn idle_entries_go_first_and_no_more_of_them_than_needed() {
        let idle = KeyUse {
            is_idle: true,
            ..used("gone", 30)
        };
        let indexes = [vec![used("busy", 90)], vec![idle]];
        assert_eq!(fair_cuts(&indexes, 100), [cut(1, "gone", 10)]);
        assert_eq!(
            fair_cuts(&indexes, 80),
            [cut(1, "gone", 0), cut(0, "busy", 80)]
        );
    }

    #[test]
    fn a_keys_busy_index_takes_the_room_of_its_quiet_ones() {
        let mut sizes = [100; 10];
        for _ in 0..100 {
            sizes[0] += 100;
            let indexes = sizes.map(|entries| vec![used("app", entries)]);
            for cut in fair_cuts(&indexes, 1000) {
                sizes[cut.index] = cut.keep;
            }
        }
        assert_eq!(sizes[0], 1000);
    }
}
