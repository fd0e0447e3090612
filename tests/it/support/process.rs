//! Runs the `usher` binary as a child process, and finds addresses for it to listen on.

use std::{
    fs::File,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU16, Ordering},
};

use nix::{sys::signal::Signal, unistd::Pid};
use tempfile::TempDir;

use super::wait::eventually;

/// The file in a process's folder that gets its standard output and standard error.
const OUTPUT_FILE: &str = "output";

/// If a process's folder has a file of this name, that is run in place of the built binary.
pub const EXECUTABLE_FILE: &str = "usher";

/// If a process's folder has a socket of this name, `NOTIFY_SOCKET` names it, as under systemd.
pub const NOTIFY_SOCKET_FILE: &str = "notify";

/// Lines of each process's output that are shown when a test fails.
const LINES_SHOWN_ON_FAILURE: usize = 25;

/// Returns a free port, on Linux on a loopback IP that nothing else uses. A server can therefore
/// start late, or stop and come back, at a known address without losing the port to another test.
pub fn unique_address() -> SocketAddr {
    /// Values that one octet of the IP cycles through, which leaves out 0 and 255.
    const OCTET_VALUES: u32 = 250;
    static CALLS: AtomicU16 = AtomicU16::new(0);

    // The process id separates concurrent test runs, and the counter separates calls in one run.
    let pid = std::process::id();
    let call = u32::from(CALLS.fetch_add(1, Ordering::Relaxed));
    let ip = Ipv4Addr::new(
        127,
        1 + (pid % OCTET_VALUES) as u8,
        (pid / OCTET_VALUES + call / OCTET_VALUES) as u8,
        1 + (call % OCTET_VALUES) as u8,
    );
    // Only Linux routes all of 127.0.0.0/8, so other systems fall back on 127.0.0.1.
    TcpListener::bind((ip, 0))
        .or_else(|_| TcpListener::bind("127.0.0.1:0"))
        .unwrap()
        .local_addr()
        .unwrap()
}

/// A running `usher` command. Dropping it kills the process, and prints the end of its output if
/// the test has failed.
pub struct Process {
    child: Child,
    arguments: Vec<String>,
    /// The process's working directory, which is kept across restarts.
    pub folder: TempDir,
}

impl Process {
    /// Starts `usher` with these arguments, which are split at whitespace.
    pub fn start(arguments: &str) -> Self {
        Self::start_with_files(arguments.split_whitespace(), &[])
    }

    /// Writes `files`, each a name and its text, to a new folder, and starts `usher` there.
    pub fn start_with_files<'a>(
        arguments: impl IntoIterator<Item = &'a str>,
        files: &[(&str, &str)],
    ) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        Self::start_in(folder, arguments)
    }

    pub fn start_in<'a>(folder: TempDir, arguments: impl IntoIterator<Item = &'a str>) -> Self {
        let arguments: Vec<_> = arguments.into_iter().map(String::from).collect();
        Self {
            child: spawn(&arguments, &folder),
            arguments,
            folder,
        }
    }

    /// Sends SIGKILL and waits for the process to end. It may have ended already.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Kills the process and starts it again with the same arguments, in the same folder.
    pub fn restart(&mut self) {
        self.kill();
        self.child = spawn(&self.arguments, &self.folder);
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn signal(&self, signal: Signal) {
        nix::sys::signal::kill(self.pid(), signal).unwrap();
    }

    /// Returns the text of a file in the process's folder, or an empty string if there is none.
    pub fn read_file(&self, name: &str) -> String {
        std::fs::read_to_string(self.folder.path().join(name)).unwrap_or_default()
    }

    /// Returns standard output and standard error together, since the last start.
    pub fn output(&self) -> String {
        self.read_file(OUTPUT_FILE)
    }

    /// Waits until the output contains `text`.
    pub async fn wait_for_output(&self, text: &str) {
        let description = format!("`usher {}` prints {text:?}", self.arguments[0]);
        eventually(&description, async || self.output().contains(text)).await;
    }

    /// Waits for the process to end. Returns its exit code, or `None` if a signal ended it.
    pub async fn exit_code(&mut self) -> Option<i32> {
        eventually("the process exits", async || {
            self.child.try_wait().unwrap().is_some()
        })
        .await;
        self.child.wait().unwrap().code()
    }

    /// Checks that the process exits with code 1, and that its last line is an error that contains
    /// `message`.
    pub async fn assert_fails_with(&mut self, message: &str) {
        assert_eq!(self.exit_code().await, Some(1));
        let output = self.output();
        let last = output.lines().last().unwrap();
        assert!(
            last.starts_with("error: ") && last.contains(message),
            "{output}"
        );
    }
}

/// Starts the binary with only `PATH` from the test's environment, so that no proxy or usher
/// variable can affect it.
fn spawn(arguments: &[String], folder: &TempDir) -> Child {
    let output = File::create(folder.path().join(OUTPUT_FILE)).unwrap();
    let existing = |name| Some(folder.path().join(name)).filter(|path| path.exists());
    let executable = existing(EXECUTABLE_FILE).unwrap_or(env!("CARGO_BIN_EXE_usher").into());
    let mut command = Command::new(executable);
    command.args(arguments).current_dir(folder).env_clear();
    if let Some(socket) = existing(NOTIFY_SOCKET_FILE) {
        command.env("NOTIFY_SOCKET", socket);
    }
    if let Some(path) = std::env::var_os("PATH") {
        command.env("PATH", path);
    }
    // Reading the system's certificates is most of a debug build's start-up, and no test needs
    // them.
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
            let lines: Vec<_> = output.lines().collect();
            let first_shown = lines.len().saturating_sub(LINES_SHOWN_ON_FAILURE);
            eprintln!("--- usher {}", self.arguments.join(" "));
            for line in &lines[first_shown..] {
                eprintln!("{line}");
            }
        }
    }
}
