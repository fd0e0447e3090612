//! The `ssh` provider's side on a host. The gateway runs its copy of usher there as
//! `usher host-call`, which reads one call from standard input, carries it out with the process
//! provider, prints the reply and exits.
//!
//! The copy is `FOLDER/bin/usher-VERSION`, and the workers' logs are in `FOLDER/logs`.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::Context;

use super::messages::{HostCall, HostReply, HostWorkerState};
use crate::{
    config::WorkerTemplate,
    provider::{ListedState, Provider, ProviderError, process::ProcessProvider},
};

/// The hidden subcommand that runs [`answer_host_call`].
pub const HOST_CALL: &str = "host-call";
/// A call holds a command line and an environment, which Linux limits to a few MiB.
const MAX_CALL_BYTES: u64 = 8 << 20;
/// A copy is deleted once no gateway has run it for this long. Gateways of two versions may share a
/// host, and must not delete each other's.
const UNUSED_COPY_LIFETIME: Duration = Duration::from_secs(3600);

/// Carries out the call on standard input, and returns the text to print.
pub async fn answer_host_call() -> anyhow::Result<String> {
    // A JSON error may quote the input, which holds secrets.
    let call = serde_json::from_reader(io::stdin().lock().take(MAX_CALL_BYTES))
        .ok()
        .context("the call is incomplete, or is from a version of usher that is too different")?;
    let copy = std::env::current_exe().context("cannot find usher's own executable")?;
    let folder = copy.ancestors().nth(2).context("it is in no folder")?;
    let processes = ProcessProvider {
        log_dir: folder.join("logs"),
        usher_binary: copy.clone(),
    };
    // The call matters more than the disk space.
    let _ = delete_unused_copies(&copy, SystemTime::now());

    let reply = match carry_out(call, &processes).await {
        Ok(reply) => reply,
        Err(ProviderError::Refused(reason)) => HostReply::Refused(reason),
        Err(ProviderError::OutcomeUnknown(reason)) => HostReply::Failed(reason),
    };
    Ok(reply.to_line())
}

async fn carry_out(
    call: HostCall,
    processes: &ProcessProvider,
) -> Result<HostReply, ProviderError> {
    match call {
        HostCall::Start {
            id,
            command,
            arguments,
            env,
        } => {
            let template = WorkerTemplate {
                command,
                env,
                ..WorkerTemplate::default()
            };
            processes.start_sidecar(&id, &template, &arguments, &template.env)?;
        }
        HostCall::Suspend { id } => processes.suspend(&id).await?,
        HostCall::Resume { id } => processes.resume(&id).await?,
        HostCall::Stop { id } => return Ok(HostReply::Done(processes.stop(&id).await?)),
        HostCall::List => {
            let list = processes.list().await?.into_iter();
            let states = list.map(|(id, state)| match state {
                ListedState::Suspended => (id, HostWorkerState::Suspended),
                ListedState::Exited => (id, HostWorkerState::Exited),
                _ => (id, HostWorkerState::Running),
            });
            return Ok(HostReply::Listed(states.collect()));
        }
    }
    Ok(HostReply::Done(String::new()))
}

/// Marks `own_copy` as used at `now`, and deletes the unused copies and cut-off uploads beside it. A
/// worker whose copy is deleted keeps running.
fn delete_unused_copies(own_copy: &Path, now: SystemTime) -> io::Result<()> {
    let is_copy = |path: &Path| {
        let name = path.file_name().unwrap_or_default();
        name.as_encoded_bytes().starts_with(b"usher-")
    };
    // Somebody may run this command by hand, from a folder that is not usher's to clean.
    let Some(folder) = own_copy.parent().filter(|_| is_copy(own_copy)) else {
        return Ok(());
    };
    if !folder
        .ancestors()
        .nth(2)
        .is_some_and(|up| up.ends_with(".usher"))
    {
        return Ok(());
    }
    File::open(own_copy)?.set_modified(now)?;
    for entry in fs::read_dir(folder)?.flatten() {
        let age = now.duration_since(entry.metadata()?.modified()?);
        if is_copy(&entry.path()) && age.is_ok_and(|age| age > UNUSED_COPY_LIFETIME) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unused_copies_in_ushers_own_folder_are_deleted() {
        let home = tempfile::tempdir().unwrap();
        for (folder, files_left) in [(".usher/box/bin", 3), ("local/bin", 4)] {
            let folder = home.path().join(folder);
            fs::create_dir_all(&folder).unwrap();
            for name in ["usher-own", "usher-old", "usher-shared", "notes"] {
                File::create(folder.join(name)).unwrap();
            }
            let now = SystemTime::now();
            let step = UNUSED_COPY_LIFETIME * 3 / 4;
            delete_unused_copies(&folder.join("usher-shared"), now + step).unwrap();
            delete_unused_copies(&folder.join("usher-own"), now + 2 * step).unwrap();
            assert_eq!(fs::read_dir(&folder).unwrap().count(), files_left);
            assert!(folder.join("usher-own").exists() && folder.join("usher-shared").exists());
        }
    }
}
