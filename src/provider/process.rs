//! Workers as processes on the gateway's machine: a sidecar in a session of its own, which starts the engine.
//!
//! They are found again by their launch's id in `/proc`, not by a stored process id, which may be reused or never have
//! been stored.

use std::{
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, Read, Seek, SeekFrom, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::{Pid, getpgid, getpgrp},
};
use tokio::time::{Instant, sleep};

use super::{
    Answer, CallFailure, LaunchSpec, List, OUTPUT_BYTES, Presence, Provider,
    without_usher_variables,
};
use crate::protocol::{control::LAUNCH_VARIABLE, ids::LaunchId};

/// A sidecar gives its engine 10 s to stop.
const KILL_AFTER: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(100);
/// A log that passes this size is cut to its last sixteenth.
const MAX_LOG: u64 = 16 << 20;

#[derive(Clone)]
pub struct Processes {
    pub usher: PathBuf,
    /// A launch's log is made before its process and goes after it, so it also shows that there is cleaning up to do.
    pub logs: PathBuf,
}

impl Provider for Processes {
    fn start<'a>(&'a self, blueprint: &'a LaunchSpec) -> Answer<'a, ()> {
        Box::pin(async move {
            let program = blueprint
                .group
                .recipe
                .command
                .first()
                .map_or("", String::as_str);
            if which::which(program).is_err() {
                let message =
                    format!("cannot run `{program}`: it is not an executable file or on the PATH");
                return Err(CallFailure::Refused(message));
            }
            let spawn = || {
                DirBuilder::new()
                    .recursive(true)
                    .mode(0o700)
                    .create(&self.logs)?;
                let log = OpenOptions::new()
                    .append(true)
                    .create(true)
                    .open(self.log(&blueprint.id))?;
                let mut command = without_usher_variables(&self.usher);
                command
                    .args(blueprint.supervisor_arguments())
                    .envs(blueprint.supervisor_env());
                command
                    .stdin(Stdio::null())
                    .stdout(log.try_clone()?)
                    .stderr(log)
                    .spawn()
            };
            let failure = |error| {
                format!(
                    "cannot start a sidecar with its log in {}: {error}",
                    self.logs.display()
                )
            };
            spawn()
                .map(drop)
                .map_err(|error| CallFailure::InDoubt(failure(error)))
        })
    }

    /// The engine is frozen, so it keeps its memory on the GPU and is back at once.
    fn suspend<'a>(&'a self, id: &'a LaunchId) -> Answer<'a, ()> {
        Box::pin(async move { Family::of(id).await?.signal(Signal::SIGSTOP) })
    }

    fn resume<'a>(&'a self, id: &'a LaunchId) -> Answer<'a, ()> {
        Box::pin(async move { Family::of(id).await?.signal(Signal::SIGCONT) })
    }

    fn stop<'a>(&'a self, id: &'a LaunchId) -> Answer<'a, String> {
        Box::pin(async move {
            let (mut family, began) = (Family::of(id).await?, Instant::now());
            let _ = family.signal(Signal::SIGCONT);
            // The sidecar says its farewell and then stops the engine.
            let _ = if let Some(sidecar) = family.sidecar {
                kill(sidecar, Signal::SIGTERM).ok()
            } else {
                family.signal(Signal::SIGTERM).ok()
            };
            while family.sidecar.is_some() || !family.engine_groups.is_empty() {
                if began.elapsed() >= KILL_AFTER {
                    let _ = family.signal(Signal::SIGKILL);
                }
                sleep(POLL).await;
                family = Family::of(id).await?;
            }
            let (log, group) = (self.log(id), id.group());
            let output = tail(&log, OUTPUT_BYTES as u64).unwrap_or_default();
            let _ = fs::rename(&log, self.logs.join(format!("{group}.last")));
            Ok(String::from_utf8_lossy(&output).into())
        })
    }

