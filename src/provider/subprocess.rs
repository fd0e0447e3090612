//! Runs another program, such as a hook or `ssh`, to its end. Its output is bounded, and it is killed
//! with its children if the caller gives up.

use std::{
    fs::File,
    io,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
    time::timeout,
};

use super::MAX_OUTPUT_BYTES;

/// How much of the standard output is sure to be kept. A list may cover a whole cloud account.
const MAX_REPLY_BYTES: usize = 8 << 20;
/// How long output is still read after the program has exited. Something that it started in the
/// background may keep the pipes open for ever, so it is the exit that ends a call.
const READ_AFTER_EXIT: Duration = Duration::from_millis(200);

/// What a program reads on its standard input.
pub(super) enum ProgramInput {
    /// A line of text, without its line break.
    Line(String),
    File(File),
}

/// A program that has been started. Dropping it before its end kills it and its children.
pub(super) struct Subprocess {
    child: Child,
    /// What has yet to be written to the program's standard input.
    input: String,
    /// The program's process group, until the program has ended.
    process_group: Option<Pid>,
}

/// How a program ended, and the end of what it printed.
pub(super) struct ProgramOutput {
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Subprocess {
    pub fn spawn(command: &mut Command, input: ProgramInput) -> io::Result<Self> {
        let (stdin, input) = match input {
            ProgramInput::Line(line) => (Stdio::piped(), line + "\n"),
            ProgramInput::File(file) => (file.into(), String::new()),
        };
        let child = command
            .stdin(stdin)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            // A process group of its own lets the program be killed together with its children.
            .process_group(0)
            .spawn()?;
        Ok(Self {
            process_group: child.id().map(|id| Pid::from_raw(id.cast_signed())),
            child,
            input,
        })
    }

    /// Writes the input and collects the output, until the program exits.
    pub async fn finish(mut self) -> io::Result<ProgramOutput> {
        let mut stdout = Vec::new();
        let mut stderr = Vec::new();
        let status = self.communicate(&mut stdout, &mut stderr).await;
        // Whatever the program has left in the background may run on.
        self.process_group = None;
        Ok(ProgramOutput {
            status: status?,
            stdout,
            stderr: String::from_utf8_lossy(&stderr).into(),
        })
    }

    async fn communicate(
        &mut self,
        stdout: &mut Vec<u8>,
        stderr: &mut Vec<u8>,
    ) -> io::Result<ExitStatus> {
        let Self { child, input, .. } = self;
        let stdin_pipe = child.stdin.take();
        let write_input = async move {
            if let Some(mut pipe) = stdin_pipe {
                // A program need not read its input.
                let _ = pipe.write_all(input.as_bytes()).await;
            }
        };
        let read_stdout = read_tail(child.stdout.take(), stdout, MAX_REPLY_BYTES);
        let read_stderr = read_tail(child.stderr.take(), stderr, MAX_OUTPUT_BYTES);
        let mut pipes =
            std::pin::pin!(async { tokio::join!(write_input, read_stdout, read_stderr) });
        tokio::select! {
            _ = &mut pipes => child.wait().await,
            status = child.wait() => {
                let _ = timeout(READ_AFTER_EXIT, pipes).await;
                status
            }
        }
    }
}

impl Drop for Subprocess {
    fn drop(&mut self) {
        if let Some(group) = self.process_group {
            let _ = killpg(group, Signal::SIGKILL);
        }
    }
}

impl ProgramOutput {
    /// Returns the last line of standard error that is not blank, which usually names a failure.
    pub fn last_error_line(&self) -> &str {
        let mut lines = self.stderr.lines().map(str::trim);
        lines
            .rfind(|line| !line.is_empty())
            .unwrap_or("it gave no reason")
    }
}

/// Reads a pipe to its end, and keeps at least the last `limit` bytes in `tail`.
async fn read_tail(pipe: Option<impl AsyncRead + Unpin>, tail: &mut Vec<u8>, limit: usize) {
    let Some(mut pipe) = pipe else { return };
    while pipe.read_buf(tail).await.is_ok_and(|length| length > 0) {
        // Trimming only at twice the limit avoids moving the buffer after every read.
        if tail.len() > 2 * limit {
            tail.drain(..tail.len() - limit);
        }
    }
}
