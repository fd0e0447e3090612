//! The messages between the `ssh` provider and usher's copy on a host: one line of JSON each way.
//!
//! A gateway may talk to the copy of another version, so names must never change, and new fields
//! need defaults.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::protocol::ids::LaunchId;

/// Comes before the reply, since the user's shell may print other text as it starts.
const REPLY_PREFIX: &str = "usher-reply ";

/// What to do on the host. It has no `Debug`, because `env` holds secrets.
#[derive(Serialize, Deserialize)]
#[serde(tag = "call", rename_all = "snake_case")]
pub enum HostCall {
    Start {
        id: LaunchId,
        /// The engine's command, whose program is looked up before anything is started.
        command: Vec<String>,
        /// The arguments of `usher` for the worker's sidecar.
        arguments: Vec<String>,
        env: BTreeMap<String, String>,
    },
    Suspend {
        id: LaunchId,
    },
    Resume {
        id: LaunchId,
    },
    Stop {
        id: LaunchId,
    },
    List,
}

/// What came of a [`HostCall`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HostReply {
    /// The call succeeded. After a stop, the text is the worker's last output.
    Done(String),
    Listed(BTreeMap<LaunchId, HostWorkerState>),
    /// The call failed for this reason, and created nothing.
    Refused(String),
    /// The call failed for this reason, and may have taken effect.
    Failed(String),
}

/// The state of a worker on a host.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HostWorkerState {
    Running,
    Suspended,
    Exited,
}

impl HostReply {
    /// Returns the reply as the host prints it.
    pub fn to_line(&self) -> String {
        format!("\n{REPLY_PREFIX}{}", serde_json::json!(self))
    }

    /// Finds the reply in all that the host has printed.
    pub fn find(output: &[u8]) -> Option<Self> {
        let mut lines = output.rsplit(|&byte| byte == b'\n');
        let json = lines.find_map(|line| line.strip_prefix(REPLY_PREFIX.as_bytes()))?;
        serde_json::from_slice(json).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_is_found_among_a_shells_greetings_and_a_cut_one_is_not() {
        let reply = HostReply::Done("two\nusher-reply lines".into());
        let line = reply.to_line();
        let output = format!("Welcome!\nno line break{line}\nBye\n");
        assert_eq!(HostReply::find(output.as_bytes()), Some(reply));
        assert_eq!(HostReply::find(&line.as_bytes()[..line.len() - 1]), None);
    }

    /// The literals are what the copies on hosts speak. Never update one.
    #[test]
    fn the_messages_keep_their_names() {
        let stop = HostCall::Stop {
            id: "g-1".parse().unwrap(),
        };
        let json = serde_json::to_string(&stop).unwrap();
        assert_eq!(json, r#"{"call":"stop","id":"g-1"}"#);
        let listed = HostReply::find(br#"usher-reply {"listed":{"g-1":"suspended"}}"#);
        let expected = [("g-1".parse().unwrap(), HostWorkerState::Suspended)];
        assert_eq!(listed, Some(HostReply::Listed(expected.into())));
    }
}
