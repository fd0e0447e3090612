//! What a key's line learns when more comes than can be served. It is forgotten once the line is empty.

use std::time::Duration;

/// A client that gives up at the front outweighs this many that are served, so a few percent of them turn the line.
const PER_DESERTER: u32 = 16;
/// One that leaves during its answer weighs less, since some do that with no queue at all.
const PER_CANCEL: u32 = 4;
/// It takes four deserters to turn it, and this many requests served with none to turn it back.
const TURNED: u32 = 4 * PER_DESERTER;
/// A line that has moved by fewer places says too little of its pace.
const TELLING_PLACES: u64 = 8;
/// A newcomer is let in if it should get through in this share of its time, so that few who wait do so in vain.
const MARGIN: f64 = 0.75;

#[derive(Debug, Default)]
pub struct Overload {
    /// How many have been served.
    moved: u64,
    desertion: u32,
    /// Places a second, as the last request to run out of time saw it.
    pace: Option<f64>,
}

impl Overload {
    pub fn moved(&self) -> u64 {
        self.moved
    }

    pub fn note_served(&mut self) {
        self.moved += 1;
        self.desertion = self.desertion.saturating_sub(1);
    }

    /// The client at the front has hung up.
    pub fn note_deserter(&mut self) {
        self.desertion = (self.desertion + PER_DESERTER).min(2 * TURNED);
    }

    /// A client has got its turn, and has hung up before the end.
    pub fn note_cancel(&mut self) {
        self.desertion = (self.desertion + PER_CANCEL).min(2 * TURNED);
    }

    /// A request has `waited` in vain, since the line had moved so far.
    pub fn note_expiry(&mut self, moved_then: u64, waited: Duration) {
        let places = self.moved - moved_then;
        if places >= TELLING_PLACES && !waited.is_zero() {
            self.pace = Some(places as f64 / waited.as_secs_f64());
        }
    }

    /// Where clients give up, the oldest would take a slot and leave before its answer was done.
    pub fn serves_newest_first(&self) -> bool {
        self.desertion >= TURNED
    }

    /// The wait behind so many, if that is too long for one with this `patience`.
    pub fn hopeless_wait(&self, ahead: usize, patience: Duration) -> Option<Duration> {
        let wait = Duration::try_from_secs_f64(ahead as f64 / self.pace?).unwrap_or(Duration::MAX);
        (wait > patience.mul_f64(MARGIN)).then_some(wait)
    }
}
