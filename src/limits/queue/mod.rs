//! The queue of requests that wait for a slot, both at the gateway and at a worker.
//!
//! In a first-come queue, a flood from one API key would starve every other key. So each key has a
//! queue of its own, and the order is:
//!
//! 1. A higher priority goes first.
//! 2. Within a priority, the key that has the fewest sequences on workers goes first. That takes no
//!    client's word for a request's size, so a key cannot gain slots with long requests.
//! 3. Among keys that have equally many, the one that has been served the fewest tokens goes first (start-time fair
//!    queuing). A key that had nothing waiting starts at the lowest count that a waiting key had
//!    before the latest request was served. So it saves up no credit while it is away, and is
//!    usually next. It keeps its own higher count if that lowest count has not risen since it was
//!    last served.
//! 4. Within a key, the earliest deadline goes first. If the key's clients keep hanging up, the
//!    latest goes first instead (see [`overload`]).
//!
//! For example, with one slot, key A queues two requests of 250 tokens and key B four of 100. A1 goes
//! first, which brings A to 250. B1, B2 and B3 follow and bring B to 300. Then come A2 and B4.
//!
//! Requests that need different workers, as for different models, wait in different *lanes* of their
//! key's queue. A lane that no free worker can serve is passed over whole, and how slow it is says
//! nothing about the others.
//!
//! The queue has no size limit of its own. When it is too full, the gateway calls
//! [`FairQueue::shed`], and a worker refuses the new request.

mod key_queue;
mod overload;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use smallvec::SmallVec;

use self::key_queue::{KeyQueue, Lane, LanePosition};

/// Number of keys that are ordered by what they have on workers. Any further keys
/// follow in the order of their served tokens, which keeps a dispatch fast with thousands of keys.
const MAX_COMPARED_KEYS: usize = 64;

/// The facts about a request that decide its position in the queue.
#[derive(Debug, Clone)]
pub struct QueueParams {
    /// Name of the API key that the request counts against.
    pub key: Arc<str>,
    pub priority: i8,
    /// Any number that is the same for requests that can run on the same workers.
    pub lane: u64,
    /// The time by which the request has to start, or at a worker its arrival. It only sets the
    /// order: the queue never takes out a late request by itself.
    pub deadline: Instant,
    /// Expected prompt and output tokens, which count toward the key's share when it is served.
    pub tokens: u32,
    /// Bytes of memory that the request's body holds while it waits.
    pub bytes: usize,
}

/// Identifies a queued request, so that it can be looked up or taken out.
#[derive(Debug, Clone)]
pub struct QueueHandle {
    key: Arc<str>,
    priority: Reverse<i8>,
    lane: u64,
    order: LanePosition,
}

/// What [`FairQueue::shed`] counts in order to find the key with the largest queue.
#[derive(Debug, Clone, Copy)]
pub enum ShedBy {
    Requests,
    Bytes,
}

/// A queue that is fair between API keys. It holds a `T` for each waiting request.
#[derive(Debug)]
pub struct FairQueue<T> {
    /// The priorities at which requests are waiting, highest first.
    levels: BTreeMap<Reverse<i8>, PriorityLevel<T>>,
    len: usize,
    bytes: usize,
    /// Number of requests that have ever been pushed.
    pushed_count: u64,
}

/// The waiting requests of one priority.
#[derive(Debug)]
struct PriorityLevel<T> {
    /// Each key's queue. An empty queue stays for as long as the level does, so that a key cannot
    /// reset its served tokens by leaving and coming right back.
    queues: HashMap<Arc<str>, KeyQueue<T>>,
    /// The keys that have requests waiting, each with its `tokens_served`, lowest first.
    waiting_keys: BTreeSet<(u64, Arc<str>)>,
    /// The lowest `tokens_served` among the waiting keys, just before a request was last served. A
    /// key that starts to wait begins at this value.
    virtual_time: u64,
}

