//! How an endpoint's pool follows its demand, and the kinds of worker that it can start.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Cluster, PodTemplate, values};
use crate::{
    protocol::{backend::Backend, base_url::BaseUrl, secret::Secret},
    text::{excerpt, suggest},
};

/// Demand is kept second by second for this long at most.
const LONGEST_MEMORY: Duration = Duration::from_secs(3600);

/// The bounds and the budget are about the workers that usher starts. Other workers only add their capacity.
#[derive(Debug, Clone, PartialEq)]
pub struct Scaling {
    pub min_workers: u32,
    /// Running and stopped together.
    pub max_workers: u32,
    /// The fewest that hold the model, running or stopped.
    pub cold_workers: u32,
    /// Output tokens a second that are planned for, whatever the demand.
    pub min_load: f64,
    pub target_util: f64,
    pub target_queue_time: Duration,
    pub idle_after: Duration,
    pub scale_down_after: Duration,
    pub max_price_per_hour: f64,
    pub drain_timeout: Duration,
    pub unhealthy_timeout: Duration,
    pub benchmark: bool,
    pub stop_on_exit: bool,
    pub groups: Vec<Group>,
}

impl Default for Scaling {
    fn default() -> Self {
        Self {
            min_workers: 0,
            max_workers: u32::MAX,
            cold_workers: 0,
            min_load: 0.0,
            target_util: 0.9,
            target_queue_time: Duration::from_secs(2),
            idle_after: Duration::from_secs(300),
            scale_down_after: Duration::from_secs(300),
            max_price_per_hour: f64::INFINITY,
            drain_timeout: Duration::from_secs(120),
            unhealthy_timeout: Duration::from_secs(120),
            benchmark: true,
            stop_on_exit: true,
            groups: Vec::new(),
        }
    }
}

type Setter = fn(&mut Scaling, &str) -> Result<(), String>;

/// One list serves the file and `usher plan --compare`.
const KEYS: [(&str, Setter); 13] = [
    ("min_workers", |s, text| {
        values::workers(text).map(|value| s.min_workers = value)
    }),
    ("max_workers", |s, text| {
        values::workers(text).map(|value| s.max_workers = value)
    }),
    ("cold_workers", |s, text| {
        values::workers(text).map(|value| s.cold_workers = value)
    }),
    ("min_load", |s, text| {
        values::number_in(text, 0.0..=1e9).map(|value| s.min_load = value)
    }),
    ("target_util", |s, text| {
        values::percent(text)
            .or_else(|_| values::number_in(text, 0.0..=1.0))
            .and_then(|value| {
                s.target_util = Some(value)
                    .filter(|&value| value >= 0.05)
                    .ok_or("must be at least 0.05")?;
                Ok(())
            })
    }),
    ("target_queue_time", |s, text| {
        values::duration(text).map(|value| s.target_queue_time = value)
    }),
    ("idle_after", |s, text| {
        values::positive_duration(text).map(|value| s.idle_after = value)
    }),
    ("scale_down_after", |s, text| {
        let value = Some(values::positive_duration(text)?).filter(|value| *value <= LONGEST_MEMORY);
        value
            .map(|value| s.scale_down_after = value)
            .ok_or_else(|| "must be at most 1h".into())
    }),
    ("max_price_per_hour", |s, text| {
        values::price(text).map(|value| s.max_price_per_hour = value)
    }),
    ("drain_timeout", |s, text| {
        values::duration(text).map(|value| s.drain_timeout = value)
    }),
    ("unhealthy_timeout", |s, text| {
        values::positive_duration(text).map(|value| s.unhealthy_timeout = value)
    }),
    ("benchmark", |s, text| {
        values::switch(text).map(|value| s.benchmark = value)
    }),
    ("stop_on_exit", |s, text| {
        values::switch(text).map(|value| s.stop_on_exit = value)
    }),
];

impl Scaling {
    pub fn set(&mut self, key: &str, text: &str) -> Result<(), String> {
        match KEYS.iter().find(|(name, _)| *name == key) {
            Some((_, set)) => set(self, text).map_err(|why| format!("{key}: {why}")),
            None if key == "inactivity_timeout" => {
                Err("unknown key `inactivity_timeout`; use `idle_after`".into())
            }
            None if key == "latency_target" => {
                Err("unknown key `latency_target`; use `target_queue_time`".into())
            }
            None => Err(format!(
                "unknown key `{}`; {}",
                excerpt(key, 60),
                suggest(key, &KEYS.map(|(name, _)| name))
            )),
        }
    }

