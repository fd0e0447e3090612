//! The gateway's side of the sidecar protocol: lets sidecars join, and answers their reports.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::sync::broadcast;

use super::{
    authority::Authority,
    handle::{NewWorker, SidecarSession, WorkerHandle},
    launch_tokens::{LAUNCH_TOKEN_PREFIX, LaunchTokens},
    reachability,
    registry::{Insertion, Registry},
    report_checks,
    report_throttle::ReportThrottle,
    sidecar_config::SidecarConfigs,
};
use crate::{
    config::values::is_price,
    gateway::{
        endpoints::{ConfigSnapshot, Endpoint},
        keys::SigningKeys,
    },
    protocol::{
        base_url::BaseUrl,
        control::{JoinRequest, JoinResponse, Report, ReportResponse},
        error::{ApiError, Cause},
        secret::Secret,
        status::WorkerState,
    },
    routing::WorkerFeedback,
    text::excerpt,
    transport::{Connector, HttpTransport},
};

/// A report secret is never shown to people, so it needs no prefix to tell what it is.
const REPORT_SECRET_PREFIX: &str = "";

/// The most reports that wait to be passed on to another process. They are taken every 10 ms.
pub const MAX_RELAYED_REPORTS: usize = 4096;
/// While a predecessor drains, requests are charged this long after their report. If it has resumed
/// a stream, it says how to bill that request in its next call, and those are 10 ms apart.
const CHARGE_DELAY: Duration = Duration::from_millis(40);

