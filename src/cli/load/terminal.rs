//! What a load test shows and writes while it runs.

use std::{
    io::{self, Write},
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use crate::load::{
    Observer, Sample, Stage, Stats,
    report::{
        self,
        requests::{RequestFile, terminal_line},
    },
};

const STEPS: u64 = 1000;
const SECONDS_PER_LINE: u64 = 5;

/// Progress goes to standard error: a bar in a terminal, and now and then a line anywhere else.
pub struct Terminal {
    bar: ProgressBar,
    lines: AtomicU64,
    pub print_requests: bool,
    pub print_text: bool,
    /// Turns into its first error, so that a full disk does not end the run.
    pub requests: Option<Mutex<io::Result<RequestFile>>>,
}

impl Terminal {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{prefix} {bar:30} {wide_msg}");
        let bar = ProgressBar::new(STEPS)
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        Self {
            bar,
            lines: AtomicU64::new(0),
            print_requests: false,
            print_text: false,
            requests: None,
        }
    }

    pub fn finish(&self) -> io::Result<()> {
        self.bar.finish_and_clear();
        let Some(file) = &self.requests else {
            return Ok(());
        };
        file.lock()
            .as_mut()
            .map_err(|error| io::Error::other(error.to_string()))?
            .flush()
    }
}

impl Observer for Terminal {
    fn progress(
        &self,
        stage: &str,
        done: f64,
        elapsed: Duration,
        Stats {
            completed,
            failed,
            open,
            ..
        }: &Stats,
    ) {
        let message = format!(
            "{} s, {completed} completed, {failed} failed, {open} open",
            elapsed.as_secs()
        );
        let line = elapsed.as_secs() / SECONDS_PER_LINE;
        if !self.bar.is_hidden() {
            self.bar.set_prefix(stage.to_owned());
            self.bar.set_position((done * STEPS as f64) as u64);
            self.bar.set_message(message);
        } else if self.lines.swap(line, Ordering::Relaxed) < line {
            let _ = writeln!(io::stderr(), "{stage}: {message}");
        }
    }

    fn request(&self, stage: &str, sample: &Sample, still_open: u64) {
        if let Some(mut file) = self.requests.as_ref().map(Mutex::lock)
            && let Ok(Err(error)) = file.as_mut().map(|file| file.write(stage, sample))
        {
            *file = Err(error);
        }
        if self.print_requests {
            self.bar
                .suspend(|| say!("{}", terminal_line(sample, still_open)));
        }
        if let Some(text) = sample.text.as_ref().filter(|_| self.print_text) {
            // A reply may break lines, but not move the cursor.
            self.bar.suspend(|| {
                say!(
                    "{}",
                    text.replace(|c: char| c.is_control() && !"\n\t".contains(c), " ")
                )
            });
        }
    }

    fn stage(&self, stage: &Stage) {
        self.bar
            .suspend(|| say!("{}\n", report::table::stage(stage)));
    }
}
