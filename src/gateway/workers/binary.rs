//! The gateway's own executable, which a new worker downloads, and the command with which it does.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    net::{Ipv4Addr, SocketAddr},
};

use nix::{ifaddrs::getifaddrs, net::if_::InterfaceFlags};
use sha2::{Digest as _, Sha256};
use tokio::{sync::OnceCell, task::spawn_blocking};

use crate::{
    config::Config,
    protocol::{base_url::BaseUrl, control::BINARY_PATH, secret::Digest},
};

/// The file that this process runs, even after an upgrade has put another at its path.
const OWN_EXECUTABLE: &str = "/proc/self/exe";

/// This process's executable.
pub struct OwnBinary {
    sha256: OnceCell<String>,
    /// The best guess at this gateway's URL, for a config that gives none.
    guessed_url: BaseUrl,
}

impl OwnBinary {
    /// Describes the executable of a gateway that listens at `address`.
    pub fn new(address: SocketAddr, has_tls: bool) -> Self {
        Self {
            sha256: OnceCell::new(),
            guessed_url: BaseUrl::from(outward_address(address)).with_tls_if(has_tls),
        }
    }

    pub async fn open(&self) -> io::Result<tokio::fs::File> {
        tokio::fs::File::open(OWN_EXECUTABLE).await
    }

    /// Returns the executable's SHA-256 in hex, which the first call computes.
    pub async fn sha256(&self) -> io::Result<&str> {
        let compute = async || spawn_blocking(hash_own_executable).await?;
        Ok(self.sha256.get_or_try_init(compute).await?)
    }

    /// Returns the shell command that joins `endpoint`, once [`Self::sha256`] has succeeded.
    pub fn join_command(&self, config: &Config, endpoint: &str) -> Option<String> {
        let configured = config.public_url.as_ref().or(config.advertise.as_ref());
        let gateway = configured.unwrap_or(&self.guessed_url);
        join_command(gateway, endpoint, self.sha256.get()?)
    }
}

fn hash_own_executable() -> io::Result<String> {
    let mut file = BufReader::new(File::open(OWN_EXECUTABLE)?);
    let mut hasher = Sha256::new();
    loop {
        let bytes = file.fill_buf()?;
        let length = bytes.len();
        if length == 0 {
            return Ok(Digest::from(hasher).hex());
        }
        hasher.update(bytes);
        file.consume(length);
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
            "printf 'header=\"Authorization: Bearer %s\"' \"$USHER_JOIN_TOKEN\" | \
             curl -fsS -K - -o {file} {download_url}"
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