/// Handles the calls of all sidecars.
pub struct Sidecars {
    pub gateway_id: Arc<str>,
    /// Whether other gateways may share the store (the database), and so may start workers that
    /// this one has not heard of yet.
    pub is_store_shared: bool,
    pub registry: Arc<Registry>,
    pub launch_tokens: Arc<LaunchTokens>,
    /// The keys are here for their clock, which sidecars follow to check tickets.
    pub signing_keys: Arc<SigningKeys>,
    pub configs: Arc<SidecarConfigs>,
    pub throttle: Arc<ReportThrottle>,
    pub authority: Authority,
    /// Opens the connections to sidecars.
    pub connector: Connector,
    /// Passes the reports on to the other processes of a handover, while there are any.
    pub applied_reports: broadcast::Sender<(Arc<WorkerHandle>, Arc<Report>)>,
}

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
        if !is_price(request.price) {
            let message = "the price must be dollars per hour, from 0 to 1000000";
            return Err(Cause::InvalidRequest.because(message));
        }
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
        let report_secret = remove_if_at_wrong_url(&self.registry, &request, &url)
            .unwrap_or_else(|| Secret::from_random(REPORT_SECRET_PREFIX, rand::random()));
        let session =
            SidecarSession::new(&request.worker, join_proof, report_secret, request.listen);
        let launch = self.launch_tokens.launch_of(token, &endpoint.name);
        let transport = Arc::new(HttpTransport::new(self.connector.clone(), url.clone()));
        let worker = NewWorker {
            id: request.worker,
            url,
            price: launch.as_ref().map_or(request.price, |launch| launch.price),
            launch: launch.map(|launch| launch.id),
            endpoint: endpoint.clone(),
            removed: self.registry.removal_token(),
        };
        let worker = WorkerHandle::sidecar(worker, transport, session, request.relay);
        let worker = match self.registry.add(worker, snapshot.config.max_workers)? {
            Insertion::Added(worker) => {
                self.launch_tokens.record_join(&worker);
                reachability::start_checks(self.registry.clone(), worker.clone(), request.listen);
                worker
            }
            Insertion::IdTaken(existing) => existing,
        };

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
            certificate,
            drops_repeats: true,
            config: self.configs.current(&worker.endpoint),
        })
    }

    /// Finds the sidecar of this id, if `secret` is the one that it was given for its reports.
    pub fn authenticate(
        &self,
        id: &str,
        secret: Option<&str>,
    ) -> Result<Arc<WorkerHandle>, ApiError> {
        let worker = self.registry.get(id).ok_or_else(unknown_worker)?;
        match worker.session() {
            Some(session) if session.report_secret.digest().matches(secret) => Ok(worker),
            _ => Err(unknown_worker()),
        }
    }

    /// Applies a sidecar's report and answers it. A report in the state `stopped` is its last, and
    /// removes the worker.
    pub fn report(
        &self,
        worker: &Arc<WorkerHandle>,
        mut report: Report,
    ) -> Result<ReportResponse, ApiError> {
        self.throttle.count_report();
        report_checks::limit(&mut report);
        // A successor learns of the worker from a single report, so each has to have the models.
        if report.models.is_none() {
            let last = worker
                .session()
                .and_then(|session| session.last_report.load_full());
            report.models = last.and_then(|last| last.models.clone());
        }
        let report = Arc::new(report);
        let endpoint = &worker.endpoint;
        let config_version = report.config_version;
        // A handover may begin or be undone meanwhile, so this is asked before and after.
        let takes_orphans = || !report.orphaned.is_empty() && self.may_bill(endpoint, &report);
        let took_orphans_before = takes_orphans();
        let feedback = self
            .apply_and_publish(worker, report.clone())
            .ok_or_else(unknown_worker)?;
        // After a handover, the config that counts is the successor's.
        let config = self
            .configs
            .if_changed_from(config_version, endpoint)
            .filter(|_| endpoint.bills_sidecars());
        Ok(ReportResponse {
            acknowledged: feedback.acknowledged,
            revoked_tickets: endpoint.revoked_tickets(&worker.spec.id),
            has_taken_orphans: took_orphans_before && takes_orphans(),
            now_ms: self.signing_keys.now_ms(),
            condition: feedback.condition,
            reserved: feedback.reserved,
            wants_trial: feedback.wants_trial,
            retired: feedback.retired,
            drained: feedback.drained,
            models_digest: Some(feedback.models_digest),
            min_report_gap_ms: self.throttle.gap().as_millis() as u64,
            config,
        })
    }

    /// Does the same as [`Self::apply`], and passes the report on to any other process.
    pub(super) fn apply_and_publish(
        &self,
        worker: &Arc<WorkerHandle>,
        report: Arc<Report>,
    ) -> Option<WorkerFeedback> {
        let feedback = self.apply(worker, &report)?;
        // This fails if there is no other process.
        let _ = self.applied_reports.send((worker.clone(), report));
        Some(feedback)
    }

    /// Applies a report to the pool, and bills its requests. Returns `None` if the worker has left.
    pub(super) fn apply(
        &self,
        worker: &WorkerHandle,
        report: &Arc<Report>,
    ) -> Option<WorkerFeedback> {
        let session = worker.session()?;
        let endpoint = &worker.endpoint;
        let mut feedback = endpoint.apply_report(&worker.spec, report)?;
        session.keep_if_latest(report);
        let delay = (self.applied_reports.receiver_count() > 0).then_some(CHARGE_DELAY);
        // A request is acknowledged only once it is billed, which a process that has handed over
        // leaves to its successor.
        if report_checks::is_stale(report, self.signing_keys.now_ms()) {
            feedback.acknowledged = 0;
        } else if let Some(billed) =
            endpoint.bill_report(&session.billing_name, &worker.spec, report, delay)
        {
            feedback.acknowledged = feedback.acknowledged.min(billed);
        }
        if report.condition.state == WorkerState::Stopped {
            self.registry.remove(&worker.spec.id, "it has left");
        }
        Some(feedback)
    }

    /// Tells whether this process would bill a report's requests at this moment.
    fn may_bill(&self, endpoint: &Endpoint, report: &Report) -> bool {
        endpoint.bills_sidecars() && !report_checks::is_stale(report, self.signing_keys.now_ms())
    }

    /// Finds the endpoint that a sidecar asks to join, if `token` is good for that endpoint.
    fn authorize_join<'a>(
        &self,
        snapshot: &'a ConfigSnapshot,
        name: &str,
        token: Option<&str>,
    ) -> Result<&'a Arc<Endpoint>, ApiError> {
        let accepts_token = |endpoint: &&Arc<Endpoint>| {
            let join_token = endpoint.settings().join_token;
            join_token.is_some_and(|digest| digest.matches(token))
                || self
                    .launch_tokens
                    .launch_of(token, &endpoint.name)
                    .is_some()
        };
        if let Some(endpoint) = snapshot.endpoints.get(name).filter(accepts_token) {
            return Ok(endpoint);
        }
        // The leader may have recorded this launch since this gateway last read the store. So the
        // answer is a 503, which invites another try, and not a 401.
        if self.is_store_shared && token.is_some_and(|token| token.starts_with(LAUNCH_TOKEN_PREFIX))
        {
            let message = "this gateway has no record of this launch, or not yet";
            return Err(Cause::Starting.because(message));
        }
        let name = excerpt(name, 60);
        // Only a caller who holds a valid token is told the name of an endpoint.
        let message = match snapshot.endpoints.values().find(accepts_token) {
            Some(other) => format!(
                "this join token is for endpoint `{}`, not `{name}`; correct --endpoint",
                other.name
            ),
            None => format!(
                "the join token is wrong; use the one that the gateway has for endpoint `{name}`"
            ),
        };
        Err(Cause::InvalidJoinToken.because(message))
    }
}

/// Removes a sidecar's earlier entry if that has a wrong URL, and returns its report secret.
///
/// A sidecar that first joined through a load balancer was taken to be at the balancer's
/// address. When it then calls this gateway directly, its true address shows.
fn remove_if_at_wrong_url(
    registry: &Registry,
    request: &JoinRequest,
    url: &BaseUrl,
) -> Option<Secret> {
    let earlier = registry.get(request.worker.as_str())?;
    let session = earlier.session()?;
    let is_at_wrong_url = request.is_direct
        && earlier.spec.url != *url
        && session.join_proof == request.id_secret.digest()
        && !registry.is_verified(&earlier);
    if !is_at_wrong_url {
        return None;
    }
    registry.remove(&request.worker, "it has called from its own address");
    Some(session.report_secret.clone())
}

fn unknown_worker() -> ApiError {
    Cause::UnknownWorker.because("the gateway does not know this worker; join again")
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
