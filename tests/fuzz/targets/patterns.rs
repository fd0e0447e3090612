//! Fuzzes the patterns that decide what a client may ask for. An input has two lines: a pattern, and
//! the text to match. They are tried as a service's route and a path, and as an alias and a name.
//!
//! - A path that a route accepts has no dot segment, hidden slash, or anything else that a server
//!   could read as another path. It means the same when it reaches the service.
//! - A route's fixed segments match only themselves, and its method matches only itself.
//! - A route survives being printed and parsed again.
//! - An alias matches exactly the names that a textbook wildcard matcher accepts.

#![no_main]

use http::{HeaderMap, Method};
use percent_encoding::percent_decode_str;
use usher_fuzz::{
    InputRng, assert_printable,
    http1_codec::encode_request,
    protocol::{
        names::Alias,
        service::{Service, ServiceRoute},
    },
};

/// The reference matcher takes time in proportion to the product of the two lengths.
const MAX_PATTERN_BYTES: usize = 100;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(lines) = str::from_utf8(input) else {
        return;
    };
    let Some((pattern, text)) = lines.split_once('\n') else {
        return;
    };
    check_route(pattern, text);
    check_route("GET /files/*", &format!("/files/{text}"));
    check_route("PUT /jobs/*/state", &format!("/jobs/{text}/state"));
    if pattern.len() <= MAX_PATTERN_BYTES {
        check_alias(pattern, text, &mut InputRng::new(input));
    }
});

fn check_route(route: &str, path: &str) {
    let route = match route.parse::<ServiceRoute>() {
        Ok(route) => route,
        Err(message) => return assert_printable(&message),
    };
    let printed = route.to_string();
    assert_eq!(printed.parse().as_ref(), Ok(&route));
    let (method, pattern) = printed.split_once(' ').unwrap();
    let method: Method = method.parse().unwrap();
    let service = Service {
        routes: vec![route],
        retry_routes: Vec::new(),
        health_path: None,
    };
    assert_eq!(service.check(&method, &pattern.replace('*', "a")), Ok(()));
    assert!(service.check(&Method::TRACE, path).is_err());

    if let Err(error) = service.check(&method, path) {
        assert!(!error.message.contains(char::is_control), "{error:?}");
        return;
    }
    let segments: Vec<_> = path.split('/').collect();
    let expected: Vec<_> = pattern.split('/').collect();
    let has_longer_rest = pattern.ends_with('*') && segments.len() > expected.len();
    assert!(segments.len() == expected.len() || has_longer_rest);
    for (segment, expected) in segments.iter().zip(expected) {
        assert!(expected == "*" || expected == *segment);
    }
    assert_has_one_reading(path);

    // The gateway's HTTP server refuses a space in a path, and a URL parser would trim a final one.
    if !path.contains(' ') {
        assert_eq!(decode(&path_as_sent(&method, path)), decode(path));
    }
}

/// Asserts that no usual way to normalize `path` would make it lead elsewhere.
fn assert_has_one_reading(path: &str) {
    let decoded = decode(path);
    assert_eq!(decode(&decoded), decoded, "decoding twice changes the path");
    assert_eq!(decoded.matches('/').count(), path.matches('/').count());
    assert!(!decoded.contains(['\\', '?', '#', ';']) && !decoded.contains(char::is_control));
    for segment in decoded.strip_prefix('/').unwrap().split_terminator('/') {
        assert!(!segment.chars().all(|char| char == '.' || char == ' '));
    }
}

fn decode(path: &str) -> String {
    percent_decode_str(path).decode_utf8().unwrap().into_owned()
}

/// Returns the path in the request that usher's HTTP client would write.
fn path_as_sent(method: &Method, path: &str) -> String {
    let server = "http://127.0.0.1:1".parse().unwrap();
    let pieces = encode_request(method, &server, path, &HeaderMap::new(), Vec::new());
    let head = str::from_utf8(&pieces[0]).unwrap();
    head.split(' ').nth(1).unwrap().into()
}

fn check_alias(pattern: &str, name: &str, rng: &mut InputRng) {
    let alias = Alias(pattern.into());
    assert_eq!(alias.matches(name), reference_matches(pattern, name));

    // Few random names match, so this one is made to.
    let mut filled = String::new();
    for char in pattern.chars() {
        match char {
            '*' => filled.push_str(rng.pick::<&str>(&["", name, pattern])),
            _ => filled.push(char),
        }
    }
    assert!(alias.matches(&filled));
    assert!(alias.fixed_length() <= filled.len());
}

/// Matches by dynamic programming.
fn reference_matches(pattern: &str, name: &str) -> bool {
    let name = name.as_bytes();
    // Entry `n` tells whether the pattern so far matches the first `n` bytes of the name.
    let mut matched = vec![false; name.len() + 1];
    matched[0] = true;
    for symbol in pattern.bytes() {
        if symbol == b'*' {
            for end in 1..=name.len() {
                matched[end] |= matched[end - 1];
            }
        } else {
            for end in (1..=name.len()).rev() {
                matched[end] = matched[end - 1] && name[end - 1] == symbol;
            }
            matched[0] = false;
        }
    }
    matched[name.len()]
}
