//! What a scaler needs to know of a pool.

use crate::{
    protocol::{
        control::{MAX_OPEN, Measure},
        ids::{LaunchId, WorkerId},
        status::Condition,
    },
    speed::Speed,
};

/// Sums since the pool was made. Work counts when it ends, since only then is its size known and not merely claimed.
#[derive(Debug, Clone, Copy, Default)]
pub struct Traffic {
    /// Requests that asked for a worker, whatever came of it.
    pub asked: u64,
    /// Requests that used a slot, the prompt tokens that were read for them, and their output.
    pub served: f64,
    pub read: f64,
    pub written: f64,
    /// Seconds that they ran, and that their workers' speeds would have had them run.
    pub ran: f64,
    pub foreseen: f64,
}

impl Traffic {
    pub fn count(&mut self, measure: &Measure, cached: u32, speed: Speed) {
        let (read, written) = (
            f64::from(measure.prompt_tokens.saturating_sub(cached)),
            measure.output_tokens.max(1).into(),
        );
        let batch = if measure.batch >= 1.0 {
            f64::from(measure.batch).min(MAX_OPEN.into())
        } else {
            1.0
        };
        self.served += 1.0;
        self.read += read;
        self.written += written;
        self.ran += measure.ran_us as f64 / 1e6;
        self.foreseen += speed.run(read, written, batch);
    }
}

#[derive(Debug, Clone)]
pub struct PoolSnapshot {
    pub traffic: Traffic,
    /// Requests at the gateway, and at workers beyond their slots.
    pub waiting: u32,
    pub running: u32,
    /// The mean of the measured workers, or else an assumption.
    pub speed: Speed,
    pub workers: Vec<WorkerSnapshot>,
}

#[derive(Debug, Clone)]
pub struct WorkerSnapshot {
    pub id: WorkerId,
    pub launch: Option<LaunchId>,
    /// Leaving aside that it may be `drained` by an operator or `retired` by the scaler.
    pub condition: Condition,
    pub drained: bool,
    pub retired: bool,
    /// Its sidecar has stopped reporting, so `open` is old news.
    pub silent: bool,
    /// Requests have failed on it, and none has ever succeeded.
    pub only_fails: bool,
    pub open: u32,
    pub slots: Option<u32>,
    pub speed: Option<Speed>,
}
