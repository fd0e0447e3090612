//! Calls to gateways, sidecars and engines.

use std::{
    error::Error,
    fmt, io,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Context;
use bytes::{Bytes, BytesMut};
use futures_util::future::BoxFuture;
use http::{HeaderMap, Method, StatusCode};
use reqwest::{
    RequestBuilder, Response,
    dns::{Addrs, Name, Resolve, Resolving},
    redirect,
};
use rustls::pki_types::CertificateDer;
use serde::de::DeserializeOwned;

use super::tls;
use crate::{
    config::AllowList,
    dialect::error_message,
    protocol::{AGENT, error::ErrorBody},
    text::excerpt,
};

/// uvicorn and llama.cpp close an idle connection after 5 s. Reusing one just then would lose the request.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Enough for the status of the largest pool.
const MAX_JSON_REPLY: usize = 32 << 20;
pub const MAX_ERROR_REPLY: usize = 64 << 10;

/// What `--ca-cert` adds to the system's authorities, for every client of this process.
static AUTHORITIES: OnceLock<Vec<CertificateDer>> = OnceLock::new();

pub fn trust_everywhere(pem: &[u8]) -> anyhow::Result<()> {
    let _ = AUTHORITIES.set(tls::certificates(pem)?);
    Ok(())
}

#[derive(Clone)]
pub struct Client {
    calls: reqwest::Client,
    /// The TLS settings and the resolver, which the client for inference shares.
    pub tls: Arc<rustls::ClientConfig>,
    pub resolver: Resolver,
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}

pub fn client() -> anyhow::Result<Client> {
    client_with(&HeaderMap::new(), None)
}

/// `headers` go with every call that is not inference. Here and below, `authority` is a gateway's own, in PEM.
pub fn client_with(headers: &HeaderMap, authority: Option<&[u8]>) -> anyhow::Result<Client> {
    Client::new(headers.clone(), authority, Resolver(None))
}

/// A client that resolves names only to allowed addresses. The check is part of each connection, so a name cannot
/// pass it and then change. Literal addresses are not resolved: check those beforehand.
pub fn guarded_client(allowed: &AllowList, authority: &[u8]) -> anyhow::Result<Client> {
    Client::new(
        HeaderMap::new(),
        Some(authority),
        Resolver(Some(allowed.clone())),
    )
}

impl Client {
    fn new(
        headers: HeaderMap,
        authority: Option<&[u8]>,
        resolver: Resolver,
    ) -> anyhow::Result<Self> {
        let mut more = authority
            .map(tls::certificates)
            .transpose()?
            .unwrap_or_default();
        more.extend(AUTHORITIES.get().into_iter().flatten().cloned());
        let tls = tls::client_config(more).context("cannot set up an HTTP client")?;
        let calls = reqwest::Client::builder()
            .user_agent(AGENT)
            .default_headers(headers)
            .no_proxy()
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .dns_resolver(resolver.clone())
            .tls_backend_preconfigured(tls.clone())
            .build()?;
        Ok(Self {
            calls,
            tls: tls.into(),
            resolver,
        })
    }

    pub fn request(&self, method: Method, url: String) -> RequestBuilder {
        self.calls.request(method, url)
    }

    pub fn get(&self, url: String) -> RequestBuilder {
        self.calls.get(url)
    }

    pub fn post(&self, url: String) -> RequestBuilder {
        self.calls.post(url)
    }
}

/// Without a list, every address is allowed.
#[derive(Clone)]
pub struct Resolver(Option<AllowList>);

impl Resolver {
    pub fn find(
        &self,
        name: &str,
    ) -> BoxFuture<'static, io::Result<std::vec::IntoIter<SocketAddr>>> {
        let (name, allowed) = (name.to_owned(), self.0.clone());
        Box::pin(async move {
            let found = tokio::net::lookup_host((name, 0)).await?.collect();
            Ok(match allowed {
                Some(allowed) => keep_allowed(found, &allowed)
                    .map_err(io::Error::other)?
                    .into_iter(),
                None => found.into_iter(),
            })
        })
    }
}

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let found = self.find(name.as_str());
        Box::pin(async { Ok(Box::new(found.await?) as Addrs) })
    }
}

