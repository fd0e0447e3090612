//! A starting gateway's side of a handover: finds the process that has its address, and takes over
//! from it step by step. The steps are listed in `mod.rs`.

use std::{
    collections::{HashMap, HashSet},
    io::ErrorKind,
    os::fd::OwnedFd,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    books,
    link::{HandoverSocket, LinkEnd, ProcessLink},
    messages::{Call, Port, Preview, Step, TakeOver, WorkerName},
    state::InvitationCode,
};
use crate::{config::Config, gateway::Gateway};

/// How long the predecessor gets to answer the call. One that does not is frozen.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long it gets for each later step. Pausing its autoscaler and saving its usage take longest.
const STEP_TIMEOUT: Duration = Duration::from_secs(90);
/// The longest wait for the engines that the predecessor has as ready. It serves meanwhile.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
const PROBE_CHECK_INTERVAL: Duration = Duration::from_millis(5);
/// The time for the kernel to close the sockets and the locks of a process that is exiting.
const EXIT_TIME: Duration = Duration::from_millis(100);

/// The process that has been serving at this gateway's address, if there is one.
#[derive(Default)]
pub struct Predecessor {
    /// The link, or `None` if there is no such process or it has exited.
    link: Option<ProcessLink>,
    is_invited: bool,
    preview: Preview,
}

/// The predecessor's listening sockets. Those that are missing have to be bound.
#[derive(Default)]
pub struct Sockets {
    pub public: Option<OwnedFd>,
    pub admin: Option<OwnedFd>,
    pub handover: Option<HandoverSocket>,
}

/// Passes `result` through. If it is an error, the gateway that has invited this process is told
/// first, so that its status can show the reason. Use it for the steps before [`Predecessor::call`].
pub async fn tell_inviter_of_error<T>(
    invitation: Option<&InvitationCode>,
    result: anyhow::Result<T>,
) -> anyhow::Result<T> {
    if let (Some(code), Err(error)) = (invitation, &result) {
        let call = Call::CannotStart {
            invitation: code.secret.clone(),
            reason: format!("{error:#}"),
        };
        let exchange = async {
            let mut link = ProcessLink::connect(code.address).await?;
            // The store is not open yet, so the invitation is the only proof.
            link.greet(LinkEnd::Caller, "").await?;
            link.send(&call).await?;
            link.receive::<()>().await
        };
        let _ = timeout(CALL_TIMEOUT, exchange).await;
    }
    result
}

impl Predecessor {
    /// Calls the gateway that has the config's address, or the one that has invited this process.
    /// Fails if there is one and it will not give way.
    pub async fn call(
        config: &Config,
        invitation: Option<InvitationCode>,
        store_id: Option<&str>,
        must_migrate: bool,
    ) -> anyhow::Result<(Self, Sockets)> {
        let address = invitation
            .as_ref()
            .map_or(config.listen, |code| code.address);
        // Whatever else may be in the way shows when the port is bound.
        let Ok(mut link) = ProcessLink::connect(address).await else {
            return Ok(Default::default());
        };
        let is_invited = invitation.is_some();
        let request = Call::TakeOver(TakeOver {
            invitation: invitation.map(|code| code.secret),
            listen: config.listen,
            admin_listen: config.admin_listen,
            must_migrate,
            version: env!("CARGO_PKG_VERSION").into(),
        });
        let opening = async {
            let has_same_store = link
                .greet(LinkEnd::Caller, store_id.unwrap_or_default())
                .await?;
            link.send(&request).await?;
            std::io::Result::Ok((has_same_store, link.receive_with_sockets().await?))
        };
        let (ports, sockets) = match timeout(CALL_TIMEOUT, opening).await {
            Ok(Ok((true, (Step::Sockets(ports), sockets)))) if store_id.is_some() => {
                (ports, sockets)
            }
            Ok(Ok((_, (Step::Refused(reason), _)))) => bail!(reason),
            Ok(Err(error)) if is_invited => bail!("cannot reach the running gateway: {error}"),
            _ if is_invited => bail!("the running gateway does not answer"),
            _ => {
                sleep(EXIT_TIME).await;
                return Ok(Default::default());
            }
        };

        let mut received = sockets.into_iter();
        let mut sockets = Sockets {
            handover: received.next().map(HandoverSocket::adopt).transpose()?,
            ..Sockets::default()
        };
        for (port, socket) in ports.into_iter().zip(received) {
            match port {
                Port::Public => sockets.public = Some(socket),
                Port::Admin => sockets.admin = Some(socket),
            }
        }
        let predecessor = Self {
            link: Some(link),
            is_invited,
            preview: Preview::default(),
        };
        Ok((predecessor, sockets))
    }

