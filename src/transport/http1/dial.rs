//! Makes new connections, with the same address guard and authorities as every other call.

use std::{error::Error, sync::Arc, time::Duration};

use hyper_util::client::legacy::connect::{HttpConnector, dns::Name};
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::either::Either;
use tower::{ServiceExt, service_fn};

use crate::{
    http::client::{CONNECT_TIMEOUT, CallError, Resolver, bottom_of},
    protocol::base_url::BaseUrl,
};

/// A silent server is probed this often, to find out if its machine has gone.
const KEEPALIVE: Duration = Duration::from_secs(15);

pub type Socket = Either<TcpStream, Box<TlsStream<TcpStream>>>;

pub struct Dialer {
    pub tls: Arc<ClientConfig>,
    pub resolver: Resolver,
}

impl Dialer {
    pub async fn dial(&self, server: &BaseUrl) -> Result<Socket, CallError> {
        let connected = timeout(CONNECT_TIMEOUT, self.connect(server))
            .await
            .map_err(|_| CallError::TimedOut)?;
        connected.map_err(|error| CallError::Unreachable(bottom_of(&*error)))
    }

    async fn connect(&self, server: &BaseUrl) -> Result<Socket, Box<dyn Error + Send + Sync>> {
        let resolver = self.resolver.clone();
        let mut connector = HttpConnector::new_with_resolver(service_fn(move |name: Name| {
            resolver.find(name.as_str())
        }));
        connector.enforce_http(false);
        // Each of a name's addresses gets its share of this.
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        connector.set_nodelay(true);
        connector.set_keepalive(Some(KEEPALIVE));
        connector.set_keepalive_interval(Some(KEEPALIVE));
        connector.set_keepalive_retries(Some(3));
        #[cfg(target_os = "linux")]
        connector.set_tcp_user_timeout(Some(2 * KEEPALIVE));
        let stream = connector
            .oneshot(server.as_str().parse()?)
            .await?
            .into_inner();
        if !server.is_tls() {
            return Ok(Either::Left(stream));
        }
        let name = ServerName::try_from(server.host().unwrap_or_default())?;
        Ok(Either::Right(
            TlsConnector::from(self.tls.clone())
                .connect(name, stream)
                .await?
                .into(),
        ))
    }
}
