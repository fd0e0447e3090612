//! Only what a gateway signed is admitted, and only once. A body is read and edited as a full parse would do it, and
//! reaches the engine without its ticket.

#![no_main]

use std::{collections::BTreeMap, sync::LazyLock};

use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};
use bytes::Bytes;
use ed25519_dalek::{Signer as _, SigningKey};
use serde_json::{Value, json, value::RawValue};
use usher_fuzz::{
    Dice, assert_printable,
    ticket::{Claims, KeySet, Signer, TicketError, TicketVerifier, take_ticket},
    wire::{
        object::Object,
        route::{MAX_COST, RouteRequest},
    },
    worker_of,
};

const SEED: [u8; 32] = [7; 32];
const NOW: u64 = 100;
const CLAIMS: &str = include_str!("../seeds/ticket/claims.json");
const TICKET_FIELDS: [&str; 7] = [
    "url",
    "endpoint",
    "cost",
    "reqnum",
    "request_idx",
    "expires_at",
    "signature",
];

static KEY: LazyLock<SigningKey> = LazyLock::new(|| SigningKey::from_bytes(&SEED));
static SIGNER: LazyLock<Signer> = LazyLock::new(|| Signer::new(&SEED));
static TICKET: LazyLock<String> =
    LazyLock::new(|| SIGNER.sign(&serde_json::from_str(CLAIMS).unwrap()));
/// For tickets that must fail, which leave nothing in it.
static VERIFIER: LazyLock<TicketVerifier> = LazyLock::new(verifier);

libfuzzer_sys::fuzz_target!(|case: &[u8]| {
    let mut dice = Dice::new(case);
    if let Some((object, fields)) = parsed(case) {
        edits(object.clone(), fields.clone(), &mut dice);
        envelope(object.clone(), &fields);
        match RouteRequest::read(&object) {
            Ok(request) => assert!(f64::from(request.cost) <= MAX_COST),
            Err(error) => assert_printable(&error.message),
        }
    }
    // A signature costs as much as a hundred cases, so only those that look the part get one.
    let mentions = |name: &str| memchr::memmem::find(case, name.as_bytes()).is_some();
    if mentions("\"aud\"") {
        signed_claims(case);
    } else if mentions("\"kid\"") && !mentions("\"keys\"") {
        signed_header(case);
    } else if let Ok(keys) = serde_json::from_slice::<KeySet>(case) {
        assert!(
            TicketVerifier::new("w1", &keys)
                .redeem(&TICKET, NOW)
                .is_err()
        );
    }
    if let Ok(text) = str::from_utf8(case) {
        forged(text);
        if text.len() <= 4 {
            let (mut altered, at) = (TICKET.clone(), dice.below(TICKET.len() + 1));
            altered.replace_range(at..TICKET.len().min(at + dice.below(4)), text);
            forged(&altered);
        }
    }
});

fn verifier() -> TicketVerifier {
    TicketVerifier::new("w1", &SIGNER.keys())
}

fn sign(header: &str, claims: &[u8]) -> String {
    let signed = format!("{header}.{}", URL_SAFE_NO_PAD.encode(claims));
    format!(
        "{signed}.{}",
        URL_SAFE_NO_PAD.encode(KEY.sign(signed.as_bytes()).to_bytes())
    )
}

fn forged(token: &str) {
    if token != *TICKET {
        let verdict = VERIFIER.redeem(token, NOW);
        assert!(matches!(
            verdict,
            Err(TicketError::Malformed | TicketError::UnknownKey | TicketError::BadSignature)
        ));
    }
}

fn signed_claims(json: &[u8]) {
    let token = sign(TICKET.split('.').next().unwrap(), json);
    let expected = match serde_json::from_slice::<Claims>(json) {
        _ if token.len() > 4096 => Err(TicketError::Malformed),
        Err(_) => Err(TicketError::Malformed),
        Ok(claims) if &*claims.aud != "w1" => Err(TicketError::WrongWorker),
        Ok(claims) if claims.exp <= NOW => Err(TicketError::Expired),
        Ok(claims) => Ok(claims),
    };
    let verifier = verifier();
    assert_eq!(verifier.redeem(&token, NOW), expected);
    assert_printable(&format!(
        "worker {}",
        worker_of(&token).unwrap_or_default().0
    ));
    if let Ok(claims) = expected {
        // The same claims in other bytes are the same ticket.
        let again = SIGNER.sign(&claims);
        assert!(again.len() > 4096 || verifier.redeem(&again, NOW) == Err(TicketError::Spent));
        assert_eq!(
            verifier.redeem(&token, claims.exp),
            Err(TicketError::Expired)
        );
        assert_eq!(
            verifier.redeem(&token, NOW),
            Err(TicketError::Expired),
            "an earlier time revived it"
        );
    }
}

