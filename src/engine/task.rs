//! The kinds of work that clients ask an engine for, so that a trial can ask for one that it does.

use crate::dialect::{plan::EngineRequest, public_api::is_embedding};

/// A kind of work. Of two that an engine is equally known to do, a trial asks for the later one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Task {
    /// Work that generates no text, and is measured in units.
    UnitWork,
    Embedding,
    Generation,
}

impl Task {
    pub fn of(route: &str, planned: &EngineRequest) -> Self {
        if planned.units > 0 {
            Self::UnitWork
        } else if is_embedding(route) {
            Self::Embedding
        } else {
            Self::Generation
        }
    }
}

/// The kinds of work that clients have asked an engine for. Any client can ask for what the engine
/// cannot do, so that counts only until some request has completed.
#[derive(Debug, Default)]
pub(super) struct KnownTasks {
    asked: Option<Task>,
    completed: Option<Task>,
}

impl KnownTasks {
    pub fn record(&mut self, task: Task, has_completed: bool) {
        self.asked = self.asked.max(Some(task));
        self.completed = self.completed.max(has_completed.then_some(task));
    }

    pub fn best(&self) -> Option<Task> {
        self.completed.or(self.asked)
    }
}
