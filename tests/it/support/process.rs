//! Runs the binary.

use std::{
    fs::File,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU16, Ordering},
};

use nix::{sys::signal::Signal, unistd::Pid};
use tempfile::TempDir;

use super::eventually;

/// A loopback address that nothing else uses, so that a server can start late, or stop and come back, at a known place.
pub fn own_address() -> SocketAddr {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let (process, number) = (std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
    let ip = Ipv4Addr::new(
        127,
        1 + (process % 250) as u8,
        (process / 250 + u32::from(number / 250)) as u8,
        1 + (number % 250) as u8,
    );
    // Only Linux routes all of 127.0.0.0/8.
    TcpListener::bind((ip, 0))
        .or_else(|_| TcpListener::bind("127.0.0.1:0"))
        .unwrap()
        .local_addr()
        .unwrap()
}

/// Runs in a folder of its own. It is killed when dropped, and its output is shown if the test has failed.
pub struct Process {
    child: Child,
    arguments: Vec<String>,
    pub folder: TempDir,
}

impl Process {
    /// Words are split at spaces.
    pub fn start(arguments: &str) -> Self {
        Self::start_with(arguments.split_whitespace(), &[])
    }

    pub fn start_with<'a>(
        arguments: impl IntoIterator<Item = &'a str>,
        files: &[(&str, &str)],
    ) -> Self {
        let (folder, arguments) = (
            tempfile::tempdir().unwrap(),
            arguments.into_iter().map(String::from).collect::<Vec<_>>(),
        );
        files
            .iter()
            .for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
        Self {
            child: spawn(&arguments, &folder),
            arguments,
            folder,
        }
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn restart(&mut self) {
        self.kill();
        self.child = spawn(&self.arguments, &self.folder);
    }

    pub fn signal(&self, signal: Signal) {
        nix::sys::signal::kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.folder.path().join(name)).unwrap_or_default()
    }

    /// Standard output and error together, since the last start.
    pub fn output(&self) -> String {
        self.read("output")
    }

    pub async fn says(&self, words: &str) {
        eventually(
            &format!("`usher {}` says {words:?}", self.arguments[0]),
            async || self.output().contains(words),
        )
        .await;
    }

    pub async fn exit_code(&mut self) -> Option<i32> {
        eventually("the process exits", async || {
            self.child.try_wait().unwrap().is_some()
        })
        .await;
        self.child.wait().unwrap().code()
    }

    /// Checks that it fails, and that its last line holds `words`.
    pub async fn fails_with(&mut self, words: &str) {
        assert_eq!(self.exit_code().await, Some(1));
        let output = self.output();
        let last = output.lines().last().unwrap();
        assert!(
            last.starts_with("error: ") && last.contains(words),
            "{output}"
        );
    }
}

fn spawn(arguments: &[String], folder: &TempDir) -> Child {
    let output = File::create(folder.path().join("output")).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_usher"));
    command
        .args(arguments)
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
        .current_dir(folder);
    // Reading the system's certificates is most of a debug build's start-up, and no test needs them.
    command.env("SSL_CERT_FILE", "/dev/null");
    command
        .stdin(Stdio::null())
        .stdout(output.try_clone().unwrap())
        .stderr(output)
        .spawn()
        .unwrap()
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let output = self.output();
            let tail: Vec<_> = output.lines().rev().take(25).collect();
            eprintln!("--- usher {}", self.arguments.join(" "));
            tail.iter().rev().for_each(|line| eprintln!("{line}"));
        }
    }
}
