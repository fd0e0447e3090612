//! The workers that a gateway knows: how they join and leave, and how each one is reached.
//!
//! [`Registry`] has a [`WorkerHandle`] for each worker. Sidecars get there by joining, through
//! [`Sidecars`]. Bare engines get there from the config or from discovery, through [`BareEngines`].
//! The `vast` module adds PyWorkers, Vast's own sidecars, as bare engines.

mod authority;
mod bare;
mod departed;
mod discovery;
mod drain_marks;
mod handle;
mod held_slots;
mod hosted_transport;
mod join_command;
mod join_tokens;
mod joins;
mod launch_tokens;
mod local_driver;
mod reachability;
mod registry;
mod report_checks;
mod report_throttle;
mod session;
mod sidecar_config;
mod sidecar_records;
mod sidecars;

#[cfg(test)]
pub use self::session::SidecarSession;
pub use self::{
    authority::Authority,
    bare::BareEngines,
    handle::{NewWorker, RelayRecord, WorkerHandle},
    join_command::JoinCommands,
    launch_tokens::{LAUNCH_TOKEN_PREFIX, LaunchTokens, TokenLaunch},
    registry::{Insertion, Registry},
    report_throttle::ReportThrottle,
    sidecar_config::SidecarConfigs,
    sidecar_records::{ReportFeed, SidecarRecord},
    sidecars::{MAX_RELAYED_REPORTS, Sidecars},
};
