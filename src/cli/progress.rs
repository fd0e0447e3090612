//! A load test's progress on standard error: a bar in a terminal, and now and then a line anywhere else.

use std::{
    io::Write,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};

use crate::load::{Progress, Stats};

const STEPS: u64 = 1000;
const SECONDS_PER_LINE: u64 = 5;

pub struct Terminal {
    bar: ProgressBar,
    lines: AtomicU64,
}

impl Terminal {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{prefix} {bar:30} {wide_msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        Self { bar: ProgressBar::new(STEPS).with_style(style), lines: AtomicU64::new(0) }
    }
}

impl Progress for Terminal {
    fn update(&self, stage: &str, done: f64, elapsed: Duration, Stats { completed, failed, open, .. }: &Stats) {
        let message = format!("{} s, {completed} completed, {failed} failed, {open} open", elapsed.as_secs());
        if !self.bar.is_hidden() {
            self.bar.set_prefix(stage.to_owned());
            self.bar.set_position((done * STEPS as f64) as u64);
            self.bar.set_message(message);
        } else if self.lines.swap(elapsed.as_secs() / SECONDS_PER_LINE, Ordering::Relaxed)
            < elapsed.as_secs() / SECONDS_PER_LINE
        {
            let _ = writeln!(std::io::stderr(), "{stage}: {message}");
        }
    }

    fn finish(&self) {
        self.bar.finish_and_clear();
        self.bar.reset();
    }
}
