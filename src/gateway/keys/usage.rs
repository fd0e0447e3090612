//! Counts what each key uses, and keeps the counts in memory until the store (the database) has
//! them.
//!
//! The store has one row for each hour, key, endpoint and gateway process. A save writes a row's
//! whole total, so a write that is repeated after a timeout still counts once.

use std::{collections::BTreeMap, sync::Arc};

use dashmap::DashMap;
use jiff::Timestamp;

use crate::{
    protocol::usage::{Period, Totals, UsageRow},
    store::Store,
};

/// The most hourly rows that are kept in memory while the store is down. Usage that finds no room
/// stays pending, and is put in the hour in which room is made. The pending totals have the same
/// bound, beyond which usage is lost.
const MAX_ROWS: usize = 200_000;
/// How many rows are saved in one transaction, so that no save holds the store for long.
const ROWS_PER_TRANSACTION: usize = 200;
/// The longest name that an API key can have, in bytes.
const MAX_KEY_NAME: usize = 64;

/// Whose usage a total is.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct KeyAndEndpoint {
    key: Arc<str>,
    endpoint: Arc<str>,
}

/// The usage that this process has recorded.
pub struct UsageMeter {
    /// A random number that tells this process's rows in the store from those of other processes.
    process_id: u64,
    /// Usage since the last save. Requests add to it without waiting for a save under way.
    pending: DashMap<KeyAndEndpoint, Totals>,
    hours: tokio::sync::Mutex<HourlyTotals>,
}

/// The totals of the current hour, and of earlier hours that have not been saved.
#[derive(Default)]
struct HourlyTotals {
    /// The rows by the start of their hour.
    rows: BTreeMap<(Timestamp, KeyAndEndpoint), HourlyRow>,
    /// The start of the current hour. It never goes back, because a row that has been dropped here
    /// would then be written again from zero.
    current_hour: Timestamp,
}

#[derive(Default)]
struct HourlyRow {
    totals: Totals,
    /// Whether the store has these very totals.
    is_saved: bool,
}

impl UsageMeter {
    pub fn new() -> Self {
        Self {
            process_id: rand::random(),
            pending: DashMap::new(),
            hours: Default::default(),
        }
    }

    /// Adds what one request used, unless the key's name is not valid or [`MAX_ROWS`] other totals
    /// are pending.
    pub fn add(&self, key: &Arc<str>, endpoint: &Arc<str>, used: Totals) {
        // The key's name comes from a worker's report, and a name that the store refuses would
        // keep all other rows from being saved.
        let is_printable = key.bytes().all(|byte| matches!(byte, b' '..=b'~'));
        if !is_printable || !(1..=MAX_KEY_NAME).contains(&key.len()) {
            return;
        }
        let owner = KeyAndEndpoint {
            key: key.clone(),
            endpoint: endpoint.clone(),
        };
        if self.pending.contains_key(&owner) || self.pending.len() < MAX_ROWS {
            *self.pending.entry(owner).or_default() += used;
        }
    }

    /// Writes every row that has changed to the store. What fails is kept for the next call.
    pub async fn save(&self, store: &Store) -> anyhow::Result<()> {
        let mut hours = self.hours.lock().await;
        hours.take_pending(&self.pending, Timestamp::now());
        for batch in hours.unsaved_rows().chunks(ROWS_PER_TRANSACTION) {
            store.save_usage(self.process_id, batch).await?;
            hours.mark_saved(batch);
        }
        Ok(())
    }
}

impl HourlyTotals {
    /// Moves the pending usage into the current hour, and drops the saved rows of earlier hours.
    fn take_pending(&mut self, pending: &DashMap<KeyAndEndpoint, Totals>, now: Timestamp) {
        let hour = Period::Hour.seconds();
        let hour_start = Timestamp::from_second(now.as_second() / hour * hour).unwrap_or_default();
        self.current_hour = self.current_hour.max(hour_start);
        self.rows
            .retain(|(start, _), row| *start == self.current_hour || !row.is_saved);

        pending.retain(|owner, used| {
            let row_key = (self.current_hour, owner.clone());
            let has_room = self.rows.len() < MAX_ROWS || self.rows.contains_key(&row_key);
            if has_room {
                let row = self.rows.entry(row_key).or_default();
                row.totals += *used;
                row.is_saved = false;
            }
            !has_room
        });
    }

    fn unsaved_rows(&self) -> Vec<UsageRow> {
        self.rows
            .iter()
            .filter(|(_, row)| !row.is_saved)
            .map(|((start, owner), row)| UsageRow {
                start: Some(*start),
                key: owner.key.clone(),
                endpoint: owner.endpoint.clone(),
                totals: row.totals,
            })
            .collect()
    }

    fn mark_saved(&mut self, saved: &[UsageRow]) {
        for saved_row in saved {
            let owner = KeyAndEndpoint {
                key: saved_row.key.clone(),
                endpoint: saved_row.endpoint.clone(),
            };
            let start = saved_row.start.unwrap_or_default();
            if let Some(row) = self.rows.get_mut(&(start, owner)) {
                row.is_saved = true;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_hour_is_kept_until_it_is_saved_and_is_never_begun_twice() {
        const SAVE_SUCCEEDS: bool = true;
        const SAVE_FAILS: bool = false;
        let meter = UsageMeter::new();
        let mut hours = HourlyTotals::default();
        // Adds a request at a Unix time, and returns the hour's start and the request count of each
        // row that a save writes.
        let mut add_and_save = |second, save_succeeds| {
            let one_request = Totals {
                requests: 1,
                ..Totals::default()
            };
            meter.add(&"app".into(), &"llm".into(), one_request);
            meter.add(&"unprintable\0".into(), &"llm".into(), Totals::default());
            hours.take_pending(&meter.pending, Timestamp::from_second(second).unwrap());
            let rows = hours.unsaved_rows();
            if save_succeeds {
                hours.mark_saved(&rows);
            }
            rows.iter()
                .map(|row| (row.start.unwrap().as_second(), row.totals.requests))
                .collect::<Vec<_>>()
        };
        assert_eq!(add_and_save(10, SAVE_SUCCEEDS), [(0, 1)]);
        assert_eq!(add_and_save(20, SAVE_FAILS), [(0, 2)]);
        assert_eq!(add_and_save(3700, SAVE_SUCCEEDS), [(0, 2), (3600, 1)]);
        assert_eq!(
            add_and_save(30, SAVE_SUCCEEDS),
            [(3600, 2)],
            "the clock has been set back"
        );
    }
}
