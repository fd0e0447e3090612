//! What a load test shows, and writes to the `--per-request` file, while it runs. A stage is a
//! period of the test at one level of load.

use std::{
    io::{self, Write},
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use crate::load::{
    Observer, RequestSample, StageResult, StageStats,
    report::{
        self,
        requests::{RequestFile, terminal_line},
    },
};

/// The progress bar counts in whole numbers, so a stage's progress is scaled to this many steps.
const BAR_STEPS: u64 = 1000;
/// Without a terminal, a line of progress is printed once in this many seconds.
const SECONDS_PER_LINE: u64 = 5;

/// Shows a load test's progress on standard error, as a bar in a terminal and as occasional lines
/// anywhere else. Each finished stage gets a table on standard output.
pub struct TerminalObserver {
    bar: ProgressBar,
    /// Which interval of `SECONDS_PER_LINE` the stage was in at the last update.
    last_interval: AtomicU64,
    /// Whether to print a line of figures for each request.
    pub print_requests: bool,
    /// Whether to print the text of each reply.
    pub print_text: bool,
    /// The `--per-request` file. After a failed write, this holds the error in place of the file,
    /// and [`Self::finish`] returns it. So a full disk does not end the test.
    pub request_file: Option<Mutex<io::Result<RequestFile>>>,
}

impl TerminalObserver {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{prefix} {bar:30} {wide_msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        Self {
            bar: ProgressBar::new(BAR_STEPS).with_style(style),
            last_interval: AtomicU64::new(0),
            print_requests: false,
            print_text: false,
            request_file: None,
        }
    }

    /// Removes the progress bar and flushes the `--per-request` file. Returns that file's first
    /// error.
    pub fn finish(&self) -> io::Result<()> {
        self.bar.finish_and_clear();
        let Some(request_file) = &self.request_file else {
            return Ok(());
        };
        match &mut *request_file.lock() {
            Ok(file) => file.flush(),
            Err(error) => Err(io::Error::other(error.to_string())),
        }
    }

    fn write_to_request_file(&self, stage: &str, sample: &RequestSample) {
        let Some(request_file) = &self.request_file else {
            return;
        };
        let mut file_or_error = request_file.lock();
        if let Ok(file) = &mut *file_or_error
            && let Err(error) = file.write(stage, sample)
        {
            *file_or_error = Err(error);
        }
    }

    /// Prints to standard output without garbling the progress bar.
    fn print(&self, text: &str) {
        self.bar.suspend(|| print_line!("{text}"));
    }
}

impl Observer for TerminalObserver {
    fn progress(&self, stage: &str, fraction_done: f64, elapsed: Duration, stats: &StageStats) {
        let message = format!(
            "{} s, {} completed, {} failed, {} open",
            elapsed.as_secs(),
            stats.completed,
            stats.failed,
            stats.open
        );
        if self.bar.is_hidden() {
            let interval = elapsed.as_secs() / SECONDS_PER_LINE;
            let previous_interval = self.last_interval.swap(interval, Ordering::Relaxed);
            if interval > previous_interval {
                let _ = writeln!(io::stderr(), "{stage}: {message}");
            }
        } else {
            self.bar.set_prefix(stage.to_owned());
            self.bar
                .set_position((fraction_done * BAR_STEPS as f64) as u64);
            self.bar.set_message(message);
        }
    }

    fn request(&self, stage: &str, sample: &RequestSample, still_open: u64) {
        self.write_to_request_file(stage, sample);
        if self.print_requests {
            self.print(&terminal_line(sample, still_open));
        }
        if self.print_text
            && let Some(text) = &sample.text
        {
            // A reply may break lines, but must not move the cursor with escape sequences.
            let is_unsafe = |c: char| c.is_control() && c != '\n' && c != '\t';
            self.print(&text.replace(is_unsafe, " "));
        }
    }

    fn stage(&self, stage: &StageResult) {
        self.print(&format!("{}\n", report::table::stage_summary(stage)));
    }
}
