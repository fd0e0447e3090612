//! API keys and tokens. A secret that usher must send is a [`Secret`], which stays out of logs. A
//! secret that usher only has to recognise is kept as a [`Digest`].

use std::{fmt, hash, str::FromStr};

use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::{Digest as _, Sha256};
use subtle::ConstantTimeEq;

/// A key or token that `Debug` hides. It is printable ASCII, so it always fits an HTTP header.
/// Serializing it writes the secret itself.
#[derive(Debug, Clone)]
pub struct Secret(SecretString);

impl Secret {
    /// Makes a secret from `prefix` and the random bytes in base64.
    pub fn from_random(prefix: &str, random: [u8; 24]) -> Self {
        Self(format!("{prefix}{}", URL_SAFE_NO_PAD.encode(random)).into())
    }

    /// Returns the secret's text, which must not be logged.
    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }

    pub fn digest(&self) -> Digest {
        Digest::of(self.expose())
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.digest() == other.digest()
    }
}

impl FromStr for Secret {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // A secret read from a file often ends in a newline.
        match text.trim() {
            "" => Err("a secret cannot be empty"),
            text if text.bytes().all(|b| matches!(b, b' '..=b'~')) => Ok(Self(text.into())),
            _ => Err("a secret travels in an HTTP header, so it must be printable ASCII"),
        }
    }
}

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.expose())
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // serde's own error message would quote the secret.
        let text = String::deserialize(deserializer)
            .map_err(|_| de::Error::custom("a secret must be in quotes"))?;
        text.parse().map_err(de::Error::custom)
    }
}

/// The SHA-256 of a secret. Digests are compared in constant time.
#[derive(Clone, Copy)]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(secret: &str) -> Self {
        Self(Sha256::digest(secret).into())
    }

    pub fn hex(&self) -> String {
        self.0.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// Tells whether a secret was given and has this digest.
    pub fn matches(&self, secret: Option<&str>) -> bool {
        secret.is_some_and(|secret| *self == Self::of(secret))
    }
}

impl From<Sha256> for Digest {
    fn from(hasher: Sha256) -> Self {
        Self(hasher.finalize().into())
    }
}

impl PartialEq for Digest {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl Eq for Digest {}

impl hash::Hash for Digest {
    fn hash<H: hash::Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Digest(..)")
    }
}

impl FromStr for Digest {
    type Err = &'static str;

    fn from_str(hex: &str) -> Result<Self, Self::Err> {
        let digits: Option<Vec<u8>> = hex
            .trim()
            .chars()
            .map(|c| c.to_digit(16).map(|digit| digit as u8))
            .collect();
        let digits = digits
            .filter(|digits| digits.len() == 64)
            .ok_or("a SHA-256 digest is 64 hex digits")?;
        let bytes = std::array::from_fn(|i| digits[2 * i] << 4 | digits[2 * i + 1]);
        Ok(Self(bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_digest_reads_as_sha256sum_prints_it() {
        let digest: Digest = "BA7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
            .parse()
            .unwrap();
        assert!(digest.matches(Some("abc")));
        assert!(!digest.matches(Some("abd")));
        assert!(!digest.matches(None));
    }

    #[test]
    fn neither_debug_nor_a_parse_error_shows_the_secret() {
        assert!(!format!("{:?}", "hunter2".parse::<Secret>()).contains("hunter2"));
        assert!(
            !serde_json::from_str::<Secret>("271828")
                .unwrap_err()
                .to_string()
                .contains("271828")
        );
    }
}
