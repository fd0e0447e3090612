//! Fuzzes the HTTP/1.1 client's parser of replies, and the filter that masks a secret in them.
//!
//! - Any input gives the same result, however it is cut into reads.
//! - A chunked reply yields exactly the content that was put into its chunks.
//! - A chunked reply that is cut short never counts as complete.
//! - Every copy of a secret is masked and nothing else changes, however the body is cut into reads.

#![no_main]

use usher_fuzz::{
    InputRng,
    http1_codec::{Body, Head, Malformed, take_head},
    protocol::secret::Secret,
    text::MASK,
    transport::filter_secret,
};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut rng = InputRng::new(input);
    let reads = rng.split_into_reads(input);
    assert_eq!(parse_reply(&reads), parse_reply(&[input]));
    check_chunked_round_trip(input, &mut rng);
    check_secret_filter(input, &mut rng);
});

/// The longest secret that is tried. Short secrets are the ones that recur and overlap.
const MAX_SECRET_BYTES: usize = 24;

/// Takes a random piece of `body` for the secret, and checks that the filter masks it.
fn check_secret_filter(body: &[u8], rng: &mut InputRng) {
    let rest = &body[rng.below(body.len() + 1)..];
    let piece = &rest[..rest.len().min(1 + rng.below(MAX_SECRET_BYTES))];
    let Ok(secret) = String::from_utf8_lossy(piece).parse::<Secret>() else {
        return;
    };
    let passed = filter_secret(&secret, &rng.split_into_reads(body));
    assert_eq!(passed, filter_secret(&secret, &[body]));

    // A secret is ASCII, so replacing the bytes that are not UTF-8 neither makes nor breaks a copy.
    let secret = secret.expose();
    let passed = String::from_utf8_lossy(&passed);
    assert_eq!(passed, String::from_utf8_lossy(body).replace(secret, MASK));
    // The mask's own letters and brackets can spell a secret such as `sec` or `]x`.
    if !MASK.contains(secret) && !secret.contains(['[', ']']) {
        assert!(!passed.contains(secret));
    }
}

/// Wraps `content` in a chunked reply, and checks how that reply parses whole and cut short.
fn check_chunked_round_trip(content: &[u8], rng: &mut InputRng) {
    let mut reply = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n".to_vec();
    for chunk in rng.split_into_reads(content) {
        reply.extend(format!("{:x}\r\n", chunk.len()).as_bytes());
        reply.extend(chunk);
        reply.extend(b"\r\n");
    }
    reply.extend(b"0\r\n\r\n");

    let whole = parse_reply(&rng.split_into_reads(&reply));
    assert!(whole.has_ended());
    assert_eq!(whole.content, content);

    let cut_at = rng.below(reply.len());
    let truncated = parse_reply(&[&reply[..cut_at]]);
    assert!(!truncated.has_ended(), "a truncated reply counted as whole");
    assert!(content.starts_with(&truncated.content));
}

/// What the parser made of a reply.
#[derive(Debug, PartialEq)]
struct ParsedReply {
    /// The reply's head, or `Ok(None)` if the head is incomplete. The head's `body` field is the
    /// state in which decoding stopped.
    head: Result<Option<Head>, Malformed>,
    /// The body's content, up to the error if there was one.
    content: Vec<u8>,
}

impl ParsedReply {
    /// Tells whether the body reached its end. Panics if the reply was malformed.
    fn has_ended(&self) -> bool {
        let head = self.head.as_ref().expect("the reply is well formed");
        head.as_ref().is_some_and(|head| head.body == Body::Over)
    }
}

/// Parses a reply that arrives in these reads.
fn parse_reply(reads: &[&[u8]]) -> ParsedReply {
    let mut content = Vec::new();
    let head = feed_parser(reads, &mut content);
    ParsedReply { head, content }
}

/// Passes each read to the parser, appends the decoded body to `content`, and returns the head.
fn feed_parser(reads: &[&[u8]], content: &mut Vec<u8>) -> Result<Option<Head>, Malformed> {
    let mut unread = Vec::new();
    let mut head = None;
    // The parser returns the content before an error first, and the error only in the next call. An
    // empty read at the end brings that error out.
    let empty_read: &[u8] = &[];
    for read in reads.iter().copied().chain([empty_read]) {
        let already_seen = unread.len();
        unread.extend_from_slice(read);
        if head.is_none() {
            head = take_head(&mut unread, already_seen)?;
        }
        if let Some(head) = &mut head {
            content.extend(head.body.take(&mut unread)?);
        }
    }
    Ok(head)
}
