//! The machines and GPUs on which the workers of one group (a kind of worker) may run.

use std::sync::Arc;

/// A machine's name: that of an `ssh` host, or `None` for the gateway's own.
pub type MachineName = Option<Arc<str>>;

/// Where the workers of one group may go.
#[derive(Debug, Clone)]
pub struct GpuScope {
    pub endpoint: Arc<str>,
    pub group: Arc<str>,
    /// The machines that can be used now.
    pub machines: Vec<MachineOption>,
    /// The GPUs that may be used on each machine. Without any, a worker only needs a machine.
    pub gpus: Vec<String>,
    /// How many of `gpus` a worker needs, which is 0 if there are none.
    pub per_worker: usize,
    /// The most workers of the group on one machine.
    pub per_machine: usize,
}

/// A machine that a group can use.
#[derive(Debug, Clone)]
pub struct MachineOption {
    pub name: MachineName,
    /// The index of the provider that starts workers there.
    pub provider_index: usize,
    /// Whether a worker has failed there lately, so that other machines are preferred.
    pub has_failed: bool,
}
