//! A line for each request, written as it ends: JSON lines, CSV, or text for the terminal.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
    time::Duration,
};

use serde::Serialize;

use super::optional;
use crate::{
    load::sample::{CountedBy, Ending, Sample},
    report::table::{figure, spreadsheet_text},
};

#[derive(Serialize)]
struct Line<'a> {
    stage: String,
    number: u64,
    client: u32,
    /// Seconds from the stage's start.
    due_s: f64,
    sent_s: f64,
    outcome: &'a str,
    worker: Option<String>,
    route_ms: Option<f64>,
    ttft_ms: Option<f64>,
    tpot_ms: Option<f64>,
    e2el_ms: f64,
    service_ms: f64,
    input_tokens: u32,
    input_tokens_source: CountedBy,
    cached_tokens: Option<u32>,
    output_tokens: u32,
    output_tokens_source: CountedBy,
    error: Option<String>,
    text: Option<String>,
}

pub enum RequestFile {
    JsonLines(BufWriter<File>),
    Csv(Box<csv::Writer<File>>),
}

impl RequestFile {
    /// CSV if the name ends in `.csv`.
    pub fn create(path: &Path) -> io::Result<Self> {
        let (file, is_csv) = (
            File::create(path)?,
            path.extension()
                .is_some_and(|end| end.eq_ignore_ascii_case("csv")),
        );
        Ok(if is_csv {
            Self::Csv(csv::Writer::from_writer(file).into())
        } else {
            Self::JsonLines(BufWriter::new(file))
        })
    }

    pub fn write(&mut self, stage: &str, sample: &Sample) -> io::Result<()> {
        // Replies and errors are the server's words.
        let is_csv = matches!(self, Self::Csv(_));
        let cell = |text: &str| {
            if is_csv {
                spreadsheet_text(text)
            } else {
                text.to_owned()
            }
        };
        let (outcome, error) = outcome(sample);
        let line = Line {
            stage: cell(stage),
            number: sample.number,
            client: sample.client,
            due_s: millis(sample.due - sample.stage_start) / 1e3,
            sent_s: millis(sample.sent - sample.stage_start) / 1e3,
            outcome,
            worker: sample.worker.as_deref().map(cell),
            route_ms: sample.route_time().map(millis),
            ttft_ms: sample.ttft().map(millis),
            tpot_ms: sample.tpot().map(millis),
            e2el_ms: millis(sample.end_to_end()),
            service_ms: millis(sample.service_time()),
            input_tokens: sample.input.tokens,
            input_tokens_source: sample.input.source,
            cached_tokens: sample.cached,
            output_tokens: sample.output.tokens,
            output_tokens_source: sample.output.source,
            error: error.map(cell),
            text: sample.text.as_deref().map(cell),
        };
        match self {
            Self::Csv(file) => Ok(file.serialize(line)?),
            Self::JsonLines(file) => serde_json::to_writer(&mut *file, &line)
                .map_err(io::Error::from)
                .and_then(|()| writeln!(file)),
        }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        match self {
            Self::Csv(file) => file.flush(),
            Self::JsonLines(file) => file.flush(),
        }
    }
}

pub fn terminal_line(sample: &Sample, still_open: u64) -> String {
    let start = format!("#{:<5} {still_open:>4} running ", sample.number + 1);
    if let (outcome, Some(error)) = outcome(sample) {
        return format!("{start} {outcome}: {error}");
    }
    format!(
        "{start} first token {:>6} ms  total {:>6} ms  {:>5} tokens  {:>6} tokens/s{}",
        optional(sample.ttft().map(millis)),
        figure(millis(sample.end_to_end())),
        format!(
            "{}{}",
            if sample.output.source == CountedBy::Estimate {
                "≈"
            } else {
                ""
            },
            sample.output.tokens
        ),
        figure(f64::from(sample.output.tokens) / sample.end_to_end().as_secs_f64()),
        if sample.ending == Ending::Cut {
            "  (cut short)"
        } else {
            ""
        },
    )
}

fn outcome(sample: &Sample) -> (&str, Option<&str>) {
    match &sample.ending {
        Ending::Completed => ("completed", None),
        Ending::Cut => ("cut", None),
        Ending::Failed(failure) => (&failure.cause, Some(&failure.detail)),
    }
}

fn millis(span: Duration) -> f64 {
    span.as_micros() as f64 / 1e3
}
