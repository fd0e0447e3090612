//! Finds the images, audio and other media in a request's raw JSON.
//!
//! An image is about a thousand tokens however large its file is, so its base64 must not count as
//! text. But a client could then hide prose from the estimate by dressing it up as media. So a
//! string is media only if both of these hold:
//!
//! - It stands where an API takes media, such as `messages[].content[].image_url.url`. An engine
//!   decodes such a string as a file or refuses it, and never reads it as text.
//! - It is base64 throughout, after any header of a data URL. A video may be a list of frames with
//!   commas between them, each of which is one piece of media.
//!
//! An image inside TGI's `inputs` is the exception to the first rule, since a model without vision
//! reads it as text. It also has to begin as an image file does, and is sent to no engine but TGI.
//!
//! For example, `"data:image/png;base64,iVBOR…"` is media as an `image_url`. As a message's
//! `content`, or as the `data` of a tool call's arguments, the same string is text.
//!
//! The walk decodes nothing, and takes time in proportion to the length of the JSON. That must be
//! valid, as the values of an `Object` are, which also bounds the depth of the recursion.

use std::ops::Range;

use memchr::{memchr, memchr_iter, memchr2, memchr3, memmem};

/// The most bytes of text that one piece of media counts as.
pub const MEDIA_BYTES: usize = 4096;
/// The longest header of a data URL, such as `data:image/png;base64,`.
const MAX_HEADER_BYTES: usize = 128;
const HEADER_END: &[u8] = b";base64,";
/// What comes before the URL of an image in TGI's prompts.
const MARKDOWN_IMAGE: &[u8] = b"![](";
/// How PNG, JPEG (with and without JSON's escape), GIF and WebP files begin in base64.
const IMAGE_SIGNATURES: [&[u8]; 5] = [b"iVBORw0KGgo", b"/9j/", br"\/9j\/", b"R0lGOD", b"UklGR"];
/// The escapes that JSON writers use in base64: for `/`, `+`, `=` and line breaks.
const BASE64_ESCAPES: [&[u8]; 6] = [b"/", b"n", b"r", b"u002b", b"u002f", b"u003d"];

/// The media in one field of a request.
#[derive(Debug, Default)]
pub struct Media {
    /// The range of each piece of base64 that is longer than [`MEDIA_BYTES`], in order.
    pub long_pieces: Vec<Range<usize>>,
    /// How many pieces of media the field may have, of any size, inline or as a URL.
    pub count: u64,
}

/// What an API expects at some place in a request. A list's items have the list's own place.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Place {
    /// A message of a conversation, or an item of the Responses API.
    Message,
    /// A part of a message's content.
    Part,
    /// A piece of media, or an object that wraps one.
    Media,
    /// TGI's prompt, which has its images inline, as in Markdown.
    Markdown,
    Text,
}

impl Place {
    fn of_top_level_field(name: &str) -> Self {
        match name {
            "messages" | "input" | "prompt" => Self::Message,
            "images" | "image_data" | "audio_data" | "video_data" | "prompt_embeds" => Self::Media,
            "inputs" => Self::Markdown,
            _ => Self::Text,
        }
    }

    fn of_field(self, name: &[u8]) -> Self {
        match (self, name) {
            (Self::Message | Self::Part, b"content" | b"output") => Self::Part,
            (Self::Message, b"images" | b"image" | b"multimodal_data")
            | (Self::Part, b"image_url" | b"video_url" | b"audio_url" | b"input_audio")
            | (Self::Part, b"image" | b"image_embeds" | b"file" | b"file_data" | b"source")
            | (Self::Media, b"url" | b"data" | b"file_data" | b"image_embeds") => Self::Media,
            _ => Self::Text,
        }
    }
}

/// Finds the media in the value of the top-level field `name`.
pub fn find(name: &str, json: &[u8]) -> Media {
    let mut walk = Walk {
        json,
        position: 0,
        found: Media::default(),
    };
    let place = Place::of_top_level_field(name);
    if place != Place::Text {
        walk.value(place);
    }
    walk.found
}

