//! Lists what each of a team's open requests has reserved of its budgets (its *hold*), so that the
//! largest can be found.

use std::{collections::BTreeMap, sync::Arc};

use crate::protocol::budget::Spend;

/// A hold is huge beside a request if it has at least this many times the request's tokens.
const HUGE_FACTOR: u64 = 10;

/// A hold's tokens, the bits of its dollars, and its key.
type HoldId = (u64, u64, Arc<str>);

/// How many requests have each hold, from the fewest tokens to the most.
#[derive(Debug, Default)]
pub(super) struct OpenHolds(BTreeMap<HoldId, u32>);

impl OpenHolds {
    pub fn add(&mut self, key: &Arc<str>, amount: Spend) {
        *self.0.entry(id_of(key, amount)).or_default() += 1;
    }

    pub fn remove(&mut self, key: &Arc<str>, amount: Spend) {
        let id = id_of(key, amount);
        match self.0.get_mut(&id) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.0.remove(&id)),
        }
    }

    /// Returns the largest hold if it is not one of `key`, and is huge beside `amount`.
    pub fn huge_hold_of_other(&self, key: &str, amount: Spend) -> Option<Spend> {
        let ((tokens, dollars, holder), _) = self.0.last_key_value()?;
        (**holder != *key && tokens / HUGE_FACTOR >= amount.tokens).then(|| Spend {
            tokens: *tokens,
            dollars: f64::from_bits(*dollars),
        })
    }
}

fn id_of(key: &Arc<str>, amount: Spend) -> HoldId {
    (amount.tokens, amount.dollars.to_bits(), key.clone())
}
