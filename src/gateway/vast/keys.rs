//! The secrets that Vast's clients and workers need. None of them fetches a key twice, so all are stored.

use std::{collections::HashMap, sync::Arc};

use anyhow::Context;
use aws_lc_rs::{
    encoding::AsDer,
    hmac,
    rand::SystemRandom,
    rsa::{KeyPair, KeySize},
    signature::{KeyPair as _, RSA_PKCS1_SHA256},
};
use base64::{
    Engine as _,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};

use crate::{
    config::{Config, Key},
    store::Store,
};

const ROUTE_KEY_PREFIX: &str = "route.";

pub struct VastKeys {
    for_routing: hmac::Key,
    pub(super) for_workers: HashMap<Arc<str>, WorkerKey>,
}

impl VastKeys {
    pub async fn load(store: &Store, config: &Config) -> anyhow::Result<Self> {
        let for_routing = store
            .secret("route keys", || Ok(rand::random::<[u8; 32]>().into()))
            .await?;
        let mut for_workers = HashMap::new();
        for (name, vast) in config
            .endpoints
            .iter()
            .filter_map(|endpoint| Some((&endpoint.name, endpoint.vast.as_ref()?)))
        {
            let generate = || {
                Ok(KeyPair::generate(KeySize::Rsa2048)?
                    .as_der()?
                    .as_ref()
                    .to_vec())
            };
            let key = store
                .secret(&format!("vast {} {name}", vast.key_version), generate)
                .await?;
            for_workers.insert(
                name.clone(),
                WorkerKey::read(&key).context("a key for Vast's workers is damaged")?,
            );
        }
        Ok(Self {
            for_routing: hmac::Key::new(hmac::HMAC_SHA256, &for_routing),
            for_workers,
        })
    }

    /// The SDK hands its endpoint's key to every worker, so it is given one that is good for nothing but `/route/`
    /// there. It stands for the key that asked, and ends when that one does.
    pub(super) fn route_key(&self, key: &Key, endpoint: &str) -> String {
        let proof = hmac::sign(
            &self.for_routing,
            format!("{} {} {endpoint}", key.digest.hex(), key.name).as_bytes(),
        );
        format!(
            "{ROUTE_KEY_PREFIX}{}.{}",
            URL_SAFE_NO_PAD.encode(&*key.name),
            URL_SAFE_NO_PAD.encode(proof)
        )
    }

    /// The name of the key that a route key claims to stand for.
    pub(super) fn claimed_by(route_key: &str) -> Option<String> {
        let (name, _) = route_key.strip_prefix(ROUTE_KEY_PREFIX)?.split_once('.')?;
        String::from_utf8(URL_SAFE_NO_PAD.decode(name).ok()?).ok()
    }
}

/// One endpoint's RSA key.
pub struct WorkerKey {
    pair: KeyPair,
    pub public_pem: String,
}

impl WorkerKey {
    fn read(pkcs8: &[u8]) -> Option<Self> {
        let pair = KeyPair::from_pkcs8(pkcs8).ok()?;
        let public = pem::Pem::new("PUBLIC KEY", pair.public_key().as_der().ok()?.as_ref());
        Some(Self {
            public_pem: pem::encode_config(
                &public,
                pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF),
            ),
            pair,
        })
    }

    /// It takes about a millisecond.
    pub fn sign(&self, message: &str) -> Option<String> {
        let mut signature = vec![0; self.pair.public_modulus_len()];
        self.pair
            .sign(
                &RSA_PKCS1_SHA256,
                &SystemRandom::new(),
                message.as_bytes(),
                &mut signature,
            )
            .ok()?;
        Some(STANDARD.encode(signature))
    }
}
