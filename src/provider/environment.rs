//! The environment of the programs that usher starts.
//!
//! They inherit usher's own, without the variables that hold its secrets: those named `USHER_*`, and
//! those from which the config took one. Like the environment itself, that list belongs to the whole
//! process. It only grows, since a variable stays set after a reload has removed it from the config.

use std::{
    collections::BTreeSet,
    ffi::{OsStr, OsString},
};

use parking_lot::Mutex;
use tokio::process::Command;

/// A value this long does not turn up inside another text by chance.
const MIN_EMBEDDED_VALUE_BYTES: usize = 8;

static SECRET_VARIABLES: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Keeps these variables from every program that is started from now on.
pub fn withhold_variables(names: &BTreeSet<String>) {
    SECRET_VARIABLES.lock().extend(names.iter().cloned());
}

/// Returns a command that inherits none of the variables that hold usher's own secrets.
pub fn command_without_usher_env(program: impl AsRef<OsStr>) -> Command {
    command_with_named_variables(program, &[])
}

/// Returns a command that inherits, of the config's secret variables, only those that one of
/// `settings` names. Those are the user's texts for this program, such as its arguments.
pub(super) fn command_with_named_variables(
    program: impl AsRef<OsStr>,
    settings: &[&str],
) -> Command {
    let mut command = Command::new(program);
    for name in withheld_variables(settings) {
        command.env_remove(name);
    }
    command
}

/// Returns the variables that a program with these `settings` must not inherit.
pub(super) fn withheld_variables(settings: &[&str]) -> Vec<OsString> {
    let secret_variables = SECRET_VARIABLES.lock();
    let is_withheld = |name: &str, value: &str| {
        name.starts_with("USHER_")
            || name == "NOTIFY_SOCKET"
            || (secret_variables.contains(name)
                && !settings
                    .iter()
                    .any(|text| names_variable(text, name, value)))
    };
    std::env::vars_os()
        .filter(|(name, value)| is_withheld(&name.to_string_lossy(), &value.to_string_lossy()))
        .map(|(name, _)| name)
        .collect()
}

/// Tells whether a text has a variable's name as a word, as a shell script would, or has its value,
/// which is what `${NAME}` in the config has become.
fn names_variable(text: &str, name: &str, value: &str) -> bool {
    let mut words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.any(|word| word == name)
        || text == value
        || (value.len() >= MIN_EMBEDDED_VALUE_BYTES && text.contains(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_is_named_by_a_whole_word_or_by_its_value() {
        for text in ["serve --key $KEY", "${KEY}", "--key=long-secret"] {
            assert!(names_variable(text, "KEY", "long-secret"), "{text}");
        }
        for text in ["$APP_KEY", "$KEYS", "--key", "long"] {
            assert!(!names_variable(text, "KEY", "long-secret"), "{text}");
        }
        assert!(names_variable("k", "KEY", "k"));
        assert!(!names_variable("--key", "KEY", "k"));
    }
}
