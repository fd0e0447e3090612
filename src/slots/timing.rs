//! Times the open requests, so that a worker's speed can be told from the pauses and the company that they had.

use std::time::{Duration, Instant};

use super::{Entry, Journal};
use crate::{
    limits::queue::Place,
    protocol::{
        control::{Measure, OpenRequest},
        ids::TicketId,
    },
    speed::Speed,
};

#[derive(Debug)]
pub(super) struct Open {
    pub entry: Entry,
    /// While it waits.
    pub place: Option<Place>,
    pub arrived: Instant,
    /// When it got its slot, and the occupancy's total then.
    pub started: Option<(Instant, f64)>,
    pub written: u32,
    /// When it started or last wrote, and [`Reading::changes`] then if no other prompt was being read.
    pub last_step: (Instant, Option<u64>),
    pub timings: Measure,
}

/// The streams that have a slot and no output yet. Reading their prompts holds up all other requests.
#[derive(Debug, Default)]
pub(super) struct Reading {
    pub count: u32,
    pub changes: u64,
    /// A plain request does not show when its prompt has been read. This is when that should be.
    pub plain_until: Option<Instant>,
}

impl Reading {
    pub fn change(&mut self, by: i32) {
        (self.count, self.changes) = (self.count.saturating_add_signed(by), self.changes + 1);
    }
}

/// Sums the number of running requests over time. The difference between two totals gives the mean batch between them.
#[derive(Debug)]
pub(super) struct Occupancy {
    pub running: u32,
    pub request_seconds: f64,
    pub at: Instant,
}

impl Occupancy {
    pub fn change(&mut self, by: i32, now: Instant) -> f64 {
        self.request_seconds +=
            f64::from(self.running) * now.saturating_duration_since(self.at).as_secs_f64();
        self.at = self.at.max(now);
        self.running = self.running.saturating_add_signed(by);
        self.request_seconds
    }
}

impl<W> Journal<W> {
    pub(super) fn start(&mut self, ticket: TicketId, now: Instant) {
        let Some(open) = self.open.get_mut(&ticket) else {
            return;
        };
        (open.place, open.started) = (None, Some((now, self.occupancy.change(1, now))));
        if open.entry.streamed {
            self.reading.change(1);
        } else {
            let seconds = f64::from(open.entry.prompt)
                * 2.0
                * self.speed.measured().unwrap_or(Speed::ASSUMED).prefill;
            self.reading.plain_until = self
                .reading
                .plain_until
                .max(Some(now + Duration::from_secs_f64(seconds.min(600.0))));
        }
        open.timings.read_first = self.reading.count == 1 && self.reading.plain_until <= Some(now);
        open.last_step = (now, open.timings.read_first.then_some(self.reading.changes));
    }

    /// Notes that a stream has got to `written` tokens. Returns whether those were its first.
    pub fn progress(&mut self, ticket: TicketId, written: u32, now: Instant) -> bool {
        self.saw_output(now);
        let Some(open) = self
            .open
            .get_mut(&ticket)
            .filter(|open| open.entry.streamed && written > open.written)
        else {
            return false;
        };
        let (since, changes) = open.last_step;
        let undisturbed =
            changes == Some(self.reading.changes) && self.reading.plain_until <= Some(since);
        let is_first = open.written == 0;
        if is_first {
            (open.timings.first_output_us, open.timings.read_alone) =
                (Some(micros(since, now)), undisturbed);
            self.reading.change(-1);
        } else if undisturbed {
            open.timings.quiet_tokens += written - open.written;
            open.timings.quiet_us += micros(since, now);
        }
        (open.written, open.last_step) = (
            written,
            (
                now,
                (self.reading.count == 0).then_some(self.reading.changes),
            ),
        );
        if is_first {
            self.note_width(since);
        }
        is_first
    }
}

impl Open {
    /// Reading a prompt shows no progress, and nor does a plain request at all, so theirs is reckoned from the time.
    pub fn left(&self, speed: Option<Speed>, now: Instant) -> OpenRequest {
        let Entry {
            ticket,
            prompt,
            output,
            streamed,
            proxied,
            ..
        } = self.entry;
        let ran = self
            .started
            .map_or(Duration::ZERO, |(at, _)| now.saturating_duration_since(at))
            .as_secs_f64();
        let read = speed.map_or(0, |speed| (ran / speed.prefill) as u32);
        let (prompt_left, written) = match (self.written, streamed) {
            (0, true) => (prompt.saturating_sub(read).max(prompt / 10), 0),
            (0, false) => (
                prompt.saturating_sub(read),
                speed
                    .map_or(0, |speed| (ran / speed.alone / 2.0) as u32)
                    .min(output / 2),
            ),
            (written, _) => (0, written),
        };
        OpenRequest {
            ticket,
            key: self.entry.key.clone(),
            prompt_left,
            output_left: output.saturating_sub(written),
            proxied,
        }
    }
}

pub(super) fn micros(from: Instant, to: Instant) -> u64 {
    to.saturating_duration_since(from).as_micros() as u64
}
