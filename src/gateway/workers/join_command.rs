//! The shell command with which a new worker downloads the gateway's executable, checks it and joins.

use std::net::{Ipv4Addr, SocketAddr};

use nix::{ifaddrs::getifaddrs, net::if_::InterfaceFlags};

use crate::{
    config::Config,
    protocol::{base_url::BaseUrl, control::BINARY_PATH},
    provider::OwnExecutable,
};

/// Writes the join commands of one gateway.
pub struct JoinCommands {
    /// The best guess at this gateway's URL, for a config that gives none.
    guessed_url: BaseUrl,
}

impl JoinCommands {
    /// Makes the writer for a gateway that listens at `address`.
    pub fn new(address: SocketAddr, has_tls: bool) -> Self {
        let guessed_url = BaseUrl::from(outward_address(address)).with_tls_if(has_tls);
        Self { guessed_url }
    }

    /// Returns the command that joins `endpoint`, or `None` until the executable has been hashed.
    pub fn for_endpoint(&self, config: &Config, endpoint: &str) -> Option<String> {
        let configured = config.public_url.as_ref().or(config.advertise.as_ref());
        let gateway = configured.unwrap_or(&self.guessed_url);
        join_command(gateway, endpoint, &OwnExecutable::if_known()?.sha256)
    }
}

/// Replaces "every address" by the machine's first IPv4 address that others may reach.
fn outward_address(listen: SocketAddr) -> SocketAddr {
    if !listen.ip().is_unspecified() {
        return listen;
    }
    let interfaces = getifaddrs().into_iter().flatten();
    let outward = interfaces
        .filter(|interface| interface.flags.contains(InterfaceFlags::IFF_RUNNING))
        .filter_map(|interface| Some(interface.address?.as_sockaddr_in()?.ip()))
        .find(|ip| !ip.is_loopback());
    (outward.unwrap_or(Ipv4Addr::LOCALHOST), listen.port()).into()
}

/// Writes the command. The token reaches curl on standard input and the sidecar in a variable, since
/// other users can read a command line. `rm` comes first because a running file cannot be rewritten.
fn join_command(gateway: &BaseUrl, endpoint: &str, sha256: &str) -> Option<String> {
    let file = format!("usher-{sha256:.8}");
    let download_url = gateway.join(BINARY_PATH);
    let download_url = shlex::try_quote(&download_url).ok()?;
    let gateway = shlex::try_quote(gateway.as_str()).ok()?;
    let endpoint = shlex::try_quote(endpoint).ok()?;
    let steps = [
        "export USHER_JOIN_TOKEN='<token>'".into(),
        format!("rm -f {file}"),
        format!(
            "printf 'Authorization: Bearer %s' \"$USHER_JOIN_TOKEN\" | \
             curl -fsS -H @- -o {file} {download_url}"
        ),
        format!("echo '{sha256}  {file}' | sha256sum -c"),
        format!("chmod +x {file}"),
        format!(
            "./{file} worker --tunnel --gateway {gateway} --endpoint {endpoint} \
             --engine http://127.0.0.1:8000"
        ),
    ];
    Some(steps.join(" && "))
}
