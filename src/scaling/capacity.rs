//! The units. Capacity is in output tokens a second, with prompts as long as they have lately been.
//!
//! That changes with the prompts and with each wobble of a learned speed, so a load that has to be remembered is in
//! standard workers: those of the first group.

use crate::{protocol::route::DEFAULT_COST, scaling::Traffic, speed::Speed};

/// The batch at which a worker with unbounded slots counts as full.
pub const ASSUMED_SLOTS: u32 = 32;
/// The typical request is the mean of about this many.
const MEMORY: f64 = 500.0;

#[derive(Debug)]
pub struct CapacityModel {
    counted: Traffic,
    /// The same sums, fading.
    recent: Traffic,
    /// The pool's typical worker, and what one of its slots makes.
    speed: Speed,
    slots: f64,
    per_slot: f64,
    /// A standard worker's capacity.
    pub standard: f64,
    /// The same with no prompts to read, which no odd request can change. `min_load` is measured by it.
    pub standard_writing: f64,
}

impl CapacityModel {
    pub fn new() -> Self {
        let (counted, recent) = Default::default();
        Self {
            counted,
            recent,
            speed: Speed::ASSUMED,
            slots: ASSUMED_SLOTS.into(),
            per_slot: 1.0,
            standard: 1.0,
            standard_writing: 1.0,
        }
    }

    pub fn learn(&mut self, traffic: Traffic) {
        let before = std::mem::replace(&mut self.counted, traffic);
        let keep = (-(traffic.served - before.served) / MEMORY).exp();
        let fade = |of: fn(&Traffic) -> f64| of(&self.recent) * keep + of(&traffic) - of(&before);
        self.recent = Traffic {
            asked: 0,
            served: fade(|t| t.served),
            read: fade(|t| t.read),
            written: fade(|t| t.written),
            ran: fade(|t| t.ran),
            foreseen: fade(|t| t.foreseen),
        };
    }

    pub fn has_seen_a_request(&self) -> bool {
        self.recent.served > 0.0
    }

    /// Takes the mean of these workers, each a capacity and its slots, as the typical one.
    pub fn set_typical(&mut self, speed: Speed, workers: impl Iterator<Item = (f64, u32)>) {
        let (count, capacity, slots) =
            workers.fold((0.0, 0.0, 0.0), |(n, capacity, slots), worker| {
                (n + 1.0, capacity + worker.0, slots + f64::from(worker.1))
            });
        if count > 0.0 {
            (self.speed, self.slots, self.per_slot) = (speed, slots / count, capacity / slots);
        }
    }

    pub fn capacity(&self, speed: Speed, slots: u32) -> f64 {
        let ((read, written), slots) = (self.request(), f64::from(slots.max(1)));
        // Whatever the speeds leave out, such as a fixed delay or an engine that only embeds, shows in the true times.
        let drag = if self.recent.foreseen > 0.0 {
            (self.recent.ran / self.recent.foreseen).clamp(1e-3, 1e3)
        } else {
            1.0
        };
        written * slots / (speed.run(read, written, slots) * drag)
    }

    /// The standard workers that it takes to serve so many tokens and so many typical requests a second.
    pub fn load(&self, read: f64, written: f64, requests: f64) -> f64 {
        let (run, typical) = (
            |read, written| self.speed.run(read, written, self.slots),
            self.request(),
        );
        (run(read, written) / run(typical.0, typical.1) + requests) * typical.1 / self.standard
    }

    /// Those that it takes to run so many requests at once.
    pub fn at_once(&self, requests: f64) -> f64 {
        requests * self.per_slot / self.standard
    }

    /// Seconds that a typical request runs on a full worker.
    pub fn run_time(&self) -> f64 {
        self.request().1 / self.per_slot
    }

    fn request(&self) -> (f64, f64) {
        let Traffic {
            served,
            read,
            written,
            ..
        } = self.recent;
        if served > 0.0 {
            (read / served, written / served)
        } else {
            (0.0, DEFAULT_COST.into())
        }
    }
}
