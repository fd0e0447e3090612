//! Counts what each key uses, and keeps the counts in memory until the store (the database) has
//! them.
//!
//! The store has one row for each hour, key, team, endpoint and gateway process. A save writes a row's
//! whole total, so a write that is repeated after a timeout still counts once.
//! [`BillingMarks`] keep a request that is reported twice from being counted twice.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use dashmap::DashMap;
use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};

use super::{billing_marks::BillingMarks, budgets::BudgetKeeper};
use crate::{
    protocol::control::FinishedRequest,
    protocol::{
        budget::Spender,
        usage::{MarkKey, Totals, UsageBatch, UsageRow, start_of_hour},
    },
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

/// The most orphaned requests that wait for the store. Later ones are not billed.
const MAX_ORPHANS: usize = 100_000;

/// The usage of an *orphaned* request: one whose own gateway has gone, and which a sidecar has asked
/// this one to bill. It waits until the store shows that its gateway had not billed it already.
struct Orphan {
    source: MarkKey,
    number: u64,
    key: Arc<str>,
    endpoint: Arc<str>,
    used: Totals,
}

/// Whose usage a total is.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct UsageOwner {
    spender: Spender,
    endpoint: Arc<str>,
}

/// The usage that this process has recorded.
pub struct UsageMeter {
    gateway_id: Arc<str>,
    /// A random number that tells this process's rows in the store from those of other processes.
    pub process_id: u64,
    budgets: Arc<BudgetKeeper>,
    /// Usage since the last save. Requests add to it without waiting for a save under way.
    pending: DashMap<UsageOwner, Totals>,
    hours: tokio::sync::Mutex<HourlyTotals>,
    marks: Mutex<BillingMarks>,
    orphans: Mutex<Vec<Orphan>>,
    /// The number of requests whose usage has found no room since the last save.
    dropped: AtomicU64,
}

/// The totals of the current hour, and of earlier hours that have not been saved.
#[derive(Default)]
struct HourlyTotals {
    /// The rows by the start of their hour.
    rows: BTreeMap<(Timestamp, UsageOwner), HourlyRow>,
    /// The start of the current hour. It never goes back, because a row that has been dropped here
    /// would then be written again from zero.
    current_hour: Timestamp,
    /// The billing marks that go with the rows that have not been saved.
    unsaved_marks: BillingMarks,
    /// Whether the store may have holds of this process, which the next save has to replace.
    has_saved_holds: bool,
}

#[derive(Default)]
struct HourlyRow {
    totals: Totals,
    /// Whether the store has these very totals.
    is_saved: bool,
}

impl UsageMeter {
    pub fn new(gateway_id: Arc<str>, budgets: Arc<BudgetKeeper>) -> Self {
        Self {
            gateway_id,
            budgets,
            marks: Mutex::default(),
            orphans: Mutex::default(),
            dropped: AtomicU64::new(0),
            process_id: rand::random(),
            pending: DashMap::new(),
            hours: Default::default(),
        }
    }

