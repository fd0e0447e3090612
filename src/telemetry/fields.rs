//! Writes a log line's fields as `name=value`. The stock way styles each name, and takes twice as long.

use std::fmt::{self, Debug, Write};

use tracing::field::{Field, Visit};
use tracing_subscriber::{
    field::RecordFields,
    fmt::{FormatFields, format::Writer},
};

pub struct Fields;

impl<'w> FormatFields<'w> for Fields {
    fn format_fields<R: RecordFields>(&self, writer: Writer<'w>, fields: R) -> fmt::Result {
        let mut line = Line { writer, gap: "", result: Ok(()) };
        fields.record(&mut line);
        line.result
    }
}

struct Line<'w> {
    writer: Writer<'w>,
    gap: &'static str,
    result: fmt::Result,
}

impl Line<'_> {
    fn add(&mut self, field: &Field, value: impl FnOnce(&mut Self) -> fmt::Result) {
        let (name, sign) = if field.name() == "message" { ("", "") } else { (field.name(), "=") };
        let lead = [std::mem::replace(&mut self.gap, " "), name, sign];
        self.result = self.result.and_then(|()| self.put(lead)).and_then(|()| value(self));
    }

    fn put(&mut self, parts: [&str; 3]) -> fmt::Result {
        parts.into_iter().try_for_each(|part| self.writer.write_str(part))
    }
}

impl Visit for Line<'_> {
    fn record_str(&mut self, field: &Field, text: &str) {
        let is_plain = text.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'"' && byte != b'\\');
        self.add(field, |line| if is_plain { line.put(["\"", text, "\""]) } else { write!(line, "{text:?}") });
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.add(field, |line| write!(line, "{value:?}"));
    }
}

/// Outside text must not steer the terminal that shows it.
impl Write for Line<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            return self.writer.write_str(text);
        }
        text.chars().try_for_each(|c| match c.is_control() && c != '\n' && c != '\t' {
            true => write!(self.writer, "{}", c.escape_default()),
            false => self.writer.write_char(c),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Read, sync::Arc};

    #[test]
    fn text_is_quoted_and_cannot_steer_a_terminal() {
        let ((mut reader, writer), mut line) = (std::io::pipe().unwrap(), [0; 200]);
        let lines = tracing_subscriber::fmt().fmt_fields(super::Fields).with_writer(Arc::new(writer)).finish();
        tracing::subscriber::with_default(lines, || tracing::info!(a = "b", c = "\"\n", n = 1, "é \x1b[2J"));
        let size = reader.read(&mut line).unwrap();
        let line = String::from_utf8_lossy(&line[..size]);
        assert!(line.trim_end().ends_with(r#" é \u{1b}[2J a="b" c="\"\n" n=1"#), "{line}");
    }
}
