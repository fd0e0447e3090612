//! The hook provider: starts and stops workers anywhere, by running the user's own commands.
//!
//! A *launch* is one worker that the scaler has ordered. The hooks are `start`, `suspend`, `resume`
//! and `stop`, which each get one launch's id, and `list`.
//!
//! Each command (a hook) gets one line of JSON on standard input, and may print JSON in reply. A
//! hook other than `list` that exits with 0 and prints `{"error": "…"}` has refused, and promises
//! that it created nothing. After any other failure of a hook that has run, its outcome is unknown.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    LaunchList, ListedState, Provider, ProviderError, ProviderFuture,
    environment::command_with_named_variables,
    launch_spec::LaunchSpec,
    subprocess::{ProgramInput, Subprocess},
};
use crate::{config::Hooks, protocol::ids::LaunchId};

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
    let mut hook = command_with_named_variables(program, &settings);
    let input = ProgramInput::Line(input.to_string());
    let running = Subprocess::spawn(hook.args(arguments), input).map_err(|error| {
        ProviderError::Refused(format!("cannot run the {name} hook `{program}`: {error}"))
    })?;
    let output = running.finish().await.map_err(|error| {
        ProviderError::OutcomeUnknown(format!("the {name} hook was lost: {error}"))
    })?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    Err(ProviderError::OutcomeUnknown(format!(
        "the {name} hook failed ({}): {}",
        output.status,
        output.last_error_line()
    )))
}
