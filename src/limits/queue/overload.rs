//! Detects that one key's queue is overloaded, and decides how the queue reacts.
//!
//! A queue that gets more than it can serve wastes effort in two ways. Each has its own rule.
//!
//! **Early rejection** (only at the gateway). Requests wait out their whole timeout only to be
//! refused. So when a request times out, the rate at which the queue moved during its wait is
//! recorded, provided that at least 8 were served. From then on, a new request is refused at once
//! if at that rate it would need over three quarters of its max wait. For example, a request times
//! out after 10 s in which 10 others were served: 1 a second. With 20 requests ahead, a new one
//! would wait 20 s. It is refused if its max wait is 25 s, but let in if that is 30 s.
//!
//! **Newest first (adaptive LIFO).** When clients give up, the oldest request is the likeliest to
//! take a slot and then leave before its reply is done. So a score rises by 16 for each client that
//! hangs up at the front of the queue (with the earliest deadline, whatever the order of serving)
//! and by 4 for each that hangs up during its reply, and falls by 1 for each request served. At 64
//! or more, the queue serves the newest request first. Four hang-ups in a row at the front are
//! enough, as is a lasting rate above 1 for every 16 served.
//!
//! Both rules reset when the key's queue empties. So a burst gets its full max wait, and in a
//! lasting flood only the first refusals are slow.

use std::time::Duration;

/// Points for a client that hangs up at the front of the queue. A served request takes 1 point off,
/// so a few percent of such clients switch the order.
const POINTS_PER_ABANDONED: u32 = 16;
/// Points for a client that hangs up during its reply. Some clients do that with no queue at all,
/// so such a hang-up counts for less.
const POINTS_PER_CANCELLED: u32 = 4;
/// The score from which the newest request is served first.
const NEWEST_FIRST_SCORE: u32 = 4 * POINTS_PER_ABANDONED;
/// The highest score. It lets the order switch back after about 64 requests with no hang-up.
const MAX_SCORE: u32 = 2 * NEWEST_FIRST_SCORE;
/// Fewest requests that must be served during a wait for it to show the queue's rate.
const MIN_SERVED_FOR_RATE: u64 = 8;
/// Share of its max wait within which a new request must be expected to start. The margin keeps
/// down the number of requests that wait and are then refused.
const MAX_WAIT_SHARE: f64 = 0.75;

/// The signs of overload in one key's queue, since that queue was last empty.
#[derive(Debug, Default)]
pub(super) struct Overload {
    served_count: u64,
    /// A score that rises when clients hang up and falls when requests are served.
    hang_up_score: u32,
    /// Requests served per second during the wait of the last request that timed out.
    service_rate: Option<f64>,
}

impl Overload {
    pub fn served_count(&self) -> u64 {
        self.served_count
    }

    pub fn record_served(&mut self) {
        self.served_count += 1;
        self.hang_up_score = self.hang_up_score.saturating_sub(1);
    }

    /// Records that the client at the front of the queue has hung up.
    pub fn record_abandoned(&mut self) {
        self.hang_up_score = (self.hang_up_score + POINTS_PER_ABANDONED).min(MAX_SCORE);
    }

    /// Records that a client has hung up after its request got a slot.
    pub fn record_cancelled(&mut self) {
        self.hang_up_score = (self.hang_up_score + POINTS_PER_CANCELLED).min(MAX_SCORE);
    }

    /// Records that a request timed out. `served_on_arrival` is what [`Self::served_count`] was
    /// when the request joined the queue.
    pub fn record_timeout(&mut self, served_on_arrival: u64, waited: Duration) {
        let served_meanwhile = self.served_count - served_on_arrival;
        if served_meanwhile >= MIN_SERVED_FOR_RATE && !waited.is_zero() {
            self.service_rate = Some(served_meanwhile as f64 / waited.as_secs_f64());
        }
    }

    pub fn serves_newest_first(&self) -> bool {
        self.hang_up_score >= NEWEST_FIRST_SCORE
    }

    /// Returns the expected wait behind `ahead` requests, if it is known and too long for a request
    /// that can wait `max_wait`.
    pub fn excessive_wait(&self, ahead: usize, max_wait: Duration) -> Option<Duration> {
        let seconds = ahead as f64 / self.service_rate?;
        let wait = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        (wait > max_wait.mul_f64(MAX_WAIT_SHARE)).then_some(wait)
    }
}
