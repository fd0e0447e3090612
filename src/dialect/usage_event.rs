//! The usage event: the last event of an OpenAI-style stream, which has the token counts and no
//! choices. An engine sends it only if the request asks for it.
//!
//! usher wants the counts for every request, so it asks on the client's behalf. A client that did
//! not ask may read `choices[0]` of every event, so [`UsageEventFilter`] keeps the event from it.

use std::sync::LazyLock;

use bytes::{Bytes, BytesMut};
use memchr::memmem::Finder;
use serde_json::Value;

use super::{
    framing::end_of_event,
    openai::{CHAT_PATH, COMPLETIONS_PATH},
};
use crate::json::{JsonError, Object};

/// Every usage event has this name in it, and hardly any other event does.
static COUNT_FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new(br#""prompt_tokens""#));
/// No usage event is this long, so a longer event is passed on without waiting for its end.
const MAX_HELD_BYTES: usize = 16 << 10;

/// Sets `stream_options.include_usage` in a streamed chat or completion, and leaves any other
/// request as it is. Returns whether that changed the request.
pub fn ask_for_usage(route: &str, body: &mut Object) -> Result<bool, JsonError> {
    if ![CHAT_PATH, COMPLETIONS_PATH].contains(&route) || body.peek("stream") != Some(true) {
        return Ok(false);
    }
    let Some(mut options) = body.child("stream_options")? else {
        body.set_raw("stream_options", r#"{"include_usage":true}"#.into());
        return Ok(true);
    };
    if options.peek("include_usage") == Some(true) {
        return Ok(false);
    }
    options.set("include_usage", true);
    body.set_raw("stream_options", options.into_bytes());
    Ok(true)
}

/// Removes the usage event from a stream of server-sent events, and keeps every other byte.
#[derive(Default)]
pub struct UsageEventFilter {
    /// The start of an event whose end has not come.
    held: BytesMut,
    /// Whether the start of the present event has been passed on, because it is too long to hold.
    is_inside_long_event: bool,
}

impl UsageEventFilter {
    /// Takes the stream's next bytes, and returns those that may be passed on so far.
    pub fn push(&mut self, chunk: Bytes) -> Bytes {
        // Nearly every read is a few whole events with text, which pass without a copy.
        if self.held.is_empty() && chunk.ends_with(b"\n\n") && COUNT_FINDER.find(&chunk).is_none() {
            self.is_inside_long_event = false;
            return chunk;
        }
        self.held.extend_from_slice(&chunk);
        let mut passed = BytesMut::new();
        while let Some(end) = end_of_event(&self.held) {
            let event = self.held.split_to(end);
            if self.is_inside_long_event || !is_usage_event(&event) {
                passed.extend_from_slice(&event);
            }
            self.is_inside_long_event = false;
        }
        if self.held.len() > MAX_HELD_BYTES {
            // The last two bytes are kept, since they may be the start of the event's blank line.
            passed.extend_from_slice(&self.held.split_to(self.held.len() - 2));
            self.is_inside_long_event = true;
        }
        passed.freeze()
    }

    /// Returns the bytes that are still held, at the end of the stream.
    pub fn finish(&mut self) -> Bytes {
        self.held.split().freeze()
    }
}

fn is_usage_event(event: &[u8]) -> bool {
    if COUNT_FINDER.find(event).is_none() {
        return false;
    }
    let data = event
        .split(|&byte| byte == b'\n')
        .find_map(|line| line.strip_prefix(b"data:"));
    let Some(Ok(data)) = data.map(serde_json::from_slice::<Value>) else {
        return false;
    };
    data["usage"].is_object() && data["choices"][0].is_null() && data["error"].is_null()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    const USAGE: &str = r#"data: {"choices":[],"usage":{"prompt_tokens":3}}"#;

    #[test]
    fn only_a_stream_that_has_not_asked_is_changed() {
        for (route, body, expected) in [
            (CHAT_PATH, r#"{"stream":false}"#, None),
            ("/v1/responses", r#"{"stream":true}"#, None),
            (
                CHAT_PATH,
                r#"{"stream":true,"stream_options":{"include_usage":true}}"#,
                None,
            ),
            (
                COMPLETIONS_PATH,
                r#"{"stream":true}"#,
                Some(r#"{"stream":true,"stream_options":{"include_usage":true}}"#),
            ),
            (
                CHAT_PATH,
                r#"{"stream":true,"stream_options":{"include_usage":false,"x":1}}"#,
                Some(r#"{"stream":true,"stream_options":{"include_usage":true,"x":1}}"#),
            ),
        ] {
            let mut object = Object::parse(body.into()).unwrap();
            assert_eq!(ask_for_usage(route, &mut object), Ok(expected.is_some()));
            assert_eq!(object.into_bytes(), expected.unwrap_or(body));
        }
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn only_the_usage_event_is_removed_however_the_reads_fall(
            events in prop::collection::vec(
                prop::sample::select(vec![
                    USAGE.to_owned(),
                    ": ping".to_owned(),
                    "data: [DONE]".to_owned(),
                    r#"data: {"choices":[{"text":"a"}],"usage":{"prompt_tokens":0}}"#.to_owned(),
                    r#"data: {"error":"no","usage":{"prompt_tokens":3}}"#.to_owned(),
                    format!("data: \"{}\"", "x".repeat(MAX_HELD_BYTES)),
                ]),
                0..6,
            ),
            terminator in "\n\n|\r\n\r\n",
            read_size in 20..400usize,
        ) {
            let join = |events: Vec<&String>| -> String {
                events.iter().map(|event| format!("{event}{terminator}")).collect()
            };
            let stream = join(events.iter().collect());
            let mut filter = UsageEventFilter::default();
            let mut passed = Vec::new();
            for read in stream.as_bytes().chunks(read_size) {
                passed.extend(filter.push(Bytes::copy_from_slice(read)));
            }
            passed.extend(filter.finish());
            let expected = join(events.iter().filter(|event| *event != USAGE).collect());
            prop_assert_eq!(String::from_utf8(passed).unwrap(), expected);
        }
    }
}
