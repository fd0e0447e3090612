//! The model routes that generate no text to count: reranking, scoring, classifying, audio and
//! images. A request to one of them is measured in that route's own [`Unit`], which takes the place
//! of output tokens in routing, in the detection of hangs and in usage.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{
    Dialect,
    error::ReplyError,
    frame::{DONE, Frame},
    opaque::usage_in,
};
use crate::{
    json::Object,
    protocol::backend::Backend,
    request::{body::RequestBody, form::Form},
};

/// What a request's size is counted in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    /// A text that is ranked, scored or classified.
    Document,
    /// A second of the audio that is transcribed or translated.
    AudioSecond,
    /// A character of the text that is spoken.
    Character,
    /// An image that is made.
    Image,
}

/// Each route with its unit. A route comes before any other that it ends with.
pub const UNIT_ROUTES: [(&str, Unit); 12] = [
    ("/v1/rerank", Unit::Document),
    ("/v2/rerank", Unit::Document),
    ("/rerank", Unit::Document),
    ("/v1/score", Unit::Document),
    ("/score", Unit::Document),
    ("/v1/classify", Unit::Document),
    ("/classify", Unit::Document),
    ("/v1/audio/transcriptions", Unit::AudioSecond),
    ("/v1/audio/translations", Unit::AudioSecond),
    ("/v1/audio/speech", Unit::Character),
    ("/v1/images/generations", Unit::Image),
    ("/v1/images/edits", Unit::Image),
];
/// The fields in which the engines' APIs take a list of documents.
const DOCUMENT_FIELDS: [&str; 6] = ["documents", "texts", "text_2", "data_2", "items", "input"];
/// The bytes that a second of compressed audio is taken to have, which is 128 kbit/s.
const ASSUMED_AUDIO_BYTES_PER_SECOND: usize = 16_000;
/// The fewest bytes that a second of WAV audio is believed to have, which is telephone quality.
const MIN_WAV_BYTES_PER_SECOND: usize = 8000;
/// The most chunks of a WAV file that are searched for its format.
const MAX_WAV_CHUNKS: usize = 16;
/// The most images that one request counts as. OpenAI's API makes 10 at most.
const MAX_IMAGES: u32 = 128;

impl Unit {
    /// Returns the unit of a route, or `None` if it is not one of [`UNIT_ROUTES`].
    pub fn of_route(route: &str) -> Option<Self> {
        let found = UNIT_ROUTES.iter().find(|(path, _)| *path == route);
        found.map(|&(_, unit)| unit)
    }

    /// Returns the dialect of the replies to this unit's routes.
    pub fn dialect(self) -> &'static dyn Dialect {
        match self {
            Self::Document => &UnitReply(Self::Document),
            Self::AudioSecond => &UnitReply(Self::AudioSecond),
            Self::Character => &UnitReply(Self::Character),
            Self::Image => &UnitReply(Self::Image),
        }
    }

    /// Tells whether engines count such a request's input in tokens, which are then billed.
    pub fn has_prompt_tokens(self) -> bool {
        self == Self::Document
    }

    /// Counts or estimates the units of a request. Every request has at least one.
    pub fn count_in(self, body: &RequestBody) -> u32 {
        let count = match (self, body) {
            (Self::Document, RequestBody::Json(object)) => count_documents(object),
            (Self::Character, RequestBody::Json(object)) => {
                let text = object.peek::<String>("input").unwrap_or_default();
                text.chars().count()
            }
            (Self::AudioSecond, RequestBody::Form(form)) => {
                form.values("file").map(estimate_seconds).sum()
            }
            (Self::Image, RequestBody::Json(object)) => count_images(number_in_json(object, "n")),
            (Self::Image, RequestBody::Form(form)) => count_images(number_in_form(form, "n")),
            _ => 1,
        };
        u32::try_from(count).unwrap_or(u32::MAX).max(1)
    }
}

/// Tells whether a route's body may be a multipart form.
pub fn takes_forms(route: &str) -> bool {
    Unit::of_route(route).is_some_and(|unit| unit != Unit::Document)
}