    /// Locks the marks that say which of the sidecars' requests have been billed.
    pub fn marks(&self) -> MutexGuard<'_, BillingMarks> {
        self.marks.lock()
    }

    /// Adds what an orphaned request used at the next save, unless its own gateway has billed it.
    pub fn add_orphan(
        &self,
        source: MarkKey,
        request: &FinishedRequest,
        endpoint: &Arc<str>,
        used: Totals,
    ) {
        let mut orphans = self.orphans.lock();
        if orphans.len() >= MAX_ORPHANS {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        } else if is_storable(&request.key) {
            orphans.push(Orphan {
                source,
                number: request.number,
                key: request.key.clone(),
                endpoint: endpoint.clone(),
                used,
            });
        }
    }

    /// Adds what one request used, unless the key's name is not valid or [`MAX_ROWS`] other totals
    /// are pending.
    pub fn add(&self, key: &Arc<str>, endpoint: &Arc<str>, used: Totals) {
        if !is_storable(key) {
            return;
        }
        let owner = UsageOwner {
            spender: self
                .budgets
                .book()
                .record(key, used.spend(), Timestamp::now()),
            endpoint: endpoint.clone(),
        };
        if self.pending.contains_key(&owner) || self.pending.len() < MAX_ROWS {
            *self.pending.entry(owner).or_default() += used;
        } else {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Writes every row that has changed to the store. What fails is kept for the next call.
    pub async fn save(&self, store: &Store) -> anyhow::Result<()> {
        self.save_through(store, |batch| async move { store.save_usage(&batch).await })
            .await
    }

    /// Does the same as [`Self::save`], but gives the batches to `write`, and only reads `store`.
    pub async fn save_through<F>(
        &self,
        store: &Store,
        write: impl Fn(UsageBatch) -> F,
    ) -> anyhow::Result<()>
    where
        F: Future<Output = anyhow::Result<()>>,
    {
        let mut hours = self.hours.lock().await;
        let dropped = self.dropped.swap(0, Ordering::Relaxed);
        if dropped > 0 {
            tracing::error!(
                "the usage of {dropped} requests is lost: too much is waiting for the state"
            );
        }
        let orphans_added = self.add_unbilled_orphans(store).await;
        // The holds are read before the usage and written after it. So the other gateways see each
        // request in one or the other.
        let holds = self.budgets.book().holds();
        hours.take_pending(&self.pending, Timestamp::now());
        // The marks are read after the usage and written with its first rows. So the store never
        // has usage without its mark, wherever the process dies.
        hours
            .unsaved_marks
            .merge_unsaved(self.marks().take_unsaved());
        let mut marks = hours.unsaved_marks.all();
        let empty_batch = || UsageBatch {
            gateway: self.gateway_id.clone(),
            run: self.process_id,
            ..UsageBatch::default()
        };
        for rows in hours.unsaved_rows().chunks(ROWS_PER_TRANSACTION) {
            write(UsageBatch {
                rows: rows.to_vec(),
                marks: std::mem::take(&mut marks),
                ..empty_batch()
            })
            .await?;
            hours.unsaved_marks = BillingMarks::default();
            hours.mark_saved(rows);
        }
        let has_holds = !holds.is_empty();
        if has_holds || hours.has_saved_holds {
            hours.has_saved_holds = true;
            write(UsageBatch {
                holds: Some(holds),
                ..empty_batch()
            })
            .await?;
            hours.has_saved_holds = has_holds;
        }
        orphans_added
    }

    /// Counts the orphaned requests that their own gateways have not billed. They stay in the list
    /// until the store has answered, since a save may fail or be cancelled.
    async fn add_unbilled_orphans(&self, store: &Store) -> anyhow::Result<()> {
        let mut billed: HashMap<MarkKey, u64> = {
            let orphans = self.orphans.lock();
            orphans
                .iter()
                .map(|orphan| (orphan.source.clone(), 0))
                .collect()
        };
        for (source, last_number) in &mut billed {
            *last_number = store.issuers_own_mark(source).await?;
        }
        self.orphans.lock().retain(|orphan| {
            let Some(&last_number) = billed.get(&orphan.source) else {
                return true;
            };
            if orphan.number > last_number {
                self.add(&orphan.key, &orphan.endpoint, orphan.used);
            }
            false
        });
        Ok(())
    }
}

/// Tells whether a key's name or a gateway's id is fit for the store. Both come from a worker's
/// report, and one that the store refuses would keep all other rows from being saved.
pub fn is_storable(name: &str) -> bool {
    let is_printable = name.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    is_printable && (1..=MAX_KEY_NAME).contains(&name.len())
}

impl HourlyTotals {
    /// Moves the pending usage into the current hour, and drops the saved rows of earlier hours.
    fn take_pending(&mut self, pending: &DashMap<UsageOwner, Totals>, now: Timestamp) {
        self.current_hour = self.current_hour.max(start_of_hour(now));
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
                key: owner.spender.key.clone(),
                team: owner.spender.team.clone(),
                endpoint: owner.endpoint.clone(),
                totals: row.totals,
            })
            .collect()
    }

    fn mark_saved(&mut self, saved: &[UsageRow]) {
        for saved_row in saved {
            let owner = UsageOwner {
                spender: Spender {
                    key: saved_row.key.clone(),
                    team: saved_row.team.clone(),
                },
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
        let meter = UsageMeter::new("gateway".into(), Arc::default());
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