/// Why a request leaves the queue. Only a served request counts toward its key's share.
#[derive(Clone, Copy, PartialEq)]
enum Removal {
    Served,
    NotServed,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self {
            levels: BTreeMap::new(),
            len: 0,
            bytes: 0,
            pushed_count: 0,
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

    /// Returns the total size of the waiting requests' bodies.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Lists the keys that have requests waiting. A key appears once for each of its priorities.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.levels
            .values()
            .flat_map(|level| &level.waiting_keys)
            .map(|(_, key)| &**key)
    }

    pub fn push(&mut self, params: QueueParams, value: T) -> QueueHandle {
        self.pushed_count += 1;
        self.len += 1;
        self.bytes += params.bytes;
        let priority = Reverse(params.priority);
        let order = LanePosition {
            deadline: params.deadline,
            sequence: self.pushed_count,
        };
        let level = self
            .levels
            .entry(priority)
            .or_insert_with(PriorityLevel::new);
        let queue = level
            .queues
            .entry(params.key.clone())
            .or_insert_with(KeyQueue::new);
        if queue.is_empty() {
            queue.restart(level.virtual_time);
            level
                .waiting_keys
                .insert((queue.tokens_served, params.key.clone()));
        }
        queue.insert(&params, order, value);
        QueueHandle {
            key: params.key,
            priority,
            lane: params.lane,
            order,
        }
    }

    /// Lists the waiting requests key by key, starting with the key that is to be served next. It
    /// gives the first `max_per_key` requests of each key. `sequences_of` tells how many sequences a
    /// key has on workers, and is called only if several keys wait.
    pub fn iter(
        &self,
        max_per_key: usize,
        sequences_of: impl Fn(&str) -> u32,
    ) -> impl Iterator<Item = (QueueHandle, &T)> {
        self.iter_open(max_per_key, sequences_of, |_| true)
    }

    /// Does the same as [`Self::iter`] for some of the lanes. `is_open` is given one request of each
    /// lane, and tells whether that lane is to be listed.
    pub fn iter_open(
        &self,
        max_per_key: usize,
        sequences_of: impl Fn(&str) -> u32,
        is_open: impl Fn(&T) -> bool,
    ) -> impl Iterator<Item = (QueueHandle, &T)> {
        let mut queues = self.key_queues();
        let mut first: SmallVec<[_; 4]> = queues.by_ref().take(MAX_COMPARED_KEYS).collect();
        // The sort is stable, so keys that are equal here stay in the order of their served tokens.
        first.sort_by_cached_key(|(priority, key, _)| (*priority, sequences_of(key)));
        first
            .into_iter()
            .chain(queues)
            .flat_map(move |(priority, key, queue)| {
                let items = queue.in_serving_order(&is_open).take(max_per_key);
                items.map(move |(lane, order, value)| {
                    let handle = QueueHandle {
                        key: key.clone(),
                        priority,
                        lane,
                        order,
                    };
                    (handle, value)
                })
            })
    }

    pub fn get(&self, handle: &QueueHandle) -> Option<&T> {
        let queue = self.levels.get(&handle.priority)?.queues.get(&handle.key)?;
        Some(&queue.lane(handle.lane)?.items.get(&handle.order)?.value)
    }

    /// Takes a request out to run it, and counts its tokens toward its key's share.
    pub fn serve(&mut self, handle: &QueueHandle) -> Option<T> {
        self.take(handle, Removal::Served)
    }

    /// Serves the request that is next in order.
    pub fn pop(&mut self, sequences_of: impl Fn(&str) -> u32) -> Option<T> {
        let (first, _) = self.iter(1, sequences_of).next()?;
        self.serve(&first)
    }

    /// Takes a request out without counting it as served, or as a sign of overload.
    pub fn remove(&mut self, handle: &QueueHandle) -> Option<T> {
        self.take(handle, Removal::NotServed)
    }

    /// Takes out a request whose client has hung up. If the request had its lane's earliest
    /// deadline, the hang-up counts as a sign of overload.
    pub fn abandon(&mut self, handle: &QueueHandle) -> Option<T> {
        let lane = self.lane_mut(handle)?;
        if lane.items.keys().next() == Some(&handle.order) {
            lane.overload.record_abandoned();
        }
        self.remove(handle)
    }

