//! Remembers which of the gateway's recurring uses of the store (the database) are failing, for the
//! status.

use std::collections::BTreeMap;

use parking_lot::Mutex;

/// The latest error of each failing task, by a description of the task such as "save usage".
#[derive(Default)]
pub struct StoreErrors(Mutex<BTreeMap<&'static str, String>>);

impl StoreErrors {
    /// Records the result of one run of a task.
    ///
    /// Only a task's first failure and its recovery are logged, so that an outage makes two lines
    /// for each task and not one a second.
    pub fn record(&self, task: &'static str, result: anyhow::Result<()>) {
        let mut errors = self.0.lock();
        match result {
            Ok(()) => {
                if errors.remove(task).is_some() {
                    tracing::info!("able to {task} again");
                }
            }
            Err(error) => {
                if errors.insert(task, format!("{error:#}")).is_none() {
                    tracing::warn!(
                        "cannot {task}: {error:#}. Routing goes on, and this is tried again"
                    );
                }
            }
        }
    }

    /// Describes one of the current failures, if there is any.
    pub fn first(&self) -> Option<String> {
        let errors = self.0.lock();
        let (task, error) = errors.first_key_value()?;
        Some(format!("cannot {task}: {error}"))
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn an_error_shows_until_its_own_task_succeeds() {
        let errors = StoreErrors::default();
        errors.record("save usage", Err(anyhow!("the disk is full")));
        errors.record("read the keys", Ok(()));
        assert_eq!(
            errors.first().unwrap(),
            "cannot save usage: the disk is full"
        );
        errors.record("save usage", Ok(()));
        assert_eq!(errors.first(), None);
    }
}
