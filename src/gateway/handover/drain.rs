//! Keeps a process that has handed over in touch with the gateway that now serves, for as long as it
//! has requests.
//!
//! It calls whichever process has the gateway's address, and calls again if that changes. If none
//! has it, the successor has crashed or stopped. This process then has the engines to itself and
//! saves its own usage, until another gateway starts.

use std::{io, net::SocketAddr, os::fd::OwnedFd, sync::Arc, time::Duration};

use anyhow::ensure;
use tokio::{sync::mpsc, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{
    books::{self, Selection},
    borrowers::Borrowers,
    link::{LinkEnd, MAX_SOCKETS, ProcessLink},
    listeners::Listeners,
    messages::{Call, Port, Round, RoundReply},
    state::{BooksState, TicketToCheck},
};
use crate::{
    gateway::{Gateway, last_usage::save_last_usage, ticks::every, workers::ReportFeed},
    protocol::usage::UsageBatch,
    slots::SlotShare,
};

/// The time between rounds, which is the longest that a freed slot waits to be passed on.
const ROUND_INTERVAL: Duration = Duration::from_millis(10);
/// The time between saves of new usage. It is short because the successor's admin API cannot ask
/// for them.
const SAVE_INTERVAL: Duration = Duration::from_millis(100);
/// How long the successor gets to save usage, or to answer the last rounds.
const SUCCESSOR_TIMEOUT: Duration = Duration::from_secs(5);

/// The draining side of a process that has handed over.
pub struct Drain {
    gateway: Arc<Gateway>,
    serving: ServingGateway,
    /// The reports that sidecars still send to this process.
    reports: ReportFeed,
    idle_connections: [(Port, mpsc::UnboundedReceiver<OwnedFd>); 2],
}

/// Where the gateway that now serves is called.
#[derive(Clone)]
struct ServingGateway {
    address: SocketAddr,
    store_id: Arc<str>,
}

impl Drain {
    /// Call this before the listeners are stopped, so that they keep their connections open.
    pub(super) fn new(
        gateway: Arc<Gateway>,
        listeners: &Listeners,
        store_id: Arc<str>,
        reports: ReportFeed,
    ) -> Self {
        Self {
            gateway,
            serving: ServingGateway {
                address: listeners.public_address,
                store_id,
            },
            reports,
            idle_connections: [
                (Port::Public, listeners.public.release_idle_connections()),
                (Port::Admin, listeners.admin.release_idle_connections()),
            ],
        }
    }

    /// Keeps in touch while `requests` runs, and then passes on the last connections and usage. If
    /// the store is down, this waits for it until `overdue` is cancelled, and for 30 s at least.
    pub async fn run_during(
        mut self,
        requests: impl Future<Output = ()>,
        overdue: &CancellationToken,
    ) -> anyhow::Result<()> {
        let gateway = self.gateway.clone();
        let serving = self.serving.clone();
        let has_ended = CancellationToken::new();
        let with_time_limit = async {
            requests.await;
            has_ended.cancel();
            tokio::time::sleep(SUCCESSOR_TIMEOUT).await;
        };
        let keep_saving = async {
            let mut ticks = every(SAVE_INTERVAL);
            loop {
                ticks.tick().await;
                let saved = serving.save_usage(&gateway).await;
                gateway.store_errors.record("save usage", saved);
            }
        };
        tokio::select! {
            () = with_time_limit => {}
            () = self.keep_calling(&has_ended) => {}
            () = keep_saving => {}
        }
        save_last_usage(|| serving.save_usage(&gateway), || !overdue.is_cancelled()).await
    }

    /// Makes rounds until `has_ended` is cancelled and nothing is left to pass on.
    async fn keep_calling(&mut self, has_ended: &CancellationToken) {
        let mut ticks = every(ROUND_INTERVAL);
        let mut link = None;
        let mut pending = PendingRound::default();
        loop {
            ticks.tick().await;
            let is_last = has_ended.is_cancelled();
            match self.make_round(&mut link, &mut pending).await {
                Ok(()) => {}
                Err(error) if is_nobody_there(&error) => {
                    self.collect(&mut pending);
                    pending = PendingRound::default();
                    // With no lender left, no slot would ever be granted. Setting nothing aside
                    // gives this process all the slots, so that it can finish its queue.
                    let no_borrowers = Borrowers::default();
                    no_borrowers.apply(&self.gateway);
                }
                // The gateway is handing over in turn, and its successor will answer in a moment.
                Err(_) => continue,
            }
            if is_last
                && self
                    .idle_connections
                    .iter()
                    .all(|(_, idle)| idle.is_empty())
            {
                return;
            }
        }
    }

    /// Makes one round, over a new link if there is none. After an error there is none, and
    /// `pending` keeps what has to be sent again.
    async fn make_round(
        &mut self,
        kept_link: &mut Option<ProcessLink>,
        pending: &mut PendingRound,
    ) -> io::Result<()> {
        let mut link = match kept_link.take() {
            Some(link) => link,
            None => {
                self.serving
                    .call(&Call::Drain(self.gateway.handover.process))
                    .await?
            }
        };
        self.collect(pending);
        link.send_with_sockets(&pending.round, &pending.connections)
            .await?;
        // A connection that may have arrived is never sent twice, or two processes would read it.
        pending.connections.clear();
        pending.round.connections.clear();
        let reply: RoundReply = link.receive().await?;
        *kept_link = Some(link);

        for checked in std::mem::take(pending).tickets {
            if reply.spent_tickets.contains(&checked.ticket.1) {
                let _ = checked.on_spent.send(());
            }
        }
        let Gateway {
            registry,
            sidecars,
            endpoints,
            ..
        } = &*self.gateway;
        for (id, slots) in reply.granted {
            if let Some(driver) = registry
                .get(id.as_str())
                .and_then(|worker| worker.engine_driver())
            {
                driver.set_share(SlotShare::Borrowed(slots));
            }
        }
        let snapshot = endpoints.snapshot();
        for report in reply.reports {
            sidecars.follow(&snapshot, report);
        }
        Ok(())
    }

    /// Brings a round up to date with all that has happened in this process.
    fn collect(&mut self, pending: &mut PendingRound) {
        let round = &mut pending.round;
        round.loans = books::trim_loans(&self.gateway);
        round.queued = books::queued_requests(&self.gateway);
        if !pending.has_records {
            round.records = books::read_records(&self.gateway, Selection::New);
            round.reports = self.reports.take();
            pending.has_records = true;
        }
        if let BooksState::Closed { tickets_to_check } = &*self.gateway.handover.books.read() {
            for one in tickets_to_check.lock().drain(..) {
                round.tickets.push((one.worker.clone(), one.ticket));
                pending.tickets.push(one);
            }
        }
        for (port, idle) in &mut self.idle_connections {
            while pending.connections.len() < MAX_SOCKETS
                && let Ok(connection) = idle.try_recv()
            {
                round.connections.push(*port);
                pending.connections.push(connection);
            }
        }
    }
}

/// A round that has not been answered yet.
#[derive(Default)]
struct PendingRound {
    round: Round,
    /// Whether the round has its records and reports. Later ones wait for the next round.
    has_records: bool,
    connections: Vec<OwnedFd>,
    tickets: Vec<TicketToCheck>,
}

impl ServingGateway {
    async fn call(&self, call: &Call) -> io::Result<ProcessLink> {
        let mut link = ProcessLink::connect(self.address).await?;
        if !link.greet(LinkEnd::Caller, &self.store_id).await? {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        link.send(call).await?;
        Ok(link)
    }

    /// Saves this process's usage through the serving gateway, which knows the store's tables even
    /// if it has migrated them. If that fails, it writes to the store itself. Should both work, the
    /// usage still counts once.
    async fn save_usage(&self, gateway: &Gateway) -> anyhow::Result<()> {
        let write = |batch: UsageBatch| async move {
            let through_successor = async {
                let mut link = self.call(&Call::SaveUsage(batch.clone())).await?;
                ensure!(link.receive::<bool>().await?, "it could not save the usage");
                Ok(())
            };
            match timeout(SUCCESSOR_TIMEOUT, through_successor).await {
                Ok(Ok(())) => Ok(()),
                _ => gateway.store.save_usage(&batch).await,
            }
        };
        gateway.usage.save_through(&gateway.store, write).await
    }
}

/// Tells whether an error shows that no process which this one can work with has the address.
fn is_nobody_there(error: &io::Error) -> bool {
    use io::ErrorKind::{ConnectionRefused, PermissionDenied, Unsupported};
    matches!(
        error.kind(),
        ConnectionRefused | PermissionDenied | Unsupported
    )
}
