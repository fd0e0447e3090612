//! Lets a sidecar join the pool, over HTTP or through a tunnel.

use std::{net::SocketAddr, sync::Arc};

use super::{
    handle::{NewWorker, WorkerHandle},
    reachability,
    registry::{Insertion, Registry},
    session::SidecarSession,
    sidecars::{Sidecars, unknown_worker},
};
use crate::{
    config::values::is_price,
    gateway::endpoints::{ConfigSnapshot, Endpoint},
    protocol::{
        base_url::BaseUrl,
        control::{JoinRequest, JoinResponse},
        error::{ApiError, Cause},
        secret::{Digest, Secret},
    },
    transport::{
        HttpTransport, Transport,
        tunnel::{Tunnel, TunnelGuard, TunnelTransport},
    },
};

/// A report secret is never shown to people, so it needs no prefix to tell what it is.
const REPORT_SECRET_PREFIX: &str = "";

impl Sidecars {
    /// Adds a sidecar that has called from `peer` with a join token: its endpoint's, or a launch
    /// token if the scaler started it.
    ///
    /// A sidecar that joins again keeps its entry and its report secret, and gets a new certificate
    /// if it asks for one. Only an entry with a wrong URL is replaced.
    pub async fn join(
        &self,
        snapshot: &ConfigSnapshot,
        request: JoinRequest,
        token: Option<&str>,
        peer: SocketAddr,
    ) -> Result<JoinResponse, ApiError> {
        let endpoint = self.authorize_join(snapshot, &request.endpoint, token)?;
        let url = match &request.advertise {
            Some(url) => url.clone(),
            None => url_from_call(peer, request.listen).with_tls_if(request.tls),
        };
        let allowed = snapshot.config.worker_networks.check_url(&url);
        allowed.map_err(|reason| Cause::AddressNotAllowed.because(reason))?;
        let certificate = match &request.public_key {
            Some(key) => Some(self.authority.certify(key, &url, peer.ip()).await?),
            None => None,
        };
        let join_proof = request.id_secret.digest();
        let worker = self.find_or_add(snapshot, endpoint, request, token, url)?;
        Ok(JoinResponse {
            certificate,
            ..self.join_response(&worker, join_proof)?
        })
    }

    /// Does the same as [`Self::join`] for a sidecar that has called through `tunnel`. Its requests
    /// go that way until the guard is dropped. `worker_networks` does not apply, since the gateway
    /// calls no address.
    ///
    /// `known` is the worker whose report secret the sidecar has shown, if any. That needs no token.
    pub fn join_through(
        &self,
        tunnel: Tunnel,
        snapshot: &ConfigSnapshot,
        request: JoinRequest,
        token: Option<&str>,
        known: Option<Arc<WorkerHandle>>,
    ) -> Result<(Arc<WorkerHandle>, TunnelGuard, JoinResponse), ApiError> {
        let url = BaseUrl::of_tunnel(&request.worker);
        let join_proof = request.id_secret.digest();
        let worker = match known.filter(|worker| worker.spec.url == url) {
            Some(worker) => worker,
            None => {
                let endpoint = self.authorize_join(snapshot, &request.endpoint, token)?;
                self.find_or_add(snapshot, endpoint, request, token, url)?
            }
        };
        let response = self.join_response(&worker, join_proof)?;
        // If another of the sidecar's calls has added it with a URL just now, it has to join again.
        let tunnels = worker
            .session()
            .and_then(|session| session.tunnels.as_ref());
        let guard = tunnels.ok_or_else(unknown_worker)?.add(tunnel);
        // The sidecar's first report may be applied before the task that follows its tunnels has run.
        worker.endpoint.record_tunnel(&worker.spec.id, Ok(()));
        Ok((worker, guard, response))
    }

    /// Adds an authorized sidecar that is to be reached at `url`, or finds its entry.
    fn find_or_add(
        &self,
        snapshot: &ConfigSnapshot,
        endpoint: &Arc<Endpoint>,
        request: JoinRequest,
        token: Option<&str>,
        url: BaseUrl,
    ) -> Result<Arc<WorkerHandle>, ApiError> {
        if !is_price(request.price) {
            let message = "the price must be dollars per hour, from 0 to 1000000";
            return Err(Cause::InvalidRequest.because(message));
        }
        let join_proof = request.id_secret.digest();
        let report_secret = remove_if_at_wrong_url(&self.registry, &request, &url)
            .unwrap_or_else(|| Secret::from_random(REPORT_SECRET_PREFIX, rand::random()));
        let session = SidecarSession::new(
            &request.worker,
            join_proof,
            report_secret,
            request.listen,
            &request.gpus,
        );
        let launch = self.launch_tokens.launch_of(token, &endpoint.name);
        let worker = NewWorker {
            id: request.worker,
            url,
            price: launch.as_ref().map_or(request.price, |launch| launch.price),
            launch: launch.map(|launch| launch.id),
            endpoint: endpoint.clone(),
            removed: self.registry.removal_token(),
        };
        let (Insertion::Added(worker) | Insertion::IdTaken(worker)) =
            self.add(snapshot, worker, session, request.relay)?;
        Ok(worker)
    }

    /// Answers a join, if `join_proof` shows that the caller is the sidecar that has this entry.
    fn join_response(
        &self,
        worker: &WorkerHandle,
        join_proof: Digest,
    ) -> Result<JoinResponse, ApiError> {
        let Some(session) = worker
            .session()
            .filter(|session| session.join_proof == join_proof)
        else {
            let message = "another worker has this id; restart the sidecar for a new one";
            return Err(Cause::WorkerIdTaken.because(message));
        };
        Ok(JoinResponse {
            gateway: self.gateway_id.clone(),
            secret: session.report_secret.clone(),
            url: worker.spec.url.clone(),
            now_ms: self.signing_keys.now_ms(),
            certificate: None,
            drops_repeats: true,
            config: self.configs.current(&worker.endpoint),
        })
    }

