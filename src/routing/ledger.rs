//! The gateway's account of one worker's open work: its last snapshot, plus the tickets that it has not shown yet.
//!
//! Nothing is counted up or down per event, so no lost or repeated message can leave a remainder.

use std::sync::Arc;

use foldhash::HashMap;

use super::prefix_cache::ExpectedHit;
use crate::{
    limits::OpenRequestCounts,
    protocol::{
        control::{FinishedRequest, MAX_OPEN, OpenRequest, Report},
        ids::TicketId,
    },
};

/// No request is booked at more tokens than this, so one caller cannot block a worker with a number.
pub const MAX_BOOKED_OUTPUT: u32 = 4096;
pub const MAX_BOOKED_PROMPT: u32 = 131_072;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Load {
    pub requests: u32,
    /// Tokens still to be read.
    pub prompt: u64,
    /// Tokens still to be written.
    pub output: u64,
}

/// A request that this gateway has sent the worker's way.
#[derive(Debug)]
pub struct Booking {
    pub key: Arc<str>,
    pub proxied: bool,
    /// The prompt tokens that are not expected to be cached.
    pub unread: u32,
    pub output: u32,
    pub bet: ExpectedHit,
}

/// Holdings by key. A key with none has no entry.
#[derive(Debug, Default)]
pub struct Tally(HashMap<Arc<str>, OpenRequestCounts>);

impl Tally {
    pub fn of(&self, key: &str) -> OpenRequestCounts {
        self.0.get(key).copied().unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, OpenRequestCounts)> {
        self.0.iter().map(|(key, &holdings)| (&**key, holdings))
    }

    /// Adds another tally, or with a `sign` of -1 takes it off.
    pub fn merge(&mut self, other: &Self, sign: i32) {
        other
            .0
            .iter()
            .for_each(|(key, &holdings)| self.add(key, holdings, sign));
    }

    fn count(&mut self, key: &Arc<str>, proxied: bool, seen: bool, sign: i32) {
        let (tickets, unused_tickets) = ((!proxied).into(), (!proxied && !seen).into());
        self.add(
            key,
            OpenRequestCounts {
                requests: 1,
                tickets,
                unused_tickets,
            },
            sign,
        );
    }

    fn add(&mut self, key: &Arc<str>, change: OpenRequestCounts, sign: i32) {
        let held = self.0.entry(key.clone()).or_default();
        let add = |count: &mut u32, by: u32| {
            *count = count.saturating_add_signed(sign * by.cast_signed())
        };
        add(&mut held.requests, change.requests);
        add(&mut held.tickets, change.tickets);
        add(&mut held.unused_tickets, change.unused_tickets);
        if held.requests == 0 {
            self.0.remove(key);
        }
    }
}

#[derive(Debug, Default)]
pub struct Ledger {
    reserved: HashMap<TicketId, Booking>,
    /// What was expected of the caches for the requests in the snapshot.
    bets: HashMap<TicketId, ExpectedHit>,
    /// The snapshot and the reservations together.
    load: Load,
    tally: Tally,
    last_report: u64,
    last_finished: u64,
}

impl Ledger {
    pub fn load(&self) -> Load {
        self.load
    }

    pub fn reserved(&self) -> u32 {
        self.reserved.len() as u32
    }

    /// The number of the last finished request that has been taken in.
    pub fn acknowledged(&self) -> u64 {
        self.last_finished
    }

    pub fn tally(&self) -> &Tally {
        &self.tally
    }

    /// Here and below, `total` is the tally of the whole pool.
    pub fn reserve(&mut self, ticket: TicketId, booking: Booking, total: &mut Tally) {
        self.release(ticket, total);
        booking.count(&mut self.load, &mut self.tally, 1);
        total.count(&booking.key, booking.proxied, false, 1);
        self.reserved.insert(ticket, booking);
    }

    /// Drops a reservation, if it still is one. Work that the worker has shown ends only when the worker says so.
    pub fn release(&mut self, ticket: TicketId, total: &mut Tally) {
        if let Some(booking) = self.reserved.remove(&ticket) {
            booking.count(&mut self.load, &mut self.tally, -1);
            total.count(&booking.key, booking.proxied, false, -1);
        }
    }

    /// Takes in a report, and returns the finished requests that are news. `None` means that a later one came first.
    /// `settle` gets each of those, with the bet that this gateway made on it.
    pub fn apply<'r>(
        &mut self,
        report: &'r Report,
        total: &mut Tally,
        mut settle: impl FnMut(&FinishedRequest, Option<ExpectedHit>),
    ) -> Option<&'r [FinishedRequest]> {
        if report.number <= self.last_report {
            return None;
        }
        self.last_report = report.number;
        let mut earlier = std::mem::take(&mut self.bets);
        let mut take_bet = |ticket| {
            earlier
                .remove(&ticket)
                .or_else(|| Some(self.reserved.remove(&ticket)?.bet))
        };
        self.load = Load::default();
        total.merge(&self.tally, -1);
        self.tally.0.clear();
        for open in report.open.iter().take(MAX_OPEN as usize) {
            let OpenRequest {
                ticket,
                ref key,
                prompt_left,
                output_left,
                proxied,
            } = *open;
            let bet = take_bet(ticket).inspect(|&bet| _ = self.bets.insert(ticket, bet));
            self.load.requests += 1;
            self.load.prompt += u64::from(
                prompt_left
                    .saturating_sub(bet.map_or(0, |b| b.warm))
                    .min(MAX_BOOKED_PROMPT),
            );
            self.load.output += u64::from(output_left.clamp(1, MAX_BOOKED_OUTPUT));
            self.tally.count(key, proxied, true, 1);
        }
        let news = &report.finished[report
            .finished
            .partition_point(|done| done.number <= self.last_finished)..];
        for done in news {
            settle(done, take_bet(done.ticket));
            self.last_finished = self.last_finished.max(done.number);
        }
        self.reserved
            .values()
            .for_each(|booking| booking.count(&mut self.load, &mut self.tally, 1));
        total.merge(&self.tally, 1);
        Some(news)
    }
}

impl Booking {
    fn count(&self, load: &mut Load, tally: &mut Tally, sign: i32) {
        let signed = |tokens: u32| i64::from(sign) * i64::from(tokens);
        load.requests = load.requests.saturating_add_signed(sign);
        load.prompt = load
            .prompt
            .saturating_add_signed(signed(self.unread.min(MAX_BOOKED_PROMPT)));
        load.output = load
            .output
            .saturating_add_signed(signed(self.output.clamp(1, MAX_BOOKED_OUTPUT)));
        tally.count(&self.key, self.proxied, false, sign);
    }
}