    fn list(&self) -> Answer<'_, List> {
        let this = self.clone();
        Box::pin(off_thread(move || {
            let mut list = List::new();
            for log in fs::read_dir(&this.logs).into_iter().flatten().flatten() {
                let Some(id) = log
                    .file_name()
                    .to_str()
                    .and_then(|name| name.strip_suffix(".log")?.parse().ok())
                else {
                    continue;
                };
                list.insert(id, Presence::Exited);
                if log.metadata().is_ok_and(|file| file.len() > MAX_LOG) {
                    let _ = shorten(&log.path());
                }
            }
            for (pid, id) in own_processes()?.filter_map(|pid| Some((pid, launch_of_sidecar(pid)?)))
            {
                let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
                let is_frozen = stat
                    .rsplit_once(") ")
                    .is_some_and(|(_, fields)| fields.starts_with('T'));
                list.insert(
                    id,
                    if is_frozen {
                        Presence::Stopped
                    } else {
                        Presence::Running
                    },
                );
            }
            Ok(list)
        }))
    }

    fn list_interval(&self) -> Duration {
        Duration::from_secs(1)
    }
}

impl Processes {
    fn log(&self, id: &LaunchId) -> PathBuf {
        self.logs.join(format!("{id}.log"))
    }
}

/// The live processes of one launch.
struct Family {
    sidecar: Option<Pid>,
    /// Whole groups, since an engine's helpers may overwrite their environment with a title.
    engine_groups: Vec<Pid>,
}

impl Family {
    async fn of(id: &LaunchId) -> Result<Self, CallFailure> {
        let (id, variable) = (id.clone(), format!("{LAUNCH_VARIABLE}={id}"));
        off_thread(move || {
            let mut family = Self {
                sidecar: None,
                engine_groups: Vec::new(),
            };
            for pid in own_processes()? {
                let environment = || fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
                if launch_of_sidecar(pid).as_ref() == Some(&id) {
                    family.sidecar = Some(pid);
                } else if environment()
                    .split(|&byte| byte == 0)
                    .any(|entry| entry == variable.as_bytes())
                {
                    family
                        .engine_groups
                        .extend(getpgid(Some(pid)).ok().filter(|&group| group != getpgrp()));
                }
            }
            Ok(family)
        })
        .await
    }

    fn signal(&self, signal: Signal) -> Result<(), CallFailure> {
        // Each fails only if it has just ended.
        self.engine_groups
            .iter()
            .for_each(|&group| _ = killpg(group, signal));
        let reached = self.sidecar.and_then(|sidecar| kill(sidecar, signal).ok());
        reached.ok_or_else(|| CallFailure::InDoubt("its sidecar has exited".into()))
    }
}

fn own_processes() -> io::Result<impl Iterator<Item = Pid>> {
    let user = fs::metadata("/proc/self")?.uid();
    let own = fs::read_dir("/proc")?
        .flatten()
        .filter(move |entry| entry.metadata().is_ok_and(|it| it.uid() == user));
    Ok(own
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .map(Pid::from_raw))
}

fn launch_of_sidecar(pid: Pid) -> Option<LaunchId> {
    let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
    let (_, arguments) = line.split_once('\0')?;
    arguments
        .strip_prefix("worker\0--launch\0")?
        .split('\0')
        .next()?
        .parse()
        .ok()
}

/// Reading about a process blocks while that process is stuck in its driver.
async fn off_thread<T: Send + 'static>(
    read: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, CallFailure> {
    let result = tokio::task::spawn_blocking(read)
        .await
        .unwrap_or_else(|error| Err(io::Error::other(error)));
    result.map_err(|error| CallFailure::InDoubt(format!("cannot read /proc: {error}")))
}

fn tail(path: &Path, bytes: u64) -> io::Result<Vec<u8>> {
    let (mut file, mut end) = (File::open(path)?, Vec::new());
    file.seek(SeekFrom::Start(
        file.metadata()?.len().saturating_sub(bytes),
    ))?;
    file.take(bytes).read_to_end(&mut end).map(|_| end)
}

/// In place, since the worker has it open.
fn shorten(path: &Path) -> io::Result<()> {
    let (end, mut file) = (
        tail(path, MAX_LOG / 16)?,
        OpenOptions::new().append(true).open(path)?,
    );
    file.set_len(0)?;
    file.write_all(&end)
}
