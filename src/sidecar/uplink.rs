//! The task that joins the gateway at one URL, and reports to it. What it learns goes into the
//! sidecar's [`Link`] for that URL.
//!
//! A gateway keeps its workers only in memory, and it may restart or be unreachable at any time.
//! The sidecar has to keep serving through that, return to the pool soon after, and have no
//! request's usage counted twice.
//!
//! So an [`Uplink`] repeats one round: join if it has not joined, send a report, and apply the
//! response. A report is a whole snapshot, and repeats each finished request until the gateway
//! acknowledges it, so a lost report needs no repair. A failed round is retried after a second. The
//! uplink joins again if the gateway has forgotten the worker, if its tunnel has failed, or after 10
//! failures in a row. It ends when the sidecar leaves, or when `links` decides that the gateway has
//! gone for good.
//!
//! For example, a gateway restarts and is down from 0 s to 2.5 s. The reports at 0 s, 1 s and 2 s
//! fail, and the problem is logged once. The report at 3 s is refused, because the gateway does not
//! know the worker. The uplink joins again at 3.05 s, and its next report carries all the open
//! requests and those that finished meanwhile. The one second is the protocol's
//! [`REPORT_INTERVAL`].

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::bail;

use super::{
    Sidecar,
    channel::{GatewayChannel, HTTP_CALL_TIMEOUT},
    links::{Link, Links},
    round_trip::RoundTrips,
};
use crate::{
    engine::Reporter,
    http::client::CallError,
    protocol::{
        base_url::BaseUrl,
        control::{
            JoinRequest, JoinResponse, PROTOCOL_VERSION, REPORT_INTERVAL, Report, ReportResponse,
            SidecarConfig,
        },
        error::Cause,
        status::{Condition, WorkerState},
    },
};

/// After this many failures in a row the uplink tries to join in place of reporting. A join costs
/// far less than a report that keeps growing.
const MAX_FAILURES: u32 = 10;
/// The pause before joining a gateway that has forgotten this worker. It is short, because a
/// restarted gateway has no workers until they join again.
const REJOIN_PAUSE: Duration = Duration::from_millis(50);
/// How often a sidecar with a certificate from the gateway joins again, which renews the
/// certificate.
const CERTIFICATE_RENEWAL_INTERVAL: Duration = Duration::from_secs(24 * 3600);

/// The client that joins and reports to the gateway at one URL.
pub struct Uplink<'a> {
    sidecar: &'a Sidecar,
    channel: GatewayChannel<'a>,
    round_trips: RoundTrips,
    /// The URL to call, which is also the key of this uplink's [`Link`].
    gateway: BaseUrl,
    reporter: Reporter,
    /// The gateway's response to the last join, or `None` if the uplink has to join.
    joined: Option<JoinResponse>,
    /// The gateway's clock in its latest answer, in Unix milliseconds.
    last_answer_ms: Option<u64>,
    /// When the uplink was made, or last tried to renew its certificate.
    last_renewal_at: Instant,
    consecutive_failures: u32,
    /// The condition to report in place of "ready" while this sidecar's clock is so far ahead of
    /// the gateway's that fresh tickets would look expired.
    clock_problem: Option<Condition>,
    /// The last status that was logged, so that a lasting problem is one line and not one a second.
    last_logged: String,
}

impl<'a> Uplink<'a> {
    pub fn new(sidecar: &'a Arc<Sidecar>, gateway: BaseUrl) -> Self {
        Self {
            sidecar,
            channel: GatewayChannel::new(sidecar, gateway.clone()),
            round_trips: RoundTrips::default(),
            gateway,
            reporter: Reporter::new(sidecar.driver.clone()),
            joined: None,
            last_answer_ms: None,
            last_renewal_at: Instant::now(),
            consecutive_failures: 0,
            clock_problem: None,
            last_logged: String::new(),
        }
    }

    /// Reports until the gateway has gone for good, or until the sidecar leaves. In the second
    /// case, a last report tells the gateway that the worker has stopped. Fails if every gateway
    /// refuses a sidecar that none has ever accepted.
    pub async fn run(mut self) -> anyhow::Result<()> {
        let leaving = &self.sidecar.leaving;
        if let Some(result) = leaving.run_until_cancelled(self.keep_reporting()).await {
            return result;
        }
        let mut report = self.reporter.report();
        report.condition = Condition::new(WorkerState::Stopped, "it is leaving");
        if let Ok(Some(_)) = self.send_report(report).await {
            tracing::info!(gateway = %self.gateway, "left the pool");
        }
        Ok(())
    }

