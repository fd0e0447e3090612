//! The hook provider: starts and stops workers anywhere, by running the user's own commands.
//!
//! A *launch* is one worker that the scaler has ordered. The hooks are `start`, `suspend`, `resume`
//! and `stop`, which each get one launch's id, and `list`.
//!
//! Each command (a hook) gets one line of JSON on standard input, and may print JSON in reply. A
//! hook other than `list` that exits with 0 and prints `{"error": "…"}` has refused, and promises
//! that it created nothing. After any other failure of a hook that has run, its outcome is unknown.

use std::{
    io,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::Child,
    time::timeout,
};

use super::{
    LaunchList, ListedState, MAX_OUTPUT_BYTES, Provider, ProviderError, ProviderFuture,
    environment::command_with_named_variables, launch_spec::LaunchSpec,
};
use crate::{config::Hooks, protocol::ids::LaunchId};

/// How much of a hook's standard output is sure to be kept. A list may cover a whole cloud account.
const MAX_REPLY_BYTES: usize = 8 << 20;
/// How long output is still read after a hook has exited. Something that the hook started in the
/// background may keep the pipes open for ever, so it is the exit that ends a call.
const READ_AFTER_EXIT: Duration = Duration::from_millis(200);
/// This is longer than for other providers, since each list runs a command that may call a cloud.
const LIST_INTERVAL: Duration = Duration::from_secs(10);
/// Some tools put this byte order mark before UTF-8 text, and JSON does not allow it.
const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

type JsonObject = serde_json::Map<String, Value>;

impl Provider for Hooks {
    fn start<'a>(&'a self, spec: &'a LaunchSpec) -> ProviderFuture<'a, ()> {
        let input = json!({
            "id": spec.id,
            "endpoint": spec.endpoint,
            "group": spec.group.name,
            "price": spec.group.price,
            "image": spec.group.template.image,
            "args": spec.supervisor_arguments(),
            "env": spec.supervisor_env(),
        });
        Box::pin(async move {
            // The hook may run the engine on this machine, and so pass its environment on.
            let engine_texts = spec.group.template.texts_for_engine();
            let stdout = run_hook("start", &self.start, &engine_texts, input).await?;
            parse_action_reply("start", &stdout)?;
            Ok(())
        })
    }

    fn suspend<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, ()> {
        Box::pin(async move {
            run_action("suspend", &self.suspend, id).await?;
            Ok(())
        })
    }

    fn resume<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, ()> {
        Box::pin(async move {
            run_action("resume", &self.resume, id).await?;
            Ok(())
        })
    }

    fn stop<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, String> {
        Box::pin(run_action("stop", &self.stop, id))
    }

    fn list(&self) -> ProviderFuture<'_, LaunchList> {
        Box::pin(async move {
            let stdout = run_hook("list", &self.list, &[], json!({})).await?;
            parse_list(&stdout)
        })
    }

    fn list_interval(&self) -> Duration {
        LIST_INTERVAL
    }
}

/// Parses what the `list` hook printed. The state `stopped` means suspended, `exited` means ended,
/// and any other state, or none, counts as running.
fn parse_list(stdout: &[u8]) -> Result<LaunchList, ProviderError> {
    let expected = r#"a JSON list like [{"id": "…", "state": "running"}]"#;
    let entries: Vec<JsonObject> = parse_reply("list", stdout, expected)?;
    let mut list = LaunchList::new();
    for entry in entries {
        let Some(id) = entry.get("id") else {
            return Err(ProviderError::OutcomeUnknown(format!(
                "the list hook must print {expected}, and an entry has no `id`"
            )));
        };
        // The account may hold other machines, with any kind of id and state.
        let Some(id) = id.as_str().and_then(|id| id.parse().ok()) else {
            continue;
        };
        let state = match entry.get("state").and_then(Value::as_str) {
            Some("stopped") => ListedState::Suspended,
            Some("exited") => ListedState::Exited,
            _ => ListedState::Running,
        };
        list.insert(id, state);
    }
    Ok(list)
}

/// Runs a hook that takes only a launch's id, and returns the `output` field of its reply.
async fn run_action(
    name: &str,
    command: &[String],
    id: &LaunchId,
) -> Result<String, ProviderError> {
    let stdout = run_hook(name, command, &[], json!({"id": id})).await?;
    parse_action_reply(name, &stdout)
}

/// Parses what any hook but `list` printed, and returns its `output` field, or an empty string.
fn parse_action_reply(name: &str, stdout: &[u8]) -> Result<String, ProviderError> {
    if stdout.trim_ascii().is_empty() {
        return Ok(String::new());
    }
    let reply: JsonObject = parse_reply(name, stdout, "a JSON object, or nothing")?;
    match reply.get("error") {
        None | Some(Value::Null) => {
            let output = reply.get("output").and_then(Value::as_str);
            Ok(output.unwrap_or_default().into())
        }
        Some(Value::String(error)) => Err(ProviderError::Refused(format!(
            "the {name} hook says: {error}"
        ))),
        Some(_) => Err(ProviderError::OutcomeUnknown(format!(
            "the {name} hook printed an `error` that is not text"
        ))),
    }
}

