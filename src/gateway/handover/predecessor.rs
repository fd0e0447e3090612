//! The serving gateway's side of a handover: answers the calls of other processes, and gives way to
//! a successor step by step. The steps are listed in `mod.rs`.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    books,
    drain::Drain,
    lender,
    link::{HandoverSocket, LinkEnd, ProcessLink},
    listeners::Listeners,
    messages::{Call, Port, Step, TakeOver},
    state::{MAX_DRAINING, Outcome},
};
use crate::{
    gateway::{Gateway, cluster::Leadership, ticks::every},
    routing::TICK,
};

/// How long the successor gets for each step.
const STEP_TIMEOUT: Duration = Duration::from_secs(10);
/// The same if it has to migrate the store, which may take a minute.
const MIGRATION_STEP_TIMEOUT: Duration = Duration::from_secs(70);
/// How long it gets to install the books. Requests for bare engines wait meanwhile.
const INSTALL_TIMEOUT: Duration = Duration::from_secs(5);
/// A successor that is started together with the SIGTERM may call before the signal is handled.
const SIGNAL_GRACE: Duration = Duration::from_millis(200);
/// How long a gateway with another store waits for this one to become idle. A sidecar's report
/// counts as an open request for a moment.
const IDLE_WAIT: Duration = Duration::from_millis(500);
const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// The most calls at once: two from each draining process, and a few successors.
const MAX_CALLS: usize = 2 * MAX_DRAINING + 8;

/// Answers calls at the handover socket until it is dropped.
pub struct Offer {
    candidates: mpsc::Receiver<CandidateProcess>,
    _task: Option<AbortOnDropHandle<()>>,
}

/// What the answering of calls needs.
struct Callee {
    gateway: Arc<Gateway>,
    listeners: Listeners,
    store_id: Arc<str>,
    /// Cancelled when the gateway is told to stop.
    stop: CancellationToken,
    /// Lets in one successor at a time.
    turn: Arc<Semaphore>,
}

/// A process that wants to take over.
pub struct CandidateProcess {
    callee: Arc<Callee>,
    link: ProcessLink,
    /// The process's release of usher.
    version: String,
    step_timeout: Duration,
    /// Where the outcome goes, if the gateway has invited this process.
    invited: Option<oneshot::Sender<Outcome>>,
    _turn: OwnedSemaphorePermit,
}

impl Offer {
    /// Starts to answer at `socket`. Without a socket, no candidate ever comes.
    pub fn start(
        socket: Option<HandoverSocket>,
        gateway: Arc<Gateway>,
        listeners: Listeners,
        store_id: Arc<str>,
        stop: CancellationToken,
    ) -> Self {
        let (sender, candidates) = mpsc::channel(1);
        let callee = Arc::new(Callee {
            gateway,
            listeners,
            store_id,
            stop,
            turn: Arc::new(Semaphore::new(1)),
        });
        let task = socket.map(|socket| tokio::spawn(callee.answer_calls(Arc::new(socket), sender)));
        Self {
            candidates,
            _task: task.map(AbortOnDropHandle::new),
        }
    }

    /// Waits for a process that has passed its own checks. Nothing has been changed for it yet.
    pub async fn next_candidate(&mut self) -> CandidateProcess {
        match self.candidates.recv().await {
            Some(candidate) => candidate,
            None => std::future::pending().await,
        }
    }
}

impl Callee {
    async fn answer_calls(
        self: Arc<Self>,
        socket: Arc<HandoverSocket>,
        candidates: mpsc::Sender<CandidateProcess>,
    ) {
        let mut calls = JoinSet::new();
        let mut ticks = every(TICK);
        loop {
            tokio::select! {
                accepted = socket.accept(), if calls.len() < MAX_CALLS => match accepted {
                    Ok(link) => {
                        calls.spawn(self.clone().answer(link, socket.clone(), candidates.clone()));
                    }
                    Err(_) => sleep(TICK).await,
                },
                Some(_) = calls.join_next() => {}
                () = self.listeners.close.cancelled() => return,
                _ = ticks.tick() => lender::expire_borrowers(&self.gateway),
            }
        }
    }

