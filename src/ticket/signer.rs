//! Signs tickets.

use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};
use ed25519_dalek::{
    Signer as _, SigningKey,
    pkcs8::{EncodePublicKey, spki::der::pem::LineEnding},
};

use super::{Claims, KeySet, keys::thumbprint};
use crate::wire::object::to_json;

pub struct Signer {
    key: SigningKey,
    /// The JWS header, encoded once.
    header: String,
}

impl Signer {
    pub fn new(seed: &[u8; 32]) -> Self {
        let key = SigningKey::from_bytes(seed);
        let header = format!(r#"{{"alg":"EdDSA","typ":"JWT","kid":"{}"}}"#, thumbprint(&key.verifying_key()));
        Self { key, header: URL_SAFE_NO_PAD.encode(header) }
    }

    pub fn sign(&self, claims: &Claims) -> String {
        let mut token = String::with_capacity(512);
        token.push_str(&self.header);
        token.push('.');
        URL_SAFE_NO_PAD.encode_string(to_json(claims), &mut token);
        let signature = self.key.sign(token.as_bytes());
        token.push('.');
        URL_SAFE_NO_PAD.encode_string(signature.to_bytes(), &mut token);
        token
    }

    pub fn id(&self) -> String {
        thumbprint(&self.key.verifying_key())
    }

    pub fn keys(&self) -> KeySet {
        KeySet::of(&self.key.verifying_key())
    }

    pub fn public_pem(&self) -> String {
        // Encoding fails only for keys too long for DER, and this one is 32 bytes.
        self.key.verifying_key().to_public_key_pem(LineEnding::LF).unwrap_or_default()
    }
}
