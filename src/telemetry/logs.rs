//! Structured logs on standard error.

use std::{
    io::{self, BufWriter, IsTerminal, Stderr, Write},
    time::Duration,
};

use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

/// Lines beyond this are dropped: a log reader that stalls must not stall routing.
const MAX_BUFFERED_LINES: usize = 8192;

const BATCH_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Logs usher's events at `level`, and its libraries' only if they are warnings. Dropping the guard flushes.
pub fn init(level: LevelFilter, format: Format) -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(MAX_BUFFERED_LINES)
        .finish(Batches(BufWriter::new(io::stderr())));
    let filter = Targets::new().with_default(level.min(LevelFilter::WARN)).with_target("usher", level);
    // It would repeat, at each attempt, what usher says once.
    let filter = filter.with_target("rustls_platform_verifier", LevelFilter::OFF);
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
    let registry = tracing_subscriber::registry().with(filter);
    // Fails only if a program that embeds usher has a subscriber already, and then that one should win.
    let _ = match format {
        Format::Text => {
            registry.with(lines.fmt_fields(super::fields::Fields).with_ansi(io::stderr().is_terminal())).try_init()
        }
        Format::Json => registry.with(lines.json().flatten_event(true)).try_init(),
    };
    guard
}

/// Rests after each flush, so that lines gather. Otherwise each line costs a wake-up and a system call.
struct Batches(BufWriter<Stderr>);

impl Write for Batches {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush().map(|()| std::thread::sleep(BATCH_INTERVAL))
    }
}
