//! Calls to gateways, sidecars and engines.

use std::{error::Error, net::SocketAddr, sync::OnceLock, time::Duration};

use anyhow::Context;
use bytes::{Bytes, BytesMut};
use reqwest::{
    Certificate, Client, ClientBuilder, RequestBuilder, Response, StatusCode,
    dns::{Addrs, Name, Resolve, Resolving},
    redirect,
};
use serde::de::DeserializeOwned;

use super::tls;
use crate::{
    config::AllowList,
    dialect::error_message,
    wire::{error::ErrorBody, excerpt},
};

/// uvicorn and llama.cpp close an idle connection after 5 s. Reusing one just then would lose the request.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Enough for the status of the largest pool.
const MAX_JSON_REPLY: usize = 32 << 20;
const MAX_ERROR_REPLY: usize = 64 << 10;

/// What `--ca-cert` adds to the system's authorities, for every client of this process.
static AUTHORITIES: OnceLock<Vec<Certificate>> = OnceLock::new();

pub fn trust_everywhere(pem: &[u8]) -> anyhow::Result<()> {
    let _ = AUTHORITIES.set(authorities(pem)?);
    Ok(())
}

pub fn client() -> anyhow::Result<Client> {
    build(None, |builder| builder)
}

/// Here and below, `authority` is a gateway's own, in PEM.
pub fn client_with(headers: &http::HeaderMap, authority: Option<&[u8]>) -> anyhow::Result<Client> {
    build(authority, |builder| builder.default_headers(headers.clone()))
}

/// A client that resolves names only to allowed addresses. The check is part of each connection, so a name cannot
/// pass it and then change. Literal addresses are not resolved: check those beforehand.
pub fn guarded_client(allowed: &AllowList, authority: &[u8]) -> anyhow::Result<Client> {
    build(Some(authority), |builder| builder.dns_resolver(GuardedResolver(allowed.clone())))
}

fn build(authority: Option<&[u8]>, adjust: impl Fn(ClientBuilder) -> ClientBuilder) -> anyhow::Result<Client> {
    let builder = || {
        adjust(Client::builder())
            .user_agent(concat!("usher/", env!("CARGO_PKG_VERSION")))
            .no_proxy()
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
    };
    let mut more = authority.map(authorities).transpose()?.unwrap_or_default();
    more.extend(AUTHORITIES.get().into_iter().flatten().cloned());
    // A machine without root certificates can still speak plain HTTP.
    let built = builder().tls_certs_merge(more.clone()).build().or_else(|_| builder().tls_certs_only(more).build());
    built.context("cannot set up an HTTP client")
}

fn authorities(pem: &[u8]) -> anyhow::Result<Vec<Certificate>> {
    tls::certificates(pem)?.iter().map(|der| Ok(Certificate::from_der(der)?)).collect()
}

struct GuardedResolver(AllowList);

impl Resolve for GuardedResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let allowed = self.0.clone();
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await?;
            Ok(Box::new(keep_allowed(found.collect(), &allowed)?.into_iter()) as Addrs)
        })
    }
}

fn keep_allowed(mut found: Vec<SocketAddr>, allowed: &AllowList) -> Result<Vec<SocketAddr>, String> {
    let mut refusal = None;
    found.retain(|address| allowed.check(address.ip()).map_err(|why| refusal = Some(why)).is_ok());
    refusal.filter(|_| found.is_empty()).map_or(Ok(found), Err)
}

/// What went wrong at the bottom of an error, without the URL and the layers above it.
pub fn root_cause(error: &reqwest::Error) -> String {
    if error.is_timeout() {
        return "no answer in time".into();
    }
    let mut cause: &dyn Error = error;
    while let Some(deeper) = cause.source() {
        cause = deeper;
    }
    let text = cause.to_string();
    if text.contains("UnknownIssuer") {
        return "its certificate is not from a known authority; give that authority with --ca-cert".into();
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
    Refused { status: StatusCode, code: Option<String>, message: String },
    #[error("its answer is not the expected JSON")]
    Unreadable,
}

impl From<reqwest::Error> for CallError {
    fn from(error: reqwest::Error) -> Self {
        if error.is_timeout() { Self::TimedOut } else { Self::Unreachable(root_cause(&error)) }
    }
}

pub async fn call<T: DeserializeOwned>(request: RequestBuilder) -> Result<T, CallError> {
    read_json(request.send().await?).await
}

pub async fn read_json<T: DeserializeOwned>(response: Response) -> Result<T, CallError> {
    let response = succeed(response).await?;
    serde_json::from_slice(&read_start(response, MAX_JSON_REPLY).await?).map_err(|_| CallError::Unreadable)
}

/// Passes a 2xx response on, and reads the reason out of any other.
pub async fn succeed(response: Response) -> Result<Response, CallError> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body = read_start(response, MAX_ERROR_REPLY).await.unwrap_or_default();
    Err(match serde_json::from_slice(&body) {
        Ok(ErrorBody { error }) => {
            CallError::Refused { status, code: Some(excerpt(&error.code, 40)), message: excerpt(&error.message, 600) }
        }
        Err(_) => {
            let message = Some(error_message(&body)).filter(|text| !text.is_empty() && !text.starts_with('<'));
            let message = message.unwrap_or_else(|| status.canonical_reason().unwrap_or("refused").into());
            CallError::Refused { status, code: None, message }
        }
    })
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
        let (metadata, worker) = ("169.254.169.254:0".parse().unwrap(), "10.0.0.5:0".parse().unwrap());
        assert_eq!(keep_allowed(vec![metadata, worker], &AllowList::default()), Ok(vec![worker]));
        assert!(keep_allowed(vec![metadata], &AllowList::default()).unwrap_err().contains("link-local"));
    }
}
