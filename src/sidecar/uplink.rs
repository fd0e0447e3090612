//! A sidecar's line to one gateway: joins, reports, and joins again whenever that gateway has forgotten it.

use std::time::{Duration, Instant};

use anyhow::bail;
use serde::{Serialize, de::DeserializeOwned};

use super::{Sidecar, links::Link};
use crate::{
    engine::Reporter,
    http::client::{CallError, call},
    protocol::{
        base_url::BaseUrl,
        control::{
            JOIN_PATH, JoinRequest, JoinResponse, PROTOCOL, REPORT_INTERVAL, Report,
            ReportResponse, SidecarConfig, report_path,
        },
        error::Cause,
        secret::Secret,
        status::{Condition, WorkerState},
    },
};

/// Short enough that a second try still arrives before the gateway calls this worker silent.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// After this many failures in a row it joins anew, which costs far less than a report that keeps growing.
const MAX_FAILURES: u32 = 10;
/// Joining again renews a certificate from the gateway.
const REJOIN_EVERY: Duration = Duration::from_secs(24 * 3600);

pub struct Uplink<'a> {
    sidecar: &'a Sidecar,
    gateway: BaseUrl,
    reporter: Reporter,
    welcome: Option<JoinResponse>,
    joined_at: Instant,
    failures: u32,
    /// Set while this sidecar's clock is so far ahead of the gateway's that fresh tickets look old.
    clock_trouble: Option<Condition>,
    /// The last thing logged, so that a lasting problem is one line and not one a second.
    said: String,
}

impl<'a> Uplink<'a> {
    pub fn new(sidecar: &'a Sidecar, gateway: BaseUrl) -> Self {
        let (reporter, joined_at) = (Reporter::new(sidecar.relay.clone()), Instant::now());
        Self {
            sidecar,
            gateway,
            reporter,
            welcome: None,
            joined_at,
            failures: 0,
            clock_trouble: None,
            said: String::new(),
        }
    }

    /// Until the sidecar leaves, or the gateway has gone for good.
    pub async fn run(mut self) -> anyhow::Result<()> {
        if let Some(ended) = self
            .sidecar
            .leaving
            .run_until_cancelled(self.keep_up())
            .await
        {
            return ended;
        }
        let report = Report {
            condition: Condition::new(WorkerState::Stopped, "it is leaving"),
            ..self.reporter.report()
        };
        if let Some(welcome) = &self.welcome
            && self.send(welcome, report).await.is_ok()
        {
            tracing::info!(gateway = %self.gateway, "left the pool");
        }
        Ok(())
    }

    /// Fails only if every gateway turns down a sidecar that none has ever accepted, since waiting will not mend that.
    /// One that has been serving goes on: it may have streams open, and the mistake may be the gateway's.
    async fn keep_up(&mut self) -> anyhow::Result<()> {
        loop {
            let began = tokio::time::Instant::now();
            let Err(error) = self.exchange().await else {
                self.failures = 0;
                self.reporter.due().await;
                continue;
            };
            let (gateway, mut pause) = (&self.gateway, REPORT_INTERVAL);
            self.change_link(Link::lose);
            let issuer = self
                .sidecar
                .links
                .borrow()
                .get(gateway)
                .and_then(|link| link.gateway_id.clone());
            if self
                .sidecar
                .links
                .send_if_modified(|links| links.give_up(gateway))
            {
                tracing::info!(%gateway, "this gateway has gone");
                self.welcome = None;
                self.trust_keys();
                if let Some(issuer) = issuer {
                    self.sidecar.wind_up(&issuer, &mut self.reporter).await;
                }
                return Ok(());
            }
            self.failures += 1;
            self.welcome.take_if(|_| self.failures >= MAX_FAILURES);
            match error {
                CallError::Refused { code: Some(code), .. } if code == Cause::UnknownWorker.code() => {
                    // A restarted gateway has no workers until they join again, so this is not put off for long.
                    (self.welcome, pause) = (None, REPORT_INTERVAL / 20);
                    self.warn(format!("the gateway at {gateway} has forgotten this worker; joining again"));
                }
                CallError::Refused { status, code: Some(_), message } => {
                    let refusal = format!("the gateway at {gateway} refused this worker: {message}");
                    self.change_link(|link| link.has_refused = status.is_client_error());
                    if self.sidecar.links.borrow().all_have_refused() {
                        bail!(refusal);
                    }
                    self.warn(refusal);
                }
                other => self.warn(format!(
                    "no gateway answers at {gateway} ({other}); check --gateway, and that `usher serve` is running. \
                     Trying again every second"
                )),
            }
            tokio::time::sleep_until(began + pause).await;
        }
    }

    async fn exchange(&mut self) -> Result<(), CallError> {
        if self.welcome.is_none() {
            self.welcome = Some(self.join().await?);
        } else if self.sidecar.own_key.is_some() && self.joined_at.elapsed() >= REJOIN_EVERY {
            // If this fails, the certificate is good for many days yet.
            self.joined_at = Instant::now();
            self.welcome = self.join().await.ok().or(self.welcome.take());
        }
        self.take_turn().await;
        let mut report = self.reporter.report();
        if let Some(trouble) = self
            .clock_trouble
            .clone()
            .filter(|_| report.condition.is_ready())
        {
            report.condition = trouble;
        }
        let engine_condition = self.sidecar.relay.condition();
        let Some(welcome) = &self.welcome else {
            return Ok(());
        };
        let mut receipt = self.send(welcome, report).await?;

        self.reporter
            .follow(receipt.acknowledged, receipt.wants_trial);
        self.reporter
            .slow_to(Duration::from_millis(receipt.pace_ms));
        self.follow_clock(receipt.now_ms);
        self.change_link(|link| link.hear(&receipt));
        receipt
            .briefing
            .take()
            .into_iter()
            .for_each(|briefing| self.follow_briefing(briefing));
        let is_retired = self.sidecar.links.borrow().stance(None).retired;
        match receipt.condition.state {
            WorkerState::Ready if self.is_news("ready") => {
                tracing::info!(gateway = %self.gateway, "in the pool and ready")
            }
            // The monitor has logged what is wrong with the engine. This is for what only the gateway can see.
            WorkerState::Unhealthy | WorkerState::Draining
                if receipt.condition != engine_condition && !is_retired =>
            {
                self.warn(receipt.condition.reason)
            }
            _ => {}
        }
        Ok(())
    }

