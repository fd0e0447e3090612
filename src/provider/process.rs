//! The process provider: runs workers on the gateway's own machine. Each is a sidecar
//! (`usher worker`) in a Unix session of its own, which starts the engine.
//!
//! A worker's processes are found again by searching `/proc` for the id of its launch (the scaler's
//! order for it). A stored process id would not do, since it may have been reused, or the gateway
//! may have died before storing it.

use std::{
    collections::BTreeMap,
    fs::{self, File, OpenOptions},
    io::{self, Read, Seek, SeekFrom, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::{Pid, getpgid, getpgrp},
};
use tokio::{
    process::Command,
    time::{Instant, sleep},
};

use super::{
    LaunchList, ListedState, MAX_OUTPUT_BYTES, Provider, ProviderError, ProviderFuture,
    environment::command_with_named_variables, failure_log::create_log_dir,
    inner_ports::loopback_variables_of_process, launch_spec::LaunchSpec,
};
use crate::{
    config::WorkerTemplate,
    protocol::{control::LAUNCH_VARIABLE, ids::LaunchId},
};

/// How long a worker gets between SIGTERM and SIGKILL. A sidecar gives its engine 10 s of that.
const KILL_AFTER: Duration = Duration::from_secs(15);
/// How often a stop checks whether the worker's processes have ended.
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(100);
const LIST_INTERVAL: Duration = Duration::from_secs(1);
/// A worker's log is trimmed once it passes this size.
const MAX_LOG_BYTES: u64 = 16 << 20;
/// How much of a log's end is kept when it is trimmed.
const TRIMMED_LOG_BYTES: u64 = 1 << 20;

/// Starts workers as local processes.
#[derive(Clone)]
pub struct ProcessProvider {
    /// This program's executable, which is run as the sidecar.
    pub usher_binary: PathBuf,
    /// The folder of the workers' logs. A launch's log is created before its process and renamed
    /// after it has ended, so a log with no process shows that there is cleaning up to do.
    pub log_dir: PathBuf,
}

impl Provider for ProcessProvider {
    fn start<'a>(&'a self, spec: &'a LaunchSpec) -> ProviderFuture<'a, ()> {
        Box::pin(async move {
            let arguments = spec.supervisor_arguments();
            self.start_sidecar(
                &spec.id,
                &spec.group.template,
                &arguments,
                &spec.supervisor_env(),
            )
        })
    }

    /// Freezes the worker. Its engine keeps its GPU memory, and so resumes at once.
    fn suspend<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, ()> {
        Box::pin(async move { LaunchProcesses::find(id).await?.signal(Signal::SIGSTOP) })
    }

    fn resume<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, ()> {
        Box::pin(async move { LaunchProcesses::find(id).await?.signal(Signal::SIGCONT) })
    }

    fn stop<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, String> {
        Box::pin(async move {
            terminate(id).await?;
            let log = self.log_path(id);
            let output = read_tail(&log, MAX_OUTPUT_BYTES as u64).unwrap_or_default();
            // For each group (a kind of worker in the config), the last stopped worker's log is
            // kept.
            let _ = fs::rename(&log, self.log_dir.join(format!("{}.last", id.group())));
            Ok(String::from_utf8_lossy(&output).into())
        })
    }

    fn list(&self) -> ProviderFuture<'_, LaunchList> {
        let provider = self.clone();
        Box::pin(read_proc_blocking(move || provider.list_and_trim_logs()))
    }

    fn list_interval(&self) -> Duration {
        LIST_INTERVAL
    }
}

impl ProcessProvider {
    fn log_path(&self, id: &LaunchId) -> PathBuf {
        self.log_dir.join(format!("{id}.log"))
    }

    /// Starts a sidecar with these arguments and variables, for the engine in `template`.
    pub(super) fn start_sidecar(
        &self,
        id: &LaunchId,
        template: &WorkerTemplate,
        arguments: &[String],
        env: &BTreeMap<String, String>,
    ) -> Result<(), ProviderError> {
        let program = template.command.first().map_or("", String::as_str);
        let path = env.get("PATH").map(Into::into);
        if which::which_in(program, path.or(std::env::var_os("PATH")), ".").is_err() {
            return Err(ProviderError::Refused(format!(
                "cannot run `{program}`: it is not an executable file or on the PATH"
            )));
        }
        let inherited = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into());
        let mut sidecar =
            command_with_named_variables(&self.usher_binary, &template.texts_for_engine());
        sidecar
            .args(arguments)
            .envs(loopback_variables_of_process(template, inherited))
            .envs(env);
        self.spawn_with_log(id, &mut sidecar).map_err(|error| {
            ProviderError::OutcomeUnknown(format!(
                "cannot start a sidecar with its log in {}: {error}",
                self.log_dir.display()
            ))
        })
    }

    /// Starts a program with its output going to the launch's log, and leaves it running.
    fn spawn_with_log(&self, id: &LaunchId, command: &mut Command) -> io::Result<()> {
        create_log_dir(&self.log_dir)?;
        let log = OpenOptions::new()
            .append(true)
            .create(true)
            .open(self.log_path(id))?;
        command
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn()?;
        Ok(())
    }

    /// Lists every launch that has a log or a sidecar, and trims the logs that are too large.
    fn list_and_trim_logs(&self) -> io::Result<LaunchList> {
        let mut list = LaunchList::new();
        // The folder does not exist before the first start.
        if let Ok(entries) = fs::read_dir(&self.log_dir) {
            for log in entries.flatten() {
                let Some(id) = launch_of_log(&log.path()) else {
                    continue;
                };
                // This state stands unless the launch's sidecar is found below.
                list.insert(id, ListedState::Exited);
                if log.metadata().is_ok_and(|file| file.len() > MAX_LOG_BYTES) {
                    let _ = trim_log(&log.path());
                }
            }
        }
        for pid in processes_of_this_user()? {
            if let Some(id) = launch_of_sidecar(pid) {
                let state = if is_frozen(pid) {
                    ListedState::Suspended
                } else {
                    ListedState::Running
                };
                list.insert(id, state);
            }
        }
        Ok(list)
    }
}

