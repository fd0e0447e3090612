//! A `multipart/form-data` body (RFC 7578) whose `model` field can be read and replaced, while its
//! files stay byte for byte as the client sent them, and are never copied.
//!
//! The engine parses the form again, and must find the `model` that usher has checked. Parsers
//! disagree about sloppy forms: given two such fields, Ollama takes the first and Python's servers
//! take the last. So a form is refused unless it can be read in only one way.

use std::ops::Range;

use bytes::Bytes;
use http::HeaderValue;
use memchr::memmem;

use crate::protocol::{
    error::{ApiError, Cause},
    models::MAX_MODEL_NAME,
};

const MEDIA_TYPE: &str = "multipart/form-data";
/// The most parts in a form. An edit of 16 images with every option has about 30.
const MAX_PARTS: usize = 128;
const MAX_HEADERS_PER_PART: usize = 8;
/// The lengths that RFC 2046 allows a boundary, in bytes.
const BOUNDARY_LENGTHS: Range<usize> = 1..71;
const LINE_END: &[u8] = b"\r\n";

/// A form that has been checked and split into its parts.
#[derive(Debug, Clone)]
pub struct Form {
    content_type: HeaderValue,
    /// The line that starts each part: two hyphens and the boundary.
    delimiter: String,
    /// The body, from its first delimiter to the end of its closing delimiter's line.
    bytes: Bytes,
    parts: Vec<Part>,
    /// The value that the `model` field is sent with, if the form has that field or is to get it.
    model: Option<String>,
}

#[derive(Debug, Clone)]
struct Part {
    name: Bytes,
    /// Where the part's content lies in the body.
    content: Range<usize>,
}

impl Form {
    /// Tells whether a `Content-Type` is that of a multipart form.
    pub fn is_named_by(content_type: &HeaderValue) -> bool {
        let start = content_type.as_bytes().get(..MEDIA_TYPE.len());
        start.is_some_and(|start| start.eq_ignore_ascii_case(MEDIA_TYPE.as_bytes()))
    }

    pub fn parse(content_type: HeaderValue, bytes: Bytes) -> Result<Self, ApiError> {
        Self::try_parse(content_type, bytes).map_err(|why| {
            Cause::InvalidRequest.because(format!("the multipart form cannot be read: {why}"))
        })
    }

    fn try_parse(content_type: HeaderValue, mut bytes: Bytes) -> Result<Self, &'static str> {
        let boundary = only_parameter(content_type.as_bytes(), "boundary")
            .and_then(|boundary| str::from_utf8(boundary).ok())
            .filter(|boundary| BOUNDARY_LENGTHS.contains(&boundary.len()))
            .ok_or(
                "its Content-Type needs one `boundary`; let your HTTP library set that header",
            )?;
        let delimiter = format!("--{boundary}");
        // A preamble means nothing, but not every parser would skip the same bytes.
        if !bytes.starts_with(delimiter.as_bytes()) {
            let line_end = memmem::find(&bytes, format!("\r\n{delimiter}").as_bytes())
                .ok_or("it does not have the boundary that its Content-Type names")?;
            bytes = bytes.slice(line_end + LINE_END.len()..);
        }
        let (parts, end) = split(&bytes, delimiter.as_bytes())?;
        // Some parsers would look for further parts in what follows the closing delimiter.
        bytes.truncate(end);

        let mut models = parts.iter().filter(|part| part.name == "model");
        let model = match (models.next(), models.next()) {
            (Some(_), Some(_)) => return Err("it has several `model` fields; send one"),
            (Some(part), None) => Some(
                str::from_utf8(&bytes[part.content.clone()])
                    .ok()
                    .filter(|name| name.len() <= MAX_MODEL_NAME)
                    .ok_or("its `model` field has to be a model's name")?
                    .to_owned(),
            ),
            (None, _) => None,
        };
        Ok(Self {
            content_type,
            delimiter,
            bytes,
            parts,
            model,
        })
    }

    pub fn content_type(&self) -> &HeaderValue {
        &self.content_type
    }

    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// Sets the `model` field, in such a way that no name can end its part: line breaks are left out,
    /// and a name that starts with the delimiter, which the client chooses, gets a space before it.
    pub fn set_model(&mut self, name: &str) {
        let mut name = name.replace(['\r', '\n'], "");
        if name.starts_with(&self.delimiter) {
            name.insert(0, ' ');
        }
        self.model = Some(name);
    }

    /// Lists the names of the fields, apart from any that are not text.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.parts
            .iter()
            .filter_map(|part| str::from_utf8(&part.name).ok())
    }

    /// Lists the contents of the fields that have this name, as the client sent them.
    pub fn values(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        let parts = self.parts.iter().filter(move |part| part.name == name);
        parts.map(|part| &self.bytes[part.content.clone()])
    }

    /// Returns the body as pieces to send one after another.
    pub fn into_pieces(self) -> Vec<Bytes> {
        let Some(model) = self.model else {
            return vec![self.bytes];
        };
        match self.parts.iter().find(|part| part.name == "model") {
            Some(part) => vec![
                self.bytes.slice(..part.content.start),
                model.into(),
                self.bytes.slice(part.content.end..),
            ],
            None => {
                let header = "Content-Disposition: form-data; name=\"model\"";
                let part = format!("{}\r\n{header}\r\n\r\n{model}\r\n", self.delimiter);
                vec![part.into(), self.bytes]
            }
        }
    }
}

