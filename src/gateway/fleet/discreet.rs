//! What engines and hooks print goes into the status and the log, and they print their own settings.

use crate::{config::Group, text::excerpt};

/// A launch's join token is kept only as a digest, so it is recognised by its start.
pub const CREDENTIAL_PREFIX: &str = "usher-launch-";
const MASK: &str = "[secret]";
const LINES: usize = 12;

pub struct Discreet(Vec<String>);

impl Discreet {
    /// Hides engine keys, and the values of the variables and flags whose names suggest a secret.
    pub fn about(groups: &[Group], environment: impl Iterator<Item = (String, String)>) -> Self {
        let recipes = || groups.iter().map(|group| &group.recipe);
        let flags = recipes().flat_map(|recipe| {
            let joined = recipe
                .command
                .iter()
                .filter_map(|word| word.split_once('='));
            let apart = recipe
                .command
                .array_windows()
                .map(|[flag, value]| (&**flag, &**value));
            joined
                .chain(apart)
                .filter(|(flag, _)| flag.starts_with('-'))
                .map(|(flag, value)| (flag.into(), value.into()))
        });
        let named = recipes()
            .flat_map(|recipe| recipe.env.clone())
            .chain(flags)
            .chain(environment);
        let is_secret = |name: &str| {
            let mut words = name.split(['-', '_']);
            words.any(|word| {
                ["key", "token", "secret", "password"]
                    .iter()
                    .any(|it| word.eq_ignore_ascii_case(it))
            })
        };
        let keys = recipes().filter_map(|recipe| Some(recipe.engine_key.as_ref()?.expose().into()));
        // Hiding `1` or `true` would garble every line.
        Self(
            named
                .filter(|(name, value)| is_secret(name) && value.len() >= 6)
                .map(|(_, value)| value)
                .chain(keys)
                .collect(),
        )
    }

    pub fn line(&self, text: &str) -> String {
        let text = self
            .0
            .iter()
            .fold(text.to_owned(), |text, secret| text.replace(secret, MASK));
        let mut parts = text.split(CREDENTIAL_PREFIX);
        let start = parts.next().unwrap_or_default().to_owned();
        let is_token = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        excerpt(
            &parts.fold(start, |text, part| {
                text + MASK + part.trim_start_matches(is_token)
            }),
            400,
        )
    }

    pub fn last_lines(&self, output: &str) -> String {
        let lines: Vec<_> = output
            .split(['\n', '\r'])
            .filter(|line| !line.trim().is_empty())
            .collect();
        lines[lines.len().saturating_sub(LINES)..]
            .iter()
            .map(|line| self.line(line))
            .collect::<Vec<_>>()
            .join("\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::ProviderConfig;

    #[test]
    fn secrets_are_hidden_and_the_rest_is_kept() {
        let mut group = Group::new("g".into(), ProviderConfig::Process, 1);
        group.recipe.command = [
            "vllm",
            "--api-key",
            "hunter1",
            "--hf-token=hunter2",
            "--tokenizer",
            "llama-3",
        ]
        .map(String::from)
        .into();
        group.recipe.env = [("HF_TOKEN", "hunter3"), ("HF_HOME", "/models")]
            .map(|(k, v)| (k.into(), v.into()))
            .into();
        let discreet = Discreet::about(
            &[group],
            [("CLOUD_SECRET".into(), "hunter4".into())].into_iter(),
        );
        let output =
            "hunter1 hunter2 llama-3\r\n\nhunter3 /models hunter4 'usher-launch-a_B-9'\x1b";
        assert_eq!(
            discreet.last_lines(output),
            "[secret] [secret] llama-3\n[secret] /models [secret] '[secret]' "
        );
    }
}
