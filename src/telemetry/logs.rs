//! Structured logs on standard error.
//!
//! The thread that logs an event formats it and puts the line in a bounded queue, and a background
//! thread writes the queue out. A log reader that stalls must not stall routing, so lines are
//! dropped when the queue is full. A warning gives their number once the reader has caught up.

use std::{
    fmt::{self, Debug, Write as _},
    io::{self, BufWriter, IsTerminal, Write},
    sync::{Arc, OnceLock, mpsc},
    thread,
    time::Duration,
};

use jiff::{
    Timestamp,
    fmt::{StdFmtWrite, temporal::DateTimePrinter},
};
use tracing::{Subscriber, field::Field, level_filters::LevelFilter};
use tracing_appender::non_blocking::{ErrorCounter, NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{
    Layer,
    field::MakeExt,
    filter::Targets,
    fmt::{
        format::{Writer, debug_fn},
        time::FormatTime,
    },
    layer::SubscriberExt,
    registry::LookupSpan,
    util::SubscriberInitExt,
};

/// Lines that can wait to be written. A line has about 200 bytes, so this is about 2 MB.
const MAX_QUEUED_LINES: usize = 10_000;
/// The most bytes in one write. It is the capacity of a pipe on Linux.
const WRITE_BUFFER_BYTES: usize = 64 << 10;
/// Pause after each batch of lines. Without it, every line would wake the background thread.
const BATCH_INTERVAL: Duration = Duration::from_millis(10);
/// How long the process waits at exit for its last lines to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// How each log line is written.
#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Starts logging usher's events at `level`, and its libraries' warnings and errors as far as
/// `level` allows. Keep the guard until the process ends.
pub fn init(level: LevelFilter, format: LogFormat) -> FlushGuard {
    let (queue, guard) = spawn_writer(io::stderr());
    let filter = Targets::new()
        .with_default(level.min(LevelFilter::WARN))
        .with_target("usher", level)
        // This library logs a bad certificate at every attempt, and usher already reports it once.
        .with_target("rustls_platform_verifier", LevelFilter::OFF);
    let registry = tracing_subscriber::registry().with(filter);
    // This fails only if a program that embeds usher has its own subscriber, which should win.
    let _ = match format {
        LogFormat::Text => registry
            .with(text_layer(queue, io::stderr().is_terminal()))
            .try_init(),
        LogFormat::Json => registry.with(json_layer(queue)).try_init(),
    };
    guard
}

/// Writes out the queued lines when it is dropped.
pub struct FlushGuard(Option<WorkerGuard>);

impl Drop for FlushGuard {
    fn drop(&mut self) {
        // If the queue is full, `WorkerGuard` gives up on it and prints a complaint to standard
        // output, which may be the same stalled pipe. Dropping it on another thread keeps that from
        // blocking the exit.
        let worker = self.0.take();
        let (done, finished) = mpsc::channel();
        let _ = thread::Builder::new().spawn(move || {
            drop(worker);
            let _ = done.send(());
        });
        let _ = finished.recv_timeout(FLUSH_TIMEOUT);
    }
}

fn json_layer<S: Subscriber + for<'a> LookupSpan<'a>>(queue: NonBlocking) -> impl Layer<S> {
    tracing_subscriber::fmt::layer()
        .with_writer(queue)
        .with_target(false)
        .json()
        .flatten_event(true)
}

/// Formats an event as its time, its level, its message and `name=value` for each field.
fn text_layer<S: Subscriber + for<'a> LookupSpan<'a>>(
    queue: NonBlocking,
    in_colour: bool,
) -> impl Layer<S> {
    tracing_subscriber::fmt::layer()
        .with_writer(queue)
        .with_target(false)
        .with_ansi(in_colour)
        .with_timer(UtcMicroseconds)
        .fmt_fields(debug_fn(write_field).delimited(" "))
}

/// Writes the same text as the default timer, with less CPU time.
struct UtcMicroseconds;

impl FormatTime for UtcMicroseconds {
    fn format_time(&self, line: &mut Writer<'_>) -> fmt::Result {
        const PRINTER: DateTimePrinter = DateTimePrinter::new().precision(Some(6));
        PRINTER
            .print_timestamp(&Timestamp::now(), StdFmtWrite(line))
            .map_err(|_| fmt::Error)
    }
}

/// Writes one field of a text line. The default field formatter escapes only the message, so text
/// from a client or an engine in a `%field` could send commands to the terminal that shows the log.
fn write_field(line: &mut Writer<'_>, field: &Field, value: &dyn Debug) -> fmt::Result {
    if field.name() != "message" {
        line.write_str(field.name())?;
        line.write_char('=')?;
    }
    write!(EscapeControls(line), "{value:?}")
}

/// Escapes every control character that is written through it, except line feeds and tabs.
struct EscapeControls<W>(W);

impl<W: fmt::Write> fmt::Write for EscapeControls<W> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            return self.0.write_str(text);
        }
        for character in text.chars() {
            if character.is_control() && !matches!(character, '\n' | '\t') {
                write!(self.0, "{}", character.escape_default())?;
            } else {
                self.0.write_char(character)?;
            }
        }
        Ok(())
    }
}

