//! The pool that a replay simulates: an endpoint's settings, and the hardware of its engines. A
//! group is a kind of worker that the scaler may start, and a spare is a suspended worker.

use std::time::Duration;

use crate::{
    config::{self, EndpointConfig, Fallback, Group, ScalingConfig, SchedulingConfig},
    protocol::ids::WorkerId,
    sim::model::Hardware,
};

/// How long a simulated worker takes to start, if its group sets no `start_time`.
const DEFAULT_START_TIME: Duration = Duration::from_secs(90);
/// How long a simulated spare takes to resume, if its group sets no `resume_time`. A shorter start
/// time takes its place.
const DEFAULT_RESUME_TIME: Duration = Duration::from_secs(15);

/// An endpoint's settings, with simulated hardware for each kind of worker.
#[derive(Debug, Clone)]
pub struct PoolSetup {
    pub(crate) scheduling: SchedulingConfig,
    pub(crate) scaling: ScalingConfig,
    /// The hardware of each group's workers, in the order of `scaling.groups`.
    pub(crate) group_hardware: Vec<Hardware>,
    pub(crate) bare_engines: Vec<BareEngine>,
    pub(crate) fallbacks: Vec<Fallback>,
}

/// An engine that the config lists by its URL. It is always on, and the scaler does not manage it.
#[derive(Debug, Clone)]
pub(crate) struct BareEngine {
    pub id: WorkerId,
    pub hardware: Hardware,
    /// Dollars per hour.
    pub price: f64,
}

impl PoolSetup {
    /// Gives every worker of `endpoint` the reference hardware, with the speed and the slots that
    /// the config states.
    pub(crate) fn from_endpoint(endpoint: &EndpointConfig) -> Self {
        let hardware = |speed, slots: Option<u32>| Hardware {
            speed,
            slots: slots.unwrap_or(Hardware::REFERENCE.slots),
            ..Hardware::REFERENCE
        };
        let groups = endpoint.scaling.groups.iter();
        let bare_engines = endpoint.workers.iter().map(|worker| BareEngine {
            id: worker.id.clone(),
            hardware: hardware(1.0, worker.engine.slots),
            price: worker.price,
        });
        Self {
            scheduling: endpoint.scheduling,
            scaling: endpoint.scaling.with_fallbacks(&endpoint.fallbacks),
            group_hardware: groups
                .map(|group| hardware(group.speed, group.template.slots))
                .collect(),
            bare_engines: bare_engines.collect(),
            fallbacks: endpoint.fallbacks.clone(),
        }
    }

    /// Parses the text of a config file, and returns the setup of its first endpoint. Environment
    /// variables count as unset. The error is empty if there is no endpoint.
    pub fn parse(text: &str) -> Result<Self, String> {
        let config =
            config::parse(text.as_bytes(), &|_, _| None).map_err(|error| error.to_string())?;
        config
            .endpoints
            .first()
            .map(Self::from_endpoint)
            .ok_or_else(String::new)
    }

    /// Returns the engine whose speed the fallbacks are taken to have: that of the first group, or
    /// else the first bare engine.
    pub(super) fn fallback_hardware(&self) -> Hardware {
        let bare = self.bare_engines.first().map(|bare| bare.hardware);
        let group = self.group_hardware.first().copied();
        group.or(bare).unwrap_or(Hardware::REFERENCE)
    }

    /// Returns how long a new worker of `group` takes to become ready.
    pub(crate) fn start_time(group: &Group) -> Duration {
        group.start_time.unwrap_or(DEFAULT_START_TIME)
    }

    /// Returns how long a spare of `group` takes to become ready.
    pub(super) fn resume_time(group: &Group) -> Duration {
        let default = DEFAULT_RESUME_TIME.min(Self::start_time(group));
        group.resume_time.unwrap_or(default)
    }
}
