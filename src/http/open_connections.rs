//! Lists a listener's connections, and closes one of them when a new one needs its place.
//!
//! Requests do not keep this list in order, so that they share no lock. It is sorted only at the
//! limit, and one sorting serves for all connections that come within a short time.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use super::{
    activity::Activity,
    closing_order::{MIN_AGE, Waiting, closing_order, crowds},
    principal::Principal,
};

/// An order is kept this long for each open connection, which is 100 ms for 50,000 of them. That is
/// many times what it takes to make, so a flood cannot keep the listener sorting.
const ORDER_LIFETIME_PER_CONNECTION: Duration = Duration::from_micros(2);
/// The list may hold this many closed connections, and as many more as there are open ones.
const SPARE_ENTRIES: usize = 64;

#[derive(Default)]
pub(super) struct OpenConnections {
    all: Vec<Weak<Activity>>,
    /// The connections that may be closed, the next one last, each as it was when it was chosen.
    order: Vec<(Weak<Activity>, Waiting)>,
    sorted_at: Option<Instant>,
    /// Whether many connections were too new to be closed when the order was made.
    has_many_new: bool,
}

impl OpenConnections {
    /// Adds a connection. `open` is the number of those that are open now.
    pub fn add(&mut self, connection: &Arc<Activity>, open: usize) {
        if self.all.len() > 2 * open + SPARE_ENTRIES {
            self.all.retain(|listed| listed.strong_count() > 0);
            self.order = Vec::new();
        }
        self.all.push(Arc::downgrade(connection));
    }

    /// Closes a connection that waits for its client. Returns `false` if none may be closed.
    pub async fn make_room(&mut self, open: usize) -> bool {
        if self.close_next(open) {
            return true;
        }
        // A burst of connections that fills the listener at once must not lock out the next one.
        if self.has_many_new {
            tokio::time::sleep(MIN_AGE).await;
            self.sorted_at = None;
            return self.close_next(open);
        }
        false
    }

    fn close_next(&mut self, open: usize) -> bool {
        let now = Instant::now();
        let lifetime = ORDER_LIFETIME_PER_CONNECTION * u32::try_from(open).unwrap_or(u32::MAX);
        if self.sorted_at.is_none_or(|at| now >= at + lifetime) {
            self.sort(open, now);
        }
        let since_sorted = now - self.sorted_at.unwrap_or(now);
        while let Some((connection, chosen)) = self.order.pop() {
            // A connection that has shown a key or made progress since it was chosen is passed over.
            if let Some(connection) = connection.upgrade()
                && let Some(waiting) = connection.waiting(now)
                && waiting.principal == chosen.principal
                && (waiting.principal == Principal::Unknown || waiting.waited >= since_sorted)
            {
                connection.close();
                return true;
            }
        }
        false
    }

    fn sort(&mut self, open: usize, now: Instant) {
        let (connections, waiting): (Vec<_>, Vec<_>) = self
            .all
            .iter()
            .filter_map(|listed| Some((listed, listed.upgrade()?.waiting(now)?)))
            .unzip();
        let order = closing_order(&waiting, open).into_iter().rev();
        self.order = order
            .map(|position| (connections[position].clone(), waiting[position].clone()))
            .collect();
        let new = waiting.iter().filter(|waiting| waiting.age < MIN_AGE);
        self.has_many_new = crowds(new.count(), open);
        self.sorted_at = Some(now);
    }
}