/// Starts the background thread that writes to `output`, and returns the queue that feeds it.
fn spawn_writer(output: impl Write + Send + 'static) -> (NonBlocking, FlushGuard) {
    let dropped = Arc::new(OnceLock::new());
    let writer = BatchWriter {
        output: BufWriter::with_capacity(WRITE_BUFFER_BYTES, output),
        dropped: dropped.clone(),
        dropped_reported: 0,
    };
    let (queue, worker) = NonBlockingBuilder::default()
        .lossy(true)
        .buffered_lines_limit(MAX_QUEUED_LINES)
        .thread_name("log")
        .finish(writer);
    dropped.get_or_init(|| queue.error_counter());
    (queue, FlushGuard(Some(worker)))
}

/// The background thread's output. The thread writes every queued line, and then calls `flush`.
///
/// Write errors are ignored, since there is nowhere to report them.
struct BatchWriter<W: Write> {
    output: BufWriter<W>,
    /// The queue's count of dropped lines. It is set late, as the queue is made from this writer.
    dropped: Arc<OnceLock<ErrorCounter>>,
    /// How many of the dropped lines a warning has already covered.
    dropped_reported: usize,
}

impl<W: Write> BatchWriter<W> {
    fn report_dropped_lines(&mut self) {
        let total = self.dropped.get().map_or(0, ErrorCounter::dropped_lines);
        if total > self.dropped_reported {
            let lines = total - self.dropped_reported;
            tracing::warn!(
                lines,
                "log lines were dropped, because standard error was read too slowly"
            );
            self.dropped_reported = total;
        }
    }
}

impl<W: Write> Write for BatchWriter<W> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = self.output.write_all(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if !self.output.buffer().is_empty() {
            let _ = self.output.flush();
            self.report_dropped_lines();
            thread::sleep(BATCH_INTERVAL);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn text_is_quoted_and_cannot_control_a_terminal() {
        let (reader, writer) = io::pipe().unwrap();
        let (queue, _guard) = spawn_writer(writer);
        let subscriber = tracing_subscriber::registry().with(text_layer(queue, false));
        tracing::subscriber::with_default(subscriber, || {
            tracing::info!(a = "b", c = "\"\n", d = %"\r\x1b", n = 1u64, "é \x1b[2J");
        });
        let line = BufReader::new(reader).lines().next().unwrap().unwrap();
        let (time, rest) = line.split_at("2026-01-02T03:04:05.678901Z".len());
        assert!(time.parse::<Timestamp>().is_ok(), "{line}");
        assert_eq!(rest, r#"  INFO é \u{1b}[2J a="b" c="\"\n" d=\r\u{1b} n=1"#);
    }

    #[test]
    fn a_stalled_reader_blocks_nobody_and_loses_only_whole_counted_lines() {
        let (reader, writer) = io::pipe().unwrap();
        let (mut queue, _guard) = spawn_writer(writer);
        let line = "x".repeat(999) + "\n";
        let sent = 2 * MAX_QUEUED_LINES;
        for _ in 0..sent {
            queue.write_all(line.as_bytes()).unwrap();
        }
        let dropped = queue.error_counter().dropped_lines();
        assert!(dropped > 0);
        for received in BufReader::new(reader).lines().take(sent - dropped) {
            assert_eq!(received.unwrap().len(), 999);
        }
    }
}
