//! Signs tickets with one Ed25519 key.

use aws_lc_rs::signature::Ed25519KeyPair;
use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};
use ed25519_dalek::{
    SigningKey, VerifyingKey,
    pkcs8::{EncodePublicKey, spki::der::pem::LineEnding},
};

use super::Claims;
use crate::{
    json::to_json,
    protocol::jwks::{KeySet, thumbprint},
};

/// Room for a ticket with names of the usual length, in bytes, so that signing rarely reallocates.
const TYPICAL_TICKET_LEN: usize = 512;

/// One key that signs tickets.
pub struct Signer {
    /// The private key. AWS-LC is used for signing because it takes half the time of ed25519-dalek,
    /// which is used for verifying because there it is faster and stricter.
    key: Ed25519KeyPair,
    public: VerifyingKey,
    /// The JWS header in unpadded base64url. It is the same for every ticket, so it is encoded
    /// once.
    header: String,
}

impl Signer {
    pub fn new(seed: &[u8; 32]) -> Self {
        #[expect(
            clippy::expect_used,
            reason = "only a seed of the wrong length is refused"
        )]
        let key = Ed25519KeyPair::from_seed_unchecked(seed).expect("any 32 bytes are a seed");
        let public = SigningKey::from_bytes(seed).verifying_key();
        let header = format!(
            r#"{{"alg":"EdDSA","typ":"JWT","kid":"{}"}}"#,
            thumbprint(&public)
        );
        Self {
            key,
            public,
            header: URL_SAFE_NO_PAD.encode(header),
        }
    }

    /// Returns the signed ticket: its header, claims and signature, each in unpadded base64url,
    /// joined by dots.
    pub fn sign(&self, claims: &Claims) -> String {
        let mut ticket = String::with_capacity(TYPICAL_TICKET_LEN);
        ticket.push_str(&self.header);
        ticket.push('.');
        URL_SAFE_NO_PAD.encode_string(to_json(claims), &mut ticket);
        let signature = self.key.sign(ticket.as_bytes());
        ticket.push('.');
        URL_SAFE_NO_PAD.encode_string(signature, &mut ticket);
        ticket
    }

    /// Returns the key's id, which is the `kid` in its tickets' headers.
    pub fn key_id(&self) -> String {
        thumbprint(&self.public)
    }

    /// Returns a key set that holds only this key's public half.
    pub fn key_set(&self) -> KeySet {
        KeySet::of(&self.public)
    }

    /// Returns the public key in PEM.
    pub fn public_pem(&self) -> String {
        // Encoding fails only for keys too long for DER, and this one is 32 bytes.
        self.public
            .to_public_key_pem(LineEnding::LF)
            .unwrap_or_default()
    }
}
