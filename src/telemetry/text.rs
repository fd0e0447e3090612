//! Writes each event as a line of text: its time, its level, its message and `name=value` for each field.
//!
//! Every request is logged, and the stock layer takes three times as long over a line.

use std::{
    fmt::{self, Debug, Write},
    sync::Arc,
};

use jiff::{Timestamp, fmt::temporal::DateTimePrinter};
use tracing::{
    Event, Level, Subscriber,
    field::{Field, Visit},
};
use tracing_subscriber::layer::{Context, Layer};

use super::spool::Spool;

const TIME: DateTimePrinter = DateTimePrinter::new().precision(Some(6));

pub struct Text {
    pub spool: Arc<Spool>,
    pub in_colour: bool,
}

impl<S: Subscriber> Layer<S> for Text {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = Line(String::with_capacity(256));
        // Only the writer could fail, and it is a string.
        let _ = TIME.print_timestamp(&Timestamp::now(), &mut line.0);
        let (level, colour) = match *event.metadata().level() {
            Level::ERROR => (" ERROR", "\x1b[31m"),
            Level::WARN => ("  WARN", "\x1b[33m"),
            Level::INFO => ("  INFO", "\x1b[32m"),
            Level::DEBUG => (" DEBUG", "\x1b[34m"),
            Level::TRACE => (" TRACE", "\x1b[35m"),
        };
        match self.in_colour {
            true => line.0.extend([colour, level, "\x1b[0m"]),
            false => line.0.push_str(level),
        }
        event.record(&mut line);
        line.0.push('\n');
        self.spool.add(line.0.as_bytes());
    }
}

struct Line(String);

impl Line {
    fn begin(&mut self, field: &Field) {
        self.0.push(' ');
        if field.name() != "message" {
            self.0.push_str(field.name());
            self.0.push('=');
        }
    }
}

impl Visit for Line {
    fn record_u64(&mut self, field: &Field, number: u64) {
        self.begin(field);
        self.0.push_str(itoa::Buffer::new().format(number));
    }

    fn record_str(&mut self, field: &Field, text: &str) {
        if any_byte(text, |byte| {
            !is_printable(byte) | (byte == b'"') | (byte == b'\\')
        }) {
            return self.record_debug(field, &text);
        }
        self.begin(field);
        self.0.push('"');
        self.0.push_str(text);
        self.0.push('"');
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.begin(field);
        let _ = write!(self, "{value:?}");
    }
}

/// Outside text must not steer the terminal that shows it.
impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if !any_byte(text, |byte| !is_printable(byte)) {
            return self.0.write_str(text);
        }
        text.chars()
            .try_for_each(|c| match c.is_control() && c != '\n' && c != '\t' {
                true => write!(self.0, "{}", c.escape_default()),
                false => self.0.write_char(c),
            })
    }
}

fn is_printable(byte: u8) -> bool {
    matches!(byte, b' '..=b'~')
}

/// With no early exit, it takes many bytes at a time.
fn any_byte(text: &str, test: impl Fn(u8) -> bool) -> bool {
    text.bytes().fold(false, |found, byte| found | test(byte))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use tracing_subscriber::layer::SubscriberExt;

    use super::*;

    #[test]
    fn text_is_quoted_and_cannot_steer_a_terminal() {
        let (reader, writer) = std::io::pipe().unwrap();
        let lines = tracing_subscriber::registry().with(Text {
            spool: Spool::to(writer).unwrap(),
            in_colour: false,
        });
        tracing::subscriber::with_default(lines, || {
            tracing::info!(a = "b", c = "\"\n", n = 1u64, "é \x1b[2J")
        });
        let line = BufReader::new(reader).lines().next().unwrap().unwrap();
        let (time, rest) = line.split_at("2026-01-02T03:04:05.678901Z".len());
        assert!(time.parse::<Timestamp>().is_ok(), "{line}");
        assert_eq!(rest, r#"  INFO é \u{1b}[2J a="b" c="\"\n" n=1"#);
    }
}
