//! Carries a sidecar's joins and reports to one gateway: as HTTP calls, or through a tunnel.
//!
//! With `--tunnel`, each join opens a tunnel, and the reports follow through it. Without that flag,
//! a sidecar makes HTTP calls until the gateway says that it cannot reach the sidecar.
//!
//! A gateway that was only listed by another may have an address that this sidecar cannot reach. Its
//! tunnel is then opened through the `--gateway` URLs, by dialling until the load balancer there
//! picks that gateway.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Serialize, de::DeserializeOwned};

use super::{Sidecar, routes, tunnel_calls::TunnelCalls};
use crate::{
    http::{
        client::{CallError, fetch_json, innermost_message},
        multiplexed,
    },
    protocol::{
        base_url::BaseUrl,
        control::{
            JOIN_PATH, JoinRequest, JoinResponse, Report, ReportResponse, report_path,
            tunnel::TunnelCall,
        },
        error::Cause,
        secret::Secret,
    },
    transport::tunnel::{TunnelCredentials, TunnelSocket},
};

/// The time limit of an HTTP call to the gateway. With the default `report_timeout`, a second try
/// still arrives before the gateway takes this worker to be silent.
pub const HTTP_CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a load balancer is dialled in one go, in order to find one gateway behind it.
const MAX_BALANCER_DIALS: usize = 8;
/// How long a sidecar that chose a tunnel by itself goes back to HTTP calls if the tunnel is refused.
/// Those calls keep it in the gateway's status, which says that it cannot be reached.
const REFUSED_TUNNEL_PAUSE: Duration = Duration::from_secs(10);

/// The way from a sidecar to the gateway at one URL.
pub struct GatewayChannel<'a> {
    sidecar: &'a Arc<Sidecar>,
    gateway: BaseUrl,
    credentials: TunnelCredentials,
    /// Whether the next join opens a tunnel.
    uses_tunnel: bool,
    tunnel: Option<TunnelCalls>,
    tunnel_refused_at: Option<Instant>,
    /// Whether the last tunnel went through a load balancer, which the next dial then tries alone.
    prefers_balancer: bool,
}

impl<'a> GatewayChannel<'a> {
    pub fn new(sidecar: &'a Arc<Sidecar>, gateway: BaseUrl) -> Self {
        Self {
            sidecar,
            gateway,
            credentials: TunnelCredentials {
                join_token: sidecar.settings.join_token.clone(),
                earlier_join: None,
            },
            uses_tunnel: sidecar.settings.tunnel,
            tunnel: None,
            tunnel_refused_at: None,
            prefers_balancer: false,
        }
    }

    pub fn uses_tunnel(&self) -> bool {
        self.uses_tunnel
    }

    /// Has the next join open a tunnel, as the gateway has asked. Tells whether that is a change.
    pub fn switch_to_tunnel(&mut self) -> bool {
        let was_just_refused = self
            .tunnel_refused_at
            .is_some_and(|at| at.elapsed() < REFUSED_TUNNEL_PAUSE);
        let has_own_url = self.sidecar.settings.advertise.is_some();
        let switches = !self.uses_tunnel && !has_own_url && !was_just_refused;
        self.uses_tunnel |= switches;
        switches
    }

    /// Gives up any tunnel, and tells whether there was one. Its open requests still finish.
    pub fn close_tunnel(&mut self) -> bool {
        self.tunnel.take().is_some()
    }

    /// Waits until the gateway takes no more calls through the tunnel. Without one, it never returns.
    pub async fn tunnel_closed(&mut self) {
        match &mut self.tunnel {
            Some(tunnel) => tunnel.closed().await,
            None => std::future::pending().await,
        }
    }

