//! Fuzzes the load tester's reader of dataset files, which hold prompts or a trace of requests.
//!
//! - Any file is either read, or refused with a printable message.
//! - Every row is either kept or reported as skipped.
//! - The result does not depend on the file's text encoding, or on how it is cut into reads.
//! - A limit on rows keeps the first prompts (a trace ignores it), and a strict read fails at the
//!   first malformed row.
//! - Prompts that are written in a known format read back unchanged.

#![no_main]

use std::io::{self, Read};

use serde_json::{Value, json};
use usher_fuzz::{
    InputRng, assert_printable,
    load::{
        dataset::{self, Content, Dataset, DatasetError, ReadOptions},
        workload::{MAX_LENGTH_TOKENS, TextTurn, Trace},
    },
};

const BYTE_ORDER_MARK: char = '\u{feff}';
/// The most turns that are kept of each conversation.
const MAX_TURNS: u32 = 2;

/// Options that keep every row, and fail on a malformed one.
const ALL_ROWS: ReadOptions = ReadOptions {
    rows: usize::MAX,
    turns: MAX_TURNS,
    fixed_output: false,
    skip_bad_rows: false,
    tokenizer: None,
    seed: 1,
};

type ReadResult = Result<Dataset, DatasetError>;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let mut rng = InputRng::new(file);
    let strict = ReadOptions {
        fixed_output: rng.coin_flip(),
        ..ALL_ROWS
    };
    let lenient = ReadOptions {
        skip_bad_rows: true,
        ..strict
    };
    let baseline = dataset::read(file, lenient);
    match &baseline {
        Ok(dataset) => check_invariants(dataset, file),
        Err(error) => assert_printable(&error.to_string()),
    }

    // Each input gets only one of the further checks, so that the fuzzer gets through more inputs.
    match (rng.below(5), str::from_utf8(file)) {
        (0, _) => {
            let reader = PiecewiseReader::new(rng.split_into_reads(file));
            assert_same_result(&dataset::read(reader, lenient), &baseline);
        }
        (1, Ok(text)) if !text.starts_with(BYTE_ORDER_MARK) => {
            let encoded = encode_with_byte_order_mark(text, &mut rng);
            assert_same_result(&dataset::read(encoded.as_slice(), lenient), &baseline);
        }
        (2, Ok(text)) => check_prompts_read_back(text, &mut rng),
        (3, _) => check_row_limit(file, lenient, baseline, &mut rng),
        _ => check_strict_read(file, strict, baseline),
    }
});

/// Asserts that two reads gave the same content and summary, or the same error.
#[track_caller]
fn assert_same_result(left: &ReadResult, right: &ReadResult) {
    match (left, right) {
        (Ok(left), Ok(right)) => {
            assert_eq!(left.to_string(), right.to_string());
            assert_eq!(left.content, right.content);
        }
        (Err(left), Err(right)) => assert_eq!(left.to_string(), right.to_string()),
        _ => panic!("{left:?} is not {right:?}"),
    }
}

/// Asserts that `file` is long enough to have a line of this number, counting from 1.
#[track_caller]
fn assert_line_exists(line: u64, file: &[u8]) {
    let max_lines = file.split(|byte| b"\r\n".contains(byte)).count() as u64;
    assert!((1..=max_lines).contains(&line), "line {line}");
}

/// Checks what must hold for any dataset that was read from `file` with no limit on rows.
fn check_invariants(dataset: &Dataset, file: &[u8]) {
    let kept_rows = match &dataset.content {
        Content::Texts(conversations) => {
            check_conversations(conversations);
            conversations.len()
        }
        Content::Trace(trace) => {
            check_trace(trace);
            trace.rows.len()
        }
    };
    assert!(kept_rows > 0);

    let mut skipped_rows = 0;
    for (&reason, &(count, first_line)) in &dataset.skipped {
        assert_line_exists(first_line, file);
        // Title lines are reported as skipped, but do not count as rows.
        if reason != "stood above the data" {
            skipped_rows += count;
        }
    }
    assert_eq!(kept_rows as u64 + skipped_rows, dataset.rows);
}

/// Checks that each conversation's turns and output limits are within bounds.
fn check_conversations(conversations: &[Vec<TextTurn>]) {
    for turns in conversations {
        assert!((1..=MAX_TURNS as usize).contains(&turns.len()));
        for turn in turns {
            assert!(
                turn.max_tokens
                    .is_none_or(|limit| limit <= MAX_LENGTH_TOKENS)
            );
        }
    }
}

/// Checks that a trace is in order from time zero, that its token counts are within bounds, and
/// that its rows account for all of its prefix blocks.
fn check_trace(trace: &Trace) {
    assert!(trace.rows[0].at().is_zero());
    assert!(trace.rows.is_sorted_by_key(|row| row.at()));
    let mut block_count = 0;
    for &row in &trace.rows {
        assert!(row.input <= MAX_LENGTH_TOKENS);
        assert!((1..=MAX_LENGTH_TOKENS).contains(&row.output));
        block_count += trace.blocks(row).len();
    }
    assert_eq!(block_count, trace.block_count());
}