/// Finds the parts of a body that starts with its `delimiter`, and the end of its closing delimiter's line.
fn split(body: &Bytes, delimiter: &[u8]) -> Result<(Vec<Part>, usize), &'static str> {
    const LOOSE_BOUNDARY: &str =
        "each boundary needs a line of its own that ends with CRLF; let your HTTP library write it";
    let finder = memmem::Finder::new(delimiter);
    let mut parts = Vec::new();
    let mut position = delimiter.len();
    loop {
        let rest = &body[position..];
        if let Some(after) = rest.strip_prefix(b"--") {
            let line_end = if after.starts_with(LINE_END) { 2 } else { 0 };
            return Ok((parts, position + 2 + line_end));
        }
        if parts.len() == MAX_PARTS {
            return Err("it has more than the limit of 128 fields");
        }
        let rest = rest.strip_prefix(LINE_END).ok_or(LOOSE_BOUNDARY)?;
        // A lenient parser would also start a part after a lone CR or LF, so those are found too.
        let next = finder
            .find_iter(rest)
            .find(|&offset| offset == 0 || matches!(rest[offset - 1], b'\r' | b'\n'))
            .ok_or("it ends before its closing boundary")?;
        let part = rest[..next].strip_suffix(LINE_END).ok_or(LOOSE_BOUNDARY)?;
        let (name, head_length) = read_head(part)?;
        let start = position + LINE_END.len();
        parts.push(Part {
            name: body.slice_ref(name),
            content: start + head_length..start + part.len(),
        });
        position = start + next + delimiter.len();
    }
}

/// Returns the name of a part, and the length of its headers.
fn read_head(part: &[u8]) -> Result<(&[u8], usize), &'static str> {
    const NO_NAME: &str = "each part needs one Content-Disposition header with one plain `name`";
    let mut storage = [httparse::EMPTY_HEADER; MAX_HEADERS_PER_PART];
    let Ok(httparse::Status::Complete((length, headers))) =
        httparse::parse_headers(part, &mut storage)
    else {
        return Err("the headers of a part are malformed");
    };
    let head = &part[..length];
    if memchr::memchr_iter(b'\n', head).any(|offset| !head[..=offset].ends_with(LINE_END)) {
        return Err("the headers of a part have to end with CRLF");
    }
    let named = |name| {
        let headers = headers.iter();
        headers.filter(move |header| header.name.eq_ignore_ascii_case(name))
    };
    let mut dispositions = named("content-disposition");
    let (Some(disposition), None) = (dispositions.next(), dispositions.next()) else {
        return Err(NO_NAME);
    };
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.[]".contains(byte);
    let name = only_parameter(disposition.value, "name")
        .filter(|name| !name.is_empty() && name.iter().all(is_plain))
        .ok_or(NO_NAME)?;
    // Only some parsers would decode the value, and the others would read another name.
    let is_encoded = named("content-transfer-encoding")
        .map(|header| header.value.to_ascii_lowercase())
        .any(|value| !matches!(&value[..], b"binary" | b"8bit" | b"7bit"));
    if name == b"model" && is_encoded {
        return Err("its `model` field must not have a Content-Transfer-Encoding");
    }
    Ok((name, length))
}

