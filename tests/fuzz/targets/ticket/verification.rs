//! Checks that a worker accepts only a ticket that its gateway signed, and only once.
//!
//! A signed ticket is a JSON Web Signature (JWS): `header.claims.signature`, each part in base64. A
//! fuzzer cannot forge a signature, so this file holds the gateway's key and signs the input as a
//! header or as claims. That lets the input reach the code behind the signature check.

use std::sync::LazyLock;

use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};
use ed25519_dalek::{Signer as _, SigningKey};
use usher_fuzz::{
    InputRng, assert_printable, peek_worker_id,
    protocol::jwks::KeySet,
    ticket::{Claims, Signer, TicketError, TicketVerifier},
};

use super::fields::{parse_fields, string_field};

/// The seed of the gateway's signing key.
const KEY_SEED: [u8; 32] = [7; 32];
/// Claims that the worker [`WORKER_ID`] accepts at the time [`NOW`].
const VALID_CLAIMS: &str = include_str!("../../seeds/ticket/claims.json");
const WORKER_ID: &str = "w1";
/// The time at which tickets are redeemed, in Unix seconds.
const NOW: u64 = 100;
/// The verifier's limit on the length of a signed ticket.
const MAX_TICKET_BYTES: usize = 4096;
/// The longest input that is also spliced into a valid ticket, to make a near miss.
const MAX_SPLICE_BYTES: usize = 4;

/// The gateway's signer, which takes only well-formed claims.
static SIGNER: LazyLock<Signer> = LazyLock::new(|| Signer::new(&KEY_SEED));
/// The same key as in [`SIGNER`], for signing arbitrary bytes.
static RAW_KEY: LazyLock<SigningKey> = LazyLock::new(|| SigningKey::from_bytes(&KEY_SEED));
static VALID_TICKET: LazyLock<String> =
    LazyLock::new(|| SIGNER.sign(&serde_json::from_str(VALID_CLAIMS).unwrap()));
/// The verifier for forged tickets. All inputs can share it, since it records only the tickets that
/// it accepts.
static FORGERY_VERIFIER: LazyLock<TicketVerifier> = LazyLock::new(new_verifier);

/// Tries the input as a ticket's claims, its header or a set of keys, whichever it looks like, and
/// then as a whole ticket.
pub fn check(input: &[u8], rng: &mut InputRng) {
    // Signing takes as long as a hundred other inputs, so only what looks like claims or a header
    // is signed.
    let contains = |text: &str| memchr::memmem::find(input, text.as_bytes()).is_some();
    if contains("\"aud\"") {
        check_signed_claims(input);
    } else if contains("\"kid\"") && !contains("\"keys\"") {
        check_signed_header(input);
    } else if let Ok(other_keys) = serde_json::from_slice::<KeySet>(input) {
        let verifier = TicketVerifier::new(WORKER_ID, &other_keys);
        assert!(verifier.redeem(&VALID_TICKET, NOW).is_err());
    }

    if let Ok(text) = str::from_utf8(input) {
        assert_forgery_is_refused(text);
        if text.len() <= MAX_SPLICE_BYTES {
            let mut altered = VALID_TICKET.clone();
            let start = rng.below(altered.len() + 1);
            let end = altered.len().min(start + rng.below(MAX_SPLICE_BYTES));
            altered.replace_range(start..end, text);
            assert_forgery_is_refused(&altered);
        }
    }
}

/// Returns a verifier that trusts the gateway's key and has seen no ticket.
fn new_verifier() -> TicketVerifier {
    TicketVerifier::new(WORKER_ID, &SIGNER.key_set())
}

/// Returns a ticket with a true signature, whatever its header and claims hold.
fn sign(base64_header: &str, claims: &[u8]) -> String {
    let message = format!("{base64_header}.{}", URL_SAFE_NO_PAD.encode(claims));
    let signature = RAW_KEY.sign(message.as_bytes()).to_bytes();
    format!("{message}.{}", URL_SAFE_NO_PAD.encode(signature))
}

/// Asserts that any text but the valid ticket is refused for its form, its key or its signature.
fn assert_forgery_is_refused(ticket: &str) {
    if ticket == *VALID_TICKET {
        return;
    }
    assert!(matches!(
        FORGERY_VERIFIER.redeem(ticket, NOW),
        Err(TicketError::Malformed | TicketError::UnknownKey | TicketError::BadSignature)
    ));
}

/// Signs `json` as a ticket's claims. Checks that the ticket is accepted exactly if the claims are
/// valid, and never a second time.
fn check_signed_claims(json: &[u8]) {
    let valid_header = VALID_TICKET.split('.').next().unwrap();
    let ticket = sign(valid_header, json);
    let expected = match serde_json::from_slice::<Claims>(json) {
        _ if ticket.len() > MAX_TICKET_BYTES => Err(TicketError::Malformed),
        Err(_) => Err(TicketError::Malformed),
        Ok(claims) if &*claims.aud != WORKER_ID => Err(TicketError::WrongWorker),
        Ok(claims) if claims.exp <= NOW => Err(TicketError::Expired),
        Ok(claims) => Ok(claims),
    };
    let verifier = new_verifier();
    assert_eq!(verifier.redeem(&ticket, NOW), expected);

    let worker_id = peek_worker_id(&ticket).unwrap_or_default();
    assert_printable(&format!("worker {worker_id}"));

    let Ok(claims) = expected else {
        return;
    };
    // The same claims are the same ticket, even if their JSON is written differently.
    let signed_again = SIGNER.sign(&claims);
    if signed_again.len() <= MAX_TICKET_BYTES {
        assert_eq!(verifier.redeem(&signed_again, NOW), Err(TicketError::Spent));
    }
    assert_eq!(
        verifier.redeem(&ticket, claims.exp),
        Err(TicketError::Expired)
    );
    assert_eq!(
        verifier.redeem(&ticket, NOW),
        Err(TicketError::Expired),
        "setting the clock back made an expired ticket valid"
    );
}

/// Signs `json` as a ticket's header. Checks that the ticket is accepted only if the header names
/// the right algorithm and key.
fn check_signed_header(json: &[u8]) {
    // The fuzzer cannot guess the key's id, so the placeholder `KID` stands for that id.
    let header = String::from_utf8_lossy(json).replace("KID", &SIGNER.key_id());
    let ticket = sign(&URL_SAFE_NO_PAD.encode(&header), VALID_CLAIMS.as_bytes());
    if new_verifier().redeem(&ticket, NOW).is_ok() {
        let fields = parse_fields(header.as_bytes()).expect("a header is an object");
        assert_eq!(string_field(&fields, "alg").as_deref(), Some("EdDSA"));
        assert_eq!(string_field(&fields, "kid"), Some(SIGNER.key_id()));
    }
}
