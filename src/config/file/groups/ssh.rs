//! Checks the keys of an `[[endpoints.groups]]` table that only the `ssh` provider has, and the rules
//! that follow from running workers on several machines (*hosts*).

use std::{collections::HashSet, str::FromStr};

use super::{GroupTable, texts};
use crate::config::{
    file::scalar::read,
    group::{Group, ProviderConfig},
    source::Problem,
    ssh::{SshHost, SshTarget},
};

/// The gateway runs `ssh` for each host every few seconds, which bounds how many it can watch.
const MAX_HOSTS: usize = 256;

impl GroupTable {
    pub(super) fn check_ssh(&self) -> Result<ProviderConfig, Problem> {
        let mut hosts = Vec::new();
        let mut machines = HashSet::new();
        for entry in self.hosts.iter().flatten() {
            let host = entry.read("hosts", SshHost::from_str)?;
            let twice = "hosts: this machine is listed twice";
            entry.check_unique(&mut machines, host.machine(), twice)?;
            if hosts.len() == MAX_HOSTS {
                return Err(entry.problem(format!("hosts: a group has at most {MAX_HOSTS}")));
            }
            hosts.push(host);
        }
        if hosts.is_empty() {
            return Err(self.missing_key("ssh", "hosts", r#"["box1", "me@box2:2222"]"#));
        }
        if texts(&self.command).is_empty() {
            let example = r#"["vllm", "serve", "--port", "{port}"]"#;
            return Err(self.missing_key("ssh", "command", example));
        }
        let options = self.ssh_options.iter().flatten();
        let options = options.map(|option| option.read("ssh_options", parse_option));
        Ok(ProviderConfig::Ssh(SshTarget {
            hosts,
            options: options.collect::<Result<_, _>>()?,
            config_file: read!(self.ssh_config, String::from_str),
        }))
    }

    /// Checks that the hosts have ports for all of the group's workers, and that `tls` has a port
    /// to serve.
    pub(super) fn check_host_ports(&self, group: &Group) -> Result<(), Problem> {
        let Some(per_host) = group.workers_per_host() else {
            return Ok(());
        };
        let hosts = group.provider.hosts().len() as u32;
        if group.max_workers > per_host * hosts {
            let message = format!(
                "a host has only one of each port, so {hosts} host(s) cannot run {} workers; put \
                 {{port}} in `command` and set no port, or lower max_workers",
                group.max_workers
            );
            return Err(self.fixed_port().unwrap_or(&self.name).problem(message));
        }
        if group.template.tls && group.template.tunnel {
            return Err(self.name.problem(
                "tls: its workers use a tunnel, and listen on no port; give the gateway an \
                 https:// address instead, or set sidecar_port",
            ));
        }
        Ok(())
    }
}

/// Parses a setting for `ssh -o`.
fn parse_option(text: &str) -> Result<String, &'static str> {
    let is_setting = text.split_once(['=', ' ']).is_some_and(|(name, _)| {
        !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric())
    });
    if !is_setting || text.contains(char::is_control) {
        return Err(r#"write each as for `ssh -o`, like "IdentityFile=/etc/usher/key""#);
    }
    Ok(text.into())
}

#[cfg(test)]
mod tests {
    use crate::config::{Group, parse};

    fn group(keys: &str) -> Result<Group, String> {
        let file = format!(
            "[[endpoints]]\nname = 'e'\n[[endpoints.groups]]\nname = 'g'\nprovider = 'ssh'\n\
             command = ['vllm', '{{port}}']\n{keys}"
        );
        let config = parse(file.as_bytes(), &|_, _| None).map_err(|error| error.to_string())?;
        Ok(config.endpoints[0].scaling.groups[0].clone())
    }

    #[test]
    fn the_hosts_and_their_gpus_bound_the_workers() {
        for (keys, max_workers, per_host) in [
            ("", 2, 1),
            ("max_workers = 5", 5, 3),
            ("gpus = [0, 1, 2, 3, 4]\ngpus_per_worker = 2", 4, 2),
            ("gpus = [0, 1]\nmax_workers = 2\nsidecar_port = 9001", 2, 1),
        ] {
            let group = group(&format!("hosts = ['a', 'b']\n{keys}")).unwrap();
            assert_eq!(group.max_workers, max_workers, "{keys}");
            assert_eq!(group.workers_per_host(), Some(per_host), "{keys}");
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (keys, message) in [
            ("hosts = []", "needs `hosts`"),
            ("hosts = ['-oProxyCommand=id']", "cannot start with `-`"),
            ("hosts = ['me@a', 'you@A:22']", "listed twice"),
            ("hosts = ['a']\nssh_options = ['-i key']", "as for `ssh -o`"),
            (
                "hosts = ['a']\ngpus = [0]\nmax_workers = 2",
                "hold 1 workers",
            ),
            (
                "hosts = ['a']\ngpus = [0, 1]\nport = 80",
                "one of each port",
            ),
            ("hosts = ['a']\ntls = true", "use a tunnel"),
        ] {
            let error = group(keys).unwrap_err();
            assert!(error.contains(message), "{error}");
        }
    }

    /// The literals are what gateways have stored. Never update one.
    #[test]
    fn the_stored_forms_are_fixed_and_other_hosts_keep_the_revision() {
        let before = group("hosts = ['me@a:23']\nssh_options = ['A=b']\nssh_config = 'c'").unwrap();
        assert_eq!(
            serde_json::to_string(&before.provider).unwrap(),
            r#"{"provider":"ssh","hosts":["me@a:23"],"options":["A=b"],"config_file":"c"}"#
        );
        for group in [before, group("hosts = ['b', 'c']").unwrap()] {
            assert_eq!(
                group.revision(None, true),
                "7bb1026134d819a392fa981e8b49eee3f7d4eb29778831cf582f766c96282ccb"
            );
        }
    }
}