    /// Runs rounds until the gateway has gone for good.
    async fn keep_reporting(&mut self) -> anyhow::Result<()> {
        loop {
            let started = tokio::time::Instant::now();
            let Err(error) = self.run_round().await else {
                self.consecutive_failures = 0;
                tokio::select! {
                    () = self.reporter.wait_until_due() => {}
                    () = self.channel.tunnel_closed() => {}
                }
                continue;
            };
            self.update_link(Link::record_failure);
            // The journal keeps only its latest requests, and a failed join has made no report.
            self.sidecar.collect_unbilled(&self.reporter.report());
            if self.close_if_gateway_has_gone() {
                return Ok(());
            }
            let pause = self.handle_failure(error)?;
            tokio::time::sleep_until(started + pause).await;
        }
    }

    /// Removes the link if the other gateways no longer list this one, and tells whether it did.
    fn close_if_gateway_has_gone(&self) -> bool {
        let gateway = &self.gateway;
        let links = &self.sidecar.links;
        let was_removed = links.send_if_modified(|links| links.remove_if_unlisted(gateway));
        if was_removed {
            tracing::info!(%gateway, "this gateway has gone");
            self.refresh_trusted_keys();
        }
        was_removed
    }

    /// Logs a failed round, and returns the time from its start to the next try.
    ///
    /// Fails only if every gateway refuses a sidecar that none has ever accepted, since waiting
    /// will not fix that. A sidecar that has been serving goes on: it may have streams open, and
    /// the mistake may be the gateway's.
    fn handle_failure(&mut self, error: CallError) -> anyhow::Result<Duration> {
        self.consecutive_failures += 1;
        if self.consecutive_failures >= MAX_FAILURES {
            self.joined = None;
        }
        let gateway = &self.gateway;
        if self.channel.close_tunnel() {
            self.joined = None;
            tracing::info!(%gateway, "opening another tunnel ({error})");
            // A gateway that fails every report must not be dialled without a pause.
            let is_first = self.consecutive_failures == 1;
            return Ok(if is_first {
                Duration::ZERO
            } else {
                REPORT_INTERVAL
            });
        }
        match error {
            error if error.has_cause(Cause::UnknownWorker) => {
                self.joined = None;
                self.warn_once(format!(
                    "the gateway at {gateway} has forgotten this worker; joining again"
                ));
                return Ok(REJOIN_PAUSE);
            }
            // Only usher's own errors have a code, so this refusal is not a load balancer's.
            CallError::Refused {
                status,
                code: Some(_),
                message,
            } => {
                let refusal = format!("the gateway at {gateway} refused this worker: {message}");
                self.update_link(|link| link.has_refused = status.is_client_error());
                if self.sidecar.links.borrow().all_have_refused() {
                    bail!(refusal);
                }
                self.warn_once(refusal);
            }
            other => self.warn_once(format!(
                "no gateway answers at {gateway} ({other}); check --gateway, and that \
                 `usher serve` is running. Trying again every second"
            )),
        }
        Ok(REPORT_INTERVAL)
    }

    /// Joins if need be, sends one report and applies the response.
    async fn run_round(&mut self) -> Result<(), CallError> {
        self.join_if_needed().await?;
        self.wait_for_turn_to_report().await;
        let mut report = self.reporter.report();
        if let Some(problem) = &self.clock_problem
            && report.condition.is_ready()
        {
            report.condition = problem.clone();
        }
        let own_condition = self.sidecar.driver.condition();
        let Some(mut response) = self.send_report(report).await? else {
            return Ok(());
        };

        self.reporter
            .apply_response(response.acknowledged, response.wants_trial);
        self.reporter.confirm_models(response.models_digest);
        self.reporter
            .throttle(Duration::from_millis(response.min_report_gap_ms));
        self.sidecar.auth.verifier.revoke(&response.revoked_tickets);
        self.sync_clock(response.now_ms);
        self.update_link(|link| link.record_response(&response));
        if let Some(config) = response.config.take() {
            self.apply_config(config);
        }
        if response.wants_tunnel && self.channel.switch_to_tunnel() {
            tracing::info!(gateway = %self.gateway, "the gateway cannot call this worker, so it opens a tunnel");
            self.joined = None;
            self.sidecar.driver.request_reports();
        } else {
            self.log_gateways_view(response.condition, &own_condition);
        }
        Ok(())
    }

