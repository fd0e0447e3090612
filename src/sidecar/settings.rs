//! What a sidecar is started with.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use super::supervisor::EngineCommand;
use crate::{
    config::{CertificateFiles, ConnectionLimits, CorsOrigin, EngineSettings},
    protocol::{base_url::BaseUrl, ids::WorkerId, secret::Secret},
};

/// The settings of one sidecar, which `usher worker` takes from its flags.
pub struct SidecarSettings {
    /// The worker's name. A random suffix is added to make its id.
    pub name: WorkerId,
    /// The gateways to join, which are never forgotten. The first records the static token's usage.
    pub gateways: Vec<BaseUrl>,
    /// More gateways to join, each of which is forgotten once it has gone.
    pub peers: Vec<BaseUrl>,
    /// The name of the endpoint whose pool the worker joins.
    pub endpoint: Arc<str>,
    /// The secret that allows a worker to join the endpoint.
    pub join_token: Secret,
    /// Whether the sidecar opens a tunnel to each gateway, and does not listen.
    pub tunnel: bool,
    /// Whether tunnels are never dialled at the plain HTTP URLs that gateways list for each other.
    pub https_only: bool,
    /// How long the sidecar runs while no gateway answers, or `None` for no limit.
    pub exit_without_gateway: Option<Duration>,
    pub listen: SocketAddr,
    /// The URL at which others reach this sidecar. If it is `None`, the gateway works one out.
    pub advertise: Option<BaseUrl>,
    /// Where the TLS certificate comes from, or `None` to serve plain HTTP.
    pub tls: Option<CertificateSource>,
    pub connections: ConnectionLimits,
    /// Whether clients cannot reach this worker, so that the gateway has to relay their requests.
    pub relay: bool,
    /// The worker's price in dollars per hour.
    pub price: f64,
    /// A fixed token that old clients may send in place of a ticket.
    pub static_token: Option<Secret>,
    /// The origins of the web pages that may call this sidecar.
    pub cors_origins: Vec<CorsOrigin>,
    /// The longest that a stopping sidecar waits for its open requests. It does not wait if a
    /// gateway's scaler has drained it already.
    pub drain_timeout: Duration,
    pub engine: EngineSettings,
    /// The command that starts the engine, or `None` if something else runs it.
    pub command: Option<EngineCommand>,
    /// The load test with which the worker measures its speed when it is new, if it is to do so.
    pub benchmark: Option<RunBenchmark>,
}

/// Where a sidecar's TLS certificate comes from.
pub enum CertificateSource {
    /// The gateway certifies a key that the sidecar generates.
    Gateway,
    /// The operator provides the certificate and its key as files.
    Files(CertificateFiles),
}

/// Runs a load test against a sidecar. The command line supplies this function, so that the sidecar
/// does not depend on the load tester.
pub(super) type RunBenchmark = fn(BenchmarkTarget) -> BoxFuture<'static, anyhow::Result<()>>;

/// What a load test needs in order to measure this worker.
pub struct BenchmarkTarget {
    /// A loopback URL at which the sidecar serves the benchmark's requests.
    pub sidecar: BaseUrl,
    /// The token to send in each request's `token` field, in place of a ticket.
    pub token: Secret,
    /// The engine's slots, if they are known.
    pub slots: Option<u32>,
    /// Cancelled when the benchmark has to end early.
    pub stop: CancellationToken,
}
