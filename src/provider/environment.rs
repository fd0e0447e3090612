//! The environment of the programs that usher starts.

use std::ffi::OsStr;

use tokio::process::Command;

/// Returns a command that inherits none of the `USHER_*` environment variables. They hold usher's
/// own secrets, which are not for the programs that it starts.
pub fn command_without_usher_env(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"USHER_") || name == "NOTIFY_SOCKET" {
            command.env_remove(name);
        }
    }
    command
}
