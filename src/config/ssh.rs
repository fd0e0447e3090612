//! The settings of the `ssh` provider, which starts workers on the user's own machines (*hosts*).

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr},
    str::FromStr,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

const DEFAULT_PORT: u16 = 22;
/// The longest name that DNS allows.
const MAX_NAME_BYTES: usize = 253;
const HOST_FORMS: &str = "write a host as NAME, USER@NAME or USER@NAME:PORT, with an IPv6 address \
                          in brackets";

/// The hosts of a group, and how to reach them. A launch's record has only the host that runs it.
///
/// This is stored as JSON, so the names of the fields must never change.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SshTarget {
    pub hosts: Vec<SshHost>,
    /// Settings like `IdentityFile=/etc/usher/key`, each of which `ssh` gets after `-o`.
    pub options: Vec<String>,
    /// The file that `ssh` reads in place of the user's and the system's config.
    pub config_file: Option<String>,
}

/// One entry of `hosts`. Whatever it leaves out comes from the user's ssh config.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SshHost {
    pub user: Option<String>,
    /// A host name, an IP address, or an alias from the ssh config.
    pub name: String,
    pub port: Option<u16>,
}

impl SshHost {
    /// Returns the name under which the host's GPUs are handed out. It has no user, since all users
    /// share the GPUs. It has the port, since one address may forward to several machines.
    pub fn machine(&self) -> Arc<str> {
        let machine = Self {
            user: None,
            name: self.name.to_ascii_lowercase(),
            port: self.port.filter(|port| *port != DEFAULT_PORT),
        };
        machine.to_string().into()
    }

    /// Tells whether the name alone shows that this is the gateway's own machine.
    pub fn is_loopback(&self) -> bool {
        self.name == "localhost" || self.name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }
}

impl FromStr for SshHost {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (user, address) = match text.rsplit_once('@') {
            Some((user, address)) => (Some(user), address),
            None => (None, text),
        };
        let (name, port) = match address.rsplit_once(':') {
            Some((name, port)) if !address.ends_with(']') => (name, Some(port)),
            _ => (address, None),
        };
        if name.starts_with('-') || user.is_some_and(|user| user.starts_with('-')) {
            return Err("a host or user cannot start with `-`; put options in `ssh_options`");
        }
        let ipv6 = name
            .strip_prefix('[')
            .and_then(|name| name.strip_suffix(']'))
            .filter(|ip| ip.parse::<Ipv6Addr>().is_ok());
        // ssh may put both names into a shell command, as it does for a ProxyCommand.
        let has_plain_user = user.is_none_or(|user| is_plain(user, b"-_.@"));
        if !has_plain_user || (ipv6.is_none() && !is_plain(name, b"-_.")) {
            return Err(HOST_FORMS);
        }
        let parse_port = |port: &str| port.parse().ok().filter(|port| *port > 0).ok_or(HOST_FORMS);
        Ok(Self {
            user: user.map(String::from),
            name: ipv6.unwrap_or(name).into(),
            port: port.map(parse_port).transpose()?,
        })
    }
}

fn is_plain(name: &str, punctuation: &[u8]) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || punctuation.contains(&byte);
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_allowed)
}

impl fmt::Display for SshHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(user) = &self.user {
            write!(f, "{user}@")?;
        }
        if self.name.contains(':') {
            write!(f, "[{}]", self.name)?;
        } else {
            f.write_str(&self.name)?;
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl TryFrom<String> for SshHost {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<SshHost> for String {
    fn from(host: SshHost) -> Self {
        host.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_stored_as_it_is_written_and_its_gpus_belong_to_no_user() {
        for (text, name, machine) in [
            ("box", "box", "box"),
            ("me@Box.lan:22", "Box.lan", "box.lan"),
            ("me@corp.com@10.0.0.1:2222", "10.0.0.1", "10.0.0.1:2222"),
            ("[::1]", "::1", "[::1]"),
            ("me@[fd00::1]:23", "fd00::1", "[fd00::1]:23"),
        ] {
            let host: SshHost = text.parse().unwrap();
            assert_eq!(host.to_string(), text);
            assert_eq!((&*host.name, &*host.machine()), (name, machine));
        }
    }

    #[test]
    fn a_host_that_ssh_or_a_shell_could_misread_is_refused() {
        for text in [
            "",
            "-oProxyCommand=x",
            "me@-box",
            "-l@box",
            "@box",
            "box:",
            "box:0",
            "box:65536",
            "a b",
            "$(id)",
            "a;b@box",
            "::1",
            "[box]",
            "ssh://box",
        ] {
            assert!(text.parse::<SshHost>().is_err(), "{text}");
        }
    }
}
