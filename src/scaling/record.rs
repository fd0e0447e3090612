//! What a group has shown so far: how fast its workers are, how long they take to start, and how they have failed.

use std::time::{Duration, Instant};

use crate::{config::Group, speed::Speed};

/// A worker that has been ready for this long was not in a crash loop.
pub const STABLE_AFTER: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// A failure that nothing has repeated for this long is no longer held against the group.
const FORGIVEN_AFTER: Duration = Duration::from_secs(1800);

#[derive(Debug)]
pub struct Record {
    pub group: Group,
    /// The caller's number for the group's provider.
    pub site: usize,
    pub speed: Option<Speed>,
    pub slots: Option<u32>,
    /// How many more workers its free GPUs hold.
    pub gpu_room: u32,
    /// One worker's, measured or else expected.
    pub capacity: f64,
    pub start_time: Option<Duration>,
    pub resume_time: Option<Duration>,
    pub trouble: Option<Trouble>,
    /// A worker was taken away, so until then other groups come first.
    pub shunned_until: Option<Instant>,
    pub launched: u64,
    pub failed: u64,
    pub dollars: f64,
}

#[derive(Debug)]
pub struct Trouble {
    pub since: Instant,
    pub pause: Duration,
    pub why: String,
    pub output: Option<String>,
    /// Of the failures, those in which a worker was made and then did not work.
    pub crashes: u32,
}

impl Record {
    pub fn new(group: Group, site: usize) -> Self {
        Self {
            site,
            speed: None,
            slots: group.recipe.slots,
            gpu_room: u32::MAX,
            capacity: 1.0,
            start_time: group.start_time,
            resume_time: group.resume_time,
            trouble: None,
            shunned_until: None,
            launched: 0,
            failed: 0,
            dollars: 0.0,
            group,
        }
    }

    pub fn price_per_token(&self) -> f64 {
        self.group.price / self.capacity
    }

    pub fn time_start(&mut self, took: Duration, was_resumed: bool) {
        let learned = if was_resumed {
            &mut self.resume_time
        } else {
            &mut self.start_time
        };
        *learned = Some(learned.map_or(took, |before| (before + took) / 2));
    }

    /// `began` is when the failed worker was ordered. Workers that were ordered together count as one failure.
    pub fn fail(&mut self, why: String, is_crash: bool, began: Instant, now: Instant) {
        self.failed += 1;
        self.trouble = Some(match self.trouble.take() {
            Some(old) if began < old.since => Trouble { why, ..old },
            Some(old) => Trouble {
                since: now,
                pause: next_pause(Some(old.pause)),
                crashes: old.crashes + u32::from(is_crash),
                why,
                ..old
            },
            None => Trouble {
                since: now,
                pause: next_pause(None),
                crashes: is_crash.into(),
                why,
                output: None,
            },
        });
    }

    pub fn forgive(&mut self, now: Instant) {
        self.trouble
            .take_if(|trouble| now - trouble.since >= FORGIVEN_AFTER);
        self.shunned_until.take_if(|until| *until <= now);
    }

    pub fn retry_in(&self, now: Instant) -> Option<Duration> {
        self.trouble
            .as_ref()
            .and_then(|trouble| (trouble.since + trouble.pause).checked_duration_since(now))
    }
}

pub fn next_pause(last: Option<Duration>) -> Duration {
    last.map_or(FIRST_PAUSE, |pause| (2 * pause).min(LONGEST_PAUSE))
}
