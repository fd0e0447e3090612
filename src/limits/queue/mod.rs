//! Requests that wait for a slot.
//!
//! A higher priority goes first. Within one, the key that has been served the fewest tokens goes first, so a flood
//! from one key does not starve another. Within a key, the earliest deadline goes first, unless its clients are
//! giving up (`strain.rs`).

mod overload;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use self::overload::Overload;

/// What the queue needs to know of a request.
#[derive(Debug, Clone)]
pub struct Claim {
    pub key: Arc<str>,
    pub priority: i8,
    pub deadline: Instant,
    pub tokens: u32,
    pub bytes: usize,
}

/// Where a request stands, for taking it out again.
#[derive(Debug, Clone)]
pub struct Place {
    key: Arc<str>,
    priority: Reverse<i8>,
    order: (Instant, u64),
}

#[derive(Debug)]
pub struct FairQueue<T> {
    /// No level is empty.
    levels: BTreeMap<Reverse<i8>, Level<T>>,
    len: usize,
    bytes: usize,
    issued: u64,
}

#[derive(Debug)]
struct Level<T> {
    /// A line stays when it empties, so a key that comes right back has not shed what it was served.
    lines: HashMap<Arc<str>, Line<T>>,
    /// The keys that wait, by what they have been served.
    turns: BTreeSet<(u64, Arc<str>)>,
    /// What the key that went last had been served before. A newcomer starts here: at the front, but with no savings.
    clock: u64,
}

#[derive(Debug)]
struct Line<T> {
    strain: Overload,
    served: u64,
    /// The clock at its last turn.
    last_turn: u64,
    bytes: usize,
    items: BTreeMap<(Instant, u64), Item<T>>,
}

#[derive(Debug)]
struct Item<T> {
    /// How far the line had moved when it came.
    moved_then: u64,
    tokens: u32,
    bytes: usize,
    value: T,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self {
            levels: BTreeMap::new(),
            len: 0,
            bytes: 0,
            issued: 0,
        }
    }
}

