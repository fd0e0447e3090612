//! Fuzzes the parser of multipart forms. Each input is tried as a whole form, as the content of one
//! field, and as a model's name.
//!
//! - An accepted form is passed on byte for byte, up to its closing delimiter.
//! - A lenient parser finds the same `model` field as usher, and no second one.
//! - Renaming the model changes no other byte, and the renamed form parses to the new name.
//! - No name, however odd, adds or removes a field.
//! - A form counts as at least one unit of work, and as no more than its size allows.

#![no_main]

use bytes::Bytes;
use http::HeaderValue;
use usher_fuzz::{
    InputRng, assert_printable,
    dialect::unit_work::Unit,
    protocol::models::MAX_MODEL_NAME,
    request::{body::RequestBody, form::Form},
};

/// usher's limit on the number of fields in a form.
const MAX_PARTS: usize = 128;
/// usher's limit on the images that one request counts as.
const MAX_IMAGES: u32 = 128;
/// The fewest bytes that usher believes a second of audio to have.
const MIN_AUDIO_BYTES_PER_SECOND: usize = 8000;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut rng = InputRng::new(input);
    let name = match str::from_utf8(input) {
        Ok(text) if text.len() < MAX_MODEL_NAME => text,
        _ => rng.pick(&["", "openai/whisper-tiny", "a\r\nb"]),
    };

    // A form's first line gives its boundary away, so the fuzzer need not keep two copies in step.
    let first_line = input.split(|&byte| byte == b'\r').next().unwrap();
    if let Some(boundary) = first_line.strip_prefix(b"--") {
        check(boundary, input, name);
    }

    let mut body = part(rng.pick::<&str>(&["file", "n"]), input);
    if rng.coin_flip() {
        body.extend(part("model", b"old"));
    }
    body.extend(b"--cut--\r\n");
    let is_accepted = check(b"cut", &body, name);
    assert!(
        is_accepted || memchr::memmem::find(input, b"--cut").is_some(),
        "a well-formed form was refused"
    );
});

fn part(name: &str, content: &[u8]) -> Vec<u8> {
    let head = format!("--cut\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n");
    [head.as_bytes(), content, b"\r\n"].concat()
}

/// Checks one form, and returns whether usher accepted it.
fn check(boundary: &[u8], body: &[u8], new_name: &str) -> bool {
    let content_type = [b"multipart/form-data; boundary=\"", boundary, b"\""].concat();
    let Ok(content_type) = HeaderValue::from_bytes(&content_type) else {
        return false;
    };
    let form = match Form::parse(content_type, Bytes::copy_from_slice(body)) {
        Ok(form) => form,
        Err(error) => {
            assert_printable(&error.message);
            return false;
        }
    };

    let sent = form.clone().into_pieces().concat();
    assert!(body.starts_with(&sent));
    let parts = split_leniently(&sent, boundary);
    let models = parts.iter().filter(|part| part.is_model);
    let models: Vec<_> = models.map(|part| part.content).collect();
    assert_eq!(models, Vec::from_iter(form.model().map(str::as_bytes)));

    // A form that is full has no room for a new `model` field.
    if form.model().is_some() || parts.len() < MAX_PARTS {
        check_renaming(&form, boundary, new_name);
    }

    let body = RequestBody::Form(form.into());
    assert!((1..=MAX_IMAGES).contains(&Unit::Image.count_in(&body)));
    // Each file is rounded up to a whole second.
    let max_seconds = sent.len() / MIN_AUDIO_BYTES_PER_SECOND + parts.len().max(1);
    assert!((1..=max_seconds).contains(&(Unit::AudioSecond.count_in(&body) as usize)));
    true
}

fn check_renaming(form: &Form, boundary: &[u8], new_name: &str) {
    let before = form.clone().into_pieces().concat();
    let mut renamed = form.clone();
    renamed.set_model(new_name);
    let name = renamed.model().unwrap().to_owned();
    if !new_name.contains(['\r', '\n']) && !new_name.starts_with("--") {
        assert_eq!(name, new_name);
    }

    let after = renamed.into_pieces().concat();
    let reparsed = Form::parse(form.content_type().clone(), after.clone().into()).unwrap();
    assert_eq!(reparsed.model(), Some(&*name));

    let parts = split_leniently(&before, boundary);
    match parts.iter().find(|part| part.is_model) {
        Some(old) => {
            let start = old.content.as_ptr().addr() - before.as_ptr().addr();
            let end = start + old.content.len();
            let expected = [&before[..start], name.as_bytes(), &before[end..]].concat();
            assert_eq!(after, expected);
        }
        None => {
            assert!(after.ends_with(&before));
            assert_eq!(split_leniently(&after, boundary).len(), parts.len() + 1);
        }
    }
}

/// A field, as an engine's parser might see it.
struct LenientPart<'a> {
    is_model: bool,
    content: &'a [u8],
}

/// Reads a form as the most lenient parser would: any line that starts with the delimiter starts a
/// part, a lone CR or LF ends a line, and any `name` parameter of any `Content-Disposition` counts.
fn split_leniently<'a>(body: &'a [u8], boundary: &[u8]) -> Vec<LenientPart<'a>> {
    let delimiter = [b"--", boundary].concat();
    let is_line_start = |offset: usize| offset == 0 || b"\r\n".contains(&body[offset - 1]);
    let starts: Vec<_> = (0..body.len())
        .filter(|&offset| is_line_start(offset) && body[offset..].starts_with(&delimiter))
        .collect();
    let read = |pair: &[usize]| {
        let part = &body[pair[0] + delimiter.len()..pair[1]];
        let head_end = memchr::memmem::find(part, b"\r\n\r\n").expect("a part has no head");
        let content = part[head_end + 4..].strip_suffix(b"\r\n");
        LenientPart {
            is_model: names_model(&part[..head_end]),
            content: content.expect("a delimiter does not follow CRLF"),
        }
    };
    starts.windows(2).map(read).collect()
}

fn names_model(head: &[u8]) -> bool {
    let head = String::from_utf8_lossy(head);
    let headers = head.split(['\r', '\n']);
    headers
        .filter_map(|line| line.split_once(':'))
        .filter(|(header, _)| header.eq_ignore_ascii_case("content-disposition"))
        .flat_map(|(_, value)| value.split(';'))
        .filter_map(|parameter| parameter.split_once('='))
        .any(|(key, value)| {
            key.trim_ascii().eq_ignore_ascii_case("name")
                && value.trim_ascii().trim_matches('"') == "model"
        })
}
