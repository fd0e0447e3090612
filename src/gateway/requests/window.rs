//! Counts events over the last minute, in steps of five seconds.

use std::{
    collections::VecDeque,
    ops::AddAssign,
    time::{Duration, Instant},
};

/// The longest span that a window can be asked about.
pub const MINUTE: Duration = Duration::from_secs(60);
const STEP: Duration = Duration::from_secs(5);

/// A sliding window of counts `T`.
#[derive(Debug, Default)]
pub struct Window<T> {
    /// Each step's start and its counts, oldest first. A step without events is left out.
    steps: VecDeque<(Instant, T)>,
}

impl<T: Copy + Default + AddAssign> Window<T> {
    pub fn add(&mut self, counts: T, now: Instant) {
        match self.steps.back_mut() {
            Some((start, sum)) if now < *start + STEP => *sum += counts,
            _ => self.steps.push_back((now, counts)),
        }
        self.steps.pop_front_if(|(start, _)| now >= *start + MINUTE);
    }

    /// Sums the steps that have begun in the last `span`.
    pub fn sum(&self, span: Duration, now: Instant) -> T {
        let mut total = T::default();
        for (_, counts) in self.steps.iter().filter(|(start, _)| now < *start + span) {
            total += *counts;
        }
        total
    }

    /// Tells whether the window has no event of the last minute.
    pub fn is_empty(&self, now: Instant) -> bool {
        self.steps
            .back()
            .is_none_or(|(start, _)| now >= *start + MINUTE)
    }
}