    /// Logs how the gateway sees this worker, if that has changed and is not in the log already.
    fn log_gateways_view(&mut self, condition: Condition, own_condition: &Condition) {
        let is_retired = self.sidecar.links.borrow().view().retired;
        match condition.state {
            WorkerState::Ready => {
                let is_new = self.set_last_logged("ready");
                if is_new {
                    tracing::info!(gateway = %self.gateway, "in the pool and ready");
                }
            }
            // The driver logs what is wrong with the engine. This is for what only the gateway can
            // see.
            WorkerState::Unhealthy | WorkerState::Draining
                if condition != *own_condition && !is_retired =>
            {
                self.warn_once(condition.reason);
            }
            _ => {}
        }
    }

    /// Stands by while another link reports to the same gateway, and then marks this one as
    /// reporting.
    ///
    /// Meanwhile it copies the other link's acknowledgements, so that the worker need not keep
    /// finished requests for this link, and this link can take over where the other stopped.
    async fn wait_for_turn_to_report(&self) {
        let mut links = self.sidecar.links.subscribe();
        loop {
            let acknowledged = links
                .borrow_and_update()
                .other_reporting_link(&self.gateway)
                .map(|other| other.acknowledged);
            let Some(acknowledged) = acknowledged else {
                break;
            };
            self.reporter.acknowledge(acknowledged);
            let _ = links.changed().await;
        }
        self.update_link(|link| link.is_reporting = true);
    }

    /// Joins if the uplink has not joined, or if its certificate is due for renewal.
    async fn join_if_needed(&mut self) -> Result<(), CallError> {
        if self.joined.is_none() {
            self.joined = Some(self.join().await?);
            self.reporter.resend_models();
        } else if self.sidecar.tls_key.is_some()
            && !self.channel.uses_tunnel()
            && self.last_renewal_at.elapsed() >= CERTIFICATE_RENEWAL_INTERVAL
        {
            self.last_renewal_at = Instant::now();
            // A failure can wait for the next renewal, because the certificate is good for many
            // days yet.
            if let Ok(joined) = self.join().await {
                self.joined = Some(joined);
            }
        }
        Ok(())
    }

    /// Joins the gateway's pool, and takes the certificate, clock and config from its response.
    async fn join(&mut self) -> Result<JoinResponse, CallError> {
        let Sidecar {
            id,
            settings,
            id_secret,
            tls_key,
            ..
        } = self.sidecar;
        // A tunnel has no address to certify.
        let tls_key = tls_key.as_ref().filter(|_| !self.channel.uses_tunnel());
        let request = JoinRequest {
            protocol: PROTOCOL_VERSION,
            endpoint: settings.endpoint.to_string(),
            worker: id.clone(),
            id_secret: id_secret.clone(),
            listen: settings.listen,
            advertise: settings.advertise.clone(),
            relay: settings.relay,
            price: settings.price,
            is_direct: self.sidecar.links.borrow().is_direct(&self.gateway),
            tls: settings.tls.is_some(),
            gpus: self.sidecar.gpus.clone(),
            public_key: tls_key.map(|key| key.public_key_base64()),
        };
        let joined = self.channel.join(request).await?;
        if let Some(key) = tls_key {
            key.install_certificate(joined.certificate.as_deref())
                .map_err(|error| CallError::Unreachable(format!("{error:#}")))?;
        }
        self.sync_clock(joined.now_ms);
        self.sidecar.unbilled.lock().record_join(
            &joined.gateway,
            joined.config.store_fingerprint,
            joined.drops_repeats,
            Instant::now(),
        );
        self.update_link(|link| {
            link.secret_digest = Some(joined.secret.digest());
            link.gateway_id = Some(joined.gateway.clone());
        });
        self.apply_config(joined.config.clone());
        tracing::info!(
            gateway = %self.gateway,
            endpoint = &*settings.endpoint,
            url = %joined.url.or_tunnel(),
            "joined"
        );
        Ok(joined)
    }

    /// Takes over the endpoint's limits, the list of gateways and the signing keys from the
    /// gateway.
    fn apply_config(&self, config: SidecarConfig) {
        self.sidecar.driver.set_limits(config.limits.clone());
        self.sidecar
            .links
            .send_modify(|links| links.set_config(&self.gateway, config));
        self.refresh_trusted_keys();
    }

