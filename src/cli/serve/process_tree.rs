//! Kills a process together with all that it has started, such as a script and its commands.
//!
//! A process group would be simpler. But a gateway's new process has to stay in the old one's group,
//! since whoever started the gateway may stop it by signalling that group.

use nix::{sys::signal, unistd::Pid};

/// Sends SIGKILL to `root` and to its descendants, which it finds in `/proc`.
pub fn kill(root: u32) {
    let mut others = processes_with_parents();
    let mut to_kill = vec![root];
    while let Some(pid) = to_kill.pop() {
        let _ = signal::kill(Pid::from_raw(pid.cast_signed()), signal::SIGKILL);
        let children = others.extract_if(.., |(_, parent)| *parent == pid);
        to_kill.extend(children.map(|(child, _)| child));
    }
}

/// Lists the id of each process with that of its parent.
fn processes_with_parents() -> Vec<(u32, u32)> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| {
            let pid = entry.file_name().to_str()?.parse().ok()?;
            let status = std::fs::read_to_string(entry.path().join("status")).ok()?;
            let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
            Some((pid, parent.trim().parse().ok()?))
        })
        .collect()
}
