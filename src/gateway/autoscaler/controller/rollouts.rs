//! A controller's dealings with the store (the database) about rollouts, in which a group's new
//! definition replaces its old one. It saves what the scaler knows of the definitions, and fetches
//! operators' decisions, which any gateway may have stored.

use std::time::{Duration, Instant};

use super::Controller;
use crate::{gateway::ticks::every, scaling::STEP_INTERVAL};

/// How often the store is asked for decisions while a group has a rollout, and how long a failed
/// save waits for its next attempt.
const STORE_INTERVAL: Duration = Duration::from_secs(1);

impl Controller {
    pub(super) async fn keep_saving_versions(&self) {
        let mut ticks = every(STEP_INTERVAL);
        let mut has_warned = false;
        loop {
            ticks.tick().await;
            self.wait_until_leading().await;
            let Err(error) = self.save_versions().await else {
                has_warned = false;
                continue;
            };
            if !has_warned {
                let endpoint = &*self.plan.endpoint;
                tracing::warn!(endpoint, "cannot save the groups' definitions: {error:#}");
            }
            has_warned = true;
            ticks.reset_after(STORE_INTERVAL);
        }
    }

    /// Writes the book of versions to the store, if it has changed.
    pub(super) async fn save_versions(&self) -> anyhow::Result<()> {
        self.update_book();
        let shared = &self.shared;
        let book = shared.book.lock().clone();
        if self.plan.groups.is_empty() || shared.saved_book.lock().as_ref() == Some(&book) {
            return Ok(());
        }
        let store = &self.context.store;
        store
            .save_versions(&self.plan.endpoint, &book, self.plan.epoch)
            .await?;
        *shared.saved_book.lock() = Some(book);
        Ok(())
    }

    pub(super) fn update_book(&self) {
        let records: Vec<_> = self.scaler.lock().version_records().cloned().collect();
        let shared = &self.shared;
        let mut book = shared.book.lock();
        book.update(
            &self.plan,
            records.iter(),
            &self.previous,
            &shared.environment,
        );
    }

    pub(super) async fn keep_taking_decisions(&self) {
        let mut ticks = every(STORE_INTERVAL);
        loop {
            ticks.tick().await;
            self.wait_until_leading().await;
            let groups = self.scaler.lock().groups_with_rollouts();
            for group in groups {
                // After an error the next tick tries again. If the decision was deleted all the
                // same, status still shows the halt, and the operator has to repeat the command.
                let store = &self.context.store;
                if let Ok(Some(decision)) = store
                    .take_rollout_decision(&self.plan.endpoint, &group)
                    .await
                {
                    let mut scaler = self.scaler.lock();
                    scaler.decide_rollout(
                        &group,
                        &decision.revision,
                        decision.action,
                        Instant::now(),
                    );
                }
            }
        }
    }
}
