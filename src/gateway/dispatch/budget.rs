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

use super::{Dispatcher, queue, tracker::Tracker};
use crate::{
    dialect::{output_bound::output_bound, public_api::is_embedding},
    gateway::endpoints::Endpoint,
    json::Object,
    limits::BudgetExceeded,
    protocol::{
        budget::Spend,
        error::{ApiError, Cause},
    },
    request::RequestInfo,
    routing::SlotRequest,
};

/// How many times its estimate a prompt's tokens can be. The estimate takes four bytes for a token,
/// and no tokenizer makes more than one token of a byte.
const PROMPT_MARGIN: u64 = 4;
/// The prompt that is held for a ticket, until one of its key's requests has shown its size.
const UNSEEN_PROMPT: u64 = 4096;
/// The output that is held for a request that sets no limit, unless its key's have been longer.
const OUTPUT_WITHOUT_LIMIT: u32 = 4096;
/// The most output that is held for one sequence, so that an absurd limit does not hold a whole
/// team's budget.
const MAX_HELD_OUTPUT: u32 = 131_072;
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
        body: Option<&Object>,
    ) -> Result<(), ApiError> {
        let budgets = &self.api_keys.budgets;
        let key = &request.info.key;
        if !budgets.book().is_limited(key) {
            return Ok(());
        }
        let mut place = None;
        loop {
            let largest_request = budgets.book().largest_request(key);
            let amount = max_spend(tracker.endpoint(), &request.info, body, largest_request);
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

/// Returns the most that a request may spend. Where the request does not say, that is at least what
/// its key's `largest_request` has lately spent.
fn max_spend(
    endpoint: &Endpoint,
    request: &RequestInfo,
    body: Option<&Object>,
    largest_request: Spend,
) -> Spend {
    let limit = match body {
        Some(_) if is_embedding(&request.route) => Some(0),
        Some(body) => output_bound(&request.route, body),
        None => None,
    };
    let assumed = body.map_or(request.cost, |_| OUTPUT_WITHOUT_LIMIT);
    let per_sequence = limit.unwrap_or(assumed).min(MAX_HELD_OUTPUT);
    let prompt_tokens = match body {
        None if largest_request.tokens == 0 => UNSEEN_PROMPT,
        _ => u64::from(request.prompt_tokens) * PROMPT_MARGIN,
    };
    let spend = endpoint.max_spend(
        prompt_tokens,
        u64::from(per_sequence) * u64::from(request.sequences),
    );
    if limit.is_some() {
        return spend;
    }
    Spend {
        tokens: spend.tokens.max(largest_request.tokens),
        dollars: spend.dollars.max(largest_request.dollars),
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
