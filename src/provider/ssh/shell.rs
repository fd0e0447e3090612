//! Runs a script on a host through the system's `ssh`, and puts its failures into words.

use super::super::{
    command_without_usher_env,
    subprocess::{ProgramInput, ProgramOutput, Subprocess},
};
use crate::config::{SshHost, SshTarget};

/// The exit status of `ssh` when the failure is its own, and not the script's.
const SSH_FAILED: i32 = 255;
/// `ssh` takes the first value that it gets for a setting, so these win over the group's. They keep
/// it from asking questions, and from doing what a user's config sets up for interactive logins.
const FIXED_OPTIONS: [&str; 4] = [
    "BatchMode=yes",
    "RequestTTY=no",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
];
/// These apply unless the group sets them. A host that is silent is given up after 10 to 15 s.
const DEFAULT_OPTIONS: [&str; 6] = [
    "ConnectTimeout=10",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=2",
    "ForwardAgent=no",
    "ForwardX11=no",
    "LogLevel=ERROR",
];
/// What to do about a failure that `ssh` reports with this text.
const FIXES: [(&str, &str); 2] = [
    (
        "Host key verification failed",
        "log in to it once as the gateway's user, to check its key",
    ),
    (
        "Permission denied",
        "give the gateway's user a key for it that needs no passphrase, or an agent",
    ),
];

/// The way to one host's shell.
pub struct RemoteShell {
    pub host: SshHost,
    /// The arguments of `ssh` that come before the command.
    arguments: Vec<String>,
}

impl RemoteShell {
    pub fn new(host: &SshHost, target: &SshTarget) -> Self {
        let mut arguments = Vec::new();
        let mut add = |flag: &str, value: &str| arguments.extend([flag.into(), value.into()]);
        if let Some(file) = &target.config_file {
            add("-F", file);
        }
        if let Some(user) = &host.user {
            add("-l", user);
        }
        if let Some(port) = host.port {
            add("-p", &port.to_string());
        }
        let own_options = target.options.iter().map(String::as_str);
        let options = FIXED_OPTIONS.into_iter().chain(own_options);
        for option in options.chain(DEFAULT_OPTIONS) {
            add("-o", option);
        }
        add("--", &host.name);
        Self {
            host: host.clone(),
            arguments,
        }
    }

    /// Runs a POSIX script, or returns a sentence on why the host cannot be reached.
    ///
    /// The user's login shell, which may be fish or csh, passes the script to `sh` in single quotes.
    /// So it must be one line without `'`, `\` or `!`, and must hold nothing from the config.
    pub async fn run(&self, script: &str, input: ProgramInput) -> Result<ProgramOutput, String> {
        debug_assert!(!script.contains(['\'', '\\', '!', '\n']));
        let mut command = command_without_usher_env("ssh");
        command
            .args(&self.arguments)
            .arg(format!("exec sh -c '{script}'"))
            // BatchMode does not reach the `ssh` that connects to a jump host. This makes its
            // questions fail, where they would wait for a terminal.
            .env("SSH_ASKPASS", "false")
            .env("SSH_ASKPASS_REQUIRE", "force");
        let running = Subprocess::spawn(&mut command, input).map_err(|error| {
            format!("cannot run `ssh`: {error}; install OpenSSH's client on the gateway's machine")
        })?;
        let output = running.finish().await;
        let output = output.map_err(|error| format!("`ssh` was lost: {error}"))?;
        match output.status.code() {
            Some(SSH_FAILED) | None => Err(self.explain_failure(&output)),
            Some(_) => Ok(output),
        }
    }

    fn explain_failure(&self, output: &ProgramOutput) -> String {
        // When a jump host fails, the last line only says that the connection was closed.
        let mut lines = output.stderr.lines().map(str::trim);
        let cause = lines
            .rfind(|line| !line.is_empty() && !is_about_a_closed_connection(line))
            .unwrap_or(output.last_error_line());
        let cause = cause.trim_start_matches("ssh: ").trim_end_matches('.');
        let mut sentence = format!("ssh cannot reach {}: {cause}", self.host);
        if let Some((_, fix)) = FIXES.iter().find(|(text, _)| cause.contains(text)) {
            sentence = format!("{sentence}; {fix}");
        }
        sentence
    }
}

fn is_about_a_closed_connection(line: &str) -> bool {
    line.contains("Connection closed by") || line == "stdio forwarding failed"
}

#[cfg(test)]
mod tests {
    use std::{os::unix::process::ExitStatusExt, process::ExitStatus};

    use super::*;

    fn shell() -> RemoteShell {
        let target = SshTarget {
            hosts: Vec::new(),
            options: vec!["ConnectTimeout=3".into(), "BatchMode=no".into()],
            config_file: None,
        };
        RemoteShell::new(&"me@box:23".parse().unwrap(), &target)
    }

    #[test]
    fn a_groups_options_win_over_the_defaults_but_not_over_batch_mode() {
        let arguments = shell().arguments;
        let first = |name| arguments.iter().find(|option| option.starts_with(name));
        assert_eq!(first("ConnectTimeout").unwrap(), "ConnectTimeout=3");
        assert_eq!(first("BatchMode").unwrap(), "BatchMode=yes");
        assert_eq!(arguments[arguments.len() - 2..], ["--", "box"]);
    }

    #[test]
    fn a_jump_hosts_failure_is_named_and_not_its_consequence() {
        let output = ProgramOutput {
            status: ExitStatus::from_raw(SSH_FAILED << 8),
            stdout: Vec::new(),
            stderr: "ssh: connect to host jump port 22: No route to host\r\n\
                     kex_exchange_identification: Connection closed by remote host\r\n\
                     Connection closed by UNKNOWN port 65535\r\n"
                .into(),
        };
        assert_eq!(
            shell().explain_failure(&output),
            "ssh cannot reach me@box:23: connect to host jump port 22: No route to host"
        );
    }
}