/// Returns the same long pieces as [`find`], but passes over ordinary prose almost at once.
pub fn long_pieces(name: &str, json: &[u8]) -> Vec<Range<usize>> {
    // A piece that long covers a whole block of half its length. Prose has a space in the first few
    // bytes of every block.
    let may_have_one = json
        .chunks_exact(MEDIA_BYTES / 2)
        .any(|block| memchr3(b'"', b';', b' ', block).is_none());
    if may_have_one {
        find(name, json).long_pieces
    } else {
        Vec::new()
    }
}

struct Walk<'a> {
    json: &'a [u8],
    position: usize,
    found: Media,
}

impl Walk<'_> {
    /// Moves past white space and separators, and returns the byte that follows.
    fn peek(&mut self) -> Option<u8> {
        loop {
            let byte = *self.json.get(self.position)?;
            if !byte.is_ascii_whitespace() && byte != b',' && byte != b':' {
                return Some(byte);
            }
            self.position += 1;
        }
    }

    /// Moves past the next value, and returns the range of its text if it is a string.
    fn value(&mut self, place: Place) -> Option<Range<usize>> {
        let first = self.peek()?;
        self.position += 1;
        match first {
            b'"' => {
                let text = self.rest_of_string();
                self.look_into(text.clone(), place);
                return Some(text);
            }
            b'{' => self.rest_of_object(place),
            b'[' => {
                while self.peek().is_some_and(|byte| byte != b']') {
                    self.value(place);
                }
                self.position += 1;
            }
            _ => {
                let is_inside = |byte: &u8| !b",]}".contains(byte);
                while self.json.get(self.position).is_some_and(is_inside) {
                    self.position += 1;
                }
            }
        }
        None
    }

    fn rest_of_string(&mut self) -> Range<usize> {
        let start = self.position;
        while let Some(rest) = self.json.get(self.position..)
            && let Some(offset) = memchr2(b'"', b'\\', rest)
        {
            self.position += offset + 1;
            if rest[offset] == b'"' {
                return start..self.position - 1;
            }
            self.position += 1;
        }
        self.position = self.json.len();
        0..0
    }

    fn rest_of_object(&mut self, place: Place) {
        let json = self.json;
        let earlier_pieces = self.found.long_pieces.len();
        let mut may_be_text = false;
        while self.peek() == Some(b'"') {
            self.position += 1;
            let name = &json[self.rest_of_string()];
            let value = self.value(place.of_field(name));
            // A name with an escape may stand for any other, so the worst is assumed both ways.
            if place != Place::Text && name.contains(&b'\\') {
                may_be_text = true;
                self.found.count += 1;
            }
            // Anthropic's `source` has plain text as its `data` if its type says so.
            if let (b"type", Some(value)) = (name, value) {
                let kind = &json[value];
                may_be_text |= kind.ends_with(b"text") || kind.contains(&b'\\');
            }
        }
        self.position += 1;
        if may_be_text {
            self.found.long_pieces.truncate(earlier_pieces);
        }
    }

    /// Records any media in the string at `text`.
    fn look_into(&mut self, text: Range<usize>, place: Place) {
        let json = self.json;
        if place == Place::Media {
            self.record(text);
        } else if place == Place::Markdown {
            let mut start = text.start;
            while let Some(offset) = memmem::find(&json[start..text.end], MARKDOWN_IMAGE) {
                start += offset + MARKDOWN_IMAGE.len();
                let Some(length) = memchr(b')', &json[start..text.end]) else {
                    return;
                };
                let url = start..start + length;
                start = url.end;
                if is_image_data_url(&json[url.clone()]) {
                    self.record(url);
                } else {
                    self.found.count += 1;
                }
            }
        }
    }

    fn record(&mut self, piece: Range<usize>) {
        self.found.count += 1;
        let text = &self.json[piece.clone()];
        let header = header_length(text);
        let is_video = text.starts_with(b"data:video");
        let mut start = piece.start + header;
        for frame in text[header..].split(|&byte| is_video && byte == b',') {
            if frame.len() > MEDIA_BYTES && is_base64(frame) {
                self.found.long_pieces.push(start..start + frame.len());
            }
            start += frame.len() + 1;
        }
    }
}

/// Returns the length of a data URL's header, or 0 if the text has none.
fn header_length(text: &[u8]) -> usize {
    let end = memmem::find(&text[..text.len().min(MAX_HEADER_BYTES)], HEADER_END);
    end.map_or(0, |offset| offset + HEADER_END.len())
}

