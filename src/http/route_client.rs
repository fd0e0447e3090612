//! The library's client for the ticket flow: it asks a gateway's `/route/` for a ticket.

use std::time::Duration;

use bytes::Bytes;
use http::header::RETRY_AFTER;
use reqwest::Response;
use serde_json::json;

use super::{
    client::{CallError, Client, client, read_json, read_limited},
    tls::certificates,
};
use crate::protocol::{base_url::BaseUrl, control::CA_CERT_PATH, route::Ticket, secret::Secret};

/// Time limit for a call to `/route/`. The gateway answers within 3 s, and the rest is for the
/// network.
const ROUTE_TIMEOUT: Duration = Duration::from_secs(10);
/// Time limit for fetching the gateway's CA certificate, which it serves without waiting.
const AUTHORITY_TIMEOUT: Duration = Duration::from_secs(2);
/// Reading that certificate stops once it is longer than this many bytes.
const MAX_AUTHORITY_BYTES: usize = 64 << 10;

/// Asks a gateway for tickets. Clones share their connections.
///
/// ```no_run
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let gateway = usher::RouteClient::new("http://127.0.0.1:8080", "demo")?;
/// let ticket = gateway.route("demo", 256).await?;
/// let reply = reqwest::Client::new()
///     .post(format!("{}/generate", ticket.url))
///     .bearer_auth(&ticket.signature)
///     .body(r#"{"inputs": "Hello"}"#)
///     .send()
///     .await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct RouteClient {
    http: Client,
    gateway: BaseUrl,
    api_key: Secret,
}

/// Why a [`RouteClient`] could not be made, or got no ticket.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RouteError {
    /// The client could not be made.
    #[error("{0}")]
    Setup(String),
    /// No gateway answered.
    #[error("{0}")]
    Unreachable(String),
    /// The gateway refused the request.
    #[error("{message}")]
    #[non_exhaustive]
    Refused {
        /// The HTTP status. After a 503, asking again later may succeed.
        status: u16,
        /// A stable name for the cause, such as `no_room`.
        code: String,
        /// The cause and its fix, for people.
        message: String,
        /// When to ask again. With the code `starting`, that is when a worker is expected.
        retry_after: Option<Duration>,
    },
}

impl RouteClient {
    /// Makes a client for the gateway at the URL `gateway`. No connection is opened yet.
    pub fn new(gateway: &str, api_key: &str) -> Result<Self, RouteError> {
        Ok(Self {
            gateway: gateway.parse().map_err(RouteError::Setup)?,
            api_key: api_key
                .parse()
                .map_err(|why: &str| RouteError::Setup(why.into()))?,
            http: client().map_err(|error| RouteError::Setup(format!("{error:#}")))?,
        })
    }

    /// Fetches the PEM certificate of the authority (CA) that signs the workers' certificates, if
    /// the gateway has one. It comes the same way as the tickets, so it is as trustworthy.
    pub(crate) async fn authority(&self) -> Option<Bytes> {
        let request = self.http.get(self.gateway.join(CA_CERT_PATH));
        let response = request.timeout(AUTHORITY_TIMEOUT).send().await.ok()?;
        let pem = read_limited(response, MAX_AUTHORITY_BYTES).await.ok()?;
        certificates(&pem).is_ok().then_some(pem)
    }

    /// Asks for a ticket for a request to `endpoint` that will generate about `cost` tokens. The
    /// ticket's `signature` is the whole signed token, to send to its `url` as the Bearer token.
    pub async fn route(&self, endpoint: &str, cost: u32) -> Result<Ticket, RouteError> {
        let response = self
            .http
            .post(self.gateway.join("/route/"))
            .bearer_auth(self.api_key.expose())
            .json(&json!({"endpoint": endpoint, "cost": cost}))
            .timeout(ROUTE_TIMEOUT)
            .send()
            .await
            .map_err(|error| self.no_gateway(&error.into()))?;
        let retry_after = retry_after(&response);
        read_json(response).await.map_err(|error| match error {
            CallError::Refused {
                status,
                code: Some(code),
                message,
            } => RouteError::Refused {
                status: status.as_u16(),
                code,
                message,
                retry_after,
            },
            other => self.no_gateway(&other),
        })
    }

    /// Makes the error for a call that got no answer, or an answer that is not usher's.
    fn no_gateway(&self, cause: &CallError) -> RouteError {
        RouteError::Unreachable(format!(
            "no gateway answers at {} ({cause}); check the URL, and that `usher serve` is running",
            self.gateway
        ))
    }
}

/// Reads a `Retry-After` header that gives whole seconds.
fn retry_after(response: &Response) -> Option<Duration> {
    let seconds = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    seconds.parse().ok().map(Duration::from_secs)
}
