//! The gateway's account of one worker's open work: its last snapshot, plus the tickets that it has not shown yet.
//!
//! Nothing is counted up or down per event, so no lost or repeated message can leave a remainder.

use std::{collections::HashMap, sync::Arc};

use crate::wire::{
    control::{FinishedRequest, MAX_OPEN, OpenRequest, Report},
    ids::TicketId,
};

/// No request is booked at more tokens than this, so one caller cannot block a worker with a number.
pub const MAX_BOOKED_OUTPUT: u32 = 4096;
const MAX_BOOKED_PROMPT: u32 = 131_072;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Load {
    pub requests: u32,
    /// Tokens still to be read.
    pub prompt: u64,
    /// Tokens still to be written.
    pub output: u64,
}

#[derive(Debug, Default)]
pub struct Ledger {
    reserved: HashMap<TicketId, Reservation>,
    reserved_output: u64,
    snapshot: Load,
    /// Open requests by key, in the snapshot and in the reservations. A key with none has no entry.
    snapshot_keys: HashMap<Arc<str>, u32>,
    reserved_keys: HashMap<Arc<str>, u32>,
    last_report: u64,
    last_finished: u64,
}

#[derive(Debug)]
struct Reservation {
    key: Arc<str>,
    output: u32,
}

impl Ledger {
    pub fn load(&self) -> Load {
        let Load { requests, prompt, output } = self.snapshot;
        Load { requests: requests + self.reserved(), prompt, output: output + self.reserved_output }
    }

    pub fn reserved(&self) -> u32 {
        self.reserved.len() as u32
    }

    /// The number of the last finished request that has been taken in.
    pub fn acknowledged(&self) -> u64 {
        self.last_finished
    }

    /// Open requests by key. A key may come twice.
    pub fn keys(&self) -> impl Iterator<Item = (&str, u32)> {
        self.snapshot_keys.iter().chain(&self.reserved_keys).map(|(key, &count)| (&**key, count))
    }

    pub fn reserve(&mut self, ticket: TicketId, key: Arc<str>, cost: u32) {
        self.release(ticket);
        let output = cost.clamp(1, MAX_BOOKED_OUTPUT);
        self.reserved_output += u64::from(output);
        *self.reserved_keys.entry(key.clone()).or_default() += 1;
        self.reserved.insert(ticket, Reservation { key, output });
    }

    /// Drops a reservation, if it still is one. Work that the worker has shown ends only when the worker says so.
    pub fn release(&mut self, ticket: TicketId) -> bool {
        let Some(Reservation { key, output }) = self.reserved.remove(&ticket) else { return false };
        self.reserved_output -= u64::from(output);
        match self.reserved_keys.get_mut(&key) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.reserved_keys.remove(&key)),
        }
        true
    }

    /// Takes in a report, and returns the finished requests that are news. `None` means that a later one came first.
    pub fn apply<'r>(&mut self, report: &'r Report) -> Option<&'r [FinishedRequest]> {
        if report.number <= self.last_report {
            return None;
        }
        self.last_report = report.number;
        self.snapshot = Load::default();
        self.snapshot_keys.clear();
        for OpenRequest { ticket, key, prompt_left, output_left } in report.open.iter().take(MAX_OPEN as usize) {
            self.release(*ticket);
            self.snapshot.requests += 1;
            self.snapshot.prompt += u64::from(*prompt_left.min(&MAX_BOOKED_PROMPT));
            self.snapshot.output += u64::from(*output_left.clamp(&1, &MAX_BOOKED_OUTPUT));
            *self.snapshot_keys.entry(key.clone()).or_default() += 1;
        }
        let news = &report.finished[report.finished.partition_point(|done| done.number <= self.last_finished)..];
        for done in news {
            self.release(done.ticket);
            self.last_finished = self.last_finished.max(done.number);
        }
        Some(news)
    }
}