    /// Stands by while another link reports to the same gateway, and keeps step with it.
    async fn take_turn(&self) {
        let mut links = self.sidecar.links.subscribe();
        loop {
            let twin = links
                .borrow_and_update()
                .twin_of(&self.gateway)
                .map(|twin| twin.acknowledged);
            let Some(acknowledged) = twin else { break };
            self.reporter.follow(acknowledged, false);
            let _ = links.changed().await;
        }
        self.change_link(|link| link.is_reporting = true);
    }

    async fn join(&mut self) -> Result<JoinResponse, CallError> {
        let Sidecar {
            id,
            settings,
            claim,
            own_key,
            ..
        } = self.sidecar;
        let join = JoinRequest {
            protocol: PROTOCOL,
            endpoint: settings.endpoint.to_string(),
            worker: id.clone(),
            claim: claim.clone(),
            listen: settings.listen,
            advertise: settings.advertise.clone(),
            relay: settings.relay,
            price: settings.price,
            is_direct: self.sidecar.links.borrow().is_direct(&self.gateway),
            tls: settings.tls.is_some(),
            public_key: own_key.as_ref().map(|key| key.public()),
        };
        let welcome: JoinResponse = self.post(JOIN_PATH, &settings.join_token, &join).await?;
        if let Some(key) = own_key {
            key.certified(welcome.certificate.as_deref())
                .map_err(|error| CallError::Unreachable(format!("{error:#}")))?;
        }
        self.follow_clock(welcome.now_ms);
        self.change_link(|link| {
            (link.leads_to, link.gateway_id) =
                (Some(welcome.secret.digest()), Some(welcome.gateway.clone()))
        });
        self.follow_briefing(welcome.briefing.clone());
        tracing::info!(gateway = %self.gateway, endpoint = &*settings.endpoint, url = %welcome.url, "joined");
        Ok(welcome)
    }

    fn follow_briefing(&self, briefing: SidecarConfig) {
        self.sidecar.relay.set_terms(briefing.terms);
        self.sidecar
            .links
            .send_modify(|links| links.brief(&self.gateway, briefing));
        self.trust_keys();
    }

    fn trust_keys(&self) {
        self.sidecar
            .door
            .verifier
            .trust(&self.sidecar.links.borrow().keys());
    }

    /// The other gateways hear at once if this one has changed its stance.
    fn change_link(&self, change: impl FnOnce(&mut Link)) {
        self.sidecar.links.send_modify(|links| {
            let has_others = links.urls().count() > 1;
            let link = links.at(&self.gateway);
            let before = link.stance();
            change(link);
            if has_others && link.stance() != before {
                self.sidecar.relay.call_for_reports();
            }
        });
    }

    async fn send(
        &self,
        welcome: &JoinResponse,
        mut report: Report,
    ) -> Result<ReportResponse, CallError> {
        {
            let links = self.sidecar.links.borrow();
            let briefing = links
                .get(&self.gateway)
                .and_then(|link| link.briefing.as_ref());
            (report.briefing, report.elsewhere) = (
                briefing.map_or(0, |it| it.version),
                links.stance(Some(&self.gateway)),
            );
            if links.get(&self.gateway).is_some_and(Link::is_heard) {
                report.bequeathed = self.sidecar.estate.take();
            }
            // No gateway issued a request with the static token, so the first one records it.
            let first = self
                .sidecar
                .settings
                .gateways
                .first()
                .and_then(|url| links.get(url)?.leads_to);
            for done in report
                .finished
                .iter_mut()
                .filter(|done| done.issuer.is_empty() && first == Some(welcome.secret.digest()))
            {
                done.issuer = welcome.gateway.clone();
            }
        }
        self.post(
            &report_path(self.sidecar.id.as_str()),
            &welcome.secret,
            &report,
        )
        .await
    }

    async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        bearer: &Secret,
        body: &impl Serialize,
    ) -> Result<T, CallError> {
        let request = self
            .sidecar
            .http
            .post(self.gateway.join(path))
            .bearer_auth(bearer.expose());
        call(request.json(body).timeout(CALL_TIMEOUT)).await
    }

    fn follow_clock(&mut self, gateway_ms: u64) {
        let own_ms = self.sidecar.clock.follow(gateway_ms, Instant::now());
        let ahead = Duration::from_millis(own_ms - gateway_ms).saturating_sub(CALL_TIMEOUT);
        self.clock_trouble = (ahead > self.sidecar.relay.terms().ticket_ttl / 2).then(|| {
            let reason = "the gateway's clock is behind the one that this sidecar follows, so its tickets would look \
                          expired; set the gateways' clocks right, then restart the sidecar";
            Condition::new(WorkerState::Unhealthy, reason)
        });
    }

    fn warn(&mut self, problem: String) {
        if self.is_news(&problem) {
            tracing::warn!("{problem}");
        }
    }

    fn is_news(&mut self, text: &str) -> bool {
        let is_news = self.said != text;
        if is_news {
            self.said = text.into();
        }
        is_news
    }
}
