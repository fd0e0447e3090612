//! Tests of upgrades with no gap: the handover on SIGUSR2, and the successor of a gateway that has
//! had SIGTERM. This file has the helpers that those tests share.
#![cfg(target_os = "linux")]

mod billing;
mod books;
mod failures;
mod signals;
mod successor;
mod under_load;

use std::{
    ops::Deref,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use reqwest::RequestBuilder;
use tokio::net::UnixDatagram;

use crate::support::*;

const USHER: &str = env!("CARGO_BIN_EXE_usher");

/// A gateway that is run as systemd would run it: from a path whose file can be replaced, and with a
/// socket on which it names its main process. Dropping this kills every process in its folder.
struct Service {
    /// The first process, and the addresses that all later ones keep.
    gateway: Gateway,
    notifications: UnixDatagram,
    main_pid: Pid,
}

impl Service {
    /// Starts a gateway with the config of [`Gateway::start`].
    async fn start(endpoint_toml: &str) -> Self {
        Self::start_with("", endpoint_toml).await
    }

    async fn start_with(top_level_toml: &str, endpoint_toml: &str) -> Self {
        let listen = unique_address();
        let admin = unique_address();
        let config = format!(
            "listen = '{listen}'\nadmin_listen = '{admin}'\n{top_level_toml}\n\
             [[keys]]\nname = 'app'\nsecret = '{API_KEY}'\n\
             [[endpoints]]\nname = 'llm'\njoin_token = '{JOIN_TOKEN}'\n{endpoint_toml}"
        );
        let mut service = Self::start_command("serve --config gateway.toml", &config).await;
        service.gateway.url = format!("http://{listen}");
        service.gateway.admin_url = format!("http://{admin}");
        service
    }

    /// Starts a gateway whose URLs the caller has to fill in.
    async fn start_command(arguments: &str, config: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("gateway.toml"), config).unwrap();
        symlink(USHER, folder.path().join(EXECUTABLE_FILE)).unwrap();
        let notifications = UnixDatagram::bind(folder.path().join(NOTIFY_SOCKET_FILE)).unwrap();
        let process = Process::start_in(folder, arguments.split_whitespace());
        let mut service = Self {
            main_pid: Pid::from_raw(0),
            gateway: Gateway {
                process,
                url: String::new(),
                admin_url: String::new(),
            },
            notifications,
        };
        service.wait_for_new_main_process().await;
        assert_eq!(service.main_pid, service.process.pid());
        service
    }

    fn path_of(&self, name: &str) -> PathBuf {
        self.process.folder.path().join(name)
    }

    fn signal(&self, signal: Signal) {
        kill(self.main_pid, signal).unwrap();
    }

    /// Sends SIGUSR2, waits for the handover, and returns the id of the old process.
    async fn hand_over(&mut self) -> Pid {
        let old = self.main_pid;
        let earlier_handovers = self.process.output().matches("handed over;").count();
        self.signal(Signal::SIGUSR2);
        self.wait_for_new_main_process().await;
        eventually("the old process has handed over", async || {
            self.process.output().matches("handed over;").count() > earlier_handovers
        })
        .await;
        old
    }

    /// Reads the notifications until one names a newer process as ready.
    async fn wait_for_new_main_process(&mut self) {
        let mut message = [0; 256];
        loop {
            let received =
                tokio::time::timeout(TEST_TIMEOUT, self.notifications.recv(&mut message));
            let length = received
                .await
                .expect("no process has become ready")
                .unwrap();
            let text = std::str::from_utf8(&message[..length]).unwrap();
            let pid = text
                .strip_prefix("MAINPID=")
                .and_then(|rest| rest.strip_suffix("\nREADY=1\n"));
            let pid = Pid::from_raw(pid.unwrap().parse().unwrap());
            if pid != self.main_pid {
                self.main_pid = pid;
                return;
            }
        }
    }

    /// Puts a shell script at the gateway's path.
    fn replace_executable(&self, script: &str) {
        // A shell writes the file, because one that any thread here has open for writing while
        // another starts a process could not be run.
        let staged = self.path_of("staged");
        let written = std::process::Command::new("sh")
            .args(["-c", r#"printf '#!/bin/sh\n%s\n' "$1" > "$0""#])
            .args([staged.as_os_str(), script.as_ref()])
            .status();
        assert!(written.unwrap().success());
        std::fs::set_permissions(&staged, PermissionsExt::from_mode(0o755)).unwrap();
        std::fs::rename(staged, self.path_of(EXECUTABLE_FILE)).unwrap();
    }

    fn restore_executable(&self) {
        let _ = std::fs::remove_file(self.path_of(EXECUTABLE_FILE));
        symlink(USHER, self.path_of(EXECUTABLE_FILE)).unwrap();
    }

    /// Starts another gateway by hand, with the same config and state.
    fn start_another(&self) -> Process {
        let folder = self.process.folder.path().display();
        Process::start(&format!(
            "serve --config {folder}/gateway.toml --state {folder}/usher.db"
        ))
    }

    /// Lists the live processes that this gateway has started, at any remove, or that it is itself,
    /// and whose command line has `word` as an argument.
    fn processes_with(&self, word: &str) -> Vec<Pid> {
        let mut pids = processes_in(self.process.folder.path());
        pids.retain(|pid| {
            let arguments = std::fs::read_to_string(format!("/proc/{pid}/cmdline"));
            arguments.is_ok_and(|arguments| arguments.split('\0').any(|one| one == word))
        });
        pids
    }

    async fn wait_for_exit(&self, pid: Pid) {
        eventually("the old process exits", async || {
            !processes_in(self.process.folder.path()).contains(&pid)
        })
        .await;
    }

    /// Waits until the key `app` has been billed for exactly these requests and output tokens.
    async fn wait_for_bill(&self, requests: u64, completion_tokens: u64) {
        eventually(&format!("{requests} requests are billed"), async || {
            self.usage().await[0]["requests"].as_u64() >= Some(requests)
        })
        .await;
        let usage = self.usage().await;
        assert_eq!(usage[0]["requests"], requests, "{usage}");
        assert_eq!(usage[0]["completion_tokens"], completion_tokens, "{usage}");
    }

    /// Builds a proxied, streamed request.
    fn stream_request(&self, tokens: u32) -> RequestBuilder {
        let request = HTTP.post(format!("{}/generate_stream", self.url));
        request.bearer_auth(API_KEY).json(&tgi_body(tokens))
    }
}

impl Deref for Service {
    type Target = Gateway;

    fn deref(&self) -> &Gateway {
        &self.gateway
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        for pid in processes_in(self.process.folder.path()) {
            let _ = kill(pid, Signal::SIGKILL);
        }
    }
}

/// Lists the live processes whose working directory is a test's own folder, in order.
fn processes_in(folder: &Path) -> Vec<Pid> {
    let mut pids = Vec::new();
    for entry in std::fs::read_dir("/proc").unwrap().flatten() {
        if entry
            .path()
            .join("cwd")
            .read_link()
            .is_ok_and(|cwd| cwd == folder)
        {
            pids.extend(
                entry
                    .file_name()
                    .to_str()
                    .unwrap()
                    .parse()
                    .map(Pid::from_raw),
            );
        }
    }
    pids.sort();
    pids
}

fn worker_toml(engine: &Engine) -> String {
    format!("[[endpoints.workers]]\nurl = '{}'\n", engine.url)
}

/// Returns the TOML that keeps one launched worker, whose engine listens on `listen`.
fn group_toml(listen: &str, engine_flags: &str) -> String {
    let flags: String = engine_flags
        .split_whitespace()
        .map(|flag| format!(", '{flag}'"))
        .collect();
    format!(
        "[endpoints.scaling]\nmin_workers = 1\nmax_workers = 1\nbenchmark = false\n\
         [[endpoints.groups]]\nname = 'g'\nprovider = 'process'\n\
         command = ['{USHER}', 'engine', '--listen', '{listen}'{flags}]\n"
    )
}

/// Checks that a TGI stream has ended properly, after exactly `tokens` tokens.
fn assert_whole(stream: &EndedStream, tokens: u32) {
    let last = stream.events.last();
    assert!(stream.ended_cleanly, "{last:?}");
    assert_eq!(
        last.unwrap()["details"]["generated_tokens"],
        tokens,
        "{last:?}"
    );
    assert_eq!(stream.events.len(), tokens as usize);
}