impl<T> FairQueue<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A key may come once for each priority.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.levels
            .values()
            .flat_map(|level| &level.turns)
            .map(|(_, key)| &**key)
    }

    pub fn push(
        &mut self,
        Claim {
            key,
            priority,
            deadline,
            tokens,
            bytes,
        }: Claim,
        value: T,
    ) -> Place {
        self.issued += 1;
        self.len += 1;
        self.bytes += bytes;
        let place = Place {
            key: key.clone(),
            priority: Reverse(priority),
            order: (deadline, self.issued),
        };
        let empty = || Level {
            lines: HashMap::new(),
            turns: BTreeSet::new(),
            clock: 0,
        };
        let level = self.levels.entry(place.priority).or_insert_with(empty);
        let line = level.lines.entry(key.clone()).or_insert(Line {
            strain: Overload::default(),
            served: 0,
            last_turn: 0,
            bytes: 0,
            items: BTreeMap::new(),
        });
        if line.items.is_empty() {
            line.strain = Overload::default();
            // Once the others have had a turn, one request is made up for, however large its estimate was.
            line.served = if level.clock > line.last_turn {
                level.clock
            } else {
                line.served.max(level.clock)
            };
            level.turns.insert((line.served, key));
        }
        line.bytes += bytes;
        line.items.insert(
            place.order,
            Item {
                moved_then: line.strain.moved(),
                tokens,
                bytes,
                value,
            },
        );
        place
    }

    /// Line by line, starting with the one whose turn it is, and at most `depth` from each.
    pub fn iter(&self, depth: usize) -> impl Iterator<Item = (Place, &T)> {
        self.lines().flat_map(move |(priority, key, line)| {
            let mut items = line.items.iter();
            let next = move || {
                if line.strain.serves_newest_first() {
                    items.next_back()
                } else {
                    items.next()
                }
            };
            let items = std::iter::from_fn(next).take(depth);
            items.map(move |(&order, item)| {
                (
                    Place {
                        key: key.clone(),
                        priority,
                        order,
                    },
                    &item.value,
                )
            })
        })
    }

    pub fn get(&self, place: &Place) -> Option<&T> {
        Some(
            &self
                .levels
                .get(&place.priority)?
                .lines
                .get(&place.key)?
                .items
                .get(&place.order)?
                .value,
        )
    }

    /// Takes a request out, and counts it against its key.
    pub fn serve(&mut self, place: &Place) -> Option<T> {
        self.take(place, true)
    }

    pub fn pop(&mut self) -> Option<T> {
        let (first, _) = self.iter(1).next()?;
        self.serve(&first)
    }

    pub fn remove(&mut self, place: &Place) -> Option<T> {
        self.take(place, false)
    }

    /// Takes out a request whose client has left.
    pub fn abandon(&mut self, place: &Place) -> Option<T> {
        let line = self.line_mut(place)?;
        if line.items.keys().next() == Some(&place.order) {
            line.strain.note_deserter();
        }
        self.remove(place)
    }

    /// A request of this key has been left while it ran.
    pub fn note_cancel(&mut self, key: &str) {
        self.levels
            .values_mut()
            .filter_map(|level| level.lines.get_mut(key))
            .for_each(|line| line.strain.note_cancel());
    }

    /// Takes out a request that has `waited` in vain.
    pub fn expire(&mut self, place: &Place, waited: Duration) -> Option<T> {
        let line = self.line_mut(place)?;
        line.strain
            .note_expiry(line.items.get(&place.order)?.moved_then, waited);
        self.remove(place)
    }

    /// The wait of a request that would be the last in its line, if that line has shown it to be too slow for `patience`.
    pub fn hopeless_wait(
        &self,
        key: &str,
        priority: i8,
        deadline: Instant,
        patience: Duration,
    ) -> Option<Duration> {
        let line = self.levels.get(&Reverse(priority))?.lines.get(key)?;
        // Requests that were made at once may come in any order.
        let is_last = line.items.keys().next_back()?.0 <= deadline + patience / 10;
        line.strain
            .hopeless_wait(line.items.len(), patience)
            .filter(|_| is_last)
    }

    /// Takes out the request with the least right to a place: the last of the longest line of the lowest priority.
    /// `size` measures a line from its length and its bytes.
    pub fn shed(&mut self, size: impl Fn(usize, usize) -> usize) -> Option<T> {
        let newest = |line: &Line<T>| line.items.keys().next_back().copied();
        let (priority, key, line) = self.lines().max_by_key(|(priority, _, line)| {
            (*priority, size(line.items.len(), line.bytes), newest(line))
        })?;
        self.remove(&Place {
            key: key.clone(),
            priority,
            order: newest(line)?,
        })
    }

    fn lines(&self) -> impl Iterator<Item = (Reverse<i8>, &Arc<str>, &Line<T>)> {
        self.levels.iter().flat_map(|(&priority, level)| {
            level
                .turns
                .iter()
                .filter_map(move |(_, key)| Some((priority, key, level.lines.get(key)?)))
        })
    }

    fn line_mut(&mut self, place: &Place) -> Option<&mut Line<T>> {
        self.levels
            .get_mut(&place.priority)?
            .lines
            .get_mut(&place.key)
    }

    fn take(&mut self, place: &Place, served: bool) -> Option<T> {
        let level = self.levels.get_mut(&place.priority)?;
        let line = level.lines.get_mut(&place.key)?;
        let item = line.items.remove(&place.order)?;
        line.bytes -= item.bytes;
        self.bytes -= item.bytes;
        self.len -= 1;
        if served {
            level.clock = level.turns.first().map_or(0, |&(least, _)| least);
            line.last_turn = level.clock;
            line.strain.note_served();
        }
        level.turns.remove(&(line.served, place.key.clone()));
        line.served += if served { item.tokens.max(1).into() } else { 0 };
        if !line.items.is_empty() {
            level.turns.insert((line.served, place.key.clone()));
        } else if level.turns.is_empty() {
            self.levels.remove(&place.priority);
        }
        Some(item.value)
    }
}

#[cfg(test)]
mod tests;