fn is_image_data_url(url: &[u8]) -> bool {
    let base64 = &url[header_length(url)..];
    url.starts_with(b"data:image")
        && IMAGE_SIGNATURES
            .iter()
            .any(|start| base64.starts_with(start))
}

fn is_base64(json: &[u8]) -> bool {
    // With no early exit, the compiler can test many bytes at once.
    let has_only_its_letters = json.iter().fold(true, |so_far, &byte| {
        let is_sign = matches!(byte, b'+' | b'/' | b'=' | b'-' | b'_' | b'\\');
        so_far & (byte.is_ascii_alphanumeric() | is_sign)
    });
    has_only_its_letters
        && memchr_iter(b'\\', json).all(|offset| {
            BASE64_ESCAPES.iter().any(|escape| {
                let next = json.get(offset + 1..offset + 1 + escape.len());
                next.is_some_and(|next| next.eq_ignore_ascii_case(escape))
            })
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts the long pieces in a field, where `$` stands for 8,000 times the `filler`.
    fn pieces(name: &str, json: &str, filler: &str) -> usize {
        long_pieces(name, json.replace('$', &filler.repeat(8000)).as_bytes()).len()
    }

    fn with_part(part: &str) -> String {
        format!(r#"[{{"role": "user", "n": 1, "content": [{{"text": "a \" ["}}, {part}]}}]"#)
    }

    #[test]
    fn media_is_found_where_each_api_has_it() {
        for part in [
            r#"{"type": "image_url", "image_url": {"url": "data:image/png;base64,$"}}"#,
            r#"{"type": "input_image", "image_url": "data:image\/png;base64,$"}"#,
            r#"{"type": "image_embeds", "image_embeds": {"image_embeds": "$"}}"#,
            r#"{"input_audio": {"data": "$", "format": "wav"}}"#,
            r#"{"file": {"file_data": "data:application/pdf;base64,$"}}"#,
            r#"{"type": "tool_result", "content": [{"source": {"type": "base64", "data": "$"}}]}"#,
        ] {
            for filler in ["QUJD", r"A\/\u002B\n"] {
                assert_eq!(pieces("messages", &with_part(part), filler), 1, "{part}");
            }
        }
        for (name, json) in [
            ("messages", r#"[{"images": ["$", "$"]}]"#),
            ("image_data", r#"["$", "$"]"#),
            ("prompt", r#"{"multimodal_data": ["$", "$"]}"#),
            (
                "inputs",
                r#""![](data:image/gif;base64,R0lGOD$) and ![](data:image/jpeg;base64,/9j/$)""#,
            ),
            ("video_data", r#""data:video/jpeg;base64,$,QUJD,$""#),
        ] {
            assert_eq!(pieces(name, json, "QUJD"), 2, "{json}");
        }
    }

    #[test]
    fn what_an_engine_reads_as_text_is_never_media() {
        for part in [
            r#"{"type": "text", "text": "data:image/png;base64,$"}"#,
            r#"{"type": "text", "text": "\"data\":\"$"}"#,
            r#"{"type": "tool_use", "input": {"image_url": {"data": "$"}}}"#,
            r#"{"type": "document", "source": {"data": "$", "type": "text"}}"#,
            r#"{"source": {"type": "base64", "data": "$", "typ\u0065": "text"}}"#,
        ] {
            assert_eq!(pieces("messages", &with_part(part), "QUJD"), 0, "{part}");
        }
        let image = with_part(r#"{"image_url": "data:image/png;base64,$"}"#);
        assert_eq!(pieces("messages", &image, r"word\u0020"), 0);
        for header in ["data:a;base64,", "data:image/png;base64,"] {
            let prompt = format!(r#""![]({header}$)""#);
            assert_eq!(pieces("inputs", &prompt, "the/fox/"), 0);
        }
        assert_eq!(pieces("tools", &image, "QUJD"), 0);
        assert_eq!(pieces("prompt", r#"";base64,$""#, "QUJD"), 0);
    }

    #[test]
    fn a_url_is_media_too() {
        let has_media = |part| find("messages", with_part(part).as_bytes()).count == 1;
        assert!(has_media(r#"{"image_url": {"url": "http://a"}}"#));
        assert!(!has_media(r#"{"text": "image_url"}"#));
    }
}
