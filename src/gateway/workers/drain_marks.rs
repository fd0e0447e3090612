//! Remembers which workers an operator has drained, across restarts and at every gateway that
//! shares the store (the database).
//!
//! A drain has to work while the store is down. So a change takes effect in memory at once, and
//! counts as unsaved until the store has taken it. Unsaved changes override what the store says.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use parking_lot::Mutex;

use crate::{
    clock::unix_ms,
    protocol::error::{ApiError, Cause},
    store::{DrainMark, MAX_DRAIN_MARKS, Store, TrackedTable},
};

/// A mark is deleted once no gateway has had its worker for this long.
const MAX_ABSENCE: Duration = Duration::from_secs(7 * 24 * 3600);

/// This gateway's copy of the marks.
#[derive(Default)]
pub(super) struct DrainMarks {
    state: Mutex<State>,
    /// Revision of the store's marks when they were last loaded. Holding this lock makes the calls
    /// to [`Self::sync`] take turns.
    loaded_revision: tokio::sync::Mutex<Option<i64>>,
}

#[derive(Default)]
struct State {
    stored: HashSet<DrainMark>,
    /// The changes that the store lacks: `true` for a drain, and `false` for its undoing.
    unsaved: HashMap<DrainMark, bool>,
}

impl DrainMarks {
    pub fn contains(&self, mark: &DrainMark) -> bool {
        let state = self.state.lock();
        let unsaved = state.unsaved.get(mark).copied();
        unsaved.unwrap_or_else(|| state.stored.contains(mark))
    }

    /// Sets or clears a mark in memory. The next [`Self::sync`] saves that.
    pub fn set(&self, mark: &DrainMark, drained: bool) -> Result<(), ApiError> {
        let unsaved = &mut self.state.lock().unsaved;
        if unsaved.len() >= MAX_DRAIN_MARKS && !unsaved.contains_key(mark) {
            let message = "too many drains wait to be saved; try again when the state is back";
            return Err(Cause::StoreDown.because(message));
        }
        unsaved.insert(mark.clone(), drained);
        Ok(())
    }

    /// Lists the changes that the store lacks: `true` for a drain, and `false` for its undoing.
    pub fn unsaved(&self) -> Vec<(DrainMark, bool)> {
        self.state.lock().unsaved.clone().into_iter().collect()
    }

    /// Saves this gateway's changes, and loads the marks if they have changed in the store. Returns
    /// whether it has loaded them.
    pub async fn sync(&self, store: &Store) -> anyhow::Result<bool> {
        let mut loaded_revision = self.loaded_revision.lock().await;
        for (mark, drained) in self.unsaved() {
            store.set_drain_mark(&mark, drained, unix_seconds()).await?;
            self.state.lock().record_saved(mark, drained);
        }
        let revision = Some(store.revision(TrackedTable::DrainMarks).await?);
        if revision == *loaded_revision {
            return Ok(false);
        }
        let marks = store.drain_marks().await?;
        self.state.lock().stored = marks.into_iter().collect();
        *loaded_revision = revision;
        Ok(true)
    }
}

impl State {
    fn record_saved(&mut self, mark: DrainMark, drained: bool) {
        // An operator may have changed the mark again while it was being saved.
        if self.unsaved.get(&mark) == Some(&drained) {
            self.unsaved.remove(&mark);
        }
        if drained {
            self.stored.insert(mark);
        } else {
            self.stored.remove(&mark);
        }
    }
}

/// Renews the marks that are `in_use`, and then deletes those whose workers have long been absent.
pub(super) async fn delete_unused(store: &Store, in_use: &[DrainMark]) -> anyhow::Result<()> {
    let now = unix_seconds();
    for mark in in_use {
        store.renew_drain_mark(mark, now).await?;
    }
    let oldest_kept = now - MAX_ABSENCE.as_secs() as i64;
    store.remove_drain_marks_unseen_since(oldest_kept).await
}

fn unix_seconds() -> i64 {
    (unix_ms() / 1000) as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mark(worker: &str) -> DrainMark {
        DrainMark {
            worker: worker.into(),
            endpoint: "chat".into(),
        }
    }

    #[tokio::test]
    async fn a_drain_and_its_undoing_reach_another_gateway() {
        let store = Store::in_memory().await.unwrap();
        let here = DrainMarks::default();
        let there = DrainMarks::default();
        here.set(&mark("a"), true).unwrap();
        here.sync(&store).await.unwrap();
        assert!(there.sync(&store).await.unwrap());
        assert!(there.contains(&mark("a")) && !there.contains(&mark("b")));
        assert!(!there.sync(&store).await.unwrap());

        there.set(&mark("a"), false).unwrap();
        there.sync(&store).await.unwrap();
        here.sync(&store).await.unwrap();
        assert!(!here.contains(&mark("a")));
    }

    #[tokio::test]
    async fn a_drain_holds_while_the_store_is_down_and_is_saved_later() {
        let down = Store::in_memory().await.unwrap();
        down.close().await;
        let marks = DrainMarks::default();
        marks.set(&mark("a"), true).unwrap();
        assert!(marks.sync(&down).await.is_err());
        assert!(marks.contains(&mark("a")));

        let up = Store::in_memory().await.unwrap();
        marks.sync(&up).await.unwrap();
        assert_eq!(up.drain_marks().await.unwrap(), [mark("a")]);
    }

    #[tokio::test]
    async fn only_the_marks_of_long_absent_workers_are_deleted() {
        let store = Store::in_memory().await.unwrap();
        let yesterday = unix_seconds() - 24 * 3600;
        for (worker, seen_at) in [("present", 0), ("gone", 0), ("away", yesterday)] {
            let mark = mark(worker);
            store.set_drain_mark(&mark, true, seen_at).await.unwrap();
        }
        delete_unused(&store, &[mark("present")]).await.unwrap();
        let kept: HashSet<_> = store.drain_marks().await.unwrap().into_iter().collect();
        assert_eq!(kept, [mark("present"), mark("away")].into());
    }
}
