//! The kept connections of the general HTTP client.
//!
//! reqwest cannot close a chosen connection. So when a host name has moved to another address, the
//! whole reqwest client is replaced. Calls that are under way finish on the old one.

use std::time::Instant;

use http::HeaderMap;
use parking_lot::Mutex;
use reqwest::redirect;
use rustls::ClientConfig;

use super::{CONNECT_TIMEOUT, IDLE_TIMEOUT, Resolver};
use crate::protocol::AGENT;

/// A reqwest client, and the settings from which it can be made again.
pub struct KeptConnections {
    settings: ReqwestSettings,
    /// The present client, and when it was made.
    current: Mutex<(reqwest::Client, Instant)>,
}

/// What differs between usher's reqwest clients.
pub struct ReqwestSettings {
    /// The headers that are added to every call.
    pub headers: HeaderMap,
    pub tls: ClientConfig,
    pub resolver: Resolver,
}

impl ReqwestSettings {
    fn build(&self) -> reqwest::Result<reqwest::Client> {
        reqwest::Client::builder()
            .user_agent(AGENT)
            .default_headers(self.headers.clone())
            .no_proxy()
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .dns_resolver(self.resolver.clone())
            .tls_backend_preconfigured(self.tls.clone())
            .build()
    }
}

impl KeptConnections {
    pub fn new(settings: ReqwestSettings) -> reqwest::Result<Self> {
        let current = Mutex::new((settings.build()?, Instant::now()));
        Ok(Self { settings, current })
    }

    /// Returns a client that has no connection to a former address of the host of `url`.
    pub fn client_for(&self, url: &str) -> reqwest::Client {
        let moved_at = self.settings.resolver.last_move(url);
        let (client, made_at) = &mut *self.current.lock();
        // These settings have made a client before, so they do not fail now.
        if moved_at.is_some_and(|moved_at| moved_at >= *made_at)
            && let Ok(new_client) = self.settings.build()
        {
            *client = new_client;
            *made_at = Instant::now();
        }
        client.clone()
    }
}