fn keep_allowed(
    mut found: Vec<SocketAddr>,
    allowed: &AllowList,
) -> Result<Vec<SocketAddr>, String> {
    let mut refusal = None;
    found.retain(|address| {
        allowed
            .check(address.ip())
            .map_err(|why| refusal = Some(why))
            .is_ok()
    });
    refusal.filter(|_| found.is_empty()).map_or(Ok(found), Err)
}

pub fn root_cause(error: &reqwest::Error) -> String {
    if error.is_timeout() {
        CallError::TimedOut.to_string()
    } else {
        bottom_of(error)
    }
}

/// What went wrong at the bottom of an error, without the URL and the layers above it.
pub fn bottom_of(mut cause: &dyn Error) -> String {
    while let Some(deeper) = cause.source() {
        cause = deeper;
    }
    let text = cause.to_string();
    if text.contains("UnknownIssuer") {
        return "its certificate is not from a known authority; give that authority with --ca-cert"
            .into();
    } else if text.contains("CaUsedAsEndEntity") {
        return "its certificate is an authority's; make one with `openssl req … -addext basicConstraints=CA:FALSE`"
            .into();
    }
    excerpt(text.split(" (os error").next().unwrap_or_default(), 300)
}

/// Why a call that expects JSON did not get it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    #[error("{0}")]
    Unreachable(String),
    #[error("no answer in time")]
    TimedOut,
    /// `code` is set if usher itself refused.
    #[error("{message} (HTTP {})", status.as_u16())]
    Refused {
        status: StatusCode,
        code: Option<String>,
        message: String,
    },
    #[error("its answer is not the expected JSON")]
    Unreadable,
    /// The transport knows that the server cannot take requests. The text follows "the engine at URL".
    #[error("{0}")]
    Unhealthy(String),
}

impl CallError {
    pub fn refusal(status: StatusCode, body: &[u8]) -> Self {
        if let Ok(ErrorBody { error }) = serde_json::from_slice(body) {
            return Self::Refused {
                status,
                code: Some(excerpt(&error.code, 40)),
                message: excerpt(&error.message, 600),
            };
        }
        let message =
            Some(error_message(body)).filter(|text| !text.is_empty() && !text.starts_with('<'));
        let message =
            message.unwrap_or_else(|| status.canonical_reason().unwrap_or("refused").into());
        Self::Refused {
            status,
            code: None,
            message,
        }
    }
}

impl From<reqwest::Error> for CallError {
    fn from(error: reqwest::Error) -> Self {
        if error.is_timeout() {
            Self::TimedOut
        } else {
            Self::Unreachable(root_cause(&error))
        }
    }
}

pub async fn call<T: DeserializeOwned>(request: RequestBuilder) -> Result<T, CallError> {
    read_json(request.send().await?).await
}

pub async fn read_json<T: DeserializeOwned>(response: Response) -> Result<T, CallError> {
    let response = succeed(response).await?;
    serde_json::from_slice(&read_start(response, MAX_JSON_REPLY).await?)
        .map_err(|_| CallError::Unreadable)
}

/// Passes a 2xx response on, and reads the reason out of any other.
pub async fn succeed(response: Response) -> Result<Response, CallError> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    Err(CallError::refusal(
        status,
        &read_start(response, MAX_ERROR_REPLY)
            .await
            .unwrap_or_default(),
    ))
}

/// Reads a body until it ends or has passed `limit`.
pub async fn read_start(mut response: Response, limit: usize) -> reqwest::Result<Bytes> {
    let mut body = BytesMut::new();
    while body.len() <= limit
        && let Some(chunk) = response.chunk().await?
    {
        body.extend_from_slice(&chunk);
    }
    Ok(body.freeze())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_only_its_allowed_addresses() {
        let (metadata, worker) = (
            "169.254.169.254:0".parse().unwrap(),
            "10.0.0.5:0".parse().unwrap(),
        );
        assert_eq!(
            keep_allowed(vec![metadata, worker], &AllowList::default()),
            Ok(vec![worker])
        );
        assert!(
            keep_allowed(vec![metadata], &AllowList::default())
                .unwrap_err()
                .contains("link-local")
        );
    }
}
