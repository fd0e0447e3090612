//! Which definition of a group is in use, and which one to go back to.
//!
//! A *group* is a kind of worker that the scaler can start. Its *definition* is what its workers
//! run, and a *revision* is the hash of a definition. The *configured* definition is the one in the
//! config, and the *proven* one is the last that has shown that it works.
//!
//! While the two differ, a `proof` holds the pool's `evidence` on the configured definition. The
//! `verdict` on that evidence rests on each `difference` between the new workers and the old.

mod difference;
mod evidence;
mod proof;
mod verdict;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::{
    evidence::{Comparison, Evidence, KeyEvidence, Sides, Tally, TrialResult},
    proof::{PoolState, Proof, WorkerCheck},
    verdict::{Verdict, is_in_doubt},
};
use crate::config::Group;

/// A definition of a group, from which workers can be started.
#[derive(Debug, Clone)]
pub struct Definition {
    pub config: Group,
    pub revision: Arc<str>,
    /// The caller's index of the provider that starts the workers. With hosts, it is the first's.
    pub provider_index: usize,
    /// The index of the provider of each of the definition's hosts, if it has any.
    pub host_providers: Vec<usize>,
}

/// What the scaler has to be told of a group besides its config.
#[derive(Debug, Clone, Default)]
pub struct GroupSetup {
    /// The revision of the configured definition.
    pub revision: Arc<str>,
    /// The caller's index of the configured definition's provider.
    pub provider_index: usize,
    /// The index of the provider of each of the configured definition's hosts, if it has any.
    pub host_providers: Vec<usize>,
    /// The proven definition, if it differs from the configured one and is still known.
    pub previous: Option<Definition>,
    pub record: VersionRecord,
}

/// The facts about a group's definitions that have to outlast the gateway. The store holds them as
/// JSON, so the names of the fields must never change.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct VersionRecord {
    /// The revision of the proven definition, or `None` if the group has had no ready worker.
    pub proven: Option<Arc<str>>,
    /// Whether the group was added to an endpoint that had others, and has yet to be proven.
    pub is_added: bool,
    pub halt: Option<Halt>,
    /// The revision that an operator has accepted, which is rolled out without a comparison.
    pub accepted: Option<Arc<str>>,
}

/// A rollout that was stopped because its definition failed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Halt {
    /// The revision of the definition that failed.
    pub revision: Arc<str>,
    /// The digest of the provider's template that failed, if that was what had changed.
    pub template: Option<Arc<str>>,
    pub reason: String,
    /// What a failed worker of the definition last printed.
    pub last_output: Option<String>,
}

/// The definitions of one group, and the state of its rollout.
#[derive(Debug)]
pub struct Versions {
    pub configured: Definition,
    /// The proven definition, if it differs from the configured one and is still known.
    pub previous: Option<Definition>,
    pub record: VersionRecord,
    /// The digest of the provider's own template (a Kubernetes PodTemplate), once a list has shown
    /// that it has changed.
    pub template: Option<Arc<str>>,
    /// The value that `template` had when the last rollout was completed.
    pub proven_template: Option<Arc<str>>,
    /// The state of the rollout that is under way, if one is.
    pub proof: Option<Proof>,
}

impl Versions {
    /// A halt or an acceptance is kept only if its definition is still the configured one.
    pub fn new(config: Group, setup: GroupSetup) -> Self {
        let mut record = setup.record;
        record.halt.take_if(|halt| halt.revision != setup.revision);
        record
            .accepted
            .take_if(|accepted| *accepted != setup.revision);
        // A first definition that has had no ready worker is nothing to go back to.
        let is_halted_without_previous = record.halt.is_some() && record.proven.is_none();
        Self {
            configured: Definition {
                config,
                revision: setup.revision,
                provider_index: setup.provider_index,
                host_providers: setup.host_providers,
            },
            previous: setup.previous.filter(|_| !is_halted_without_previous),
            template: record.halt.as_ref().and_then(|halt| halt.template.clone()),
            record,
            proven_template: None,
            proof: None,
        }
    }

    /// Returns the definition from which workers are started now.
    pub fn in_use(&self) -> &Definition {
        match &self.previous {
            Some(previous) if self.is_halted() => previous,
            _ => &self.configured,
        }
    }

    pub fn is_halted(&self) -> bool {
        self.record.halt.is_some()
    }

    pub fn is_accepted(&self) -> bool {
        self.record.accepted.is_some()
    }

    /// Tells whether the rollout is halted, and the previous definition is in use again.
    pub fn is_rolled_back(&self) -> bool {
        self.is_halted() && self.previous.is_some()
    }

    /// Tells whether the rollout is halted with no definition to go back to, so that the group can
    /// start no worker.
    pub fn is_blocked(&self) -> bool {
        self.is_halted() && self.previous.is_none()
    }

    /// Tells whether a rollout is under way, and its definition has not passed yet.
    pub fn has_yet_to_pass(&self) -> bool {
        self.proof.as_ref().is_some_and(|proof| !proof.has_passed())
    }

    /// Tells whether the configured definition is the proven one.
    pub fn is_proven(&self) -> bool {
        self.record.proven.as_ref() == Some(&self.configured.revision)
            && self.template == self.proven_template
    }

    /// Makes the configured definition the proven one, which ends any rollout.
    pub fn mark_proven(&mut self) {
        self.record = VersionRecord {
            proven: Some(self.configured.revision.clone()),
            ..VersionRecord::default()
        };
        self.proven_template = self.template.clone();
        self.previous = None;
        self.proof = None;
    }
}
