//! The TLS key of a sidecar whose certificate comes from a gateway. The key is generated at the
//! start, and its private half never leaves the process.

use anyhow::Context;
use base64::{Engine as _, engine::general_purpose::STANDARD};
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256};

use crate::http::tls::Certificate;

/// A P-256 key pair, and the certificate that a gateway has issued for it.
pub struct TlsKey {
    key_pair: KeyPair,
    /// The certificate that the listener serves. It is empty until the first join.
    pub certificate: Certificate,
}

impl TlsKey {
    pub fn generate() -> anyhow::Result<Self> {
        Ok(Self {
            key_pair: KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?,
            certificate: Certificate::default(),
        })
    }

    /// Returns the public key in the form that a join request carries.
    pub fn public_key_base64(&self) -> String {
        STANDARD.encode(self.key_pair.public_key_raw())
    }

    /// Starts to serve the certificate chain from a gateway's join response. Fails if the response
    /// had none, or an unusable one.
    pub fn install_certificate(&self, pem: Option<&str>) -> anyhow::Result<()> {
        let chain = pem.context("it gave no certificate")?;
        self.certificate
            .replace(chain.as_bytes(), self.key_pair.serialize_pem().as_bytes())
    }
}