    /// Records that a client of `key` hung up while its request was running, which counts as a sign
    /// of overload in the key's queues.
    pub fn record_cancelled(&mut self, key: &str) {
        for level in self.levels.values_mut() {
            if let Some(queue) = level.queues.get_mut(key) {
                queue.record_cancelled();
            }
        }
    }

    /// Takes out a request that has timed out, and learns from its wait how fast its key is served.
    pub fn expire(&mut self, handle: &QueueHandle, waited: Duration) -> Option<T> {
        let lane = self.lane_mut(handle)?;
        let served_on_arrival = lane.items.get(&handle.order)?.served_on_arrival;
        lane.overload.record_timeout(served_on_arrival, waited);
        self.remove(handle)
    }

    /// Returns the expected wait of a new request, if it would be the last in its lane and that lane
    /// has proved too slow for `max_wait`.
    pub fn excessive_wait(
        &self,
        key: &str,
        priority: i8,
        lane: u64,
        deadline: Instant,
        max_wait: Duration,
    ) -> Option<Duration> {
        let queue = self.levels.get(&Reverse(priority))?.queues.get(key)?;
        let lane = queue.lane(lane)?;
        // Requests that were made at the same time may get here in any order.
        let tolerance = max_wait / 10;
        if lane.last()?.deadline > deadline + tolerance {
            return None;
        }
        lane.overload.excessive_wait(lane.items.len(), max_wait)
    }

    /// Takes out a request to make room: at the lowest priority, the request with the latest
    /// deadline in the largest lane of the largest of the keys' queues.
    pub fn shed(&mut self, by: ShedBy) -> Option<T> {
        let (priority, key, queue) = self.key_queues().max_by_key(|(priority, _, queue)| {
            // `priority` is reversed, so the maximum is the lowest priority.
            (
                *priority,
                queue.size(by),
                queue.next_to_shed(by).map(|(_, order)| order),
            )
        })?;
        let (lane, order) = queue.next_to_shed(by)?;
        let handle = QueueHandle {
            key: key.clone(),
            priority,
            lane,
            order,
        };
        self.remove(&handle)
    }

    /// Lists the queues that have requests, each with its priority and key, by served tokens.
    fn key_queues(&self) -> impl Iterator<Item = (Reverse<i8>, &Arc<str>, &KeyQueue<T>)> {
        self.levels.iter().flat_map(|(&priority, level)| {
            let keys = level.waiting_keys.iter();
            keys.filter_map(move |(_, key)| Some((priority, key, level.queues.get(key)?)))
        })
    }

    fn lane_mut(&mut self, handle: &QueueHandle) -> Option<&mut Lane<T>> {
        let level = self.levels.get_mut(&handle.priority)?;
        level.queues.get_mut(&handle.key)?.lane_mut(handle.lane)
    }

    fn take(&mut self, handle: &QueueHandle, removal: Removal) -> Option<T> {
        let level = self.levels.get_mut(&handle.priority)?;
        let queue = level.queues.get_mut(&handle.key)?;
        let item = queue.remove(handle.lane, handle.order)?;
        self.bytes -= item.bytes;
        self.len -= 1;

        let old_position = (queue.tokens_served, handle.key.clone());
        if removal == Removal::Served {
            level.virtual_time = level.waiting_keys.first().map_or(0, |&(tokens, _)| tokens);
            queue.last_served_at = level.virtual_time;
            queue.tokens_served += u64::from(item.tokens.max(1));
            if let Some(lane) = queue.lane_mut(handle.lane) {
                lane.overload.record_served();
            }
        }
        level.waiting_keys.remove(&old_position);
        if !queue.is_empty() {
            level
                .waiting_keys
                .insert((queue.tokens_served, handle.key.clone()));
        } else if level.waiting_keys.is_empty() {
            self.levels.remove(&handle.priority);
        }
        Some(item.value)
    }
}

impl<T> PriorityLevel<T> {
    fn new() -> Self {
        Self {
            queues: HashMap::new(),
            waiting_keys: BTreeSet::new(),
            virtual_time: 0,
        }
    }
}

#[cfg(test)]
mod tests;
