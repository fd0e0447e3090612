//! The secrets behind Vast's protocol: route keys, which its Python SDK uses in place of API keys,
//! and RSA keys, which sign the tickets for PyWorker, Vast's own sidecar.
//!
//! Neither the SDK nor a PyWorker fetches its key a second time, so the secrets are kept in the
//! store (the database) and survive a restart.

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
    config::{Config, KeyConfig},
    store::Store,
};

const ROUTE_KEY_PREFIX: &str = "route.";

/// All secrets of the Vast support, as loaded at the start.
pub struct VastKeys {
    pub(super) route_keys: RouteKeys,
    /// The key of each endpoint that takes PyWorkers, by the endpoint's name.
    pub(super) ticket_keys: HashMap<Arc<str>, RsaKey>,
}

impl VastKeys {
    /// Loads the secrets from the store, and generates those that it does not have yet.
    pub async fn load(store: &Store, config: &Config) -> anyhow::Result<Self> {
        let generate_hmac_key = || Ok(rand::random::<[u8; 32]>().into());
        let hmac_key = store
            .get_or_create_secret("route keys", generate_hmac_key)
            .await?;

        let mut ticket_keys = HashMap::new();
        for endpoint in &config.endpoints {
            let Some(settings) = &endpoint.vast else {
                continue;
            };
            let secret_name = format!("vast {} {}", settings.key_version, endpoint.name);
            let generate = || {
                Ok(KeyPair::generate(KeySize::Rsa2048)?
                    .as_der()?
                    .as_ref()
                    .to_vec())
            };
            let pkcs8 = store.get_or_create_secret(&secret_name, generate).await?;
            let key = RsaKey::from_pkcs8(&pkcs8).context("a key for Vast's workers is damaged")?;
            ticket_keys.insert(endpoint.name.clone(), key);
        }
        Ok(Self {
            route_keys: RouteKeys(hmac::Key::new(hmac::HMAC_SHA256, &hmac_key)),
            ticket_keys,
        })
    }
}

/// Derives route keys, which the SDK is given in place of an API key.
///
/// The SDK sends its endpoint's key to every worker that it calls. So it gets a key that is good
/// only for `/route/` at that endpoint. A route key stands for one secret of an API key, and ends
/// when that secret does: with the key, or with the grace period after a rotation.
pub struct RouteKeys(hmac::Key);

impl RouteKeys {
    /// Returns the route key of an API key for one endpoint: `route.NAME.MAC`, both parts in
    /// base64.
    pub fn derive(&self, key: &KeyConfig, endpoint: &str) -> String {
        let message = format!("{} {} {endpoint}", key.digest.hex(), key.name);
        let mac = URL_SAFE_NO_PAD.encode(hmac::sign(&self.0, message.as_bytes()));
        let name = URL_SAFE_NO_PAD.encode(&*key.name);
        format!("{ROUTE_KEY_PREFIX}{name}.{mac}")
    }

    /// Reads the name of the API key out of a route key, without verifying anything.
    pub fn unverified_key_name(route_key: &str) -> Option<String> {
        let (name, _) = route_key.strip_prefix(ROUTE_KEY_PREFIX)?.split_once('.')?;
        String::from_utf8(URL_SAFE_NO_PAD.decode(name).ok()?).ok()
    }
}

/// The key with which the tickets for one endpoint's PyWorkers are signed.
pub struct RsaKey {
    pair: KeyPair,
    pub public_pem: String,
}

impl RsaKey {
    fn from_pkcs8(pkcs8: &[u8]) -> Option<Self> {
        let pair = KeyPair::from_pkcs8(pkcs8).ok()?;
        let public_key = pem::Pem::new("PUBLIC KEY", pair.public_key().as_der().ok()?.as_ref());
        let unix_lines = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        Some(Self {
            public_pem: pem::encode_config(&public_key, unix_lines),
            pair,
        })
    }

    /// Returns the signature of a message in base64, or `None` if signing fails. This takes about a
    /// millisecond of CPU.
    pub fn sign(&self, message: &str) -> Option<String> {
        let mut signature = vec![0; self.pair.public_modulus_len()];
        let random = SystemRandom::new();
        self.pair
            .sign(
                &RSA_PKCS1_SHA256,
                &random,
                message.as_bytes(),
                &mut signature,
            )
            .ok()?;
        Some(STANDARD.encode(signature))
    }
}
