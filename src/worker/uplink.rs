//! A sidecar's line to one gateway: joins, reports, and joins again whenever that gateway has forgotten it.

use std::time::{Duration, Instant};

use anyhow::bail;
use serde::{Serialize, de::DeserializeOwned};

use super::Sidecar;
use crate::{
    net::client::{CallError, call},
    relay::Reporter,
    ticket::KeySet,
    wire::{
        base_url::BaseUrl,
        control::{JOIN_PATH, Join, PROTOCOL, REPORT_INTERVAL, Receipt, Report, Welcome, report_path},
        error::Cause,
        secret::Secret,
        status::{Condition, WorkerState},
    },
};

/// Short enough that a second try still arrives before the gateway calls this worker silent.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// What the rest of the sidecar needs to know of one gateway.
#[derive(Debug, Clone, Default)]
pub struct Link {
    keys: Option<KeySet>,
    has_refused: bool,
    /// Its last word, while it answers.
    standing: Option<(WorkerState, u32)>,
    pub has_retired_it: bool,
}

impl Link {
    pub fn sees_it_ready(&self) -> bool {
        self.standing.is_some_and(|(state, _)| state == WorkerState::Ready)
    }

    pub fn may_send_tickets(&self) -> bool {
        self.standing.is_some_and(|(state, reserved)| state == WorkerState::Ready || reserved > 0)
    }
}

pub struct Uplink<'a> {
    sidecar: &'a Sidecar,
    index: usize,
    gateway: &'a BaseUrl,
    reporter: Reporter,
    welcome: Option<Welcome>,
    /// Set while this sidecar's clock is so far ahead of the gateway's that fresh tickets look old.
    clock_trouble: Option<Condition>,
    /// The last thing logged, so that a lasting problem is one line and not one a second.
    said: String,
}

impl<'a> Uplink<'a> {
    pub fn new(sidecar: &'a Sidecar, index: usize) -> Self {
        let (gateway, reporter) = (&sidecar.settings.gateways[index], Reporter::new(sidecar.relay.clone()));
        Self { sidecar, index, gateway, reporter, welcome: None, clock_trouble: None, said: String::new() }
    }

    /// Returns only if every gateway turns down a sidecar that none has ever accepted, since waiting will not mend that.
    /// One that has been serving goes on: it may have streams open, and the mistake may be the gateway's.
    pub async fn keep_up(&mut self) -> anyhow::Result<()> {
        loop {
            let began = tokio::time::Instant::now();
            let Err(error) = self.exchange().await else {
                self.reporter.due().await;
                continue;
            };
            self.sidecar.links.send_modify(|links| links[self.index].standing = None);
            let (gateway, mut pause) = (self.gateway, REPORT_INTERVAL);
            match error {
                CallError::Refused { code: Some(code), .. } if code == Cause::UnknownWorker.code() => {
                    // A restarted gateway has no workers until they join again, so this is not put off for long.
                    (self.welcome, pause) = (None, REPORT_INTERVAL / 20);
                    self.warn(format!("the gateway at {gateway} has forgotten this worker; joining again"));
                }
                CallError::Refused { status, code: Some(_), message } => {
                    let refusal = format!("the gateway at {gateway} refused this worker: {message}");
                    self.sidecar.links.send_modify(|links| links[self.index].has_refused = status.is_client_error());
                    if self.sidecar.links.borrow().iter().all(|link| link.has_refused && link.keys.is_none()) {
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

    pub async fn leave(&mut self) {
        let report =
            Report { condition: Condition::new(WorkerState::Stopped, "it is leaving"), ..self.reporter.report() };
        if let Some(welcome) = &self.welcome
            && self.send(welcome, report).await.is_ok()
        {
            tracing::info!(gateway = %self.gateway, "left the pool");
        }
    }

    async fn exchange(&mut self) -> Result<(), CallError> {
        if self.welcome.is_none() {
            self.welcome = Some(self.join().await?);
        }
        let mut report = self.reporter.report();
        if let Some(trouble) = self.clock_trouble.clone().filter(|_| report.condition.is_ready()) {
            report.condition = trouble;
        }
        let engine_condition = self.sidecar.relay.condition();
        let Some(welcome) = &self.welcome else { return Ok(()) };
        let receipt = self.send(welcome, report).await?;

        self.reporter.follow(receipt.acknowledged, receipt.wants_trial);
        self.follow_clock(receipt.now_ms);
        let standing = Some((receipt.condition.state, receipt.reserved));
        self.sidecar.links.send_modify(|links| {
            (links[self.index].standing, links[self.index].has_retired_it) = (standing, receipt.retired);
        });
        match receipt.condition.state {
            WorkerState::Ready if self.is_news("ready") => {
                tracing::info!(gateway = %self.gateway, "in the pool and ready")
            }
            // The monitor has logged what is wrong with the engine. This is for what only the gateway can see.
            WorkerState::Unhealthy | WorkerState::Draining
                if receipt.condition != engine_condition && !receipt.retired =>
            {
                self.warn(receipt.condition.reason)
            }
            _ => {}
        }
        Ok(())
    }

    async fn join(&mut self) -> Result<Welcome, CallError> {
        let Sidecar { id, settings, claim, links, door, relay, .. } = self.sidecar;
        let join = Join {
            protocol: PROTOCOL,
            endpoint: settings.endpoint.to_string(),
            worker: id.clone(),
            claim: claim.clone(),
            listen: settings.listen,
            advertise: settings.advertise.clone(),
            relay: settings.relay,
            price: settings.price,
        };
        let welcome: Welcome = self.post(JOIN_PATH, &settings.join_token, &join).await?;
        relay.set_terms(welcome.terms);
        self.follow_clock(welcome.now_ms);
        links.send_modify(|links| {
            links[self.index].keys = Some(welcome.keys.clone());
            door.verifier.trust(&links.iter().filter_map(|link| link.keys.clone()).collect());
        });
        tracing::info!(gateway = %self.gateway, endpoint = &*settings.endpoint, url = %welcome.url, "joined");
        Ok(welcome)
    }

    async fn send(&self, welcome: &Welcome, mut report: Report) -> Result<Receipt, CallError> {
        // No gateway issued a request with the static token, so the first one records it.
        for done in report.finished.iter_mut().filter(|done| self.index == 0 && done.issuer.is_empty()) {
            done.issuer = welcome.gateway.clone();
        }
        self.post(&report_path(self.sidecar.id.as_str()), &welcome.secret, &report).await
    }

    async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        bearer: &Secret,
        body: &impl Serialize,
    ) -> Result<T, CallError> {
        let request = self.sidecar.http.post(self.gateway.join(path)).bearer_auth(bearer.expose());
        call(request.json(body).timeout(CALL_TIMEOUT)).await
    }

    fn follow_clock(&mut self, gateway_ms: u64) {
        let (mut clock, now) = (self.sidecar.clock.lock(), Instant::now());
        clock.follow(gateway_ms, now);
        let ahead = Duration::from_millis(clock.unix_ms(now) - gateway_ms).saturating_sub(CALL_TIMEOUT);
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