/// Checks that a read with a limit on rows gives the first rows of the read without one.
fn check_row_limit(file: &[u8], options: ReadOptions, unlimited: ReadResult, rng: &mut InputRng) {
    // A trace ignores the limit.
    let Ok(Content::Texts(mut expected)) = unlimited.map(|dataset| dataset.content) else {
        return;
    };
    let rows = 1 + rng.below(expected.len());
    expected.truncate(rows);
    let limited = dataset::read(file, ReadOptions { rows, ..options }).unwrap();
    assert_eq!(limited.content, Content::Texts(expected));
}

/// Checks that a strict read fails at the first row that the lenient read skipped as malformed, and
/// otherwise gives the same result.
fn check_strict_read(file: &[u8], strict: ReadOptions, lenient_result: ReadResult) {
    match dataset::read(file, strict) {
        Err(DatasetError::BadRow(line, message)) => {
            assert_printable(&message);
            assert_line_exists(line, file);
            if let Ok(dataset) = lenient_result {
                let (_count, first_line) = dataset.skipped["are malformed"];
                assert_eq!(first_line, line);
            }
        }
        strict_result => assert_same_result(&strict_result, &lenient_result),
    }
}

/// A file that returns at most one of the given pieces from each read.
struct PiecewiseReader<'a> {
    /// The unread rest of the current piece.
    current: &'a [u8],
    later_pieces: std::vec::IntoIter<&'a [u8]>,
}

impl<'a> PiecewiseReader<'a> {
    fn new(pieces: Vec<&'a [u8]>) -> Self {
        Self {
            current: &[],
            later_pieces: pieces.into_iter(),
        }
    }
}

impl Read for PiecewiseReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.is_empty() {
            self.current = self.later_pieces.next().unwrap_or_default();
        }
        self.current.read(buffer)
    }
}

/// Returns `text` after a byte order mark, in UTF-16 of either byte order or in UTF-8.
fn encode_with_byte_order_mark(text: &str, rng: &mut InputRng) -> Vec<u8> {
    let text = format!("{BYTE_ORDER_MARK}{text}");
    match rng.below(3) {
        0 => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        1 => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        _ => text.into_bytes(),
    }
}

/// Cuts `text` into prompts, writes them to a file, and checks that they read back unchanged.
fn check_prompts_read_back(text: &str, rng: &mut InputRng) {
    // The reader takes a NUL for a sign of UTF-16. It skips a row that is only Ctrl-Z (DOS's
    // end-of-file mark) or a Markdown code fence.
    let text = text.replace(['\0', '\x1a', '`'], "");
    let separator = *rng.pick(&['|', ',', '\n']);
    let prompts: Vec<&str> = text
        .split(separator)
        .map(str::trim)
        .filter(|prompt| !prompt.is_empty() && !looks_like_header(prompt))
        .collect();
    if prompts.is_empty() {
        return;
    }

    let file = write_in_random_format(&prompts, rng);
    let content = dataset::read(file.as_bytes(), ALL_ROWS).map(|dataset| dataset.content);
    let Ok(Content::Texts(conversations)) = content else {
        panic!("{file:?} gave {content:?}")
    };
    let turns = conversations.iter().flatten();
    let texts: Vec<&str> = turns.map(|turn| turn.text.as_str()).collect();
    assert_eq!(texts, prompts, "{file:?}");
}

/// Tells whether a prompt repeats a table's header. The reader skips such a row, which it takes for
/// the header of a second file that was appended to the first.
fn looks_like_header(prompt: &str) -> bool {
    let is_padding = |c: char| c.is_whitespace() || c == '"' || c == BYTE_ORDER_MARK;
    prompt.trim_matches(is_padding) == "prompt"
}

/// Returns a file of these prompts, as JSON lines, as a JSON array or as a table.
fn write_in_random_format(prompts: &[&str], rng: &mut InputRng) -> String {
    let line_end = *rng.pick(&["\n", "\r\n"]);
    let objects = prompts.iter().map(|prompt| json!({"prompt": prompt}));
    let table = |header: &str, row_start: &str| {
        let mut file = format!("{header}{line_end}");
        for prompt in prompts {
            let escaped = prompt.replace('"', "\"\"");
            file += &format!("{row_start}\"{escaped}\"{line_end}");
        }
        file
    };
    // `:#` pretty-prints JSON over several lines.
    match rng.below(8) {
        0 => objects
            .map(|object| format!("{object}{line_end}"))
            .collect(),
        1 => objects
            .map(|object| format!("{object:#}{line_end}"))
            .collect(),
        2 => objects.collect::<Value>().to_string(),
        3 => format!("{:#}", objects.collect::<Value>()),
        4 => format!("{:#}", json!(prompts)),
        5 => table("prompt", ""),
        6 => table("\"size, bytes\",prompt", "1,"),
        _ => table("id\tprompt", "\t"),
    }
}
