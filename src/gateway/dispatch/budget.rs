//! Gets a request its hold on the budgets of its key and its team.
//!
//! A hold is the most that the request may spend, which is usually far more than it does. So a
//! request that finds a budget held by open requests waits for them, and is refused at once only if
//! the budget has been spent.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::{Dispatcher, queue, request_size::RequestSize, tracker::Tracker};
use crate::{
    limits::BudgetExceeded,
    protocol::error::{ApiError, Cause},
    request::body::RequestBody,
    routing::SlotRequest,
};

/// How often a waiting request looks at its budgets again.
const RECHECK: Duration = Duration::from_millis(20);
/// The most requests of one key that wait for a budget. Further ones are refused at once.
const MAX_WAITING: u32 = 256;
/// When to try again after a refusal because open requests hold a budget.
const RETRY_AFTER_HELD: Duration = Duration::from_secs(1);

/// The number of requests that wait for a budget, by key.
#[derive(Default)]
pub(super) struct BudgetWaiters(Mutex<HashMap<Arc<str>, u32>>);

/// One request's place among the waiters.
struct WaitingPlace<'a> {
    waiters: &'a BudgetWaiters,
    key: &'a Arc<str>,
}

impl BudgetWaiters {
    fn join<'a>(&'a self, key: &'a Arc<str>) -> Option<WaitingPlace<'a>> {
        let mut counts = self.0.lock();
        let count = counts.entry(key.clone()).or_default();
        if *count >= MAX_WAITING {
            return None;
        }
        *count += 1;
        Some(WaitingPlace { waiters: self, key })
    }
}

impl Drop for WaitingPlace<'_> {
    fn drop(&mut self) {
        let mut counts = self.waiters.0.lock();
        match counts.get_mut(self.key) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(counts.remove(self.key)),
        }
    }
}

impl Dispatcher {
    /// Holds the most that a request may spend, if its key or its team has budgets. `body` is that of
    /// a proxied request.
    pub(super) async fn hold_budgets(
        &self,
        tracker: &Tracker,
        request: &SlotRequest,
        body: Option<&RequestBody>,
    ) -> Result<(), ApiError> {
        let budgets = &self.api_keys.budgets;
        let key = &request.info.key;
        if !budgets.book().is_limited(key) {
            return Ok(());
        }
        // This reads the body, so it stays out of the loop.
        let size = RequestSize::of(&request.info, body);
        let pools = self.pool_choices(tracker.endpoint(), request);
        let mut place = None;
        loop {
            let largest_request = budgets.book().largest_request(key);
            let amounts = pools
                .endpoints()
                .map(|pool| size.max_spend(pool, largest_request));
            let amount = amounts
                .max_by(|a, b| a.dollars.total_cmp(&b.dollars))
                .unwrap_or_default();
            let exceeded = match budgets.hold(key, amount) {
                Ok(hold) => {
                    tracker.keep(hold);
                    return Ok(());
                }
                Err(exceeded) => exceeded,
            };
            if !exceeded.is_used_up && place.is_none() {
                place = self.budget_waiters.join(key);
            }
            if exceeded.is_used_up || place.is_none() || Instant::now() >= queue::wait_end(request)
            {
                return Err(refusal(&exceeded));
            }
            sleep(RECHECK).await;
        }
    }
}

fn refusal(exceeded: &BudgetExceeded) -> ApiError {
    let BudgetExceeded {
        owner,
        limit,
        resets_at,
        ..
    } = exceeded;
    let scope = exceeded.scope.name();
    let budget = exceeded.budget.name();
    if exceeded.is_used_up {
        let message = format!(
            "{scope} `{owner}` has used up its {budget} of {limit}, which resets at {resets_at}; \
             wait until then, or have it raised"
        );
        let until_reset = resets_at.duration_since(Timestamp::now()).unsigned_abs();
        return Cause::BudgetExceeded
            .because(message)
            .retry_after(until_reset);
    }
    let message = format!(
        "open requests may use what {scope} `{owner}` has left of its {budget} of {limit}, which \
         resets at {resets_at}; try again when they have ended"
    );
    Cause::BudgetExceeded
        .because(message)
        .retry_after(RETRY_AFTER_HELD)
}
