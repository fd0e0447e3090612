//! Checks how a request's JSON body is parsed, edited and separated from its ticket.
//!
//! usher's `Object` edits a body's bytes without a full parse. Each of its results is compared with
//! the same operation on `Fields`, a map that serde_json parsed from the same bytes.

use bytes::Bytes;
use serde_json::{Value, json};
use usher_fuzz::{
    InputRng, assert_printable,
    json::Object,
    protocol::{
        error::ApiError,
        route::{MAX_COST, RouteRequest},
    },
    ticket::take_ticket,
};

use super::fields::{Fields, parse_fields, raw_field, string_field};

/// usher's limit on how deep a body's objects and arrays may nest.
const MAX_NESTING: usize = 128;
/// usher's limit on the number of top-level fields in a body.
const MAX_FIELDS: usize = 1024;
/// The most edits that are made to one body.
const MAX_EDITS: usize = 4;
/// The fields of a ticket, which a client may put beside the engine's own fields in a body.
const TICKET_FIELDS: [&str; 7] = [
    "url",
    "endpoint",
    "cost",
    "reqnum",
    "request_idx",
    "expires_at",
    "signature",
];

/// Tries the input as the body of a request to a worker, and of a request to `/route/`.
pub fn check(input: &[u8], rng: &mut InputRng) {
    let Some((object, fields)) = parse_both_ways(input) else {
        return;
    };
    check_edits(object.clone(), fields.clone(), rng);
    check_ticket_removal(object.clone(), &fields);
    match RouteRequest::parse(&object) {
        Ok(request) => assert!(request.cost.is_none_or(|cost| f64::from(cost) <= MAX_COST)),
        Err(error) => assert_printable(&error.message),
    }
}

/// Parses a body with usher's parser and with serde_json, and asserts that they agree on whether it
/// is valid. Returns both results if it is.
fn parse_both_ways(body: &[u8]) -> Option<(Object, Fields)> {
    let byte_order_mark = "\u{feff}".as_bytes();
    let json = body.strip_prefix(byte_order_mark).unwrap_or(body);
    let fields = parse_fields(json).filter(|_| nesting_depth(json) <= MAX_NESTING);
    match Object::parse(Bytes::copy_from_slice(body)) {
        Ok(object) => {
            let fields = fields.expect("usher accepted JSON that is invalid or nests too deep");
            assert_eq!(object.clone().into_bytes(), json);
            Some((object, fields))
        }
        Err(error) => {
            let may_have_too_many_fields = memchr::memchr_iter(b',', json).count() >= MAX_FIELDS;
            assert!(fields.is_none() || may_have_too_many_fields, "{error}");
            assert_printable(&ApiError::from(error).message);
            None
        }
    }
}

/// Returns how deep the objects and arrays of valid JSON nest.
fn nesting_depth(json: &[u8]) -> usize {
    let mut bytes = json.iter();
    let mut in_string = false;
    let mut depth = 0;
    let mut max_depth = 0;
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => {
                // Skip the escaped byte, which may be a quote.
                bytes.next();
            }
            b'"' => in_string = !in_string,
            b'{' | b'[' if !in_string => depth += 1,
            b'}' | b']' if !in_string => depth -= 1,
            _ => {}
        }
        max_depth = max_depth.max(depth);
    }
    max_depth
}

/// Makes the same random edits to `object` and `expected`, and checks that they still agree.
fn check_edits(mut object: Object, mut expected: Fields, rng: &mut InputRng) {
    let mut names: Vec<String> = expected.keys().cloned().collect();
    // These names are likely to be new to the body, and the second needs escaping.
    names.extend(["model".into(), "a\"\n".into()]);

    for _ in 0..=rng.below(MAX_EDITS) {
        let name = rng.pick(&names);
        if rng.one_in(4) {
            object.remove(name);
            expected.remove(name);
            continue;
        }
        let source_name = rng.pick(&names);
        if let Some(value) = object.raw(source_name).cloned()
            && rng.coin_flip()
        {
            // The copied value can be a slice of the body. `Object` must not mistake the place of
            // that slice for the place of the field that is being set.
            expected.insert(name.clone(), String::from_utf8(value.to_vec()).unwrap());
            object.set_raw(name, value);
        } else {
            let values = [Value::Null, json!(1), json!(name), json!({"a": [true]})];
            let value = rng.pick(&values).clone();
            expected.insert(name.clone(), value.to_string());
            object.set(name, value);
        }
    }

    for name in &names {
        let value = object.raw(name).map(|raw| &raw[..]);
        assert_eq!(value, raw_field(&expected, name), "{name}");
    }
    assert_eq!(parse_fields(&object.into_bytes()), Some(expected));
}

/// A request's body, separated into the parts for the worker and for its engine.
#[derive(Debug, PartialEq)]
struct SeparatedBody {
    /// The signed ticket, if the body held one.
    signature: Option<String>,
    /// The fields that the engine gets.
    payload: Fields,
}

/// Checks usher's `take_ticket` against [`reference_take_ticket`].
fn check_ticket_removal(object: Object, fields: &Fields) {
    let separated = match take_ticket(object) {
        Ok((signature, payload)) => Some(SeparatedBody {
            signature,
            payload: parse_fields(&payload.into_bytes()).unwrap(),
        }),
        Err(error) => {
            assert_printable(&error.message);
            None
        }
    };
    assert_eq!(separated, reference_take_ticket(fields));
}

/// Separates a body from its ticket in the simplest way. Returns `None` if the body must be
/// refused.
fn reference_take_ticket(body: &Fields) -> Option<SeparatedBody> {
    let ticket;
    let mut payload;
    if let Some(auth_data) = raw_field(body, "auth_data") {
        // The body is an envelope: `{"auth_data": TICKET, "payload": REQUEST}`.
        (_, ticket) = parse_both_ways(auth_data)?;
        (_, payload) = parse_both_ways(raw_field(body, "payload")?)?;
    } else {
        // The body is flat. If it has a `signature`, the ticket's fields are taken out. Otherwise
        // the ticket is in a header, and every field is the engine's.
        ticket = body.clone();
        payload = body.clone();
        if raw_field(body, "signature").is_some() {
            payload.retain(|name, _| !TICKET_FIELDS.contains(&name.as_str()));
        }
    }

    let signature = string_field(&ticket, "signature");
    let has_wrong_type = signature.is_none() && raw_field(&ticket, "signature").is_some();
    if has_wrong_type {
        return None;
    }
    Some(SeparatedBody { signature, payload })
}
