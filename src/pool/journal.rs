//! The worker's side of the ledger: which requests run, which wait for a slot, and which have finished.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
    time::Instant,
};

use crate::wire::{
    control::{FinishedRequest, MAX_OPEN, Measure, OpenRequest, Outcome},
    ids::TicketId,
};

/// While a gateway is away, this many finished requests are kept for it, and older ones are dropped.
const MAX_UNACKNOWLEDGED: usize = 8192;

/// A request, as the journal knows it.
#[derive(Debug, Clone)]
pub struct Entry {
    pub ticket: TicketId,
    pub key: Arc<str>,
    pub issuer: Arc<str>,
    /// Expected tokens.
    pub prompt: u32,
    pub output: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Admission {
    Running,
    Waiting,
    Full,
}

/// One reader of the finished requests: a gateway.
#[derive(Debug, Clone, Copy)]
pub struct Subscriber(usize);

/// `W` is whatever the caller needs to wake a request that waited.
#[derive(Debug)]
pub struct Journal<W> {
    slots: u32,
    max_waiting: u32,
    open: HashMap<TicketId, Open>,
    /// By order of arrival.
    waiting: BTreeMap<u64, (TicketId, W)>,
    arrivals: u64,
    occupancy: Occupancy,
    finished: VecDeque<FinishedRequest>,
    finished_count: u64,
    acknowledged: Vec<u64>,
}

#[derive(Debug)]
struct Open {
    entry: Entry,
    arrival: u64,
    arrived: Instant,
    /// When it got its slot, and the occupancy's total then.
    started: Option<(Instant, f64)>,
    written: u32,
}

/// Sums the number of running requests over time. The difference between two totals gives the mean batch between them.
#[derive(Debug)]
struct Occupancy {
    running: u32,
    request_seconds: f64,
    at: Instant,
}

impl Occupancy {
    fn change(&mut self, by: i32, now: Instant) -> f64 {
        self.request_seconds += f64::from(self.running) * now.saturating_duration_since(self.at).as_secs_f64();
        self.at = self.at.max(now);
        self.running = self.running.saturating_add_signed(by);
        self.request_seconds
    }
}

impl<W> Journal<W> {
    pub fn new(max_waiting: u32, now: Instant) -> Self {
        Self {
            slots: MAX_OPEN,
            max_waiting,
            open: HashMap::new(),
            waiting: BTreeMap::new(),
            arrivals: 0,
            occupancy: Occupancy { running: 0, request_seconds: 0.0, at: now },
            finished: VecDeque::new(),
            finished_count: 0,
            acknowledged: Vec::new(),
        }
    }

    pub fn set_slots(&mut self, slots: Option<u32>) {
        self.slots = slots.unwrap_or(MAX_OPEN).max(1);
    }

    pub fn max_waiting(&self) -> u32 {
        self.max_waiting
    }

    pub fn open_count(&self) -> usize {
        self.open.len()
    }

    /// Opens a request, or records it as refused.
    pub fn admit(&mut self, entry: Entry, waiter: W, now: Instant) -> Admission {
        if self.open.len() >= self.slots.saturating_add(self.max_waiting).min(MAX_OPEN) as usize {
            self.turn_away(entry.ticket, entry.issuer, Outcome::Refused);
            return Admission::Full;
        }
        self.arrivals += 1;
        let ticket = entry.ticket;
        let runs = self.occupancy.running < self.slots && self.waiting.is_empty();
        let started = runs.then(|| (now, self.occupancy.change(1, now)));
        self.open.insert(ticket, Open { entry, arrival: self.arrivals, arrived: now, started, written: 0 });
        if runs {
            return Admission::Running;
        }
        self.waiting.insert(self.arrivals, (ticket, waiter));
        Admission::Waiting
    }

    /// Records a request that never opened, so that the gateway drops its reservation.
    pub fn turn_away(&mut self, ticket: TicketId, issuer: Arc<str>, outcome: Outcome) {
        self.record(ticket, issuer, outcome, Measure::default());
    }

    /// Gives a free slot to the next waiting request. Call it until `None` after anything that may free one.
    pub fn promote(&mut self, now: Instant) -> Option<W> {
        let (ticket, waiter) = self.waiting.first_entry().filter(|_| self.occupancy.running < self.slots)?.remove();
        self.open.get_mut(&ticket)?.started = Some((now, self.occupancy.change(1, now)));
        Some(waiter)
    }

    pub fn progress(&mut self, ticket: TicketId, written: u32) {
        if let Some(open) = self.open.get_mut(&ticket) {
            open.written = written;
        }
    }

