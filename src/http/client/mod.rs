//! The HTTP client for ordinary calls to gateways, sidecars and engines.
//!
//! It is reqwest with usher's settings: no proxy, no redirects, and optionally a list of the
//! addresses that host names may resolve to.

mod connections;
mod error;
mod moves;
mod resolver;
mod response;

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Context;
use http::{HeaderMap, Method};
use reqwest::RequestBuilder;
use rustls::pki_types::CertificateDer;

use self::connections::{KeptConnections, ReqwestSettings};
pub use self::{
    error::{CallError, innermost_message, root_cause},
    resolver::Resolver,
    response::{MAX_ERROR_REPLY, fetch_json, read_json, read_limited, require_success},
};
use super::tls;
use crate::config::AllowList;

/// How long an idle connection is kept for reuse, for inference requests too. uvicorn and llama.cpp
/// close theirs after 5 s, and a request that is sent just then would be lost.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// Time limit for opening a connection, including the name lookup and the TLS handshake.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The certificate authorities from `--ca-cert`, which are trusted beside the system's.
static EXTRA_AUTHORITIES: OnceLock<Vec<CertificateDer>> = OnceLock::new();

/// Makes every [`Client`] that is created from here on trust the authorities in `pem`. Only the
/// first call has an effect.
pub fn trust_extra_authorities(pem: &[u8]) -> anyhow::Result<()> {
    let _ = EXTRA_AUTHORITIES.set(tls::certificates(pem)?);
    Ok(())
}

/// An HTTP client. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    connections: Arc<KeptConnections>,
    /// The TLS settings, which the client for inference requests shares.
    pub tls: Arc<rustls::ClientConfig>,
    /// The name resolver, which the client for inference requests shares.
    pub resolver: Resolver,
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}

/// Makes a client that may connect to any address.
pub fn client() -> anyhow::Result<Client> {
    client_with(&HeaderMap::new(), None)
}

/// Makes a client that adds `headers` to its calls (but not to inference requests), and also trusts
/// `authority`, a gateway's CA certificate in PEM.
pub fn client_with(headers: &HeaderMap, authority: Option<&[u8]>) -> anyhow::Result<Client> {
    Client::new(headers.clone(), authority, Resolver::unrestricted())
}

/// Makes a client that resolves names only to `allowed` addresses, and also trusts `authority`, a
/// gateway's CA certificate in PEM.
///
/// The check is part of each connection, so a name cannot pass it and then change (DNS rebinding).
/// A URL with a literal IP address is never resolved, so the caller must check that beforehand.
pub fn guarded_client(allowed: &AllowList, authority: &[u8]) -> anyhow::Result<Client> {
    let resolver = Resolver::restricted_to(allowed.clone());
    Client::new(HeaderMap::new(), Some(authority), resolver)
}

/// Makes a client that resolves names with `lookup`, and asks it again after every request.
#[cfg(test)]
pub fn client_with_lookup(lookup: Box<moves::NameLookup>) -> anyhow::Result<Client> {
    let watcher = moves::NameWatcher::new(lookup, Duration::ZERO);
    Client::new(HeaderMap::new(), None, Resolver::new(None, watcher))
}

impl Client {
    fn new(
        headers: HeaderMap,
        authority: Option<&[u8]>,
        resolver: Resolver,
    ) -> anyhow::Result<Self> {
        let mut authorities = match authority {
            Some(pem) => tls::certificates(pem)?,
            None => Vec::new(),
        };
        if let Some(extra) = EXTRA_AUTHORITIES.get() {
            authorities.extend_from_slice(extra);
        }
        let tls = tls::client_config(authorities).context("cannot set up an HTTP client")?;
        let connections = KeptConnections::new(ReqwestSettings {
            headers,
            tls: tls.clone(),
            resolver: resolver.clone(),
        })?;
        Ok(Self {
            connections: connections.into(),
            tls: tls.into(),
            resolver,
        })
    }

    pub fn request(&self, method: Method, url: String) -> RequestBuilder {
        self.connections.client_for(&url).request(method, url)
    }

    pub fn get(&self, url: String) -> RequestBuilder {
        self.request(Method::GET, url)
    }

    pub fn post(&self, url: String) -> RequestBuilder {
        self.request(Method::POST, url)
    }
}
