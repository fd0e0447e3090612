//! Finds out whether the end of this process would be taken for the end of the service, in which
//! case it must not hand over.
//!
//! A container ends with its PID 1, and a PID 1 that has started the gateway, such as an entrypoint
//! script or `docker-init`, ends with the gateway. But PID 1 also becomes the parent of every orphan,
//! such as a gateway that was started with `nohup`, and it does not end with those.

use std::path::Path;

use anyhow::{bail, ensure};
use nix::unistd::{Pid, getpgid, getpgrp};

use super::systemd;

/// With the value 1, this environment variable says that PID 1 goes on without the gateway.
const OVERRIDE_VARIABLE: &str = "USHER_FORCE_HANDOVER";
/// The programs that go on as PID 1 when a child ends: the inits of whole machines, and the commands
/// that only keep a container alive.
const LASTING_PROGRAMS: [&str; 6] = ["systemd", "init", "openrc-init", "sleep", "tail", "pause"];
const PID_1: Pid = Pid::from_raw(1);

/// What is known of the process that has started this one.
pub struct Supervisor {
    /// Whether it is a PID 1 that may end with this process.
    is_waiting_pid_1: bool,
}

impl Supervisor {
    /// Call this at the start, since the parent changes to PID 1 if the real one exits.
    pub fn detect(is_successor: bool) -> Self {
        let is_overridden = std::env::var_os(OVERRIDE_VARIABLE).is_some_and(|value| value == "1");
        // Only a machine's init is hidden from its children, as by systemd's `ProtectProc`.
        let may_end = || {
            std::fs::read("/proc/1/cmdline")
                .is_ok_and(|words| !outlives_children(&String::from_utf8_lossy(&words)))
        };
        Self {
            is_waiting_pid_1: !is_successor && !is_overridden && is_started_by_pid_1() && may_end(),
        }
    }

    /// Fails if the end of this process would be taken for the end of the service.
    pub fn check_allows_handover(&self) -> anyhow::Result<()> {
        let advice = "replace the container, with a second gateway to serve meanwhile";
        if Pid::this() == PID_1 {
            bail!("this process is PID 1, and all others would end with it; {advice}");
        }
        ensure!(
            !self.is_waiting_pid_1,
            "PID 1 has started this process, and may end with it; {advice}, or start the gateway \
             with {OVERRIDE_VARIABLE}=1 if PID 1 goes on without it"
        );
        ensure!(
            !systemd::is_bound_to_this_process(),
            "systemd would take the end of this process for the end of the service; give the unit \
             Type=notify and NotifyAccess=all, and restart once"
        );
        Ok(())
    }
}

/// Tells a child of PID 1 from an orphan whose shell has exited already. A child is in PID 1's
/// process group or leads its own, and such an orphan is still in the shell's.
fn is_started_by_pid_1() -> bool {
    let group = getpgrp();
    Pid::parent() == PID_1 && (group == Pid::this() || getpgid(Some(PID_1)) == Ok(group))
}

/// Tells whether a PID 1 with this command line, whose words end in NUL, outlives its children.
fn outlives_children(command_line: &str) -> bool {
    let mut words = command_line.split('\0');
    let program = words.next().and_then(|path| Path::new(path).file_name());
    // Some container runtimes call their wrapper `init` too, and give it a command after `--`.
    program.is_some_and(|name| LASTING_PROGRAMS.iter().any(|known| name == *known))
        && !words.any(|word| word == "--")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_init_that_runs_one_command_is_told_from_one_that_runs_a_machine() {
        for (command_line, outlives) in [
            ("/sbin/docker-init\0--\0/entrypoint.sh\0", false),
            ("/dev/init\0--\0usher\0serve\0", false),
            ("/bin/sh\0/entrypoint.sh\0", false),
            ("/bin/sh\0/init\0", false),
            ("/sbin/init\0splash\0", true),
            ("/usr/lib/systemd/systemd\0--system\0", true),
            ("sleep\0infinity\0", true),
        ] {
            assert_eq!(outlives_children(command_line), outlives, "{command_line}");
        }
    }
}
