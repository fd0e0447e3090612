//! The orders that the scaler gives its caller, and the providers' results that it gets back.
//!
//! A *group* is a kind of worker that the scaler can start, and a *launch* is one worker that it
//! has ordered. A *provider* is what runs a launch, such as Docker.

use std::sync::Arc;

use super::versions::Comparison;
use crate::protocol::ids::{LaunchId, WorkerId};

/// Something that the scaler's caller must do.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Order {
    /// Call a provider about a launch, and pass the result to `Scaler::handle_call_result`. Before
    /// a start, store a record of the launch, so that a later scaler can adopt it.
    Call {
        call: ProviderCall,
        id: LaunchId,
        /// The caller's index of the provider to call.
        provider_index: usize,
        /// The index of the launch's group in the settings, or `None` if it has left the config.
        group: Option<usize>,
        /// Whether a start is to use the group's previous definition, and not the configured one.
        is_rolled_back: bool,
    },
    /// Make the pool gather evidence for these comparisons, and for no others.
    Compare(Vec<Comparison>),
    /// Stop routing new requests to a worker if `retired` is set, and otherwise route to it again.
    SetRetired { worker: WorkerId, retired: bool },
    /// Delete a launch's stored record, since nothing is left of the launch.
    Forget(LaunchId),
    /// Write a line to the log.
    Log { text: String, is_warning: bool },
}

impl Order {
    pub(super) fn info(text: String) -> Self {
        Self::Log {
            text,
            is_warning: false,
        }
    }

    pub(super) fn warning(text: String) -> Self {
        Self::Log {
            text,
            is_warning: true,
        }
    }
}

/// What a provider is asked to do with a launch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProviderCall {
    /// Create a new worker.
    Start,
    /// Run a suspended worker again.
    Resume,
    /// Pause a worker, and keep what makes it quick to resume.
    Suspend,
    /// Remove a worker for good.
    Stop,
}

/// Why a call to a provider failed, and whether it may have left something behind.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ProviderError {
    /// The call certainly created nothing, so there is nothing to clean up or to pay for.
    #[error("{0}")]
    Refused(String),
    /// The call may have taken effect, wholly or in part, as after a timeout.
    #[error("{0}")]
    OutcomeUnknown(String),
}

/// The state of a launch in its provider's list.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ListedState {
    /// The worker is running or on its way.
    Running,
    /// The worker is running, but the provider's own template for it (a Kubernetes PodTemplate) has
    /// changed. The value is a digest of the template as it is now.
    Outdated(Arc<str>),
    /// The worker is suspended, and can be resumed. A `list` hook calls this state `stopped`.
    Suspended,
    /// The worker has ended, and has left something to clean up.
    Exited,
    /// The worker will never serve again, for the given reason.
    Failed(String),
}