    async fn answer(
        self: Arc<Self>,
        mut link: ProcessLink,
        socket: Arc<HandoverSocket>,
        candidates: mpsc::Sender<CandidateProcess>,
    ) {
        let opening = async {
            let has_same_store = link.greet(LinkEnd::Callee, &self.store_id).await?;
            std::io::Result::Ok((has_same_store, link.receive().await?))
        };
        let Ok(Ok((has_same_store, call))) = timeout(STEP_TIMEOUT, opening).await else {
            return;
        };
        match call {
            Call::TakeOver(request) => {
                if let Some(candidate) =
                    self.consider(link, &request, has_same_store, &socket).await
                {
                    let _ = candidates.send(candidate).await;
                }
            }
            Call::CannotStart { invitation, reason } => {
                if let Some(invited) = self.gateway.handover.claim_invitation(&invitation) {
                    let _ = invited.send(Err(anyhow!("the new process cannot start: {reason}")));
                }
            }
            _ if !has_same_store => {}
            Call::Drain(process) => {
                lender::answer_rounds(&self.gateway, &self.listeners, link, process).await;
            }
            Call::SaveUsage(batch) => {
                let is_saved = self.gateway.store.save_usage(&batch).await.is_ok();
                let _ = link.send(&is_saved).await;
            }
        }
    }

    /// Decides whether a process may take over. If so, it gets the sockets and does its checks.
    async fn consider(
        self: Arc<Self>,
        mut link: ProcessLink,
        request: &TakeOver,
        has_same_store: bool,
        socket: &HandoverSocket,
    ) -> Option<CandidateProcess> {
        let handover = &self.gateway.handover;
        let invited = request
            .invitation
            .as_ref()
            .and_then(|secret| handover.claim_invitation(secret));
        let is_welcome =
            invited.is_some() || timeout(SIGNAL_GRACE, self.stop.cancelled()).await.is_ok();
        let Some(turn) = self
            .turn
            .clone()
            .try_acquire_owned()
            .ok()
            .filter(|_| is_welcome)
        else {
            let address = self.listeners.public_address;
            let reason = format!(
                "{address} is already in use by another gateway; send that one SIGUSR2 to upgrade \
                 it, stop it, or change --listen"
            );
            let _ = link.send(&Step::Refused(reason)).await;
            return None;
        };
        if invited.is_none() && !has_same_store {
            self.yield_addresses_if_idle(link).await;
            return None;
        }

        self.gateway.sidecars.wait_for_adopted_tunnels().await;
        let mut candidate = CandidateProcess {
            callee: self,
            link,
            version: request.version.clone(),
            step_timeout: if request.must_migrate {
                MIGRATION_STEP_TIMEOUT
            } else {
                STEP_TIMEOUT
            },
            invited,
            _turn: turn,
        };
        match candidate
            .send_sockets(request, has_same_store, socket)
            .await
        {
            Ok(()) => Some(candidate),
            Err(error) => {
                candidate.refuse(error).await;
                None
            }
        }
    }

    /// Closes the listeners for a gateway that has another store, or tells it why not. Such a gateway
    /// cannot pass on the sidecars' reports, share the engines' slots or adopt the launched workers.
    async fn yield_addresses_if_idle(&self, mut link: ProcessLink) {
        let is_busy = || {
            self.listeners.public.has_open_requests()
                || self.gateway.handover.draining_processes() > 0
                || !self.gateway.sidecars.launch_tokens.is_empty()
        };
        let until_idle = async {
            while is_busy() {
                sleep(IDLE_CHECK_INTERVAL).await;
            }
        };
        if timeout(IDLE_WAIT, until_idle).await.is_ok() {
            self.listeners.close.cancel();
            return;
        }
        let address = self.listeners.public_address;
        let reason = format!(
            "{address} is already in use by a stopping gateway that has another state, and still \
             has requests or launched workers; use its --state and working directory to take \
             over, or wait until it has exited"
        );
        let _ = link.send(&Step::Refused(reason)).await;
    }
}

