//! The public keys that verify tickets, as a JSON Web Key Set (JWKS, RFC 7517). A *ticket* is a
//! token, signed by a gateway, with which a client calls a worker directly.

use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};
use ed25519_dalek::VerifyingKey;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// A gateway's verification keys: the JSON at `/.well-known/jwks.json`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeySet {
    keys: Vec<Jwk>,
}

/// One JSON Web Key. Every field has a default, so that a key of another type does not make the
/// whole set unreadable.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
struct Jwk {
    /// The type of key, which is `OKP` (octet key pair) for Ed25519.
    kty: String,
    /// The name of the curve.
    crv: String,
    /// The signature algorithm.
    alg: String,
    /// What the key is for, which is `sig` for signatures.
    #[serde(rename = "use")]
    purpose: String,
    /// The key's id, by which a ticket's header names it.
    kid: String,
    /// The public key, in unpadded URL-safe base64.
    x: String,
}

impl KeySet {
    /// Makes a set that holds only this key.
    pub(crate) fn of(key: &VerifyingKey) -> Self {
        let jwk = Jwk {
            kty: "OKP".into(),
            crv: "Ed25519".into(),
            alg: "EdDSA".into(),
            purpose: "sig".into(),
            kid: thumbprint(key),
            x: URL_SAFE_NO_PAD.encode(key),
        };
        Self { keys: vec![jwk] }
    }

    /// Returns the Ed25519 keys with their ids. RFC 7517 asks readers to skip keys that they do not
    /// understand.
    pub(crate) fn ed25519_keys(&self) -> impl Iterator<Item = (String, VerifyingKey)> {
        self.keys
            .iter()
            .filter(|jwk| jwk.crv == "Ed25519")
            .filter_map(|jwk| {
                let point = URL_SAFE_NO_PAD.decode(&jwk.x).ok()?;
                let key = VerifyingKey::try_from(point.as_slice()).ok()?;
                Some((jwk.kid.clone(), key))
            })
    }
}

/// Joins sets in order, such as the keys of a rotation or those of all a sidecar's gateways.
impl FromIterator<KeySet> for KeySet {
    fn from_iter<I: IntoIterator<Item = KeySet>>(sets: I) -> Self {
        Self {
            keys: sets.into_iter().flat_map(|set| set.keys).collect(),
        }
    }
}

/// Returns the key's thumbprint (RFC 7638), which usher uses as its id.
pub(crate) fn thumbprint(key: &VerifyingKey) -> String {
    let canonical = format!(
        r#"{{"crv":"Ed25519","kty":"OKP","x":"{}"}}"#,
        URL_SAFE_NO_PAD.encode(key)
    );
    URL_SAFE_NO_PAD.encode(Sha256::digest(canonical))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_thumbprint_matches_the_example_in_rfc_8037() {
        let set: KeySet = serde_json::from_str(
            r#"{"keys":[
                {"kty":"RSA","n":"AQAB"},
                {"crv":"Ed25519","x":"11qYAYKxCrfVS_7TyWQHOg7hcvPapiMlrwIaaPcHURo"}
            ]}"#,
        )
        .unwrap();
        let ids: Vec<_> = set
            .ed25519_keys()
            .map(|(_, key)| thumbprint(&key))
            .collect();
        assert_eq!(ids, ["kPrK_qmxVWaYVA9wwBF6Iuo3vVzz7TxHCTwXBygrS4k"]);
    }
}
