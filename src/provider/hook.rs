//! Workers anywhere, through the user's own commands. Each gets JSON on standard input, and may answer with JSON.

use std::{process::Stdio, time::Duration};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use super::{
    Answer, CallFailure, LaunchSpec, List, OUTPUT_BYTES, Presence, Provider,
    without_usher_variables,
};
use crate::{config::Hooks, protocol::ids::LaunchId};

const MAX_ANSWER: usize = 8 << 20;
/// What a command has started in the background may keep its output open, so its exit is what ends a call.
const LAST_BYTES: Duration = Duration::from_millis(200);

type Fields = serde_json::Map<String, Value>;

impl Provider for Hooks {
    fn start<'a>(&'a self, blueprint: &'a LaunchSpec) -> Answer<'a, ()> {
        let input = json!({
            "id": blueprint.id,
            "endpoint": blueprint.endpoint,
            "group": blueprint.group.name,
            "price": blueprint.group.price,
            "image": blueprint.group.recipe.image,
            "args": blueprint.supervisor_arguments(),
            "env": blueprint.supervisor_env(),
        });
        Box::pin(async move { act("start", &self.start, input).await.map(drop) })
    }

    fn suspend<'a>(&'a self, id: &'a LaunchId) -> Answer<'a, ()> {
        Box::pin(async move {
            act("suspend", &self.suspend, json!({"id": id}))
                .await
                .map(drop)
        })
    }

    fn resume<'a>(&'a self, id: &'a LaunchId) -> Answer<'a, ()> {
        Box::pin(async move {
            act("resume", &self.resume, json!({"id": id}))
                .await
                .map(drop)
        })
    }

    fn stop<'a>(&'a self, id: &'a LaunchId) -> Answer<'a, String> {
        Box::pin(act("stop", &self.stop, json!({"id": id})))
    }

    fn list(&self) -> Answer<'_, List> {
        Box::pin(async move {
            let shape = r#"a JSON list like [{"id": "…", "state": "running"}]"#;
            let entries: Vec<Fields> =
                read("list", &run("list", &self.list, json!({})).await?, shape)?;
            if entries.iter().any(|entry| !entry.contains_key("id")) {
                return Err(CallFailure::InDoubt(format!(
                    "the list hook must print {shape}, and an entry has no `id`"
                )));
            }
            let presence = |entry: &Fields| match entry.get("state").and_then(Value::as_str) {
                Some("stopped") => Presence::Stopped,
                Some("exited") => Presence::Exited,
                _ => Presence::Running,
            };
            // The account may hold other machines, with any kind of id and state.
            Ok(entries
                .iter()
                .filter_map(|entry| Some((entry["id"].as_str()?.parse().ok()?, presence(entry))))
                .collect())
        })
    }

    fn list_interval(&self) -> Duration {
        Duration::from_secs(10)
    }
}

async fn act(name: &str, command: &[String], input: Value) -> Result<String, CallFailure> {
    let printed = run(name, command, input).await?;
    let is_silent = printed.trim_ascii().is_empty();
    let reply: Fields = if is_silent {
        Fields::new()
    } else {
        read(name, &printed, "a JSON object, or nothing")?
    };
    match reply.get("error").filter(|error| !error.is_null()) {
        Some(Value::String(error)) => Err(CallFailure::Refused(format!(
            "the {name} hook says: {error}"
        ))),
        Some(_) => Err(CallFailure::InDoubt(format!(
            "the {name} hook printed an `error` that is not text"
        ))),
        None => Ok(reply
            .get("output")
            .and_then(Value::as_str)
            .unwrap_or_default()
            .into()),
    }
}

/// It quotes nothing of what was printed, which may be the input with its secrets.
fn read<T: DeserializeOwned>(name: &str, printed: &[u8], shape: &str) -> Result<T, CallFailure> {
    serde_json::from_slice(printed.strip_prefix(b"\xef\xbb\xbf").unwrap_or(printed)).map_err(|error| {
        let place = format!("line {}, column {}", error.line(), error.column());
        CallFailure::InDoubt(format!(
            "the {name} hook must print {shape}, and does not at {place}; print notes to standard error"
        ))
    })
}

async fn run(name: &str, command: &[String], input: Value) -> Result<Vec<u8>, CallFailure> {
    let (program, arguments) = command
        .split_first()
        .ok_or_else(|| CallFailure::Refused(format!("there is no {name} hook")))?;
    let mut process = without_usher_variables(program);
    process
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0);
    let mut child = process.spawn().map_err(|error| {
        CallFailure::Refused(format!("cannot run the {name} hook `{program}`: {error}"))
    })?;
    let mut unfinished = KillOnDrop(child.id().map(|id| Pid::from_raw(id.cast_signed())));

    let (stdin, stdout, stderr) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let (mut printed, mut complaints) = (Vec::new(), Vec::new());
    let status = {
        let feed = async move { stdin?.write_all(format!("{input}\n").as_bytes()).await.ok() };
        let mut talk = std::pin::pin!(async {
            tokio::join!(
                feed,
                keep_end(stdout, &mut printed, MAX_ANSWER),
                keep_end(stderr, &mut complaints, OUTPUT_BYTES)
            )
        });
        tokio::select! {
            _ = &mut talk => child.wait().await,
            status = child.wait() => (status, timeout(LAST_BYTES, talk).await).0,
        }
    };
    unfinished.0 = None;
    match status {
        Ok(status) if status.success() => Ok(printed),
        Ok(status) => {
            let complaints = String::from_utf8_lossy(&complaints);
            let last = complaints
                .lines()
                .rfind(|line| !line.trim().is_empty())
                .unwrap_or("it gave no reason");
            Err(CallFailure::InDoubt(format!(
                "the {name} hook failed ({status}): {last}"
            )))
        }
        Err(error) => Err(CallFailure::InDoubt(format!(
            "the {name} hook was lost: {error}"
        ))),
    }
}

/// Reads to the end, and keeps at least the last `limit` bytes.
async fn keep_end(pipe: Option<impl AsyncRead + Unpin>, kept: &mut Vec<u8>, limit: usize) {
    let Some(mut pipe) = pipe else { return };
    while pipe.read_buf(kept).await.is_ok_and(|read| read > 0) {
        if kept.len() > 2 * limit {
            kept.drain(..kept.len() - limit);
        }
    }
}

/// A call that is given up takes the command's children with it.
struct KillOnDrop(Option<Pid>);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.map(|group| killpg(group, Signal::SIGKILL));
    }
}
