//! Each case is read as every engine's reply, as a client's request, and as a page of metrics.

#![no_main]

use std::sync::LazyLock;

use http::{HeaderMap, HeaderValue, header::CONTENT_TYPE};
use serde_json::{Value, json};
use usher_fuzz::{
    Dice, assert_printable,
    dialect::{
        Backend, Dialect, Finish, Frame, Gauges, Generation, Generator, Reader, Reading,
        ReplyError, StreamText, Tokens, Unknown, error_message, ooba, prompt,
        tgi::{Tgi, serve},
    },
    wire::{error::ApiError, object::Object},
};

const READING: Reading = Reading {
    stream: true,
    prompt_bytes: 0,
    text: None,
    limit: 1 << 24,
};

/// Those of every route.
static DIALECTS: LazyLock<Vec<&dyn Dialect>> = LazyLock::new(|| {
    let own = Backend::ALL.map(|backend| backend.generator() as &dyn Dialect);
    let opaque = Backend::OpenAi.routes(None).last().unwrap().1;
    let batch = Backend::LlamaCpp
        .generator()
        .variant_for(&Object::parse(r#"{"n":2}"#.into()).unwrap())
        .unwrap();
    own.into_iter()
        .chain([Backend::Ooba.via_sidecar(), opaque, batch, &Unknown])
        .collect()
});

libfuzzer_sys::fuzz_target!(|case: &[u8]| {
    let mut dice = Dice::new(case);
    let reads = dice.reads(case);
    for &dialect in &*DIALECTS {
        reply(dialect, case, &reads, &mut dice);
    }
    assert_printable(&format!("it said: {}", error_message(case)));
    if let Ok(text) = str::from_utf8(case) {
        // Media counts as such only from a size that the fuzzer seldom reaches.
        request(text.replacen('~', &"QUJD".repeat(1025), 2));
        gauges(text);
        cumulative(text, &mut dice);
    }
});

#[derive(Debug, PartialEq)]
struct Answer {
    frames: Vec<Frame>,
    revised: Option<String>,
    finish: Option<Finish>,
    prompt: Tokens,
    cached: Option<u32>,
    output: Tokens,
}

impl Answer {
    fn text(&self) -> String {
        self.frames.iter().map(|frame| &*frame.text).collect()
    }

    fn to_its_end(&self) -> Option<&[Frame]> {
        self.frames.split_inclusive(|frame| frame.last).next()
    }
}

fn read(
    dialect: &'static dyn Dialect,
    reading: Reading,
    headers: &HeaderMap,
    reads: &[&[u8]],
) -> Result<Answer, ReplyError> {
    let (mut reader, mut frames) = (Reader::new(dialect, reading, headers), Vec::new());
    for bytes in reads.iter().copied().map(Some).chain([None]) {
        reader.feed(bytes);
        while let Some(frame) = reader.next_frame()? {
            frames.push(frame);
        }
    }
    reader.verdict()?;
    Ok(Answer {
        frames,
        revised: reader.revised_text().map(String::from),
        finish: reader.finish(),
        prompt: reader.prompt_tokens(0),
        cached: reader.cached_tokens(),
        output: reader.output_tokens(),
    })
}

fn reply(dialect: &'static dyn Dialect, body: &[u8], reads: &[&[u8]], dice: &mut Dice) {
    let text = *dice.pick(&[
        None,
        None,
        Some(StreamText::Delta),
        Some(StreamText::Cumulative),
    ]);
    let reading = Reading {
        stream: dice.below(4) > 0,
        prompt_bytes: dice.below(8),
        text,
        ..READING
    };
    let mut headers = HeaderMap::new();
    if dice.below(4) == 0 {
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    }
    let whole = read(dialect, reading, &headers, &[body]);
    // Most cases fail in most dialects, and are not worth reading twice each time.
    if whole.is_ok() || dice.below(8) == 0 {
        assert_eq!(
            read(dialect, reading, &headers, reads),
            whole,
            "the size of the reads changed it"
        );
    }
    let whole = match whole {
        Ok(whole) => whole,
        Err(error) => return assert_printable(&error.to_string()),
    };
    assert!(!whole.frames.is_empty() && whole.text().len() <= body.len());
    if dialect.has_end_marker()
        && let Ok(cut) = read(
            dialect,
            reading,
            &headers,
            &[&body[..dice.below(body.len())]],
        )
    {
        let texts = |answer: &Answer| {
            answer
                .to_its_end()
                .unwrap()
                .iter()
                .map(|frame| &*frame.text)
                .collect::<String>()
        };
        assert_eq!(
            texts(&cut),
            texts(&whole),
            "a reply that was cut short passed for whole"
        );
    }
    translated(&whole);
}

/// What a sidecar writes in TGI's shape reads back as what the engine said.
fn translated(answer: &Answer) {
    let Answer {
        prompt,
        cached,
        output,
        ..
    } = *answer;
    let ending = serve::Ending {
        finish: answer.finish.unwrap_or(Finish::EndOfText),
        prompt,
        cached,
        output,
    };
    let [mut streamed, mut plain] =
        [(); 2].map(|()| serve::Writer::new(String::new(), READING.limit));
    let mut events = Vec::new();
    for frame in &answer.frames {
        streamed.note(frame).and(plain.note(frame)).unwrap();
        events.extend(streamed.token_event(frame));
    }
    events.extend(streamed.last_event(&Frame::default(), ending));
    for (stream, body) in [
        (true, events),
        (false, plain.whole(ending).to_string().into_bytes()),
    ] {
        let back = read(
            &Tgi::PLAIN,
            Reading { stream, ..READING },
            &HeaderMap::new(),
            &[&body],
        )
        .unwrap();
        assert_eq!(
            (back.text(), back.finish),
            (answer.text(), Some(ending.finish))
        );
        if prompt.estimated || output.estimated {
            assert!(
                back.prompt.estimated && back.output.estimated,
                "an estimate passed for a count"
            );
        } else {
            assert_eq!(
                (back.prompt, back.cached, back.output),
                (prompt, cached, output)
            );
        }
    }
}

/// Frames that repeat all so far add up to the text, even where one ends in half a character.
fn cumulative(text: &str, dice: &mut Dice) {
    let text = &text[..text.floor_char_boundary(64)];
    let mut ends = [(); 3].map(|()| dice.below(text.len() + 1));
    ends.sort();
    let frames = ends.map(|end| json!({"text": String::from_utf8_lossy(&text.as_bytes()[..end])}));
    let frames = frames
        .into_iter()
        .chain([json!({"text": text, "finish_reason": "stop"})]);
    let stream: String = frames.map(|frame| format!("{frame}\0")).collect();
    let answer = read(
        Backend::FastChat.generator(),
        READING,
        &HeaderMap::new(),
        &[stream.as_bytes()],
    )
    .unwrap();
    assert_eq!(
        (&*answer.text(), answer.revised.as_deref()),
        (text, Some(text))
    );
}

fn request(json: String) {
    let size = json.len();
    let Ok(mut body) = Object::parse(json.into()) else {
        return;
    };
    let measure = |body: &Object| {
        (
            prompt::tokens(body),
            prompt::output_limit(body),
            prompt::prefix(body).marks().to_vec(),
        )
    };
    let (tokens, limit, marks) = measure(&body);
    assert!(tokens <= Tokens::guess(size));
    assert!(
        marks.iter().map(|mark| mark.tokens).sum::<u32>() <= tokens,
        "the prefix is longer than the prompt"
    );
    body.set("user", "another");
    assert_eq!(
        measure(&body),
        (tokens, limit, marks),
        "a field outside the prompt changed it"
    );

    type Read = fn(&Object) -> Result<Generation, ApiError>;
    let readers: [(Read, &dyn Generator); 2] = [
        (
            |body| serve::read(body, true).map(|(request, _)| request),
            &Tgi::EXTENDED,
        ),
        (|body| ooba::read(body, true), Backend::Ooba.generator()),
    ];
    for (read, own) in readers {
        let request = match read(&body) {
            Ok(request) => request,
            Err(error) => {
                assert_printable(&error.message);
                continue;
            }
        };
        let gist = |Generation {
                        prompt,
                        max_tokens,
                        options,
                        ..
                    }: Generation| {
            (
                prompt,
                max_tokens,
                options.seed,
                options.stop,
                options.ignore_eos,
                options.best_of,
            )
        };
        assert!(request.max_tokens > 0);
        assert_eq!(
            gist(read(&encoded(own, &request)).unwrap()),
            gist(request.clone())
        );
        let backend = *Dice::new(request.prompt.as_bytes()).pick(&Backend::ALL);
        let (dialect, sent) = (backend.generator(), encoded(backend.generator(), &request));
        assert_eq!(
            dialect.output_limit(&sent),
            Some(request.max_tokens),
            "{backend}"
        );
        assert!(
            dialect.recognizes_body(&sent) || backend == Backend::Ooba,
            "{backend} does not know its own body"
        );
    }
}

fn encoded(dialect: &dyn Generator, request: &Generation) -> Object {
    Object::parse(
        Value::from(dialect.encode(request, Some("model")))
            .to_string()
            .into(),
    )
    .unwrap()
}

fn gauges(page: &str) {
    let before = Gauges::read(&format!("tgi_queue_size 0\n{page}")).unwrap();
    assert!(before.progress >= 0.0 && Gauges::read(page).is_none_or(|alone| alone == before));
    // No line can hide the next, or count toward another's gauge.
    let after = Gauges::read(&format!("{page}\ntgi_queue_size 2\n")).unwrap();
    assert_eq!(
        Gauges {
            waiting: before.waiting,
            ..after
        },
        before
    );
    assert!(after.waiting >= before.waiting.saturating_add(2));
}