/// Parses a hook's standard output, whose form `expected` describes. An error quotes none of that
/// output, since the hook may have echoed its input with the secrets in it.
fn parse_reply<T: DeserializeOwned>(
    name: &str,
    stdout: &[u8],
    expected: &str,
) -> Result<T, ProviderError> {
    let json = stdout.strip_prefix(UTF8_BOM).unwrap_or(stdout);
    serde_json::from_slice(json).map_err(|error| {
        let position = format!("line {}, column {}", error.line(), error.column());
        ProviderError::OutcomeUnknown(format!(
            "the {name} hook must print {expected}, and does not at {position}; print notes to \
             standard error"
        ))
    })
}

/// Runs a hook to its end, and returns its standard output if it exits with success. Of the
/// config's secret variables, it inherits those that its own command or `engine_texts` name.
async fn run_hook(
    name: &str,
    command: &[String],
    engine_texts: &[&str],
    input: Value,
) -> Result<Vec<u8>, ProviderError> {
    let Some((program, arguments)) = command.split_first() else {
        return Err(ProviderError::Refused(format!("there is no {name} hook")));
    };
    let mut settings: Vec<_> = command.iter().map(String::as_str).collect();
    settings.extend(engine_texts);
    let mut child = command_with_named_variables(program, &settings)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        // A process group of its own lets the hook be killed together with its children.
        .process_group(0)
        .spawn()
        .map_err(|error| {
            ProviderError::Refused(format!("cannot run the {name} hook `{program}`: {error}"))
        })?;

    let mut kill_if_cancelled = KillGroupOnDrop::new(&child);
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    let status = communicate(&mut child, input, &mut stdout, &mut stderr).await;
    kill_if_cancelled.disarm();

    let status = status.map_err(|error| {
        ProviderError::OutcomeUnknown(format!("the {name} hook was lost: {error}"))
    })?;
    if status.success() {
        return Ok(stdout);
    }
    let stderr = String::from_utf8_lossy(&stderr);
    let last_line = stderr
        .lines()
        .rfind(|line| !line.trim().is_empty())
        .unwrap_or("it gave no reason");
    Err(ProviderError::OutcomeUnknown(format!(
        "the {name} hook failed ({status}): {last_line}"
    )))
}

/// Writes the input to a child and collects its output, until the child exits.
async fn communicate(
    child: &mut Child,
    input: Value,
    stdout: &mut Vec<u8>,
    stderr: &mut Vec<u8>,
) -> io::Result<ExitStatus> {
    let stdin_pipe = child.stdin.take();
    let write_input = async move {
        if let Some(mut pipe) = stdin_pipe {
            // A hook need not read its input.
            let _ = pipe.write_all(format!("{input}\n").as_bytes()).await;
        }
    };
    let read_stdout = read_tail(child.stdout.take(), stdout, MAX_REPLY_BYTES);
    let read_stderr = read_tail(child.stderr.take(), stderr, MAX_OUTPUT_BYTES);
    let mut pipes = std::pin::pin!(async { tokio::join!(write_input, read_stdout, read_stderr) });
    tokio::select! {
        _ = &mut pipes => child.wait().await,
        status = child.wait() => {
            let _ = timeout(READ_AFTER_EXIT, pipes).await;
            status
        }
    }
}

/// Reads a pipe to its end, and keeps at least the last `limit` bytes in `tail`.
async fn read_tail(pipe: Option<impl AsyncRead + Unpin>, tail: &mut Vec<u8>, limit: usize) {
    let Some(mut pipe) = pipe else { return };
    while pipe.read_buf(tail).await.is_ok_and(|length| length > 0) {
        // Trimming only at twice the limit avoids moving the buffer after every read.
        if tail.len() > 2 * limit {
            tail.drain(..tail.len() - limit);
        }
    }
}

/// Kills a hook and its children if the call is cancelled, as it is at its timeout.
struct KillGroupOnDrop {
    process_group: Option<Pid>,
}

impl KillGroupOnDrop {
    fn new(group_leader: &Child) -> Self {
        Self {
            process_group: group_leader.id().map(|id| Pid::from_raw(id.cast_signed())),
        }
    }

    /// Lets whatever the hook has left in the background run on.
    fn disarm(&mut self) {
        self.process_group = None;
    }
}

impl Drop for KillGroupOnDrop {
    fn drop(&mut self) {
        if let Some(group) = self.process_group {
            let _ = killpg(group, Signal::SIGKILL);
        }
    }
}