    /// Refuses bounds that cannot all hold.
    pub fn check(&self) -> Result<(), String> {
        let Self {
            min_workers,
            max_workers,
            cold_workers,
            max_price_per_hour: budget,
            ref groups,
            ..
        } = *self;
        let (least, room) = groups.iter().fold((0, 0), |(min, max), g| {
            (min + g.min_workers, max + g.max_workers)
        });
        let spare_room: u32 = groups
            .iter()
            .filter(|group| group.site.can_suspend())
            .map(|g| g.max_workers)
            .sum();
        let (floor, cheapest) = (
            self.least_price(),
            groups.iter().map(|g| g.price).fold(f64::INFINITY, f64::min),
        );
        let waking = groups
            .iter()
            .map(|group| group.price - group.cold_price)
            .fold(f64::INFINITY, f64::min);
        let either = "lower one or raise the other";
        Err(if min_workers > max_workers {
            format!("min_workers is {min_workers} but max_workers is {max_workers}; {either}")
        } else if least > max_workers {
            format!(
                "the groups' min_workers add up to {least} but max_workers is {max_workers}; {either}"
            )
        } else if min_workers > room {
            format!(
                "min_workers is {min_workers} but the groups' max_workers add up to {room}; {either}"
            )
        } else if cold_workers > max_workers.min(room) {
            format!(
                "cold_workers is {cold_workers} but max_workers allows {}; {either}",
                max_workers.min(room)
            )
        } else if cold_workers > spare_room + min_workers.max(least) {
            let has_pods = groups
                .iter()
                .any(|group| matches!(group.site, ProviderConfig::Kubernetes(_)));
            let fix = if has_pods {
                "a pod cannot be, so lower it"
            } else {
                "give the hook `suspend` and `resume`"
            };
            format!("cold_workers is {cold_workers}, and too few can be stopped; {fix}")
        } else if floor > budget + 1e-9 {
            format!(
                "min_workers and cold_workers cost ${floor:.2}/h but max_price_per_hour is {budget}; {either}"
            )
        } else if !groups.is_empty() && cheapest > budget {
            format!(
                "the cheapest worker costs ${cheapest:.2}/h but max_price_per_hour is {budget}; raise it"
            )
        } else if min_workers + least == 0 && cold_workers > 0 && floor + waking > budget + 1e-9 {
            format!(
                "one worker and the other spares cost ${:.2}/h but max_price_per_hour is {budget}; {either}",
                floor + waking
            )
        } else {
            return Ok(());
        })
    }

    /// What the pool costs when nothing is asked of it.
    fn least_price(&self) -> f64 {
        let mut groups: Vec<_> = self
            .groups
            .iter()
            .map(|group| (group, group.min_workers))
            .collect();
        let mut total: f64 = groups
            .iter()
            .map(|(group, count)| group.price * f64::from(*count))
            .sum();
        for (floor, runs) in [(self.min_workers, true), (self.cold_workers, false)] {
            let price = |group: &Group| if runs { group.price } else { group.cold_price };
            let mut missing = floor.saturating_sub(groups.iter().map(|(_, count)| count).sum());
            groups.sort_by(|a, b| price(a.0).total_cmp(&price(b.0)));
            for (group, count) in &mut groups {
                let more = missing.min(group.max_workers - *count);
                (*count, missing, total) = (
                    *count + more,
                    missing - more,
                    total + price(group) * f64::from(more),
                );
            }
        }
        total
    }
}

/// A kind of worker that usher can start.
#[derive(Debug, Clone, PartialEq)]
pub struct Group {
    pub name: Arc<str>,
    /// Dollars per hour, running and stopped.
    pub price: f64,
    pub cold_price: f64,
    pub min_workers: u32,
    pub max_workers: u32,
    /// Relative to the other groups, until it has been measured.
    pub speed: f64,
    /// Until one has been timed.
    pub start_time: Option<Duration>,
    pub resume_time: Option<Duration>,
    pub start_timeout: Duration,
    /// The longest that one call to the provider may take.
    pub call_timeout: Duration,
    pub gpus: Vec<String>,
    pub gpus_per_worker: u32,
    pub site: ProviderConfig,
    pub recipe: WorkerTemplate,
}

impl Group {
    pub fn new(name: Arc<str>, site: ProviderConfig, max_workers: u32) -> Self {
        Self {
            name,
            price: 0.0,
            cold_price: 0.0,
            min_workers: 0,
            max_workers,
            speed: 1.0,
            start_time: None,
            resume_time: None,
            start_timeout: Duration::from_secs(900),
            // Docker may have an image to pull.
            call_timeout: Duration::from_secs(if matches!(site, ProviderConfig::Docker { .. }) {
                900
            } else {
                60
            }),
            gpus: Vec::new(),
            gpus_per_worker: 1,
            site,
            recipe: WorkerTemplate::default(),
        }
    }
}

/// Where workers run. It is stored with each launch, so that one can be stopped after its group has left the config.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "provider", rename_all = "snake_case")]
pub enum ProviderConfig {
    Process,
    Docker { socket: PathBuf },
    Kubernetes(Cluster),
    Hook(Hooks),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hooks {
    pub start: Vec<String>,
    pub stop: Vec<String>,
    pub list: Vec<String>,
    /// Both empty, if its workers cannot be kept as spares.
    pub suspend: Vec<String>,
    pub resume: Vec<String>,
}

impl ProviderConfig {
    pub fn provider(&self) -> &'static str {
        match self {
            Self::Process => "process",
            Self::Docker { .. } => "docker",
            Self::Kubernetes(_) => "kubernetes",
            Self::Hook(_) => "hook",
        }
    }

    pub fn can_suspend(&self) -> bool {
        self.is_local() || matches!(self, Self::Hook(hooks) if !hooks.suspend.is_empty())
    }

    /// Whether its workers are on the gateway's machine.
    pub fn is_local(&self) -> bool {
        matches!(self, Self::Process | Self::Docker { .. })
    }
}

/// What a worker is made of. When this changes, the group's workers are replaced.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct WorkerTemplate {
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The engine's, if it cannot be told one.
    pub port: Option<u16>,
    pub sidecar_port: u16,
    pub slots: Option<u32>,
    pub backend: Option<Backend>,
    pub model: Option<String>,
    pub engine_key: Option<Secret>,
    pub gateway_url: Option<BaseUrl>,
    pub relay: Option<bool>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub tls: bool,
    pub image: Option<String>,
    pub sidecar_image: Option<String>,
    pub volumes: Vec<String>,
    pub network: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<PodTemplate>,
}
