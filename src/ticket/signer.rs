//! Signs tickets.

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

pub struct Signer {
    /// AWS-LC signs in half the time of ed25519-dalek, which verifies faster and more strictly.
    key: Ed25519KeyPair,
    public: VerifyingKey,
    /// The JWS header, encoded once.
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

    pub fn sign(&self, claims: &Claims) -> String {
        let mut token = String::with_capacity(512);
        token.push_str(&self.header);
        token.push('.');
        URL_SAFE_NO_PAD.encode_string(to_json(claims), &mut token);
        let signature = self.key.sign(token.as_bytes());
        token.push('.');
        URL_SAFE_NO_PAD.encode_string(signature, &mut token);
        token
    }

    pub fn id(&self) -> String {
        thumbprint(&self.public)
    }

    pub fn keys(&self) -> KeySet {
        KeySet::of(&self.public)
    }

    pub fn public_pem(&self) -> String {
        // Encoding fails only for keys too long for DER, and this one is 32 bytes.
        self.public
            .to_public_key_pem(LineEnding::LF)
            .unwrap_or_default()
    }
}