    pub fn exists(&self) -> bool {
        self.link.is_some()
    }

    /// Says that this process has passed its checks, and waits until the store is its own.
    pub async fn wait_for_store(&mut self) -> anyhow::Result<()> {
        match self.next_step().await? {
            Some(Step::Proceed(preview)) => self.preview = preview,
            Some(_) => bail!("the running gateway has skipped a step of the handover"),
            None => {}
        }
        Ok(())
    }

    pub fn gateway_id(&self) -> Option<Arc<str>> {
        self.preview.gateway_id.clone()
    }

    /// Gives the config's bare engines the ids that they have had, which relay tickets name. Like a
    /// reload, and unlike a restart, SIGUSR2 renames no engine.
    pub fn keep_engine_ids(&self, config: &mut Config) {
        if !self.is_invited {
            return;
        }
        let old_ids: HashMap<_, _> = self.preview.engine_ids.iter().cloned().collect();
        let taken: HashSet<_> = old_ids.values().collect();
        for endpoint in &mut config.endpoints {
            for worker in &mut endpoint.workers {
                let name = WorkerName::Engine {
                    endpoint: endpoint.name.clone(),
                    url: worker.engine.url.clone(),
                };
                if let Some(id) = old_ids.get(&name) {
                    worker.id = id.clone();
                } else if taken.contains(&worker.id) {
                    worker.id = worker.id.with_suffix(rand::random());
                }
            }
        }
    }

    /// Takes the predecessor's books into `gateway`, whose background tasks must be running. When
    /// this has succeeded, the predecessor accepts no more connections.
    pub async fn take_over(
        mut self,
        gateway: &Gateway,
        stop: &CancellationToken,
    ) -> anyhow::Result<()> {
        if self.exists() {
            tracing::info!("probing the engines before taking over from the running gateway");
        }
        gateway
            .vast
            .import_pyworkers(std::mem::take(&mut self.preview.pyworkers));
        let _ = timeout(PROBE_TIMEOUT, self.wait_for_engines(gateway)).await;
        match self.next_step().await? {
            Some(Step::Books(books)) => books::install(gateway, *books, !self.is_invited),
            Some(_) => bail!("the running gateway has skipped a step of the handover"),
            None => return Ok(()),
        }
        ensure!(
            !stop.is_cancelled(),
            "told to stop before the handover was complete"
        );
        let predecessor = self.link.as_ref().and_then(|link| link.peer_pid);
        match self.next_step().await? {
            Some(Step::Confirmed) | None => tracing::info!(predecessor, "took over"),
            Some(_) => bail!("the running gateway has not confirmed the handover"),
        }
        Ok(())
    }

    /// Waits until the engines that were ready for the predecessor are ready here, unless they have
    /// left the config.
    async fn wait_for_engines(&self, gateway: &Gateway) {
        let snapshot = gateway.endpoints.snapshot();
        let known = books::workers_by_name(gateway);
        let may_be_discovered = |name: &WorkerName| match name {
            WorkerName::Engine { endpoint, .. } => {
                let endpoint = snapshot.endpoints.get(endpoint);
                endpoint.is_some_and(|endpoint| !endpoint.settings().discover.is_empty())
            }
            WorkerName::Sidecar(_) => false,
        };
        let expected = self.preview.ready_engines.iter();
        let mut missing: HashSet<_> = expected
            .filter(|name| known.contains_key(name) || may_be_discovered(name))
            .collect();
        while !missing.is_empty() {
            sleep(PROBE_CHECK_INTERVAL).await;
            for name in books::ready_engines(gateway) {
                missing.remove(&name);
            }
        }
    }

    /// Says that this process has done its part, and returns the next step. Returns `None` if the
    /// predecessor has exited, since one that lives says why it gives up.
    async fn next_step(&mut self) -> anyhow::Result<Option<Step>> {
        let Some(link) = &mut self.link else {
            return Ok(None);
        };
        // If this fails, the reason is still there to be read.
        let _ = link.send(&()).await;
        let step = timeout(STEP_TIMEOUT, link.receive()).await;
        match step.context("the running gateway has stopped answering")? {
            Ok(Step::Refused(reason)) => {
                bail!("the running gateway has called off the handover: {reason}")
            }
            Ok(step) => Ok(Some(step)),
            Err(error) if error.kind() == ErrorKind::ConnectionReset => {
                tracing::info!("the earlier gateway has exited, so this one starts by itself");
                self.link = None;
                Ok(None)
            }
            Err(error) => Err(error).context("cannot take over from the running gateway"),
        }
    }
}
