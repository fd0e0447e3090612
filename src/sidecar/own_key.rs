//! A sidecar's TLS key. It is made at the start and never leaves the process; a gateway certifies it.

use anyhow::Context;
use base64::{Engine as _, engine::general_purpose::STANDARD};
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256};

use crate::http::tls::Certificate;

pub struct OwnKey {
    pair: KeyPair,
    pub certificate: Certificate,
}

impl OwnKey {
    pub fn new() -> anyhow::Result<Self> {
        Ok(Self {
            pair: KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?,
            certificate: Certificate::default(),
        })
    }

    pub fn public(&self) -> String {
        STANDARD.encode(self.pair.public_key_raw())
    }

    pub fn certified(&self, pem: Option<&str>) -> anyhow::Result<()> {
        let chain = pem.context("it gave no certificate")?;
        self.certificate
            .replace(chain.as_bytes(), self.pair.serialize_pem().as_bytes())
    }
}