/// Returns the value of a header's parameter, without its quotes. Returns `None` unless the header
/// has exactly one that could be meant, which includes RFC 2231's `name*`.
///
/// A semicolon separates parameters even inside quotes. That only makes more headers ambiguous.
fn only_parameter<'a>(header: &'a [u8], wanted: &str) -> Option<&'a [u8]> {
    let mut candidates = header.split(|&byte| byte == b';').filter_map(|parameter| {
        let parameter = parameter.trim_ascii();
        let (name, rest) = parameter.split_at_checked(wanted.len())?;
        let is_whole_name = matches!(rest.trim_ascii_start().first(), Some(b'=' | b'*'));
        (name.eq_ignore_ascii_case(wanted.as_bytes()) && is_whole_name).then_some(rest)
    });
    let (Some(only), None) = (candidates.next(), candidates.next()) else {
        return None;
    };
    let value = only.strip_prefix(b"=")?;
    let unquoted = match value.strip_prefix(b"\"") {
        Some(rest) => rest.strip_suffix(b"\"")?,
        None => value,
    };
    (!unquoted.iter().any(|byte| b"\"\\".contains(byte))).then_some(unquoted)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    const TYPE: &str = "multipart/form-data; boundary=cut";

    fn part(disposition: &str, content: &[u8]) -> Vec<u8> {
        let head = format!("--cut\r\nContent-Disposition: form-data; {disposition}\r\n\r\n");
        [head.as_bytes(), content, LINE_END].concat()
    }

    fn body(parts: &[Vec<u8>]) -> Vec<u8> {
        [&parts.concat()[..], b"--cut--\r\n"].concat()
    }

    fn parse(body: Vec<u8>) -> Result<Form, ApiError> {
        Form::parse(HeaderValue::from_static(TYPE), body.into())
    }

    #[test]
    fn only_the_model_changes() {
        let file = part(
            r#"name="file"; filename="a; b.wav""#,
            b"RIFF\r\n--cu\0x--cut",
        );
        let with = |model: &[u8]| body(&[file.clone(), part("name=model", model)]);
        let mut form = parse(with(b"speech")).unwrap();
        assert_eq!(form.model(), Some("speech"));
        assert_eq!(form.clone().into_pieces().concat(), with(b"speech"));
        form.set_model("openai/whisper-tiny");
        assert_eq!(form.into_pieces().concat(), with(b"openai/whisper-tiny"));
    }

    #[test]
    fn no_name_ends_its_part() {
        for (name, sent_name) in [("--cut--", " --cut--"), ("a\r\n--cut", "a--cut")] {
            let parts = [part("name=model", b"old"), part("name=file", b"sound")];
            let mut form = parse(body(&parts)).unwrap();
            form.set_model(name);
            let sent = parse(form.into_pieces().concat()).unwrap();
            assert_eq!(sent.model(), Some(sent_name));
            assert_eq!(sent.values("file").count(), 1);
        }
    }

    #[test]
    fn a_form_that_could_be_read_in_two_ways_is_refused() {
        let model = part(r#"name="model""#, b"a");
        let hidden = b"x\n--cut\nContent-Disposition: form-data; name=model\n\nb";
        for other in [
            part(r#"name="model""#, b"b"),
            part("name=file", hidden),
            part(r#"name="file"; name="model""#, b"b"),
            part("name=file; name*=UTF-8''model", b"b"),
            part(r#"name="mo\del""#, b"b"),
            part(r#"name="mod%65l""#, b"b"),
            part(
                "name=file\r\nContent-Disposition: form-data; name=model",
                b"b",
            ),
            part("name=file;\r\n name=model", b"b"),
            part("filename=a", b"b"),
        ] {
            let error = parse(body(&[model.clone(), other.clone()])).unwrap_err();
            assert_eq!(error.cause, Cause::InvalidRequest, "{other:?}");
        }
        assert!(parse(model.clone()).is_err());
        let two_boundaries =
            HeaderValue::from_static("multipart/form-data; boundary=cut; boundary=b");
        assert!(Form::parse(two_boundaries, body(&[model]).into()).is_err());
    }

    #[test]
    fn what_comes_before_the_start_is_dropped() {
        let plain = body(&[part("name=model", b"a")]);
        for preamble in ["\r\n", "This is a form.\r\n"] {
            let form = parse([preamble.as_bytes(), &plain].concat()).unwrap();
            assert_eq!(form.into_pieces().concat(), plain);
        }
    }

    #[test]
    fn what_follows_the_end_is_dropped() {
        let first = body(&[part("name=model", b"a")]);
        let form = parse([first.clone(), body(&[part("name=model", b"b")])].concat()).unwrap();
        assert_eq!(form.into_pieces().concat(), first);
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_file_survives_a_new_model(file: Vec<u8>, model in "[a-z/:]{1,30}", has_model: bool) {
            let mut parts = vec![part("name=file", &file)];
            parts.extend(has_model.then(|| part("name=model", b"old")));
            let mut form = parse(body(&parts)).unwrap();
            form.set_model(&model);
            let sent = parse(form.into_pieces().concat()).unwrap();
            prop_assert_eq!(sent.model(), Some(&*model));
            prop_assert_eq!(sent.values("file").collect::<Vec<_>>(), [&file[..]]);
        }
    }
}