/// Returns the path at which an engine serves one of [`UNIT_ROUTES`]. Clients use the routes for
/// documents with and without a version, and some engines have only one of the spellings.
pub(super) fn engine_path(backend: Backend, route: &'static str) -> &'static str {
    match (backend, route) {
        (Backend::Vllm, "/v1/classify") => "/classify",
        (Backend::Sglang | Backend::LlamaCpp, "/rerank" | "/v2/rerank") => "/v1/rerank",
        (Backend::Sglang, "/score") => "/v1/score",
        (Backend::Sglang, "/classify") => "/v1/classify",
        _ => route,
    }
}

fn count_documents(body: &Object) -> usize {
    // A list of numbers is one document, given as its tokens.
    let lists = DOCUMENT_FIELDS
        .iter()
        .filter(|name| body.peek::<Vec<u32>>(name).is_none());
    let lists = lists.filter_map(|name| body.peek::<Vec<IgnoredAny>>(name));
    lists.map(|list| list.len()).max().unwrap_or(1)
}

fn count_images(asked: Option<f64>) -> usize {
    (asked.unwrap_or(1.0) as u32).min(MAX_IMAGES) as usize
}

/// Reads a number that may be written as text, which Python's servers accept.
fn number_in_json(body: &Object, name: &str) -> Option<f64> {
    body.peek(name)
        .or_else(|| body.peek::<String>(name)?.trim().parse().ok())
}

fn number_in_form(form: &Form, name: &str) -> Option<f64> {
    let parse = |value| str::from_utf8(value).ok()?.trim().parse().ok();
    form.values(name).filter_map(parse).reduce(f64::max)
}

/// Estimates the length of an audio file from its size.
fn estimate_seconds(file: &[u8]) -> usize {
    let bytes_per_second = wav_bytes_per_second(file).unwrap_or(ASSUMED_AUDIO_BYTES_PER_SECOND);
    file.len().div_ceil(bytes_per_second)
}

/// Reads the rate from the header of a WAV file.
fn wav_bytes_per_second(file: &[u8]) -> Option<usize> {
    if !file.starts_with(b"RIFF") || file.get(8..12)? != b"WAVE" {
        return None;
    }
    let number_at = |chunk: &[u8], offset: usize| {
        Some(u32::from_le_bytes(*chunk.get(offset..)?.first_chunk()?))
    };
    // Recorders put other chunks before the format's. Each has a name, a length and even content.
    let chunks = std::iter::successors(file.get(12..), |chunk| {
        let length = number_at(chunk, 4)? as usize;
        chunk.get(8..)?.get(length.checked_next_multiple_of(2)?..)
    });
    let format = chunks
        .take(MAX_WAV_CHUNKS)
        .find(|chunk| chunk.starts_with(b"fmt "))?;
    let rate = number_at(format, 16)?;
    Some((rate as usize).max(MIN_WAV_BYTES_PER_SECOND))
}

/// The dialect of the replies to [`UNIT_ROUTES`]. It finds their counts, and takes anything else
/// for output: one server streams a transcript as plain words, and another answers with a bare list.
struct UnitReply(Unit);

/// The small fields of a reply. Images and transcripts are skipped, and not decoded.
#[derive(Default, Deserialize)]
struct Counts {
    #[serde(default)]
    usage: Value,
    #[serde(default)]
    duration: Value,
}

impl Counts {
    fn of(reply: &[u8]) -> Self {
        serde_json::from_slice(reply).unwrap_or_default()
    }
}

impl Dialect for UnitReply {
    fn decode(&self, frame: &[u8]) -> Result<Frame, ReplyError> {
        if frame == DONE {
            return Ok(Frame::end_marker());
        }
        let reported = Counts::of(frame).usage;
        let mut usage = usage_in(&json!({"usage": reported}));
        // Rerankers may give only a total, all of which is input.
        if usage.prompt.is_none() && usage.output.is_none() {
            let total = reported["total_tokens"].as_u64();
            usage.prompt = total.and_then(|total| total.try_into().ok());
        }
        Ok(Frame {
            has_other_output: true,
            usage,
            ..Frame::default()
        })
    }

    fn has_end_marker(&self) -> bool {
        false
    }

    fn units_in(&self, body: &[u8]) -> Option<u32> {
        // On other routes a duration is that of the speech or of the work, and counts no units.
        if self.0 != Unit::AudioSecond {
            return None;
        }
        let Counts { usage, duration } = Counts::of(body);
        // vLLM writes the duration as text.
        let seconds = usage["seconds"]
            .as_f64()
            .or(duration.as_f64())
            .or_else(|| duration.as_str()?.parse().ok())?;
        Some((seconds.ceil() as u32).max(1))
    }

    fn output_limit(&self, _body: &Object) -> Option<u32> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_counted_in_its_routes_unit() {
        for (route, body, units) in [
            (
                "/v1/rerank",
                r#"{"query": "q", "documents": ["a", {"text": "b"}]}"#,
                2,
            ),
            ("/rerank", r#"{"query": "q", "texts": ["a", "b", "c"]}"#, 3),
            ("/v1/score", r#"{"text_1": "a", "text_2": "b"}"#, 1),
            ("/classify", r#"{"input": []}"#, 1),
            ("/classify", r#"{"input": [101, 7, 102]}"#, 1),
            ("/classify", r#"{"input": [[101, 7, 102], [8]]}"#, 2),
            ("/v1/images/generations", r#"{"n": "3"}"#, 3),
            ("/v1/images/generations", r#"{"n": 3.0}"#, 3),
            ("/v1/audio/speech", r#"{"input": "Grüße"}"#, 5),
            ("/v1/images/generations", r#"{"prompt": "a", "n": 4}"#, 4),
            ("/v1/images/generations", r#"{"n": 4000000000}"#, 128),
        ] {
            let body = RequestBody::Json(Object::parse(body.into()).unwrap());
            let unit = Unit::of_route(route).unwrap();
            assert_eq!(unit.count_in(&body), units, "{route}");
        }
    }

    #[test]
    fn audio_is_measured_by_its_header_or_its_size() {
        let mut wav = b"RIFF\0\0\0\0WAVEfmt \x10\0\0\0\x01\0\x01\0\x80\x3e\0\0".to_vec();
        wav.extend(32_000u32.to_le_bytes());
        wav.resize(96_000, 0);
        assert_eq!(estimate_seconds(&wav), 3);
        wav.splice(12..12, *b"JUNK\x03\0\0\0abc\0");
        assert_eq!(estimate_seconds(&wav[..96_000]), 3);
        assert_eq!(estimate_seconds(&[0xff; 96_000]), 6);
    }

    #[test]
    fn a_reply_gives_its_tokens_and_seconds() {
        let prompt_tokens = |reply: &str| {
            Unit::Document
                .dialect()
                .decode(reply.as_bytes())
                .unwrap()
                .usage
                .prompt
        };
        assert_eq!(prompt_tokens(r#"{"usage": {"prompt_tokens": 7}}"#), Some(7));
        assert_eq!(prompt_tokens(r#"{"usage": {"total_tokens": 9}}"#), Some(9));
        assert_eq!(prompt_tokens(r#"[{"score": 0.5}]"#), None);
        assert_eq!(prompt_tokens(" morning"), None);

        let seconds = |reply: &str| Unit::AudioSecond.dialect().units_in(reply.as_bytes());
        assert_eq!(
            seconds(r#"{"usage": {"type": "duration", "seconds": 12}}"#),
            Some(12)
        );
        assert_eq!(seconds(r#"{"text": "a", "duration": "3.2"}"#), Some(4));
        assert_eq!(seconds(r#"{"text": "a"}"#), None);
        assert_eq!(
            Unit::Image.dialect().units_in(br#"{"duration": 41.5}"#),
            None
        );
    }
}