    /// Adds a sidecar with the transport that its URL calls for, unless its id is taken. A sidecar
    /// behind a tunnel is always relayed.
    pub(super) fn add(
        &self,
        snapshot: &ConfigSnapshot,
        worker: NewWorker,
        mut session: SidecarSession,
        relayed: bool,
    ) -> Result<Insertion, ApiError> {
        let is_tunnel = worker.url.is_tunnel();
        let transport: Arc<dyn Transport> = if is_tunnel {
            let tunnels = Arc::new(TunnelTransport::default());
            session.tunnels = Some(tunnels.clone());
            tunnels
        } else {
            Arc::new(HttpTransport::new(
                self.connector.clone(),
                worker.url.clone(),
            ))
        };
        let worker = WorkerHandle::sidecar(worker, transport, session, relayed || is_tunnel);
        let insertion = self.registry.add(worker, snapshot.config.max_workers)?;
        if let Insertion::Added(worker) = &insertion {
            self.launch_tokens.record_join(worker);
            reachability::start_checks(self.registry.clone(), worker.clone());
        }
        Ok(insertion)
    }
}

/// Removes a sidecar's earlier entry if that has a wrong URL, and returns its report secret,
/// which the new entry keeps so that the sidecar's other calls stay valid.
///
/// A sidecar that first joined through a load balancer was taken to be at the balancer's
/// address. When it then calls this gateway directly, its true address shows. A sidecar that could
/// not be reached at all calls through a tunnel, which then stays its way.
fn remove_if_at_wrong_url(
    registry: &Registry,
    request: &JoinRequest,
    url: &BaseUrl,
) -> Option<Secret> {
    let earlier = registry.get(request.worker.as_str())?;
    let session = earlier.session()?;
    let is_same_sidecar = session.join_proof == request.id_secret.digest();
    if !is_same_sidecar || earlier.spec.url == *url || earlier.spec.url.is_tunnel() {
        return None;
    }
    let reason = if url.is_tunnel() {
        "it has opened a tunnel"
    } else if request.is_direct && !registry.is_verified(&earlier) {
        "it has called from its own address"
    } else {
        return None;
    };
    registry.remove(&request.worker, reason);
    Some(session.report_secret.clone())
}

/// Works out the URL of a sidecar that advertises none, from where its call came from.
fn url_from_call(peer: SocketAddr, listen: SocketAddr) -> BaseUrl {
    // On one machine, calls come from 127.0.0.1 whichever address the sidecar listens on.
    if peer.ip().to_canonical().is_loopback() && !listen.ip().is_unspecified() {
        listen.into()
    } else {
        SocketAddr::new(peer.ip(), listen.port()).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::testing::{Components, config_with};

    /// Makes a second join of the sidecar `a`, as a direct call from that same process.
    fn direct_join() -> JoinRequest {
        let request = serde_json::json!({
            "protocol": 1, "endpoint": "chat", "worker": "a", "claim": "a",
            "listen": "0.0.0.0:9001", "relay": false, "price": 0.0, "is_direct": true,
        });
        serde_json::from_value(request).unwrap()
    }

    #[test]
    fn a_direct_join_from_another_address_replaces_the_entry_and_keeps_its_secret() {
        let gateway = Components::new(config_with(&["chat"]));
        let earlier = gateway.add(gateway.sidecar_handle("a"));
        let true_url = "http://192.0.2.2:9001".parse().unwrap();

        let secret = remove_if_at_wrong_url(&gateway.registry, &direct_join(), &true_url).unwrap();
        assert!(secret.digest() == earlier.session().unwrap().report_secret.digest());
        assert!(gateway.worker_ids().is_empty());
    }

    #[test]
    fn an_entry_stays_unless_its_own_sidecar_shows_that_an_unverified_url_is_wrong() {
        let gateway = Components::new(config_with(&["chat"]));
        let earlier = gateway.add(gateway.sidecar_handle("a"));
        let other_url = "http://192.0.2.2:9001".parse().unwrap();
        let removes = |request: JoinRequest, url: &BaseUrl| {
            remove_if_at_wrong_url(&gateway.registry, &request, url).is_some()
        };

        assert!(!removes(direct_join(), &earlier.spec.url));

        let through_balancer = JoinRequest {
            is_direct: false,
            ..direct_join()
        };
        assert!(!removes(through_balancer, &other_url));

        let from_another_process = JoinRequest {
            id_secret: Secret::from_random("", Default::default()),
            ..direct_join()
        };
        assert!(!removes(from_another_process, &other_url));

        gateway.registry.mark_verified(&earlier);
        assert!(!removes(direct_join(), &other_url));
        assert_eq!(gateway.worker_ids(), ["a"]);
    }

    #[test]
    fn the_default_url_is_the_callers_address_with_its_listening_port() {
        let url = |peer: &str, listen: &str| {
            url_from_call(peer.parse().unwrap(), listen.parse().unwrap()).to_string()
        };
        assert_eq!(
            url("10.0.0.5:51000", "0.0.0.0:9001"),
            "http://10.0.0.5:9001"
        );
        assert_eq!(
            url("[::ffff:10.0.0.5]:51000", "192.168.1.2:9001"),
            "http://10.0.0.5:9001"
        );
        assert_eq!(url("[fd00::5]:51000", "[::]:9001"), "http://[fd00::5]:9001");
        assert_eq!(
            url("127.0.0.1:51000", "127.0.0.7:9001"),
            "http://127.0.0.7:9001"
        );
    }
}
