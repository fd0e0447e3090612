//! The WebSocket handshake that opens a tunnel: the sidecar's call, and the gateway's answer.

use std::time::Duration;

use axum::{body::Body, response::Response};
use http::{HeaderValue, Request, StatusCode, header::USER_AGENT};
use hyper_util::client::proxy::matcher::Matcher;
use tokio::time::timeout;
use tokio_tungstenite::{
    client_async_with_config,
    tungstenite::{self, client::IntoClientRequest, handshake::server::create_response_with_body},
};
use tokio_util::either::Either;

use super::socket::{TunnelSocket, websocket_config};
use crate::{
    http::{
        client::{CallError, Client},
        request::authorization,
        upgrade::{Duplex, limit_unsent_bytes},
    },
    protocol::{
        AGENT,
        base_url::BaseUrl,
        control::tunnel::{REJOIN_HEADER, TUNNEL_PATH, WANTED_GATEWAY_HEADER},
        error::{ApiError, Cause},
        ids::WorkerId,
        secret::Secret,
    },
    transport::http1::Dialer,
};

/// The time limit of the handshake, once the connection is open.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// What a sidecar shows when it dials. Either of the two admits it.
pub struct TunnelCredentials {
    pub join_token: Secret,
    /// The worker's id and its report secret, if it has joined this gateway before.
    pub earlier_join: Option<(WorkerId, Secret)>,
}

/// Opens tunnels to gateways.
pub struct TunnelDialer {
    dialer: Dialer,
    /// The outbound HTTP proxy for each URL, if there is one.
    proxies: Matcher,
}

impl TunnelDialer {
    /// Makes a dialer that shares `client`'s trusted authorities, and connects directly.
    pub fn direct(client: &Client) -> Self {
        Self {
            dialer: Dialer::new(client),
            proxies: Matcher::builder().build(),
        }
    }

    /// Makes a dialer that also obeys `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY`.
    pub fn with_proxy_variables(client: &Client) -> Self {
        Self {
            proxies: Matcher::from_env(),
            ..Self::direct(client)
        }
    }

    /// Opens a tunnel at `url`. If that is a load balancer's, `wanted_gateway` makes every gateway
    /// but that one refuse with 409.
    pub async fn dial(
        &self,
        url: &BaseUrl,
        credentials: &TunnelCredentials,
        wanted_gateway: Option<&BaseUrl>,
    ) -> Result<TunnelSocket, CallError> {
        let websocket_url = url.join(TUNNEL_PATH).replacen("http", "ws", 1);
        let mut request = websocket_url.into_client_request()?;
        let headers = request.headers_mut();
        headers.insert(USER_AGENT, HeaderValue::from_static(AGENT));
        headers.extend(authorization(credentials.join_token.expose()));
        let rejoin = credentials.earlier_join.as_ref();
        let rejoin = rejoin.map(|(id, secret)| format!("{id} {}", secret.expose()));
        let wanted = wanted_gateway.map(BaseUrl::to_string);
        for (name, value) in [(REJOIN_HEADER, rejoin), (WANTED_GATEWAY_HEADER, wanted)] {
            if let Some(Ok(value)) = value.map(HeaderValue::try_from) {
                headers.insert(name, value);
            }
        }

        let uri = url.as_str().parse().ok();
        let proxy = uri.and_then(|uri| self.proxies.intercept(&uri));
        let socket = self.dialer.dial_via(proxy.as_ref(), url).await?;
        limit_unsent_bytes(match &socket {
            Either::Left(plain) => plain,
            Either::Right(tls) => tls.get_ref().0,
        });
        let socket: Box<dyn Duplex> = Box::new(socket);
        let handshake = client_async_with_config(request, socket, Some(websocket_config()));
        match timeout(HANDSHAKE_TIMEOUT, handshake).await {
            Ok(Ok((websocket, _))) => Ok(TunnelSocket::new(websocket)),
            Ok(Err(tungstenite::Error::Http(reply))) => {
                let body = reply.body().as_deref().unwrap_or_default();
                Err(refusal(reply.status(), body))
            }
            Ok(Err(error)) => Err(error.into()),
            Err(_) => Err(CallError::TimedOut),
        }
    }
}

/// Describes a reply that has opened no tunnel.
fn refusal(status: StatusCode, body: &[u8]) -> CallError {
    let error = CallError::refusal(status, body);
    if !error.has_cause(Cause::RouteNotFound) {
        return error;
    }
    CallError::Refused {
        status,
        code: Some(Cause::RouteNotFound.code().into()),
        message: "it is too old to have tunnels; upgrade it, or leave out --tunnel".into(),
    }
}

/// Returns the response that accepts a sidecar's handshake.
pub fn accept_handshake<B>(request: &Request<B>) -> Result<Response, ApiError> {
    create_response_with_body(request, Body::empty).map_err(|_| {
        Cause::InvalidRequest.because(
            "a tunnel is a WebSocket, but this call is not; have any proxy in front of the \
             gateway use HTTP/1.1 and pass the Upgrade and Connection headers",
        )
    })
}