    /// Makes the sidecar accept tickets signed by exactly the keys that its links hold.
    fn refresh_trusted_keys(&self) {
        let links = self.sidecar.links.borrow();
        self.sidecar.auth.verifier.trust(&links.keys());
    }

    /// Changes this uplink's link. If that changes how this gateway treats the worker, a report to
    /// the other gateways becomes due.
    fn update_link(&self, change: impl FnOnce(&mut Link)) {
        self.sidecar.links.send_modify(|links| {
            let has_other_links = links.urls().count() > 1;
            let link = links.get_or_insert(&self.gateway);
            let view_before = link.view();
            change(link);
            if has_other_links && link.view() != view_before {
                self.sidecar.driver.request_reports();
            }
        });
    }

    /// Sends a report. Returns `None` if the uplink has not joined.
    async fn send_report(
        &mut self,
        mut report: Report,
    ) -> Result<Option<ReportResponse>, CallError> {
        let Some(joined) = &self.joined else {
            return Ok(None);
        };
        self.sidecar.collect_unbilled(&report);
        self.complete_report(&mut report, joined, &self.sidecar.links.borrow());
        let sent_at = Instant::now();
        let response = self.channel.report(&joined.secret, &report).await?;
        self.round_trips.record(sent_at.elapsed());
        let unbilled = &mut self.sidecar.unbilled.lock();
        unbilled.record_response(&joined.gateway, &report, &response, Instant::now());
        Ok(Some(response))
    }

    /// Adds to the driver's report what only the sidecar knows.
    fn complete_report(&self, report: &mut Report, joined: &JoinResponse, links: &Links) {
        let link = links.get(&self.gateway);
        let config = link.and_then(|link| link.config.as_ref());
        report.config_version = config.map_or(0, |config| config.version);
        report.round_trip_ms = self.round_trips.estimate_ms();
        report.other_gateways = links.view_of_others(&self.gateway);

        let mut unbilled = self.sidecar.unbilled.lock();
        // A gateway applies a report that looks old to its pool, but bills nothing from it.
        report.last_answer_ms = if unbilled.must_wait(&joined.gateway, Instant::now()) {
            Some(0)
        } else {
            self.last_answer_ms
        };
        let static_issuer = self.sidecar.static_issuer(links);
        unbilled.complete_finished(&joined.gateway, &mut report.finished, static_issuer);
        // Orphans stay with the gateway that is first sent them, so it should be likely to get them.
        if link.is_some_and(Link::is_answering) {
            let has_gone = |gateway: &str| links.has_gone(gateway);
            report.orphaned = unbilled.orphans_for(&joined.gateway, has_gone, Instant::now());
        }
    }

    /// Moves the sidecar's clock forward to the gateway's, and checks that it is not too far ahead.
    ///
    /// The clock follows the fastest gateway and never goes back, so a slower gateway's tickets
    /// look older than they are. That is a problem once it takes more than half of their lifetime.
    fn sync_clock(&mut self, gateway_ms: u64) {
        self.last_answer_ms = Some(gateway_ms);
        let own_ms = self.sidecar.clock.follow(gateway_ms, Instant::now());
        // The gateway read its clock up to one call's time ago.
        let lead = Duration::from_millis(own_ms - gateway_ms).saturating_sub(HTTP_CALL_TIMEOUT);
        let max_lead = self.sidecar.driver.limits().ticket_ttl / 2;
        let reason = "the gateway's clock is behind the one that this sidecar follows, so its \
                      tickets would look expired; set the gateways' clocks right, then restart \
                      the sidecar";
        self.clock_problem =
            (lead > max_lead).then(|| Condition::new(WorkerState::Unhealthy, reason));
    }

    /// Logs a warning, unless it repeats the last status that was logged.
    fn warn_once(&mut self, problem: String) {
        let is_new = self.set_last_logged(&problem);
        if is_new {
            tracing::warn!("{problem}");
        }
    }

    /// Remembers `status` as the last one logged, and tells whether it differs from the one before.
    fn set_last_logged(&mut self, status: &str) -> bool {
        let is_new = self.last_logged != status;
        if is_new {
            self.last_logged = status.into();
        }
        is_new
    }
}
