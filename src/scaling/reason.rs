//! Why the pool is the size that it is, in words.

use std::{fmt, sync::Arc, time::Instant};

use super::{Scaler, launch::Phase, mix::Goal, target::Need};

#[derive(Debug, Clone, PartialEq)]
pub enum Reason {
    New,
    Rejoining,
    Watching,
    Closing,
    Idle {
        workers: u32,
    },
    Fits {
        load: f64,
        capacity: f64,
        is_for_bursts: bool,
    },
    Starting {
        workers: u32,
    },
    Limited {
        lacking: u32,
        by: Limit,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub enum Limit {
    MaxWorkers,
    Budget,
    Gpus,
    Failing(Arc<str>),
}

impl Reason {
    /// Whether only figures have changed, which is not worth a line in the log.
    pub fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Limited { by, .. }, Self::Limited { by: other, .. }) => by == other,
            _ => std::mem::discriminant(self) == std::mem::discriminant(other),
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::New => write!(f, "holding: nothing is known yet"),
            Self::Rejoining => write!(
                f,
                "holding: the workers from before this gateway's start are joining again"
            ),
            Self::Watching => {
                write!(
                    f,
                    "holding: nothing is released until demand has been watched for scale_down_after"
                )
            }
            Self::Closing => write!(f, "stopping every worker, since the gateway is stopping"),
            Self::Idle { workers: 0 } => write!(
                f,
                "holding at zero: it is idle, and the next request starts a worker"
            ),
            Self::Idle { workers } => {
                write!(
                    f,
                    "holding at {workers}: it is idle, and min_workers or min_load keeps them"
                )
            }
            Self::Fits {
                load,
                capacity,
                is_for_bursts,
            } => {
                let what = if *is_for_bursts {
                    "recurring bursts"
                } else {
                    "a load"
                };
                write!(
                    f,
                    "holding: the workers can make {capacity:.0} tokens/s, for {what} of {load:.0}"
                )
            }
            Self::Starting { workers } => write!(f, "holding: {workers} starting, which is enough"),
            Self::Limited { lacking, by } => {
                write!(f, "{lacking} more wanted, but ")?;
                match by {
                    Limit::MaxWorkers => write!(f, "max_workers allows no more"),
                    Limit::Budget => write!(f, "max_price_per_hour allows no more"),
                    Limit::Gpus => write!(f, "other workers have the GPUs"),
                    Limit::Failing(group) => {
                        write!(f, "group {group} is failing, and is tried slowly")
                    }
                }
            }
        }
    }
}

impl Scaler {
    pub(super) fn explain(&mut self, need: &Need, lack: Goal, now: Instant) -> Reason {
        let have = self.counted(now);
        let best = self
            .cheapest_group(|_| true)
            .map_or(f64::INFINITY, |group| self.records[group].capacity);
        let short = |(index, record): (usize, &super::Record)| {
            record
                .group
                .min_workers
                .saturating_sub(self.counted_in(index, now))
        };
        let by_load = if lack.is_met() {
            0
        } else {
            ((lack.capacity / best).ceil() as u32).max(lack.workers)
        };
        let lacking = by_load.max(self.records.iter().enumerate().map(short).sum());
        self.wanted = have.workers.saturating_add(lacking);
        match self
            .sum(|launch| matches!(launch.phase, Phase::Starting(_)))
            .workers
        {
            _ if lacking > 0 => Reason::Limited {
                lacking,
                by: self.limit(),
            },
            workers @ 1.. => Reason::Starting { workers },
            _ if need.is_idle => Reason::Idle {
                workers: have.workers,
            },
            _ if self.is_watching(need, now) => Reason::Watching,
            _ => Reason::Fits {
                load: need.load,
                capacity: self.outside + have.capacity,
                is_for_bursts: self.demand.load.is_for_bursts,
            },
        }
    }

    pub(super) fn why_grow(&self, need: &Need, now: Instant) -> String {
        let have = self.counted(now);
        let (load, capacity, util) = (
            need.load,
            self.outside + have.capacity,
            self.settings.target_util * 100.0,
        );
        if have.workers < self.settings.min_workers {
            format!("min_workers is {}", self.settings.min_workers)
        } else if capacity == 0.0 && !need.is_idle {
            "there are requests, and no worker".into()
        } else {
            format!(
                "the load is {load:.0} tokens/s, above {util:.0}% of the {capacity:.0} that the workers can make"
            )
        }
    }

    pub(super) fn why_shrink(&self, need: &Need, now: Instant) -> String {
        let capacity = self.outside + self.counted(now).capacity;
        match need.is_idle {
            true => format!(
                "there has been no request for idle_after ({:?})",
                self.settings.idle_after
            ),
            false => {
                format!(
                    "the load has stayed at {:.0} tokens/s or less, of {capacity:.0}",
                    need.lately
                )
            }
        }
    }

    fn limit(&self) -> Limit {
        let own = |index| {
            self.sum(|launch| launch.group == Some(index) && !launch.is_blamed)
                .workers
        };
        let open = || {
            self.records
                .iter()
                .enumerate()
                .filter(|(index, record)| own(*index) < record.group.max_workers)
        };
        match open().find(|(_, record)| record.trouble.is_some()) {
            Some((_, record)) => Limit::Failing(record.group.name.clone()),
            None if self.limits().max_workers == 0 || open().next().is_none() => Limit::MaxWorkers,
            None if open().all(|(_, record)| record.gpu_room == 0) => Limit::Gpus,
            None => Limit::Budget,
        }
    }
}
