//! One API key's waiting requests at one priority. They are kept in *lanes*, one for each set of
//! workers that requests may need.

use std::{collections::BTreeMap, iter::from_fn, time::Instant};

use smallvec::SmallVec;

use super::{QueueParams, ShedBy, overload::Overload};

#[derive(Debug)]
pub(super) struct KeyQueue<T> {
    /// Tokens that the key has been served, counted on from the virtual time at which it joined.
    pub tokens_served: u64,
    /// The level's virtual time when this key was last served.
    pub last_served_at: u64,
    /// The lanes that have requests.
    lanes: BTreeMap<u64, Lane<T>>,
}

#[derive(Debug)]
pub(super) struct Lane<T> {
    pub overload: Overload,
    pub items: BTreeMap<LanePosition, Item<T>>,
    bytes: usize,
}

/// A request's position within its lane: by deadline, and then by arrival.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LanePosition {
    pub deadline: Instant,
    pub sequence: u64,
}

#[derive(Debug)]
pub(super) struct Item<T> {
    /// Number of requests that the lane had served when this request joined it.
    pub served_on_arrival: u64,
    pub tokens: u32,
    pub bytes: usize,
    pub value: T,
}

impl<T> KeyQueue<T> {
    pub fn new() -> Self {
        Self {
            tokens_served: 0,
            last_served_at: 0,
            lanes: BTreeMap::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    /// Prepares an empty queue for its first request.
    pub fn restart(&mut self, virtual_time: u64) {
        // Once the other keys have been served, this key's last request counts as paid for, however
        // large its estimate was.
        let others_were_served = virtual_time > self.last_served_at;
        self.tokens_served = if others_were_served {
            virtual_time
        } else {
            self.tokens_served.max(virtual_time)
        };
    }

    pub fn lane(&self, lane: u64) -> Option<&Lane<T>> {
        self.lanes.get(&lane)
    }

    pub fn lane_mut(&mut self, lane: u64) -> Option<&mut Lane<T>> {
        self.lanes.get_mut(&lane)
    }

    pub fn insert(&mut self, params: &QueueParams, order: LanePosition, value: T) {
        let lane = self.lanes.entry(params.lane).or_insert_with(|| Lane {
            overload: Overload::default(),
            items: BTreeMap::new(),
            bytes: 0,
        });
        let item = Item {
            served_on_arrival: lane.overload.served_count(),
            tokens: params.tokens,
            bytes: params.bytes,
            value,
        };
        lane.bytes += item.bytes;
        lane.items.insert(order, item);
    }

    /// Takes a request out. A lane that becomes empty forgets any overload.
    pub fn remove(&mut self, lane_id: u64, order: LanePosition) -> Option<Item<T>> {
        let lane = self.lanes.get_mut(&lane_id)?;
        let item = lane.items.remove(&order)?;
        lane.bytes -= item.bytes;
        if lane.items.is_empty() {
            self.lanes.remove(&lane_id);
        }
        Some(item)
    }

    pub fn record_cancelled(&mut self) {
        for lane in self.lanes.values_mut() {
            lane.overload.record_cancelled();
        }
    }

    pub fn size(&self, by: ShedBy) -> usize {
        self.lanes.values().map(|lane| lane.size(by)).sum()
    }

    /// Returns the largest lane, and the position of its request with the latest deadline.
    pub fn next_to_shed(&self, by: ShedBy) -> Option<(u64, LanePosition)> {
        let lanes = self.lanes.iter();
        let (&id, lane) = lanes.max_by_key(|(_, lane)| (lane.size(by), lane.last()))?;
        Some((id, lane.last()?))
    }

    /// Lists the requests of the lanes whose next request `is_open`, each with its lane and position.
    /// Between lanes, the earlier deadline goes first.
    pub fn in_serving_order<'a, F: Fn(&T) -> bool>(
        &'a self,
        is_open: &F,
    ) -> impl Iterator<Item = (u64, LanePosition, &'a T)> + use<'a, T, F> {
        let mut lanes = SmallVec::<[_; 2]>::new();
        for (&id, lane) in &self.lanes {
            let mut items = lane.in_serving_order().peekable();
            if items.peek().is_some_and(|(_, item)| is_open(&item.value)) {
                lanes.push((id, items));
            }
        }
        from_fn(move || {
            let heads = lanes.iter_mut().enumerate();
            let heads = heads.filter_map(|(index, (_, items))| Some((*items.peek()?.0, index)));
            let (_, index) = heads.min()?;
            let (id, items) = &mut lanes[index];
            let (&order, item) = items.next()?;
            Some((*id, order, &item.value))
        })
    }
}

impl<T> Lane<T> {
    /// Returns the position of the request with the latest deadline.
    pub fn last(&self) -> Option<LanePosition> {
        self.items.keys().next_back().copied()
    }

    fn size(&self, by: ShedBy) -> usize {
        match by {
            ShedBy::Requests => self.items.len(),
            ShedBy::Bytes => self.bytes,
        }
    }

    fn in_serving_order(&self) -> impl Iterator<Item = (&LanePosition, &Item<T>)> {
        let mut items = self.items.iter();
        from_fn(move || {
            if self.overload.serves_newest_first() {
                items.next_back()
            } else {
                items.next()
            }
        })
    }
}