    pub async fn join(&mut self, request: JoinRequest) -> Result<JoinResponse, CallError> {
        if !self.uses_tunnel {
            let token = &self.sidecar.settings.join_token;
            return self.post(JOIN_PATH, token, &request).await;
        }
        let mut tunnel = self.open_tunnel().await?;
        let response: JoinResponse = tunnel.call(&TunnelCall::Join(request)).await?;
        self.credentials.earlier_join = Some((self.sidecar.id.clone(), response.secret.clone()));
        self.tunnel = Some(tunnel);
        Ok(response)
    }

    /// Sends a report. `secret` is the one from the join, which a tunnel does not need.
    pub async fn report(
        &mut self,
        secret: &Secret,
        report: &Report,
    ) -> Result<ReportResponse, CallError> {
        match &mut self.tunnel {
            Some(tunnel) => tunnel.call(&TunnelCall::Report(report)).await,
            None => {
                let path = report_path(self.sidecar.id.as_str());
                self.post(&path, secret, report).await
            }
        }
    }

    async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        bearer: &Secret,
        body: &impl Serialize,
    ) -> Result<T, CallError> {
        let request = self.sidecar.http.post(self.gateway.join(path));
        let request = request.bearer_auth(bearer.expose()).json(body);
        fetch_json(request.timeout(HTTP_CALL_TIMEOUT)).await
    }

    /// Opens a tunnel, and starts the task that serves the gateway's requests on it.
    async fn open_tunnel(&mut self) -> Result<TunnelCalls, CallError> {
        let dialled = self.dial().await;
        if matches!(dialled, Err(CallError::Refused { .. })) && !self.sidecar.settings.tunnel {
            self.uses_tunnel = false;
            self.tunnel_refused_at = Some(Instant::now());
        }
        let socket = dialled?;
        let (calls, next_call_route) = TunnelCalls::new();
        let router = next_call_route.merge(routes::router(self.sidecar.clone()));
        let serving = multiplexed::serve(socket, router, self.sidecar.body_memory.clone());
        let gateway = self.gateway.clone();
        self.sidecar.tunnels.spawn(async move {
            if let Err(error) = serving.await {
                let cause = innermost_message(&error);
                tracing::info!(%gateway, "a tunnel has closed: {cause}");
            }
        });
        Ok(calls)
    }

    async fn dial(&mut self) -> Result<TunnelSocket, CallError> {
        let settings = &self.sidecar.settings;
        if settings.gateways.contains(&self.gateway) {
            return self.dial_at(&self.gateway, None).await;
        }
        // A rented worker's token must not travel without TLS.
        let is_barred = settings.https_only && !self.gateway.is_tls();
        if self.prefers_balancer || is_barred {
            let socket = self.dial_through_balancer().await;
            self.prefers_balancer = socket.is_ok();
            return socket;
        }
        let direct_error = match self.dial_at(&self.gateway, None).await {
            Ok(socket) => return Ok(socket),
            Err(error) => error,
        };
        let socket = self.dial_through_balancer().await;
        self.prefers_balancer = socket.is_ok();
        socket.map_err(|_| direct_error)
    }

    async fn dial_through_balancer(&self) -> Result<TunnelSocket, CallError> {
        for url in &self.sidecar.settings.gateways {
            // A URL that a gateway has published as its own is no load balancer's.
            if self.sidecar.links.borrow().is_direct(url) {
                continue;
            }
            for _ in 0..MAX_BALANCER_DIALS {
                match self.dial_at(url, Some(&self.gateway)).await {
                    Ok(socket) => return Ok(socket),
                    Err(error) if error.has_cause(Cause::Conflict) => {}
                    Err(_) => break,
                }
            }
        }
        let message = "no load balancer at --gateway leads to it";
        Err(CallError::Unreachable(message.into()))
    }

    async fn dial_at(
        &self,
        url: &BaseUrl,
        wanted_gateway: Option<&BaseUrl>,
    ) -> Result<TunnelSocket, CallError> {
        let dialer = &self.sidecar.dialer;
        dialer.dial(url, &self.credentials, wanted_gateway).await
    }
}
