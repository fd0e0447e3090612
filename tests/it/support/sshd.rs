//! A real OpenSSH server on loopback, with its own keys, config and home folder.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;

use super::unique_address;

/// sshd starts itself again for each connection, so it has to be run by its full path.
const SSHD: &str = "/usr/sbin/sshd";

/// One host for the `ssh` provider. Dropping it ends the server, and not the workers that it started.
pub struct Sshd {
    server: Option<Child>,
    pub address: SocketAddr,
    /// The keys, the configs and the log. It is also `$HOME` for whoever logs in.
    pub folder: TempDir,
}

impl Sshd {
    /// Starts a server. `more_config` continues its `sshd_config`, and in it `{home}` stands for
    /// [`Self::folder`]. Programs in that folder's `bin` come first on a login's `PATH`.
    pub fn start(more_config: &str) -> Self {
        let mut sshd = Self {
            server: None,
            address: unique_address(),
            folder: tempfile::tempdir().unwrap(),
        };
        for key in ["host_key", "user_key"] {
            let mut keygen = Command::new("ssh-keygen");
            keygen.args(["-q", "-t", "ed25519", "-N", "", "-f"]);
            assert!(keygen.arg(sshd.path_of(key)).status().unwrap().success());
        }
        let address = sshd.address;
        let home = sshd.folder.path().display().to_string();
        let config = format!(
            "ListenAddress {address}\nHostKey {home}/host_key\nPidFile none\n\
             AuthorizedKeysFile {home}/user_key.pub\nStrictModes no\nUsePAM no\n\
             PasswordAuthentication no\nKbdInteractiveAuthentication no\nPermitUserRC no\n\
             KexAlgorithms curve25519-sha256\nSetEnv HOME={home} PATH={home}/bin:/usr/bin:/bin\n{}\n",
            more_config.replace("{home}", &home)
        );
        fs::write(sshd.path_of("sshd_config"), config).unwrap();
        let host_key = fs::read_to_string(sshd.path_of("host_key.pub")).unwrap();
        let known = format!("[{}]:{} {host_key}", address.ip(), address.port());
        fs::write(sshd.path_of("known_hosts"), known).unwrap();
        // A server that runs as root needs this folder, which its service would otherwise make.
        let _ = fs::create_dir_all("/run/sshd");
        sshd.listen();
        sshd
    }

    /// Starts the server again after [`Self::stop`], and waits until it takes connections.
    pub fn listen(&mut self) {
        let mut server = Command::new(SSHD)
            .args(["-D", "-f"])
            .arg(self.path_of("sshd_config"))
            .arg("-E")
            .arg(self.path_of("sshd.log"))
            .stdin(Stdio::null())
            .spawn()
            .expect("openssh-server is installed");
        while TcpStream::connect(self.address).is_err() {
            let log = fs::read_to_string(self.path_of("sshd.log"));
            assert!(server.try_wait().unwrap().is_none(), "sshd ended: {log:?}");
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        self.server = Some(server);
    }

    /// Makes the host unreachable. Its workers keep running.
    pub fn stop(&mut self) {
        if let Some(mut server) = self.server.take() {
            let _ = server.kill();
            let _ = server.wait();
        }
    }

    pub fn path_of(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Returns the block of a client's config that logs in to this server under `alias`.
    pub fn client_config(&self, alias: &str) -> String {
        let home = self.folder.path().display();
        format!(
            "Host {alias}\nHostName {}\nPort {}\nIdentityFile {home}/user_key\nIdentitiesOnly yes\n\
             IdentityAgent none\nUserKnownHostsFile {home}/known_hosts\n",
            self.address.ip(),
            self.address.port()
        )
    }

    /// Returns the keys of a group that has this one host, and uses no ssh config.
    pub fn group_keys(&self) -> String {
        let home = self.folder.path().display();
        format!(
            "hosts = ['{}']\nssh_config = 'none'\nssh_options = ['IdentityFile={home}/user_key', \
             'IdentityAgent=none', 'UserKnownHostsFile={home}/known_hosts']",
            self.address
        )
    }
}

impl Drop for Sshd {
    fn drop(&mut self) {
        self.stop();
    }
}