    /// Closes a request. `counts` has its tokens and its first output; the other times are filled in and returned.
    pub fn finish(&mut self, ticket: TicketId, outcome: Outcome, counts: Measure, now: Instant) -> Option<Measure> {
        let Open { entry, arrival, arrived, started, .. } = self.open.remove(&ticket)?;
        self.waiting.remove(&arrival);
        let micros = |from: Instant, to: Instant| to.saturating_duration_since(from).as_micros() as u64;
        let mut measure = Measure { output_limit: entry.output, waited_us: micros(arrived, now), ..counts };
        if let Some((started, occupancy_then)) = started {
            (measure.waited_us, measure.ran_us) = (micros(arrived, started), micros(started, now));
            let request_seconds = self.occupancy.change(-1, now) - occupancy_then;
            measure.batch = (request_seconds * 1e6 / measure.ran_us.max(1) as f64) as f32;
        }
        self.record(ticket, entry.issuer, outcome, measure);
        Some(measure)
    }

    pub fn subscribe(&mut self) -> Subscriber {
        self.acknowledged.push(0);
        Subscriber(self.acknowledged.len() - 1)
    }

    pub fn acknowledge(&mut self, subscriber: Subscriber, number: u64) {
        let acknowledged = &mut self.acknowledged[subscriber.0];
        *acknowledged = number.min(self.finished_count).max(*acknowledged);
        let by_all = self.acknowledged.iter().copied().min().unwrap_or(0);
        while self.finished.pop_front_if(|done| done.number <= by_all).is_some() {}
    }

    /// The open requests, and the finished ones that this subscriber has not acknowledged.
    pub fn snapshot(&self, subscriber: Subscriber) -> (Vec<OpenRequest>, Vec<FinishedRequest>) {
        let open = self.open.values().map(|Open { entry, written, .. }| OpenRequest {
            ticket: entry.ticket,
            key: entry.key.clone(),
            prompt_left: if *written == 0 { entry.prompt } else { 0 },
            output_left: entry.output.saturating_sub(*written),
        });
        let first_new = self.finished.partition_point(|done| done.number <= self.acknowledged[subscriber.0]);
        (open.collect(), self.finished.range(first_new..).cloned().collect())
    }

    fn record(&mut self, ticket: TicketId, issuer: Arc<str>, outcome: Outcome, measure: Measure) {
        if self.finished.len() == MAX_UNACKNOWLEDGED {
            self.finished.pop_front();
        }
        self.finished_count += 1;
        self.finished.push_back(FinishedRequest { number: self.finished_count, ticket, issuer, outcome, measure });
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn entry(id: u128) -> Entry {
        Entry { ticket: TicketId(id), key: "app".into(), issuer: "gateway".into(), prompt: 10, output: 100 }
    }

    #[test]
    fn requests_beyond_the_slots_wait_in_order_up_to_the_bound() {
        let now = Instant::now();
        let mut journal = Journal::new(2, now);
        journal.set_slots(Some(1));
        let admissions = [1, 2, 3, 4].map(|id| journal.admit(entry(id), id, now));
        assert_eq!(admissions, [Admission::Running, Admission::Waiting, Admission::Waiting, Admission::Full]);

        journal.finish(TicketId(2), Outcome::Cancelled, Measure::default(), now);
        assert_eq!(journal.promote(now), None, "a request that left the queue frees no slot");
        journal.finish(TicketId(1), Outcome::Completed, Measure::default(), now);
        assert_eq!((journal.promote(now), journal.promote(now)), (Some(3), None));
    }

    #[test]
    fn the_batch_is_the_mean_over_the_time_that_the_request_ran() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut journal = Journal::new(0, start);
        journal.admit(entry(1), (), at(0));
        journal.admit(entry(2), (), at(3));
        let first = journal.finish(TicketId(1), Outcome::Completed, Measure::default(), at(4)).unwrap();
        assert_eq!((first.batch, first.ran_us), (1.25, 4_000_000));
    }

    #[test]
    fn an_absent_gateway_costs_bounded_memory_and_holds_up_no_other() {
        let mut journal = Journal::<()>::new(0, Instant::now());
        let (present, absent) = (journal.subscribe(), journal.subscribe());
        (0..10_000).for_each(|id| journal.turn_away(TicketId(id), "gateway".into(), Outcome::Invalid));
        journal.acknowledge(present, 9_999);
        assert_eq!(journal.snapshot(present).1.len(), 1);
        assert_eq!(journal.snapshot(absent).1.len(), MAX_UNACKNOWLEDGED);
    }
}