/// Ends a launch's processes, and waits until none is left. Errors from signals are ignored, since
/// they only mean that a process has already ended.
async fn terminate(id: &LaunchId) -> Result<(), ProviderError> {
    let mut processes = LaunchProcesses::find(id).await?;
    let started_at = Instant::now();
    // A frozen process cannot handle SIGTERM.
    let _ = processes.signal(Signal::SIGCONT);
    if let Some(sidecar) = processes.sidecar {
        // The sidecar drains, and then stops the engine itself.
        let _ = kill(sidecar, Signal::SIGTERM);
    } else {
        let _ = processes.signal(Signal::SIGTERM);
    }
    while !processes.is_empty() {
        if started_at.elapsed() >= KILL_AFTER {
            let _ = processes.signal(Signal::SIGKILL);
        }
        sleep(EXIT_POLL_INTERVAL).await;
        processes = LaunchProcesses::find(id).await?;
    }
    Ok(())
}

/// The live processes of one launch.
struct LaunchProcesses {
    sidecar: Option<Pid>,
    /// The process groups in which some process has the launch's id in its environment, where
    /// `sidecar/supervisor.rs` puts it as [`LAUNCH_VARIABLE`]. Whole process groups are signalled,
    /// since an engine's child may overwrite its environment when it sets its title for `ps`.
    engine_groups: Vec<Pid>,
}

impl LaunchProcesses {
    async fn find(id: &LaunchId) -> Result<Self, ProviderError> {
        let id = id.clone();
        read_proc_blocking(move || {
            let launch_variable = format!("{LAUNCH_VARIABLE}={id}");
            let mut found = Self {
                sidecar: None,
                engine_groups: Vec::new(),
            };
            for pid in processes_of_this_user()? {
                if launch_of_sidecar(pid).as_ref() == Some(&id) {
                    found.sidecar = Some(pid);
                } else if has_env_entry(pid, &launch_variable)
                    && let Ok(group) = getpgid(Some(pid))
                    // The gateway must never signal its own process group.
                    && group != getpgrp()
                {
                    found.engine_groups.push(group);
                }
            }
            Ok(found)
        })
        .await
    }

    fn is_empty(&self) -> bool {
        self.sidecar.is_none() && self.engine_groups.is_empty()
    }

    /// Sends a signal to the engine's processes and then to the sidecar. It fails if there is no
    /// sidecar.
    fn signal(&self, signal: Signal) -> Result<(), ProviderError> {
        for &group in &self.engine_groups {
            // This fails only if the group has just ended.
            let _ = killpg(group, signal);
        }
        match self.sidecar {
            Some(sidecar) if kill(sidecar, signal).is_ok() => Ok(()),
            _ => Err(ProviderError::OutcomeUnknown(
                "its sidecar has exited".into(),
            )),
        }
    }
}

/// Runs `read` on a blocking thread, since reading about a process in `/proc` blocks while that
/// process is stuck in its GPU driver.
async fn read_proc_blocking<T: Send + 'static>(
    read: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, ProviderError> {
    let result = tokio::task::spawn_blocking(read)
        .await
        .unwrap_or_else(|error| Err(io::Error::other(error)));
    result.map_err(|error| ProviderError::OutcomeUnknown(format!("cannot read /proc: {error}")))
}

fn processes_of_this_user() -> io::Result<impl Iterator<Item = Pid>> {
    let user = fs::metadata("/proc/self")?.uid();
    Ok(fs::read_dir("/proc")?
        .flatten()
        .filter(move |entry| entry.metadata().is_ok_and(|folder| folder.uid() == user))
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .map(Pid::from_raw))
}

/// Returns the launch id of a process whose command line begins `PROGRAM worker --launch ID`.
fn launch_of_sidecar(pid: Pid) -> Option<LaunchId> {
    let command_line = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
    let (_program, arguments) = command_line.split_once('\0')?;
    let after_flag = arguments.strip_prefix("worker\0--launch\0")?;
    after_flag.split('\0').next()?.parse().ok()
}

/// Returns whether a process's environment has this `NAME=value` entry.
fn has_env_entry(pid: Pid, entry: &str) -> bool {
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    environment
        .split(|&byte| byte == 0)
        .any(|candidate| candidate == entry.as_bytes())
}

/// Returns whether a process has been stopped by a signal.
fn is_frozen(pid: Pid) -> bool {
    // The file begins `PID (NAME) STATE`, where the name may hold anything and `T` means stopped.
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ")
        .is_some_and(|(_, fields)| fields.starts_with('T'))
}

/// Returns the launch id in the name of a file `ID.log`.
fn launch_of_log(path: &Path) -> Option<LaunchId> {
    let name = path.file_name()?.to_str()?;
    name.strip_suffix(".log")?.parse().ok()
}

/// Returns the last `max_bytes` of a file.
fn read_tail(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    let start = file.metadata()?.len().saturating_sub(max_bytes);
    file.seek(SeekFrom::Start(start))?;
    let mut tail = Vec::new();
    file.take(max_bytes).read_to_end(&mut tail)?;
    Ok(tail)
}

/// Cuts a log down to its end. That is done in place, since the worker has the file open.
fn trim_log(path: &Path) -> io::Result<()> {
    let tail = read_tail(path, TRIMMED_LOG_BYTES)?;
    let mut file = OpenOptions::new().append(true).open(path)?;
    file.set_len(0)?;
    file.write_all(&tail)
}
