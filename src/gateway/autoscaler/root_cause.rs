//! Finds the errors that lie above the last lines of an engine's log.
//!
//! An engine of several processes reports a failure from the inside out. vLLM's last line is "Engine
//! core initialization failed. See root cause above", and that cause is some 60 lines of stack traces
//! earlier. So the lines that state an error are picked out, each distinct error once.

use std::collections::HashSet;

/// A line states an error if it has one of these, in any letter case. The first two end the name of
/// a Python exception, and the third starts the detail of one from Pydantic.
const ERROR_MARKS: [&str; 8] = [
    "error: ",
    "exception: ",
    "value error, ",
    "error loading ",
    "fatal: ",
    "out of memory",
    "panicked at ",
    "segmentation fault",
];
/// Lines at these levels may quote an error, but report none.
const HARMLESS_LEVELS: [&str; 4] = ["DEBUG", "INFO", "WARN", "WARNING"];
/// Two errors are the same if they agree in this many characters from their mark, apart from digits.
/// Each GPU's process reports the same error with numbers of its own.
const COMPARED_CHARS: usize = 60;
/// A failure has a chain of up to four errors. Any before those belong to earlier requests.
const MAX_ERRORS: usize = 5;

/// Returns the lines of `earlier` that state the latest errors which `last` does not, in their order.
pub fn earlier_errors<'a>(earlier: &[&'a str], last: &[&str]) -> Vec<&'a str> {
    let mut seen: HashSet<_> = last.iter().filter_map(|line| stated_error(line)).collect();
    let mut errors: Vec<_> = earlier
        .iter()
        .rev()
        .filter(|line| stated_error(line).is_some_and(|error| seen.insert(error)))
        .take(MAX_ERRORS)
        .copied()
        .collect();
    errors.reverse();
    errors
}

/// Returns the text by which the error that a line states is compared, or `None` if it states none.
fn stated_error(line: &str) -> Option<String> {
    let lowercase = line.to_ascii_lowercase();
    let marks = ERROR_MARKS.iter().filter_map(|mark| lowercase.find(mark));
    let start = marks.min()?;
    let mut words_before = line[..start].split(|c: char| !c.is_ascii_alphabetic());
    if words_before.any(|word| HARMLESS_LEVELS.contains(&word)) {
        return None;
    }
    let without_digits = lowercase[start..].chars().filter(|c| !c.is_ascii_digit());
    Some(without_digits.take(COMPARED_CHARS).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_that_every_process_or_request_repeats_is_shown_once() {
        let mut log = vec!["WARNING this can cause `OSError: Too many open files`".to_owned()];
        for gpu in 0..8 {
            log.push(format!(
                "(Worker {gpu}) torch.OutOfMemoryError: GPU {gpu} is full"
            ));
        }
        log.extend((0..50).map(|_| "EngineDeadError: see above".to_owned()));
        log.push("RuntimeError: the end".into());
        let lines: Vec<_> = log.iter().map(String::as_str).collect();
        assert_eq!(
            earlier_errors(&lines, &["[api] RuntimeError: the end"]),
            [
                "(Worker 7) torch.OutOfMemoryError: GPU 7 is full",
                "EngineDeadError: see above"
            ]
        );
    }
}
