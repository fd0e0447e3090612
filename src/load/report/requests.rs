//! A line for each request of a load test, apart from warm-ups, written as it ends: to the
//! `--per-request` file as JSON lines or CSV, or to the terminal.
//!
//! A stage is a period of the test at one level of load. A request is cut when the tester drops it,
//! on Ctrl-C or at the deadline of a stage that does not wait for its last requests.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
    time::Duration,
};

use serde::Serialize;

use super::rows::{estimate_mark, number_or_dash};
use crate::{
    load::sample::{CountSource, RequestSample, SampleOutcome},
    report::table::{escape_formula, format_number},
};

/// One line of the file. The field names are its keys or columns. `text` is filled in only if the
/// reply's text was kept: for `--print text`, a next turn or `--tokenizer`.
#[derive(Serialize)]
struct RequestRecord<'a> {
    stage: String,
    /// The request's position in its stage's order of sending. It starts at 0 in each stage,
    /// whereas the terminal counts from 1.
    number: u64,
    /// The index of the simulated client that sent the request.
    client: u32,
    /// When the request was due, in seconds from the stage's start.
    due_s: f64,
    /// When the request was sent, in seconds from the stage's start.
    sent_s: f64,
    /// `completed`, `cut`, or the cause of the failure.
    outcome: &'a str,
    worker: Option<String>,
    /// The time that the gateway took to issue the ticket.
    route_ms: Option<f64>,
    /// The time to first token, from when the request was due.
    ttft_ms: Option<f64>,
    /// The mean time per output token after the first.
    tpot_ms: Option<f64>,
    /// The end-to-end latency, from when the request was due.
    e2el_ms: f64,
    /// The time from when the request was sent until it ended.
    service_ms: f64,
    input_tokens: u32,
    input_tokens_source: CountSource,
    cached_tokens: Option<u32>,
    output_tokens: u32,
    output_tokens_source: CountSource,
    error: Option<String>,
    text: Option<String>,
}

impl<'a> RequestRecord<'a> {
    /// Builds the record. `escape` is applied to all free text, most of which the server wrote.
    fn new(stage: &str, sample: &'a RequestSample, escape: fn(&str) -> String) -> Self {
        let (outcome, error) = match &sample.outcome {
            SampleOutcome::Completed => ("completed", None),
            SampleOutcome::Cut => ("cut", None),
            SampleOutcome::Failed(failure) => {
                (failure.cause.as_str(), Some(escape(&failure.detail)))
            }
        };
        Self {
            stage: escape(stage),
            number: sample.number,
            client: sample.client,
            due_s: millis(sample.due_at - sample.stage_start) / 1e3,
            sent_s: millis(sample.sent_at - sample.stage_start) / 1e3,
            outcome,
            worker: sample.worker.as_deref().map(escape),
            route_ms: sample.route_time().map(millis),
            ttft_ms: sample.ttft().map(millis),
            tpot_ms: sample.tpot().map(millis),
            e2el_ms: millis(sample.end_to_end()),
            service_ms: millis(sample.service_time()),
            input_tokens: sample.input.tokens,
            input_tokens_source: sample.input.source,
            cached_tokens: sample.cached_tokens,
            output_tokens: sample.output.tokens,
            output_tokens_source: sample.output.source,
            error,
            text: sample.text.as_deref().map(escape),
        }
    }
}

/// The open `--per-request` file.
pub enum RequestFile {
    JsonLines(BufWriter<File>),
    Csv(Box<csv::Writer<File>>),
}

impl RequestFile {
    /// Creates the file, as CSV if its name ends in `.csv` and otherwise as JSON lines.
    pub fn create(path: &Path) -> io::Result<Self> {
        let file = File::create(path)?;
        let extension = path.extension().unwrap_or_default();
        if extension.eq_ignore_ascii_case("csv") {
            Ok(Self::Csv(Box::new(csv::Writer::from_writer(file))))
        } else {
            Ok(Self::JsonLines(BufWriter::new(file)))
        }
    }

    /// Appends the line of a request that has ended, in the stage named `stage`.
    pub fn write(&mut self, stage: &str, sample: &RequestSample) -> io::Result<()> {
        match self {
            Self::Csv(file) => {
                let record = RequestRecord::new(stage, sample, escape_formula);
                Ok(file.serialize(record)?)
            }
            Self::JsonLines(file) => {
                let record = RequestRecord::new(stage, sample, str::to_owned);
                serde_json::to_writer(&mut *file, &record)?;
                writeln!(file)
            }
        }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        match self {
            Self::Csv(file) => file.flush(),
            Self::JsonLines(file) => file.flush(),
        }
    }
}

/// Returns the line that `--print requests` shows for a request that has ended.
pub fn terminal_line(sample: &RequestSample, still_open: u64) -> String {
    let prefix = format!("#{:<5} {still_open:>4} running ", sample.number + 1);
    let suffix = match &sample.outcome {
        SampleOutcome::Failed(failure) => {
            return format!("{prefix} {}: {}", failure.cause, failure.detail);
        }
        SampleOutcome::Cut => "  (cut short)",
        SampleOutcome::Completed => "",
    };
    let first_token = number_or_dash(sample.ttft().map(millis));
    let total = format_number(millis(sample.end_to_end()));
    let output = sample.output;
    let tokens = format!("{}{}", estimate_mark(output.source), output.tokens);
    let speed = format_number(f64::from(output.tokens) / sample.end_to_end().as_secs_f64());
    format!(
        "{prefix} first token {first_token:>6} ms  total {total:>6} ms  {tokens:>5} tokens  \
         {speed:>6} tokens/s{suffix}"
    )
}

/// Converts to milliseconds, with nothing finer than a microsecond.
fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}
