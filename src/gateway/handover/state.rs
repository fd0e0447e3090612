//! What a gateway remembers about handovers: whom it has invited, how far it has given way to a
//! successor, and which of its predecessors are still draining.

use std::{
    fmt,
    net::SocketAddr,
    str::FromStr,
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::{Context, anyhow, ensure};
use parking_lot::{Mutex, RwLock};
use tokio::sync::oneshot;

use super::{borrowers::Borrowers, messages::WorkerName};
use crate::{
    gateway::workers::WorkerHandle,
    protocol::{
        error::{ApiError, Cause},
        ids::TicketId,
        secret::Secret,
    },
    ticket::{Claims, TicketError},
};

/// The most predecessors that may be draining at once. Each is a whole process.
pub const MAX_DRAINING: usize = 32;

/// The successor's process id if that is known, or else why the handover has failed.
pub type Outcome = anyhow::Result<Option<i32>>;

/// A gateway's state of handovers.
pub struct HandoverState {
    /// The number by which a successor knows this process.
    pub(super) process: u64,
    /// The public address, or why this gateway cannot be called by a successor.
    pub(super) address: Mutex<Result<SocketAddr, String>>,
    invited: Mutex<Option<(Secret, oneshot::Sender<Outcome>)>>,
    /// Whether a successor may have the store's lock, or has taken over altogether.
    has_given_way: AtomicBool,
    /// The relay spends tickets under this read lock, so each spent ticket is either in the books
    /// that the successor gets or in the list of those that it has to check.
    pub(super) books: RwLock<BooksState>,
    pub(super) borrowers: Mutex<Borrowers>,
    last_error: Mutex<Option<String>>,
}

/// Which process keeps the books: the record of what has been billed, spent and lent.
#[derive(Default)]
pub(super) enum BooksState {
    /// This process keeps them.
    #[default]
    Open,
    /// They have gone to a successor, which has to check each relay ticket that still comes here.
    Closed {
        tickets_to_check: Mutex<Vec<TicketToCheck>>,
    },
}

/// A relay ticket that has reached this process after the handover, and may have been spent at the
/// successor.
pub(super) struct TicketToCheck {
    pub worker: WorkerName,
    /// The ticket's expiry and id.
    pub ticket: (u64, TicketId),
    /// Signalled if the ticket had been spent at the successor, and otherwise dropped.
    pub on_spent: oneshot::Sender<()>,
}

/// The right of one new process to take over from a gateway that is not stopping.
pub struct Invitation {
    pub code: InvitationCode,
    pub outcome: oneshot::Receiver<Outcome>,
}

/// What the invited process has to be told. As text it includes the secret.
pub struct InvitationCode {
    pub(super) address: SocketAddr,
    pub(super) secret: Secret,
}

impl Default for HandoverState {
    fn default() -> Self {
        Self {
            process: rand::random(),
            address: Mutex::new(Err("this gateway is not serving yet".into())),
            invited: Mutex::default(),
            has_given_way: AtomicBool::new(false),
            books: RwLock::default(),
            borrowers: Mutex::default(),
            last_error: Mutex::default(),
        }
    }
}

impl HandoverState {
    /// Makes an invitation in place of any earlier one, or says why no handover can work now.
    pub fn invite(&self) -> anyhow::Result<Invitation> {
        let address = self
            .address
            .lock()
            .clone()
            .map_err(|reason| anyhow!(reason))?;
        ensure!(
            self.borrowers.lock().len() < MAX_DRAINING,
            "{MAX_DRAINING} earlier processes are still draining; wait for them, or send them SIGTERM"
        );
        let secret = Secret::from_random("", rand::random());
        let (sender, outcome) = oneshot::channel();
        *self.invited.lock() = Some((secret.clone(), sender));
        Ok(Invitation {
            code: InvitationCode { address, secret },
            outcome,
        })
    }

    /// Withdraws the invitation. Returns `false` if its process has already called, and so an
    /// outcome will come.
    pub fn withdraw_invitation(&self) -> bool {
        self.invited.lock().take().is_some()
    }

    /// Uses up the invitation that has this secret, and returns where its outcome goes.
    pub(super) fn claim_invitation(&self, secret: &Secret) -> Option<oneshot::Sender<Outcome>> {
        let claimed = self
            .invited
            .lock()
            .take_if(|(expected, _)| expected == secret);
        claimed.map(|(_, outcome)| outcome)
    }

    /// Records where a successor can call this gateway, or why it cannot.
    pub fn set_address(&self, address: Result<SocketAddr, String>) {
        *self.address.lock() = address;
    }

    /// Records why the latest handover was refused or has failed, for the status.
    pub fn record_error(&self, error: &anyhow::Error) {
        *self.last_error.lock() = Some(format!("{error:#}"));
    }

    pub fn last_error(&self) -> Option<String> {
        self.last_error.lock().clone()
    }

    /// Tells whether this process has to leave the store's lock and tables to a successor.
    pub fn has_given_way(&self) -> bool {
        self.has_given_way.load(Ordering::SeqCst)
    }

    pub(super) fn set_given_way(&self, has_given_way: bool) {
        self.has_given_way.store(has_given_way, Ordering::SeqCst);
    }

    /// Tells whether the books have gone to a successor.
    pub fn has_closed_books(&self) -> bool {
        matches!(*self.books.read(), BooksState::Closed { .. })
    }

    /// Counts the predecessors that still have requests.
    pub fn draining_processes(&self) -> usize {
        self.borrowers.lock().len()
    }

    /// Runs `spend`, which spends a relay ticket for `worker` and returns its claims. After a
    /// handover both processes accept such tickets, so the successor is then asked too.
    pub async fn spend_relay_ticket<T>(
        &self,
        worker: &WorkerHandle,
        spend: impl FnOnce() -> Result<(T, Claims), ApiError>,
    ) -> Result<(T, Claims), ApiError> {
        let (spent, was_spent_at_successor) = {
            let books = self.books.read();
            let (request, claims) = spend()?;
            let BooksState::Closed { tickets_to_check } = &*books else {
                return Ok((request, claims));
            };
            let (on_spent, verdict) = oneshot::channel();
            tickets_to_check.lock().push(TicketToCheck {
                worker: WorkerName::of(worker),
                ticket: (claims.exp, claims.jti),
                on_spent,
            });
            ((request, claims), verdict)
        };
        match was_spent_at_successor.await {
            Ok(()) => Err(Cause::InvalidTicket.because(TicketError::Spent.to_string())),
            Err(_) => Ok(spent),
        }
    }
}

impl fmt::Display for InvitationCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.address, self.secret.expose())
    }
}

impl FromStr for InvitationCode {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (address, secret) = text.split_once(' ').context("it has no secret")?;
        Ok(Self {
            address: address.parse()?,
            secret: secret.parse().map_err(anyhow::Error::msg)?,
        })
    }
}
