use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::testing::seeded;

const WANTS: Wants = Wants {
    rows: 100,
    turns: 1,
    fixed_output: false,
    skip_bad_rows: false,
    tokenizer: None,
    seed: 1,
};
const AZURE: &str = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.5000000,4808,10\n2023-11-17 00:00:01.0000000,12,3";

fn parse(text: impl AsRef<[u8]>) -> Result<Dataset, String> {
    read(text.as_ref(), WANTS).map_err(|error| error.to_string())
}

fn arrivals(text: impl AsRef<[u8]>) -> Vec<(u128, u32, u32)> {
    let Content::Trace(trace) = parse(text).unwrap().content else {
        panic!("not a trace")
    };
    trace
        .rows
        .iter()
        .map(|row| (row.at().as_millis(), row.input, row.output))
        .collect()
}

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
    let utf16: Vec<u8> = format!("\u{feff}{}", AZURE.replace(',', "\t"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let others = [
        format!("\u{feff}{}", AZURE.replace('\n', "\r\n")),
        AZURE.replace('\n', "\r"),
        format!("sep=;\nMy trace;;\n\n{}\n;;\n", AZURE.to_lowercase().replace(',', " ; ").replace("4808", "4.808")),
        AZURE.replace("4808", "\"4,808\"").replace(",12,", ",12.0,").replace(' ', "T"),
 format!("```csv\n{}\n```\n", AZURE.replace("4808", "4.808E+03")),
        "GeneratedTokens,TIMESTAMP,ContextTokens\n3,2023-11-17 01:00:01+01:00,12\n10,2023/11/16 23:59:59.5,4808".into(),
        "Timestamp,Session ID,Model,Request tokens,Response tokens\n5,a,GPT-4,4808,10\n6,b,GPT-4,9,0\n6.5,c,ChatGPT,12,3\n".into(),
        "{\"timestamp\":7,\"input_length\":4808,\"output_length\":10}\n\n{\"Timestamp\":1507.0,\"input_length\":\"12\",\"output_length\":3}".into(),
    ];
    for saved in [AZURE.into(), utf16]
        .into_iter()
        .chain(others.map(String::into_bytes))
    {
        assert_eq!(
            arrivals(&saved),
            [(0, 4808, 10), (1500, 12, 3)],
            "{}",
            String::from_utf8_lossy(&saved)
        );
    }
}

#[test]
fn prompts_read_the_same_from_every_layout() {
    let layouts = [
        "{\"prompt\": \"a, \\\"b\\\" }\", \"output_tokens\": 5}\r\n{\"text\": \"é\"}\r\n",
        "# My prompts\n{\"prompt\": \"a, \\\"b\\\" }\", \"output_tokens\": 5}\n{\"prompt\": \"é\"}",
        "[\n {\n  \"prompt\": \"a, \\\"b\\\" }\",\n  \"output_tokens\": 5\n },\n \"é\"\n]\n",
        "{\n  \"prompt\": \"a, \\\"b\\\" }\",\n  \"output_tokens\": 5\n}\n{\n  \"prompt\": \"é\"\n}",
        "[{\"inputs\": \"a, \\\"b\\\" }\", \"max_new_tokens\": 5}, \"é\"]",
        "{\"messages\": [{\"content\": \"a, \\\"b\\\" }\"}], \"max_tokens\": 5}\n{\"messages\": [{\"role\": \"system\"}, {\"content\": \"é\"}]}",
        "id,Prompt,output_tokens\r\n1,\"a, \"\"b\"\" }\",5\r\n2,é,\r\n",
    ];
    for text in layouts {
        assert_eq!(
            prompts(parse(text).unwrap()),
            [("a, \"b\" }".into(), Some(5)), ("é".into(), None)],
            "{text}"
        );
    }
}

#[test]
fn only_the_header_itself_is_passed_over() {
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
fn a_refusal_quotes_no_control_character_of_a_header() {
    for file in ["prompt,max_tokens\x1b\na,b", "prompt\x1b,prompt"] {
        assert!(!parse(file).unwrap_err().contains('\x1b'), "{file:?}");
    }
}

#[test]
fn utf16_that_ends_in_half_a_character_reads_the_same_at_any_length() {
    for text in (1..130).map(|length| "a".repeat(length)) {
        let file: Vec<u8> = format!("\u{feff}{text}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .chain(*b"a")
            .collect();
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
    let read: Vec<_> = prompts(parse(lines.join("\r\n\r\n")).unwrap())
        .into_iter()
        .map(|(text, _)| text)
        .collect();
    assert_eq!(read, lines);
}

#[test]
fn a_bad_row_is_named_by_its_line_or_skipped_aloud() {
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
    for (text, words) in cases {
        assert!(
            parse(&text).unwrap_err().starts_with(words),
            "{text}: {:?}",
            parse(&text)
        );
        let lenient = read(
            text.as_bytes(),
            Wants {
                skip_bad_rows: true,
                ..WANTS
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
fn a_file_that_is_something_else_says_what() {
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
    for (bytes, words) in cases {
        assert!(
            parse(bytes).unwrap_err().contains(words),
            "{words}: {:?}",
            parse(bytes)
        );
    }
}

#[test]
fn sharegpt_is_filtered_and_sampled_from_the_whole_file() {
    let entry = |said: &[String]| json!({"id": "x", "conversations": said.iter().map(|value| json!({"from": "gpt", "value": value})).collect::<Vec<_>>()});
    let good = (0..1000).map(|n| {
        entry(&[
            format!("question number {n:04}"),
            "a".repeat(40),
            "and then?".into(),
            "b".repeat(80),
        ])
    });
    let bad = [
        entry(&["alone".into()]),
        entry(&["hi".into(), "a".repeat(40)]),
        entry(&["q".repeat(5000), "a".repeat(40)]),
    ];
    let file = serde_json::to_string_pretty(&good.chain(bad).collect::<Vec<_>>()).unwrap();
    let sample = |seed| {
        read(
            file.as_bytes(),
            Wants {
                rows: 50,
                turns: 2,
                seed,
                ..WANTS
            },
        )
        .unwrap()
    };

    assert_eq!(
        (
            sample(1).rows,
            sample(1)
                .skipped
                .values()
                .map(|(count, _)| *count)
                .collect::<Vec<_>>()
        ),
        (1003, vec![2, 1])
    );
    let turns = prompts(sample(1));
    assert_eq!(
        (turns.len(), turns[0].1, &turns[1]),
        (100, Some(10), &("and then?".into(), Some(20)))
    );
    let late = turns
        .iter()
        .filter(|(text, _)| text.as_str() >= "question number 0500")
        .count();
    assert!((15..=35).contains(&late), "{late}");
    assert!(turns == prompts(sample(1)) && turns != prompts(sample(2)));
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn an_array_yields_its_items_whatever_they_hold(texts in prop::collection::vec("x[\\[\\]{}\"\\\\,\n é]{0,8}", 1..6), pretty: bool) {
        let rows: Vec<_> = texts.iter().map(|text| json!({"meta": [{"a": text}], "prompt": text})).collect();
        let file = if pretty { format!("{:#}", json!(rows)) } else { json!(rows).to_string() };
        let mut found = Vec::new();
        let reads_of_three = BufReader::with_capacity(3, file.as_bytes());
        split::values(reads_of_three, b'\n', 1, |_, row| {
            found.push(serde_json::from_slice::<serde_json::Value>(row).unwrap());
            Ok(())
        }).unwrap();
        prop_assert_eq!(found, rows);
    }

    #[test]
    fn any_file_is_read_or_refused(start in prop::sample::select(&["", "[{", "[\"", "{\n\"", AZURE, "prompt\n"][..]), rest in "[\\[\\]{}\"\\\\,.:;\r\n0-9aé-]{0,30}") {
        let file = format!("{start}{rest}");
        prop_assert!(parse(file).map_or_else(|error| !error.is_empty(), |dataset| dataset.rows > 0));
    }
}
