//! A new worker's benchmark of itself, which measures its speed before any client has used it.

use std::{convert::Infallible, net::Ipv4Addr, sync::Arc, time::Duration};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{
    Sidecar,
    links::Links,
    routes,
    settings::{BenchmarkTarget, RunBenchmark},
};
use crate::{http::server::Listener, protocol::secret::Secret};

/// The pause between becoming ready and starting the benchmark. Requests that were waiting for this
/// worker have come by then. The first of them cancels the benchmark, since real requests measure
/// the worker better.
const START_DELAY: Duration = Duration::from_millis(500);

impl Sidecar {
    /// Runs the benchmark, if the settings have one, once a gateway has the worker as ready. Never
    /// returns, so that it can run beside the server until that ends.
    pub(super) async fn benchmark_then_idle(self: &Arc<Self>, token: Secret) -> Infallible {
        if let Some(run) = self.settings.benchmark {
            let mut links = self.links.subscribe();
            let _ = links.wait_for(Links::is_ready_at_any_gateway).await;
            sleep(START_DELAY).await;
            if self.driver.limits().service.is_some() {
                tracing::info!("no benchmark, since an HTTP service has no request to measure");
            } else if let Err(error) = self.run_benchmark(run, token).await {
                tracing::warn!("the benchmark failed: {error:#}");
            }
        }
        std::future::pending().await
    }

    async fn run_benchmark(
        self: &Arc<Self>,
        run: RunBenchmark,
        token: Secret,
    ) -> anyhow::Result<()> {
        // The benchmark gets a listener of its own, because the main one may have a certificate
        // that does not name the loopback address.
        let listener = Listener::bind((Ipv4Addr::LOCALHOST, 0).into(), "--benchmark")?;
        let url = listener.local_url();
        let close_listener = CancellationToken::new();
        let _close_on_any_return = close_listener.drop_guard_ref();
        tokio::spawn(listener.serve(routes::router(self.clone()), close_listener.clone()));
        let target = BenchmarkTarget {
            sidecar: url,
            token,
            slots: self.driver.slots(),
            stop: self.stop_benchmark.clone(),
        };
        run(target).await
    }
}
