//! Tests that datasets read the same however they were saved, and that errors say what is wrong.

use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::testing::seeded;

const OPTIONS: ReadOptions = ReadOptions {
    rows: 100,
    turns: 1,
    fixed_output: false,
    skip_bad_rows: false,
    tokenizer: None,
    seed: 1,
};

/// An Azure trace of two requests, 1.5 s apart.
const AZURE: &str = "TIMESTAMP,ContextTokens,GeneratedTokens\n\
                     2023-11-16 23:59:59.5000000,4808,10\n\
                     2023-11-17 00:00:01.0000000,12,3";

fn parse(text: impl AsRef<[u8]>) -> Result<Dataset, String> {
    read(text.as_ref(), OPTIONS).map_err(|error| error.to_string())
}

/// Returns the milliseconds, input tokens and output tokens of each request of a trace.
fn trace_rows(text: impl AsRef<[u8]>) -> Vec<(u128, u32, u32)> {
    let Content::Trace(trace) = parse(text).unwrap().content else {
        panic!("not a trace")
    };
    trace
        .rows
        .iter()
        .map(|row| (row.at().as_millis(), row.input, row.output))
        .collect()
}

/// Encodes `text` as little-endian UTF-16 with a byte order mark.
fn utf16(text: &str) -> Vec<u8> {
    let text = format!("\u{feff}{text}");
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

/// Returns the text and output limit of every turn.
fn prompts(dataset: Dataset) -> Vec<(String, Option<u32>)> {
    let Content::Texts(rows) = dataset.content else {
        panic!("not texts")
    };
    rows.into_iter()
        .flatten()
        .map(|turn| (turn.text, turn.max_tokens))
        .collect()
}

#[test]
fn every_trace_reads_the_same_however_it_was_saved() {
    let with_semicolons = AZURE
        .to_lowercase()
        .replace(',', " ; ")
        .replace("4808", "4.808");
    let utf8_files = [
        AZURE.into(),
        // From Windows, and from an old Mac.
        format!("\u{feff}{}", AZURE.replace('\n', "\r\n")),
        AZURE.replace('\n', "\r"),
        // From spreadsheets.
        format!("sep=;\nMy trace;;\n\n{with_semicolons}\n;;\n"),
        AZURE
            .replace("4808", "\"4,808\"")
            .replace(",12,", ",12.0,")
            .replace(' ', "T"),
        // Pasted from Markdown.
        format!("```csv\n{}\n```\n", AZURE.replace("4808", "4.808E+03")),
        // With columns and rows out of order, and a time zone.
        "GeneratedTokens,TIMESTAMP,ContextTokens\n\
         3,2023-11-17 01:00:01+01:00,12\n\
         10,2023/11/16 23:59:59.5,4808"
            .into(),
        // As a BurstGPT trace, with a failed request.
        "Timestamp,Session ID,Model,Request tokens,Response tokens\n\
         5,a,GPT-4,4808,10\n\
         6,b,GPT-4,9,0\n\
         6.5,c,ChatGPT,12,3\n"
            .into(),
        // As a Mooncake trace.
        "{\"timestamp\":7,\"input_length\":4808,\"output_length\":10}\n\n\
         {\"Timestamp\":1507.0,\"input_length\":\"12\",\"output_length\":3}"
            .into(),
    ];
    let mut files = utf8_files.map(String::into_bytes).to_vec();
    files.push(utf16(&AZURE.replace(',', "\t")));
    for file in files {
        assert_eq!(
            trace_rows(&file),
            [(0, 4808, 10), (1500, 12, 3)],
            "{}",
            String::from_utf8_lossy(&file)
        );
    }
}

#[test]
fn prompts_read_the_same_from_every_layout() {
    // The first prompt has a comma, quotes and a bracket, none of which may end its row.
    let files = [
        // JSON lines, without and with a title.
        "{\"prompt\": \"a, \\\"b\\\" }\", \"output_tokens\": 5}\r\n{\"text\": \"é\"}\r\n",
        "# My prompts\n\
         {\"prompt\": \"a, \\\"b\\\" }\", \"output_tokens\": 5}\n{\"prompt\": \"é\"}",
        // An indented array, a sequence of indented objects, and an array on one line.
        "[\n {\n  \"prompt\": \"a, \\\"b\\\" }\",\n  \"output_tokens\": 5\n },\n \"é\"\n]\n",
        "{\n  \"prompt\": \"a, \\\"b\\\" }\",\n  \"output_tokens\": 5\n}\n\
         {\n  \"prompt\": \"é\"\n}",
        "[{\"inputs\": \"a, \\\"b\\\" }\", \"max_new_tokens\": 5}, \"é\"]",
        // Chat requests.
        "{\"messages\": [{\"content\": \"a, \\\"b\\\" }\"}], \"max_tokens\": 5}\n\
         {\"messages\": [{\"role\": \"system\"}, {\"content\": \"é\"}]}",
        // CSV.
        "id,Prompt,output_tokens\r\n1,\"a, \"\"b\"\" }\",5\r\n2,é,\r\n",
    ];
    for file in files {
        assert_eq!(
            prompts(parse(file).unwrap()),
            [("a, \"b\" }".into(), Some(5)), ("é".into(), None)],
            "{file}"
        );
    }
}

#[test]
fn a_repeated_header_is_skipped_but_a_row_that_resembles_it_is_not() {
    let joined = "prompt\nMy prompt\n\u{feff}\"prompt\"\nreprompt";
    assert_eq!(
        prompts(parse(joined).unwrap()),
        [("My prompt".into(), None), ("reprompt".into(), None)]
    );
}

#[test]
fn a_separator_in_a_quoted_name_shifts_no_column() {
    let file = "\"size, bytes\",prompt,notes\n2,Hi,none";
    assert_eq!(prompts(parse(file).unwrap()), [("Hi".into(), None)]);
}

#[test]
fn an_error_quotes_no_control_character_of_a_header() {
    for file in ["prompt,max_tokens\x1b\na,b", "prompt\x1b,prompt"] {
        assert!(!parse(file).unwrap_err().contains('\x1b'), "{file:?}");
    }
}

#[test]
fn utf16_that_ends_in_half_a_character_reads_the_same_at_any_length() {
    for length in 1..130 {
        let text = "a".repeat(length);
        let mut file = utf16(&text);
        file.push(b'a');
        assert_eq!(prompts(parse(file).unwrap()), [(text + "\u{fffd}", None)]);
    }
}

#[test]
fn text_that_only_resembles_data_stays_text() {
    let lines = [
        "[INST] Hello [/INST]",
        "{name} is here",
        "{\"fix\": this}",
        "Write a poem, prompt, and quick",
        "1, 2, 3",
    ];
    let texts: Vec<_> = prompts(parse(lines.join("\r\n\r\n")).unwrap())
        .into_iter()
        .map(|(text, _)| text)
        .collect();
    assert_eq!(texts, lines);
}

#[test]
fn a_bad_row_is_an_error_with_its_line_or_is_counted_as_skipped() {
    let cases = [
        (
            format!("Title\n\n{AZURE}\r\n\r\n11/16/2023 18:17,1,1"),
            "line 7: TIMESTAMP is `11/16/2023 18:17`",
        ),
        (
            format!("{AZURE}\n2023-11-17 00:01,1,1\n"),
            "line 4: TIMESTAMP",
        ),
        (
            format!("{AZURE}\n2023-11-17 00:00:02,4,808,10"),
            "line 4: it has 4 cells under a header of 3",
        ),
        (
            format!("{AZURE}\n2023-11-17 00:00:02,-1,1"),
            "line 4: ContextTokens is `-1`",
        ),
        (
            format!("{AZURE}\n2023-11-17 00:00:02,4.000,1"),
            "line 4: ContextTokens is `4.000`",
        ),
        (
            "{\"prompt\": \"a\"}\n\n{\"prompt\": \"b\n{\"prompt\": \"c\"}".into(),
            "line 3: it is not valid JSON",
        ),
        (
            "[{\"prompt\": \"a\"},\n{\"prompt\":\n7}]".into(),
            "line 2: the prompt is missing, or is not text",
        ),
        (
            "{\"prompt\": \"a\"}\n{\"conversations\": []}".into(),
            "line 2: it is of another kind",
        ),
    ];
    for (text, message) in cases {
        assert!(
            parse(&text).unwrap_err().starts_with(message),
            "{text}: {:?}",
            parse(&text)
        );
        let lenient = read(
            text.as_bytes(),
            ReadOptions {
                skip_bad_rows: true,
                ..OPTIONS
            },
        )
        .unwrap();
        assert!(
            lenient.to_string().contains("skipped 1 that are malformed"),
            "{lenient}"
        );
    }
}

#[test]
fn the_error_for_an_unusable_file_says_what_is_wrong() {
    let cases: [(&[u8], &str); 9] = [
        (
            b"id,text\n1,first\n2,\"broken\n3,third\n",
            "line 3: a quote is opened and never closed",
        ),
        (b"[\n[\"a\"]\n]", "line 2: expected a JSON object"),
        (b"", "no row"),
        (b"\x1f\x8b\x08", "gzip"),
        (b"caf\xe9", "line 1: it is not UTF-8"),
        (
            b"[{\"prompt\": \"a\"},\n{\"pro",
            "line 2: the file ends inside",
        ),
        (
            b"2023-11-16 18:17:03,4808,10\n2023-11-16 18:17:04,12,3",
            "no header",
        ),
        (
            b"TIMESTAMP,ContextTokens\n2023-11-16 18:17:03,1",
            "lacks one of the columns",
        ),
        (b"[{\"conversations\": []}]", "1 have fewer than two turns"),
    ];
    for (bytes, message) in cases {
        assert!(
            parse(bytes).unwrap_err().contains(message),
            "{message}: {:?}",
            parse(bytes)
        );
    }
}

#[test]
fn sharegpt_is_filtered_and_sampled_from_the_whole_file() {
    let conversation = |messages: &[String]| {
        let turns: Vec<_> = messages
            .iter()
            .map(|value| json!({"from": "gpt", "value": value}))
            .collect();
        json!({"id": "x", "conversations": turns})
    };
    let usable = (0..1000).map(|number| {
        conversation(&[
            format!("question number {number:04}"),
            "a".repeat(40),
            "and then?".into(),
            "b".repeat(80),
        ])
    });
    // These have no reply, too short a prompt, and too long a prompt.
    let unusable = [
        conversation(&["alone".into()]),
        conversation(&["hi".into(), "a".repeat(40)]),
        conversation(&["q".repeat(5000), "a".repeat(40)]),
    ];
    let rows: Vec<_> = usable.chain(unusable).collect();
    let file = serde_json::to_string_pretty(&rows).unwrap();
    let sample = |seed| {
        let options = ReadOptions {
            rows: 50,
            turns: 2,
            seed,
            ..OPTIONS
        };
        read(file.as_bytes(), options).unwrap()
    };

    let dataset = sample(1);
    let skipped: Vec<_> = dataset.skipped.values().map(|(count, _)| *count).collect();
    assert_eq!(dataset.rows, 1003);
    assert_eq!(skipped, [2, 1]);

    // At four bytes a token, the two replies make output limits of 10 and 20.
    let turns = prompts(dataset);
    assert_eq!(turns.len(), 100);
    assert_eq!(turns[0].1, Some(10));
    assert_eq!(turns[1], ("and then?".into(), Some(20)));

    let from_second_half = turns
        .iter()
        .filter(|(text, _)| text.as_str() >= "question number 0500")
        .count();
    assert!((15..=35).contains(&from_second_half), "{from_second_half}");
    assert_eq!(turns, prompts(sample(1)));
    assert_ne!(turns, prompts(sample(2)));
}

/// Starts that lead the reader into each layout.
const FILE_STARTS: &[&str] = &["", "[{", "[\"", "{\n\"", AZURE, "prompt\n"];

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn an_array_yields_its_items_whatever_they_hold(
        texts in prop::collection::vec("x[\\[\\]{}\"\\\\,\n é]{0,8}", 1..6),
        pretty: bool,
    ) {
        let rows: Vec<_> = texts
            .iter()
            .map(|text| json!({"meta": [{"a": text}], "prompt": text}))
            .collect();
        let file = if pretty { format!("{:#}", json!(rows)) } else { json!(rows).to_string() };
        let mut found = Vec::new();
        let three_bytes_at_a_time = BufReader::with_capacity(3, file.as_bytes());
        split::for_each_json_value(three_bytes_at_a_time, b'\n', 1, |_, row| {
            found.push(serde_json::from_slice::<serde_json::Value>(row).unwrap());
            Ok(())
        })
        .unwrap();
        prop_assert_eq!(found, rows);
    }

    #[test]
    fn any_file_is_read_or_refused(
        start in prop::sample::select(FILE_STARTS),
        rest in "[\\[\\]{}\"\\\\,.:;\r\n0-9aé-]{0,30}",
    ) {
        match parse(format!("{start}{rest}")) {
            Ok(dataset) => prop_assert!(dataset.rows > 0),
            Err(message) => prop_assert!(!message.is_empty()),
        }
    }
}
