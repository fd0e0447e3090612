//! The client's side of `/route/`.

use std::time::Duration;

use bytes::Bytes;
use http::header::RETRY_AFTER;
use serde_json::json;

use super::{
    client::{CallError, Client, client, read_json, read_start},
    tls::certificates,
};
use crate::protocol::{base_url::BaseUrl, control::CA_CERT_PATH, route::Ticket, secret::Secret};

/// The gateway answers within 3 s; the rest is for the network.
const TIMEOUT: Duration = Duration::from_secs(10);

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

/// Why no ticket was had.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RouteError {
    /// The client could not be made.
    #[error("{0}")]
    Setup(String),
    /// No gateway answered.
    #[error("{0}")]
    Unreachable(String),
    /// The gateway said no.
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
    /// A client of the gateway at this URL.
    pub fn new(gateway: &str, api_key: &str) -> Result<Self, RouteError> {
        Ok(Self {
            gateway: gateway.parse().map_err(RouteError::Setup)?,
            api_key: api_key
                .parse()
                .map_err(|why: &str| RouteError::Setup(why.into()))?,
            http: client().map_err(|error| RouteError::Setup(format!("{error:#}")))?,
        })
    }

    /// The certificate of the gateway's authority for workers, in PEM. It is as trustworthy as the tickets are.
    pub(crate) async fn authority(&self) -> Option<Bytes> {
        let response = self
            .http
            .get(self.gateway.join(CA_CERT_PATH))
            .timeout(TIMEOUT / 5)
            .send()
            .await
            .ok()?;
        read_start(response, 64 << 10)
            .await
            .ok()
            .filter(|pem| certificates(pem).is_ok())
    }

    /// Asks for a ticket to run about `cost` tokens of work on `endpoint`.
    pub async fn route(&self, endpoint: &str, cost: u32) -> Result<Ticket, RouteError> {
        let request = self
            .http
            .post(self.gateway.join("/route/"))
            .bearer_auth(self.api_key.expose());
        let response = request
            .json(&json!({"endpoint": endpoint, "cost": cost}))
            .timeout(TIMEOUT)
            .send()
            .await;
        let seconds = response.as_ref().ok().and_then(|response| {
            response
                .headers()
                .get(RETRY_AFTER)?
                .to_str()
                .ok()?
                .parse()
                .ok()
        });
        let (answer, retry_after) = (
            async { read_json(response?).await }.await,
            seconds.map(Duration::from_secs),
        );
        answer.map_err(|error| match error {
            CallError::Refused { status, code: Some(code), message } => {
                RouteError::Refused { status: status.as_u16(), code, message, retry_after }
            }
            other => RouteError::Unreachable(format!(
                "no gateway answers at {} ({other}); check the URL, and that `usher serve` is running",
                self.gateway
            )),
        })
    }
}
