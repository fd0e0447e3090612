//! What an endpoint's controller remembers of its groups' definitions, for rollouts: the last one
//! that worked, and whether a newer one is halted. A group is a kind of worker to start, and a
//! launch is one worker that the scaler has ordered.
//!
//! The store (the database) has a copy, so that a restarted gateway or a new leader goes on where
//! the last one stopped.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    cloud_keys::with_key,
    plan::{ControllerPlan, GroupPlan},
    stored_definition::StoredDefinition,
};
use crate::{config::Group, scaling::VersionRecord};

/// The entries of one endpoint's groups, by their names.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct VersionBook {
    groups: BTreeMap<Arc<str>, Entry>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Entry {
    record: VersionRecord,
    /// The group's proven definition. Until it has one, this is its first definition, since the
    /// gateway may end just after the first worker is ready.
    definition: Option<StoredDefinition>,
    /// The same definition with its secrets, if this process has had it in its config.
    #[serde(skip)]
    in_memory: Option<Group>,
}

/// The definition that a group goes back to if its configured one fails.
pub struct PreviousDefinition {
    pub group: Group,
    pub plan: GroupPlan,
}

impl VersionBook {
    /// If one group has left the plan and one has come, the new one takes the old one's entry. So a
    /// group can go back to its definition even if its name has changed along with it.
    pub fn follow_rename(&mut self, plan: &ControllerPlan) {
        let planned = || plan.settings.groups.iter().map(|group| &group.name);
        let added: Vec<_> = planned()
            .filter(|name| !self.groups.contains_key(*name))
            .collect();
        let names = self.groups.keys();
        let removed: Vec<_> = names
            .filter(|name| planned().all(|kept| kept != *name))
            .cloned()
            .collect();
        if let ([old_name], [new_name]) = (&removed[..], &added[..])
            && let Some(entry) = self.groups.remove(old_name)
        {
            self.groups.insert(Arc::clone(new_name), entry);
        }
    }

    /// Returns the record of the plan's group at `index`, and the definition that it can go back
    /// to. `has_launch` tells whether a launch has a given revision (the hash of a definition).
    pub fn look_up(
        &self,
        plan: &ControllerPlan,
        index: usize,
        has_launch: impl Fn(&str) -> bool,
        environment: &[(String, String)],
    ) -> (VersionRecord, Option<PreviousDefinition>) {
        let configured = &plan.settings.groups[index];
        let Some(entry) = self.groups.get(&configured.name) else {
            let record = VersionRecord {
                is_added: self
                    .groups
                    .values()
                    .any(|entry| entry.record.proven.is_some()),
                ..VersionRecord::default()
            };
            return (record, None);
        };
        let mut record = entry.record.clone();
        let restored = || entry.definition.as_ref()?.restore(configured, environment);
        let Some(group) = entry.in_memory.clone().or_else(restored) else {
            return (record, None);
        };

        let mut group = with_present_bounds(group, configured);
        let own = Some(&configured.provider);
        group.provider = with_key(&group.provider, own, &plan.clouds, environment);
        let group_plan = plan.for_group(&group);
        let revision = group_plan.revision.as_str();
        if record.proven.is_some() {
            // The revision also depends on the gateway's address, which may have changed.
            record.proven = Some(revision.into());
        }
        let is_previous = revision != plan.groups[index].revision
            && (record.proven.is_some() || has_launch(revision));
        let previous = PreviousDefinition {
            group,
            plan: group_plan,
        };
        (record, is_previous.then_some(previous))
    }

    /// Brings the book up to date with the scaler's `records`, and drops the groups that have left
    /// the plan. `records` and `previous` have an entry for each group of the plan.
    pub fn update<'a>(
        &mut self,
        plan: &ControllerPlan,
        records: impl Iterator<Item = &'a VersionRecord>,
        previous: &[Option<PreviousDefinition>],
        environment: &[(String, String)],
    ) {
        let groups = &plan.settings.groups;
        self.groups
            .retain(|name, _| groups.iter().any(|group| group.name == *name));
        for (index, record) in records.enumerate() {
            let group = &groups[index];
            let entry = self.groups.entry(group.name.clone()).or_default();
            entry.record.clone_from(record);
            let keeps_configured = match &record.proven {
                Some(revision) => **revision == *plan.groups[index].revision,
                None => previous[index].is_none(),
            };
            if keeps_configured && entry.in_memory.as_ref() != Some(group) {
                entry.definition = Some(StoredDefinition::of(group, environment));
                entry.in_memory = Some(group.clone());
            }
        }
    }
}

/// Gives a previous definition the name and bounds that the config now sets, its GPUs if those can
/// serve it, and its hosts with their `call_timeout`. The prices and other timeouts stay, since they
/// go with the definition.
fn with_present_bounds(mut previous: Group, configured: &Group) -> Group {
    previous.name = configured.name.clone();
    previous.min_workers = configured.min_workers;
    previous.max_workers = configured.max_workers;
    if !previous.gpus.is_empty() && configured.gpus.len() >= previous.gpus_per_worker as usize {
        previous.gpus.clone_from(&configured.gpus);
    }
    if !previous.provider.hosts().is_empty() && !configured.provider.hosts().is_empty() {
        previous.provider = configured.provider.clone();
        previous.call_timeout = configured.call_timeout;
    }
    previous
}