impl CandidateProcess {
    /// Gives way to the candidate. Call this once the autoscaler and the heartbeats have paused.
    ///
    /// After a success, stop the listeners and run the [`Drain`]. After a failure, which is `None`,
    /// the gateway is as it was.
    pub async fn hand_over(mut self) -> Option<Drain> {
        let callee = self.callee.clone();
        let gateway = &callee.gateway;
        gateway.handover.set_given_way(true);
        gateway.sync_drain_marks().await;
        gateway
            .store_errors
            .record("save usage", gateway.usage.save(&gateway.store).await);
        gateway.store.unlock_scaling();

        let result = async {
            self.take_step(
                &Step::Proceed(books::preview(gateway)),
                &[],
                self.step_timeout,
            )
            .await?;
            let reports = gateway.sidecars.subscribe();
            let books = Box::new(books::close(gateway));
            self.take_step(&Step::Books(books), &[], INSTALL_TIMEOUT)
                .await?;
            self.link
                .send(&Step::Confirmed)
                .await
                .context("the new process has ended")?;
            Ok(reports)
        };
        match result.await {
            Ok(reports) => {
                let successor = self.link.peer_pid;
                tracing::info!(
                    successor,
                    version = self.version,
                    "handed over; this process exits when its requests have ended"
                );
                gateway.handover.set_address(Err(
                    "this process has already handed over; signal its successor".into(),
                ));
                if let Some(invited) = self.invited {
                    let _ = invited.send(Ok(successor));
                }
                Some(Drain::new(
                    gateway.clone(),
                    &callee.listeners,
                    callee.store_id.clone(),
                    reports,
                ))
            }
            Err(error) => {
                books::reopen(gateway);
                self.refuse(error).await;
                if gateway.cluster.leadership() == Some(Leadership::FileLock) {
                    gateway.cluster.lock_again(&gateway.store).await;
                }
                gateway.handover.set_given_way(false);
                None
            }
        }
    }

    async fn send_sockets(
        &mut self,
        request: &TakeOver,
        has_same_store: bool,
        socket: &HandoverSocket,
    ) -> anyhow::Result<()> {
        let Callee {
            gateway, listeners, ..
        } = &*self.callee;
        let config = &gateway.endpoints.snapshot().config;
        let has_same_admin = request.admin_listen == config.admin_listen;
        if self.invited.is_some() {
            for (key, is_same) in [
                ("state", has_same_store),
                ("listen", request.listen == config.listen),
                ("admin_listen", has_same_admin),
            ] {
                ensure!(
                    is_same,
                    "{key} cannot change in a handover; change it back, or restart"
                );
            }
        }
        let mut ports = Vec::new();
        let mut sockets = vec![socket.duplicate()?];
        for (port, listener) in [
            (Port::Public, &listeners.public),
            (Port::Admin, &listeners.admin),
        ] {
            // A stopping gateway may have closed its public port already.
            if let Some(socket) = listener.duplicate_socket()?
                && (port == Port::Public || has_same_admin)
            {
                ports.push(port);
                sockets.push(socket);
            }
        }
        self.take_step(&Step::Sockets(ports), &sockets, self.step_timeout)
            .await
    }

    /// Sends a step, and waits until the candidate has done its part.
    async fn take_step(
        &mut self,
        step: &Step,
        sockets: &[std::os::fd::OwnedFd],
        limit: Duration,
    ) -> anyhow::Result<()> {
        let exchange = async {
            self.link.send_with_sockets(step, sockets).await?;
            self.link.receive::<()>().await
        };
        tokio::select! {
            result = timeout(limit, exchange) => match result {
                Ok(result) => result.map_err(|_| anyhow!("the new process has ended; its error is in the log")),
                Err(_) => bail!("the new process has made no progress for {limit:?}"),
            },
            // Whoever stops the gateway does not expect a new process to go on in its place.
            () = self.callee.stop.cancelled(), if self.invited.is_some() => {
                bail!("the gateway has been told to stop")
            }
        }
    }

    /// Tells the candidate, and whoever invited it, that the handover is off.
    async fn refuse(mut self, error: anyhow::Error) {
        let _ = timeout(TICK, self.link.send(&Step::Refused(format!("{error:#}")))).await;
        match self.invited {
            Some(invited) => drop(invited.send(Err(error))),
            None => tracing::warn!("a successor has failed to take over: {error:#}"),
        }
    }
}
