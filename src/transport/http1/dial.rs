//! Opens TCP and TLS connections, with the general HTTP client's trusted authorities and resolver.
//! The resolver checks a name against the allowed addresses. A literal IP address is not checked.

use std::{error::Error, sync::Arc, time::Duration};

use hyper_util::client::{
    legacy::connect::{HttpConnector, dns::Name, proxy},
    proxy::matcher::Intercept,
};
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::either::Either;
use tower::{ServiceExt, service_fn};

use crate::{
    http::client::{CONNECT_TIMEOUT, CallError, Client, Resolver, innermost_message},
    protocol::base_url::BaseUrl,
};

/// How often TCP keepalive checks on a silent server, to find out if its machine has gone.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);
/// Unanswered keepalive packets after which the connection fails. On Linux, the timeout for
/// unacknowledged data ends it first, after two intervals.
const KEEPALIVE_RETRIES: u32 = 3;

/// A plain (`Left`) or TLS (`Right`) connection.
pub type Socket = Either<TcpStream, Box<TlsStream<TcpStream>>>;

type BoxError = Box<dyn Error + Send + Sync>;

/// Opens connections to servers.
pub struct Dialer {
    tls: Arc<ClientConfig>,
    pub(super) resolver: Resolver,
}

impl Dialer {
    /// Makes a dialer that shares `client`'s trusted authorities and name resolver.
    pub fn new(client: &Client) -> Self {
        Self {
            tls: client.tls.clone(),
            resolver: client.resolver.clone(),
        }
    }

    /// Connects to `server` within [`CONNECT_TIMEOUT`], with TLS if its URL is `https`.
    pub async fn dial(&self, server: &BaseUrl) -> Result<Socket, CallError> {
        self.dial_via(None, server).await
    }

    /// Does the same as [`Self::dial`] through any HTTP proxy, with its method CONNECT.
    pub async fn dial_via(
        &self,
        proxy: Option<&Intercept>,
        server: &BaseUrl,
    ) -> Result<Socket, CallError> {
        match timeout(CONNECT_TIMEOUT, self.connect(proxy, server)).await {
            Ok(Ok(socket)) => Ok(socket),
            Ok(Err(error)) => Err(CallError::Unreachable(innermost_message(&*error))),
            Err(_) => Err(CallError::TimedOut),
        }
    }

    async fn connect(
        &self,
        proxy: Option<&Intercept>,
        server: &BaseUrl,
    ) -> Result<Socket, BoxError> {
        let stream = self.connect_tcp(proxy, server).await?;
        if !server.is_tls() {
            return Ok(Either::Left(stream));
        }
        let name = ServerName::try_from(server.host().unwrap_or_default())?;
        let stream = TlsConnector::from(self.tls.clone())
            .connect(name, stream)
            .await?;
        Ok(Either::Right(Box::new(stream)))
    }

    async fn connect_tcp(
        &self,
        proxy: Option<&Intercept>,
        server: &BaseUrl,
    ) -> Result<TcpStream, BoxError> {
        let resolver = self.resolver.clone();
        let lookup = service_fn(move |name: Name| resolver.lookup(name.as_str()));
        let mut connector = HttpConnector::new_with_resolver(lookup);
        // The connector would refuse `https` URLs, since it does no TLS itself.
        connector.enforce_http(false);
        // The connector divides this time among a name's addresses, so that each gets a try.
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        connector.set_nodelay(true);
        connector.set_keepalive(Some(KEEPALIVE_INTERVAL));
        connector.set_keepalive_interval(Some(KEEPALIVE_INTERVAL));
        connector.set_keepalive_retries(Some(KEEPALIVE_RETRIES));
        #[cfg(target_os = "linux")]
        connector.set_tcp_user_timeout(Some(2 * KEEPALIVE_INTERVAL));
        let server = server.as_str().parse()?;
        let Some(proxy) = proxy else {
            return Ok(connector.oneshot(server).await?.into_inner());
        };

        // The proxy's URL has lost any password, so it is safe in a message.
        let address = proxy.uri();
        if address.scheme_str() != Some("http") {
            return Err(format!("the proxy {address} has to start with http://").into());
        }
        let mut connector = proxy::Tunnel::new(address.clone(), connector);
        if let Some(credentials) = proxy.basic_auth() {
            connector = connector.with_auth(credentials.clone());
        }
        match connector.oneshot(server).await {
            Ok(stream) => Ok(stream.into_inner()),
            Err(error) => {
                let cause = innermost_message(&error);
                let advice =
                    "check its address and password, and that it allows CONNECT to that port";
                Err(
                    format!("the proxy {address} made no connection, with `{cause}`; {advice}")
                        .into(),
                )
            }
        }
    }
}
