//! How a group (a kind of worker) is divided among its hosts, the machines of the `ssh` provider.

use super::{
    group::{Group, ProviderConfig},
    ssh::{SshHost, SshTarget},
};

impl ProviderConfig {
    /// Returns the hosts of the `ssh` provider. Every other provider has none.
    pub fn hosts(&self) -> &[SshHost] {
        match self {
            Self::Ssh(target) => &target.hosts,
            _ => &[],
        }
    }

    /// Returns a provider for each of [`Self::hosts`], which reaches that host alone. So a host
    /// that is down fails only the calls about its own workers.
    pub fn for_each_host(&self) -> Vec<Self> {
        let Self::Ssh(target) = self else {
            return Vec::new();
        };
        let for_host = |host: &SshHost| {
            Self::Ssh(SshTarget {
                hosts: vec![host.clone()],
                options: target.options.clone(),
                config_file: target.config_file.clone(),
            })
        };
        target.hosts.iter().map(for_host).collect()
    }
}

impl Group {
    /// Returns the most workers of this group that one of its hosts may run, or `None` if it has no
    /// hosts.
    ///
    /// Without `gpus`, that is an equal share of `max_workers`. So the workers of a host that is down
    /// are not put on the others, which may have no memory for them.
    pub fn workers_per_host(&self) -> Option<u32> {
        let hosts = self.provider.hosts().len() as u32;
        if hosts == 0 {
            return None;
        }
        let template = &self.template;
        let has_placeholder = template.command.iter().any(|word| word.contains("{port}"));
        Some(
            if template.port.is_some() || template.sidecar_port != 0 || !has_placeholder {
                1
            } else if self.gpus.is_empty() {
                self.max_workers.div_ceil(hosts)
            } else {
                self.gpus.len() as u32 / self.gpus_per_worker
            },
        )
    }
}
