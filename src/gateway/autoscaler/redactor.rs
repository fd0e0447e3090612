//! Hides secrets in the output of engines and of hooks, the user's commands that start and stop
//! workers.
//!
//! That output goes into the status and the log, and such programs often print their own settings.

use super::root_cause::earlier_errors;
use crate::{
    config::Group,
    gateway::workers::LAUNCH_TOKEN_PREFIX,
    text::{MASK, excerpt, mask_secrets},
};

/// A variable or flag holds a secret if its name, split at `-` and `_`, has one of these words. So
/// `HF_TOKEN` does, and `--tokenizer` does not.
const SECRET_WORDS: [&str; 4] = ["key", "token", "secret", "password"];
/// Shorter values of variables and flags are not hidden, because hiding `1` or `true` would garble
/// every line.
const MIN_SECRET_LENGTH: usize = 6;
/// How much of a program's output is kept: enough for an error with a short stack trace.
const MAX_LINES: usize = 12;
const MAX_LINE_CHARS: usize = 400;
/// An engine's error message often ends with the fix, so more of it is kept.
const MAX_ERROR_LINE_CHARS: usize = 1000;
/// The line that stands between the earlier errors and the last lines.
const GAP: &str = "[…]";

/// Replaces the secrets that it knows of in text.
pub struct OutputRedactor {
    secrets: Vec<String>,
}

impl OutputRedactor {
    /// Collects the engine key of each group (a kind of worker to start), and the values of
    /// variables and flags whose names suggest a secret, if they have at least
    /// [`MIN_SECRET_LENGTH`] bytes.
    ///
    /// The variables are those of each group's `env`, and the gateway's own (`environment`), which
    /// its child processes inherit. The flags are those of each group's engine command. A hook's
    /// flags are not scanned.
    pub fn new(groups: &[Group], environment: impl Iterator<Item = (String, String)>) -> Self {
        let templates = || groups.iter().map(|group| &group.template);
        let variables = templates().flat_map(|template| template.env.clone());
        let flags = templates().flat_map(|template| flags_of(&template.command));
        let named_secrets = variables
            .chain(flags)
            .chain(environment)
            .filter(|(name, value)| suggests_secret(name) && value.len() >= MIN_SECRET_LENGTH)
            .map(|(_, value)| value);
        let engine_keys = templates()
            .filter_map(|template| template.engine_key.as_ref())
            .map(|key| key.expose().to_owned());
        Self {
            secrets: named_secrets.chain(engine_keys).collect(),
        }
    }

    /// Tells whether a text contains one of the known secrets.
    pub fn holds_secret(&self, text: &str) -> bool {
        self.secrets.iter().any(|secret| text.contains(secret))
    }

    /// Returns the text as one short line, with known secrets and launch tokens masked.
    pub fn line(&self, text: &str) -> String {
        excerpt(&self.mask(text), MAX_LINE_CHARS)
    }

    /// Returns the last lines of a program's output that are not blank, after any earlier ones that
    /// state an error, with secrets masked. Each line is searched alone, so a secret that spans
    /// lines, such as a PEM key, is not found.
    pub fn last_lines(&self, output: &str) -> String {
        let lines: Vec<_> = output
            .split(['\n', '\r'])
            .filter(|line| !line.trim().is_empty())
            .collect();
        let (earlier, last) = lines.split_at(lines.len().saturating_sub(MAX_LINES));
        let mut shown: Vec<_> = earlier_errors(earlier, last)
            .into_iter()
            .map(|line| excerpt(&self.mask(line), MAX_ERROR_LINE_CHARS))
            .collect();
        if !shown.is_empty() {
            shown.push(GAP.into());
        }
        shown.extend(last.iter().map(|line| self.line(line)));
        shown.join("\n")
    }

    fn mask(&self, text: &str) -> String {
        mask_launch_tokens(&mask_secrets(text.to_owned(), &self.secrets))
    }
}

/// Lists a command's flags with their values, whether written as `--a=b` or as `--a b`.
fn flags_of(command: &[String]) -> impl Iterator<Item = (String, String)> {
    let joined = command.iter().filter_map(|word| word.split_once('='));
    let separate = command
        .array_windows()
        .map(|[flag, value]| (flag.as_str(), value.as_str()));
    joined
        .chain(separate)
        .filter(|(flag, _)| flag.starts_with('-'))
        .map(|(flag, value)| (flag.to_owned(), value.to_owned()))
}

fn suggests_secret(name: &str) -> bool {
    name.split(['-', '_']).any(|word| {
        SECRET_WORDS
            .iter()
            .any(|secret| word.eq_ignore_ascii_case(secret))
    })
}

/// Hides launch tokens, the join tokens of launched workers. They are found by their prefix, since
/// the gateway keeps only their digests.
fn mask_launch_tokens(text: &str) -> String {
    let is_token_char = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    let mut parts = text.split(LAUNCH_TOKEN_PREFIX);
    let mut masked = parts.next().unwrap_or_default().to_owned();
    for after_prefix in parts {
        masked += MASK;
        masked += after_prefix.trim_start_matches(is_token_char);
    }
    masked
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::ProviderConfig;

    #[test]
    fn secrets_are_hidden_and_the_rest_is_kept() {
        let mut group = Group::new("g".into(), ProviderConfig::Process, 1);
        let command = "vllm --api-key hunter1 --hf-token=hunter2 --tokenizer llama-3";
        group.template.command = command.split(' ').map(String::from).collect();
        group.template.env = [("HF_TOKEN", "hunter3"), ("HF_HOME", "/models")]
            .map(|(name, value)| (name.into(), value.into()))
            .into();
        let environment = [("CLOUD_SECRET".into(), "hunter4".into())];
        let redactor = OutputRedactor::new(&[group], environment.into_iter());

        let output =
            "hunter1 hunter2 llama-3\r\n\nhunter3 /models hunter4 'usher-launch-a_B-9'\x1b";
        assert_eq!(
            redactor.last_lines(output),
            "[secret] [secret] llama-3\n[secret] /models [secret] '[secret]' "
        );
    }

    #[test]
    fn the_root_cause_of_a_real_vllm_failure_is_shown_once_with_its_fix() {
        let log = include_str!("../../../tests/captures/vllm/failed-start.log");
        let shown = OutputRedactor::new(&[], std::iter::empty()).last_lines(log);
        let lines: Vec<_> = shown.lines().collect();
        assert!(
            lines[0].contains("ValueError: To serve at least one request"),
            "{shown}"
        );
        assert!(lines[0].contains("Decreasing `max_model_len`"), "{shown}");
        assert_eq!((lines[1], lines.len()), (GAP, 2 + MAX_LINES));
    }

    #[test]
    fn a_secret_in_an_earlier_error_is_hidden() {
        let environment = [("HF_TOKEN".into(), "hunter1".into())];
        let redactor = OutputRedactor::new(&[], environment.into_iter());
        let log = format!("OSError: bad token hunter1\n{}", "trace\n".repeat(100));
        assert!(
            redactor
                .last_lines(&log)
                .starts_with("OSError: bad token [secret]\n")
        );
    }
}
