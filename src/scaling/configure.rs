//! Gives a scaler its settings and groups, and the launches of an earlier scaler.
//!
//! A *group* is a kind of worker that the scaler can start, and a *launch* is one worker that it
//! has ordered. A reload keeps the scaler, with its launches, its decisions and what it has learned.
//! After a restart or a change of leader, a new scaler *adopts* the launches that are on record.

use std::{sync::Arc, time::Instant};

use super::{
    Scaler,
    demand::Demand,
    group::GroupState,
    launch::{Launch, LaunchPhase, StartKind},
    versions::{GroupSetup, VersionRecord},
};
use crate::{config::ScalingConfig, protocol::ids::LaunchId};

/// A stored launch that an earlier scaler ordered.
#[derive(Debug)]
pub struct AdoptedLaunch {
    pub id: LaunchId,
    pub placement: Placement,
    /// Dollars per hour. A launch that is up to date takes its group's price instead, unless it is
    /// rented.
    pub price: f64,
    /// The hash of the definition from which the launch was started.
    pub revision: Arc<str>,
    /// Until when the launch's start may still be under way, so that its provider may not list it
    /// yet.
    pub may_be_starting_until: Option<Instant>,
}

/// Where a launch runs.
#[derive(Debug)]
pub struct Placement {
    /// The caller's index of the provider that runs the launch.
    pub provider_index: usize,
    /// The GPUs that the launch was given, or `None` if they are sure to suit its group.
    pub gpus: Option<Vec<String>>,
}

impl Scaler {
    /// Applies new settings. `setups` has an entry for each of their groups.
    ///
    /// The caller's indexes of its providers may have changed too. So `place` is given each launch
    /// and the former index of its provider, and says where the launch runs.
    pub fn configure(
        &mut self,
        mut settings: ScalingConfig,
        setups: Vec<GroupSetup>,
        mut place: impl FnMut(&LaunchId, usize) -> Placement,
        now: Instant,
    ) {
        let configs = std::mem::take(&mut settings.groups);
        let first_name = self.groups.first().map(|group| &group.config.name);
        if first_name.is_some() && first_name != configs.first().map(|config| &config.name) {
            // Loads are kept in workers of the first group, so they have to be measured again.
            self.demand = Demand::default();
            self.adopted_at = Some(now);
        }
        let mut earlier_groups = std::mem::take(&mut self.groups);
        for (config, setup) in configs.into_iter().zip(setups) {
            let mut group = GroupState::new(config, setup);
            let has_same_name = |earlier: &mut GroupState| earlier.config.name == group.config.name;
            let earlier = earlier_groups.extract_if(.., has_same_name).next();
            if let Some(earlier) = earlier {
                group.inherit(earlier);
            }
            self.groups.push(group);
        }
        self.settings = settings;
        self.cheaper_mix_since = None;
        self.comparisons = None;
        self.has_lists = true;
        self.last_stop_at.clear();
        self.list_errors.clear();

        let mut launches = std::mem::take(&mut self.launches);
        for (id, launch) in &mut launches {
            let placement = place(id, launch.provider_index);
            self.place_launch(id, launch, placement);
        }
        self.launches = launches;
    }

    /// Takes over a launch that an earlier scaler ordered. It counts as starting until its sidecar
    /// or its provider shows what has become of it.
    pub fn adopt(&mut self, adopted: AdoptedLaunch, now: Instant) {
        let phase = LaunchPhase::Starting(StartKind::Adopted);
        let provider_index = adopted.placement.provider_index;
        let mut launch = Launch::new(None, provider_index, adopted.price, phase, now);
        launch.revision = adopted.revision;
        launch.may_be_starting_until = adopted.may_be_starting_until;
        self.place_launch(&adopted.id, &mut launch, adopted.placement);
        self.launches.insert(adopted.id, launch);
        self.adopted_at = Some(now);
        self.last_active_at = Some(now);
    }

    /// Lists the launches, each with the index of its provider.
    pub fn launch_providers(&self) -> impl Iterator<Item = (&LaunchId, usize)> {
        let launches = self.launches.iter();
        launches.map(|(id, launch)| (id, launch.provider_index))
    }

    /// Returns the dollars per hour of a launch while it runs, or `None` if it is not known.
    pub fn price_of(&self, id: &LaunchId) -> Option<f64> {
        Some(self.launches.get(id)?.price)
    }

    /// Tells whether a launch has counted as a failure of its group.
    pub fn has_failed(&self, id: &LaunchId) -> bool {
        self.launches
            .get(id)
            .is_some_and(|launch| launch.has_failed)
    }

    /// Lists what has to be stored of each group's definitions, in the order of the groups.
    pub fn version_records(&self) -> impl Iterator<Item = &VersionRecord> {
        self.groups.iter().map(|group| &group.versions.record)
    }

    fn place_launch(&self, id: &LaunchId, launch: &mut Launch, placement: Placement) {
        launch.provider_index = placement.provider_index;
        launch.gpus = placement.gpus;
        launch.group = self.group_of(id);
        match launch.group {
            Some(group) => launch.compare_with(&self.groups[group]),
            None => {
                launch.is_outdated = true;
                launch.has_yet_to_pass = false;
                launch.replaces = None;
            }
        }
    }
}
