//! Any file is read or refused, the same however it is encoded or arrives, and no row goes missing unreported. What is
//! written in a known format reads back.

#![no_main]

use std::io::Read;

use serde_json::{Value, json};
use usher_fuzz::{
    Dice, assert_printable,
    load::{
        dataset::{self, Content, Dataset, DatasetError, Wants},
        workload::MAX_TOKENS,
    },
};

const ALL: Wants = Wants {
    rows: usize::MAX,
    turns: 2,
    fixed_output: false,
    skip_bad_rows: false,
    tokenizer: None,
    seed: 1,
};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let mut dice = Dice::new(file);
    let strict = Wants {
        fixed_output: dice.flip(),
        ..ALL
    };
    let lenient = Wants {
        skip_bad_rows: true,
        ..strict
    };
    let read = dataset::read(file, lenient);
    match &read {
        Ok(dataset) => is_sound(dataset, file),
        Err(error) => assert_printable(&error.to_string()),
    }
    // One comparison a case keeps cases quick.
    match (dice.below(5), str::from_utf8(file)) {
        (0, _) => assert_same(
            &dataset::read(Reads(dice.reads(file).into_iter(), &[]), lenient),
            &read,
        ),
        (1, Ok(text)) if !text.starts_with('\u{feff}') => {
            assert_same(&dataset::read(&*with_mark(text, &mut dice), lenient), &read);
        }
        (2, Ok(text)) => reads_back(text, &mut dice),
        (3, _) => {
            if let Ok(Dataset {
                content: Content::Texts(mut all),
                ..
            }) = read
            {
                let rows = 1 + dice.below(all.len());
                all.truncate(rows);
                assert_eq!(
                    dataset::read(file, Wants { rows, ..lenient })
                        .unwrap()
                        .content,
                    Content::Texts(all)
                );
            }
        }
        _ => match dataset::read(file, strict) {
            Err(DatasetError::BadRow(line, why)) => {
                assert_printable(&why);
                assert_is_a_line(line, file);
                if let Ok(dataset) = read {
                    assert_eq!(dataset.skipped["are malformed"].1, line);
                }
            }
            other => assert_same(&other, &read),
        },
    }
});

#[track_caller]
fn assert_same(a: &Result<Dataset, DatasetError>, b: &Result<Dataset, DatasetError>) {
    match (a, b) {
        (Ok(a), Ok(b)) => assert_eq!((a.to_string(), &a.content), (b.to_string(), &b.content)),
        (Err(a), Err(b)) => assert_eq!(a.to_string(), b.to_string()),
        _ => panic!("{a:?} is not {b:?}"),
    }
}

#[track_caller]
fn assert_is_a_line(line: u64, file: &[u8]) {
    assert!(
        (1..=file.split(|byte| b"\r\n".contains(byte)).count() as u64).contains(&line),
        "line {line}"
    );
}

fn is_sound(dataset: &Dataset, file: &[u8]) {
    let kept = match &dataset.content {
        Content::Texts(rows) => {
            assert!(
                rows.iter()
                    .all(|turns| (1..=ALL.turns as usize).contains(&turns.len()))
            );
            assert!(
                rows.iter()
                    .flatten()
                    .all(|turn| turn.max_tokens <= Some(MAX_TOKENS))
            );
            rows.len()
        }
        Content::Trace(trace) => {
            assert!(trace.rows[0].at().is_zero() && trace.rows.is_sorted_by_key(|row| row.at()));
            assert!(
                trace
                    .rows
                    .iter()
                    .all(|row| row.input <= MAX_TOKENS && (1..=MAX_TOKENS).contains(&row.output))
            );
            assert_eq!(
                trace
                    .rows
                    .iter()
                    .map(|&row| trace.blocks(row).len())
                    .sum::<usize>(),
                trace.block_count()
            );
            trace.rows.len()
        }
    };
    let skipped = dataset
        .skipped
        .iter()
        .filter(|(why, _)| **why != "stood above the data");
    assert!(kept > 0);
    assert_eq!(
        kept as u64 + skipped.map(|(_, (count, _))| count).sum::<u64>(),
        dataset.rows
    );
    dataset
        .skipped
        .values()
        .for_each(|&(_, line)| assert_is_a_line(line, file));
}

/// The reads to come, and what is left of the current one.
struct Reads<'a>(std::vec::IntoIter<&'a [u8]>, &'a [u8]);

impl Read for Reads<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        if self.1.is_empty() {
            self.1 = self.0.next().unwrap_or_default();
        }
        self.1.read(buffer)
    }
}

fn with_mark(text: &str, dice: &mut Dice) -> Vec<u8> {
    let text = format!("\u{feff}{text}");
    match dice.below(3) {
        0 => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        1 => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        _ => text.into_bytes(),
    }
}

/// Writes the pieces of a text as prompts, in one of the layouts.
fn reads_back(text: &str, dice: &mut Dice) {
    // A NUL is taken for a sign of UTF-16, and the others stand for the end of a file.
    let text = text.replace(['\0', '\x1a', '`'], "");
    // A row that is the header over again is taken for that of a second file, joined to the first.
    let is_padding = |c: char| c.is_whitespace() || c == '"' || c == '\u{feff}';
    let is_prompt = |piece: &&str| !piece.is_empty() && piece.trim_matches(is_padding) != "prompt";
    let prompts: Vec<&str> = text
        .split(*dice.pick(&['|', ',', '\n']))
        .map(str::trim)
        .filter(is_prompt)
        .collect();
    if prompts.is_empty() {
        return;
    }
    let objects = || prompts.iter().map(|prompt| json!({"prompt": prompt}));
    let end = *dice.pick(&["\n", "\r\n"]);
    let table = |header: &str, lead: &str| {
        let rows = prompts
            .iter()
            .map(|prompt| format!("{lead}\"{}\"{end}", prompt.replace('"', "\"\"")));
        format!("{header}{end}{}", rows.collect::<String>())
    };
    let file = match dice.below(8) {
        0 => objects().map(|object| format!("{object}{end}")).collect(),
        1 => objects().map(|object| format!("{object:#}{end}")).collect(),
        2 => objects().collect::<Value>().to_string(),
        3 => format!("{:#}", objects().collect::<Value>()),
        4 => format!("{:#}", json!(prompts)),
        5 => table("prompt", ""),
        6 => table("\"size, bytes\",prompt", "1,"),
        _ => table("id\tprompt", "\t"),
    };
    let read = dataset::read(file.as_bytes(), ALL).map(|dataset| dataset.content);
    let Ok(Content::Texts(rows)) = read else {
        panic!("{file:?} gave {read:?}")
    };
    assert_eq!(
        rows.iter()
            .flatten()
            .map(|turn| &turn.text)
            .collect::<Vec<_>>(),
        prompts,
        "{file:?}"
    );
}