fn signed_header(json: &[u8]) {
    // The fuzzer cannot guess a key's id.
    let header = String::from_utf8_lossy(json).replace("KID", &SIGNER.id());
    if verifier()
        .redeem(
            &sign(&URL_SAFE_NO_PAD.encode(&header), CLAIMS.as_bytes()),
            NOW,
        )
        .is_ok()
    {
        let header = fields(header.as_bytes()).expect("a header is an object");
        assert_eq!(
            [text(&header, "alg"), text(&header, "kid")],
            [Some("EdDSA".into()), Some(SIGNER.id())]
        );
    }
}

/// The JSON text of each field. Of a repeated name, the last.
type Fields = BTreeMap<String, String>;

fn fields(json: &[u8]) -> Option<Fields> {
    let raw: BTreeMap<String, &RawValue> = serde_json::from_slice(json).ok()?;
    Some(
        raw.into_iter()
            .map(|(name, value)| (name, value.get().into()))
            .collect(),
    )
}

fn field<'a>(fields: &'a Fields, name: &str) -> Option<&'a [u8]> {
    fields
        .get(name)
        .filter(|value| *value != "null")
        .map(String::as_bytes)
}

fn text(fields: &Fields, name: &str) -> Option<String> {
    serde_json::from_slice(field(fields, name)?).ok()
}

/// Of valid JSON.
fn depth(json: &[u8]) -> usize {
    let (mut bytes, mut in_string, mut depth, mut deepest) = (json.iter(), false, 0, 0);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            b'{' | b'[' if !in_string => depth += 1,
            b'}' | b']' if !in_string => depth -= 1,
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}

fn parsed(body: &[u8]) -> Option<(Object, Fields)> {
    let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    match (
        Object::parse(Bytes::copy_from_slice(body)),
        fields(json).filter(|_| depth(json) <= 128),
    ) {
        (Ok(object), Some(fields)) => {
            assert_eq!(object.clone().into_bytes(), json);
            Some((object, fields))
        }
        (Ok(_), None) => panic!("it took what serde_json refuses, or what nests too deep"),
        (Err(error), fields) => {
            let may_have_too_many_fields = memchr::memchr_iter(b',', json).count() >= 1024;
            assert!(fields.is_none() || may_have_too_many_fields, "{error}");
            assert_printable(&error.message);
            None
        }
    }
}

fn edits(mut object: Object, mut expected: Fields, dice: &mut Dice) {
    let names: Vec<String> = expected
        .keys()
        .cloned()
        .chain(["model".into(), "a\"\n".into()])
        .collect();
    for _ in 0..=dice.below(4) {
        let name = dice.pick(&names);
        if dice.below(4) == 0 {
            object.remove(name);
            expected.remove(name);
        } else if let Some(value) = object
            .raw(dice.pick::<String>(&names))
            .cloned()
            .filter(|_| dice.flip())
        {
            // A value that is itself a slice of the body must not be taken for the field's place in it.
            expected.insert(name.clone(), String::from_utf8(value.to_vec()).unwrap());
            object.set_raw(name, value);
        } else {
            let value = dice
                .pick(&[Value::Null, json!(1), json!(name), json!({"a": [true]})])
                .clone();
            expected.insert(name.clone(), value.to_string());
            object.set(name, value);
        }
    }
    for name in &names {
        assert_eq!(
            object.raw(name).map(|raw| &raw[..]),
            field(&expected, name),
            "{name}"
        );
    }
    assert_eq!(fields(&object.into_bytes()), Some(expected));
}

fn envelope(body: Object, all: &Fields) {
    let taken =
        take_ticket(body).map(|(signature, rest)| (signature, fields(&rest.into_bytes()).unwrap()));
    assert_eq!(
        taken
            .inspect_err(|error| assert_printable(&error.message))
            .ok(),
        without_ticket(all)
    );
}

/// `None` for a broken envelope.
fn without_ticket(all: &Fields) -> Option<(Option<String>, Fields)> {
    let signature = |ticket: &Fields| match field(ticket, "signature") {
        Some(_) => text(ticket, "signature").map(Some),
        None => Some(None),
    };
    if let Some(ticket) = field(all, "auth_data") {
        return Some((
            signature(&parsed(ticket)?.1)?,
            parsed(field(all, "payload")?)?.1,
        ));
    }
    // Without one in the body, the ticket is in the header and every field is the engine's.
    let (signature, mut rest) = (signature(all)?, all.clone());
    rest.retain(|name, _| signature.is_none() || !TICKET_FIELDS.contains(&name.as_str()));
    Some((signature, rest))
}
