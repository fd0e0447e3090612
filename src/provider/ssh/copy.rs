//! Keeps a copy of the gateway's executable on a host, and sends calls to it.
//!
//! The copy is `~/.usher/NODE/bin/usher-VERSION`. `VERSION` is the start of its SHA-256, so each
//! build is uploaded once, when a call finds it missing. `NODE` is the host's own name, since the
//! machines of a cluster often share home folders.

use std::{
    collections::HashMap,
    env::consts::{ARCH, OS},
    sync::{Arc, LazyLock, Weak},
    time::{Duration, Instant},
};

use super::{
    messages::{HostCall, HostReply},
    on_host::HOST_CALL,
    shell::RemoteShell,
};
use crate::{
    config::SshHost,
    provider::{
        executable::OwnExecutable,
        subprocess::{ProgramInput, ProgramOutput},
    },
};

/// The folder of the copies, as a shell expands it.
const FOLDER: &str = "$HOME/.usher/$(uname -n)/bin";
/// The exit status of a script that finds no copy.
const NO_COPY: i32 = 97;
/// How many hex digits of the SHA-256 name a copy.
const VERSION_DIGITS: usize = 16;
/// How long a failed upload is not tried again. A full disk would otherwise cost one at every list.
const UPLOAD_PAUSE: Duration = Duration::from_secs(60);

/// Is held during an upload to one host, and has the time and the reason of the last failed one.
type UploadLock = tokio::sync::Mutex<Option<(Instant, String)>>;

/// All providers of one host share its lock, so that several endpoints do not each upload.
static UPLOAD_LOCKS: LazyLock<parking_lot::Mutex<HashMap<SshHost, Weak<UploadLock>>>> =
    LazyLock::new(Default::default);

/// Why a call got no reply. Each case has a sentence that names the host.
pub enum HostCallError {
    Unreachable(String),
    /// The host answers, but this version of usher cannot be put there or cannot run there.
    CannotRun(String),
}

impl HostCallError {
    pub fn into_sentence(self) -> String {
        match self {
            Self::Unreachable(sentence) | Self::CannotRun(sentence) => sentence,
        }
    }
}

/// The copies of usher on one host.
pub struct RemoteCopy {
    shell: RemoteShell,
    upload_lock: Arc<UploadLock>,
}

impl RemoteCopy {
    pub fn new(shell: RemoteShell) -> Self {
        let mut locks = UPLOAD_LOCKS.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let shared = locks.get(&shell.host).and_then(Weak::upgrade);
        let upload_lock = shared.unwrap_or_default();
        locks.insert(shell.host.clone(), Arc::downgrade(&upload_lock));
        Self { shell, upload_lock }
    }

    pub fn host(&self) -> &SshHost {
        &self.shell.host
    }

    /// Sends a call to the copy of this version, which is first uploaded if it is missing.
    pub async fn call(&self, call: &HostCall) -> Result<HostReply, HostCallError> {
        let executable = OwnExecutable::get()
            .await
            .map_err(|error| self.cannot_copy(&format!("the gateway cannot read it: {error}")))?;
        let path = format!("{FOLDER}/usher-{}", &executable.sha256[..VERSION_DIGITS]);
        // With `exec`, a copy that dies of a signal would make `ssh` fail as if the host were down.
        let run = format!(r#"{{ "$f" {HOST_CALL}; exit $?; }}"#);
        let script =
            format!(r#"f="{path}"; test -s "$f" && {run}; echo; uname -sm; exit {NO_COPY}"#);
        let mut output = self.send(&script, call).await?;
        if lacks_copy(&output) {
            self.check_platform(&output)?;
            self.upload(executable, &path).await?;
            output = self.send(&script, call).await?;
        }
        HostReply::find(&output.stdout).ok_or_else(|| self.explain_missing_reply(&output))
    }

    /// Like [`Self::call`], but falls back on any copy that runs. So workers can still be listed and
    /// stopped after an upgrade to a version that the host cannot take.
    pub async fn call_any_version(&self, call: &HostCall) -> Result<HostReply, HostCallError> {
        let sentence = match self.call(call).await {
            Err(HostCallError::CannotRun(sentence)) => sentence,
            result => return result,
        };
        let runs = r#""$f" --version </dev/null >/dev/null 2>&1"#;
        let script = format!(
            r#"for f in "{FOLDER}"/usher-*; do {runs} && exec "$f" {HOST_CALL}; done; exit {NO_COPY}"#
        );
        let output = self.send(&script, call).await?;
        HostReply::find(&output.stdout).ok_or(HostCallError::CannotRun(sentence))
    }

    async fn send(&self, script: &str, call: &HostCall) -> Result<ProgramOutput, HostCallError> {
        let line = serde_json::json!(call).to_string();
        self.run(script, ProgramInput::Line(line)).await
    }

    async fn run(&self, script: &str, input: ProgramInput) -> Result<ProgramOutput, HostCallError> {
        let output = self.shell.run(script, input).await;
        output.map_err(HostCallError::Unreachable)
    }

    /// Checks what `uname -sm` has printed, so that nothing is uploaded to a host that cannot run it.
    fn check_platform(&self, output: &ProgramOutput) -> Result<(), HostCallError> {
        let stdout = String::from_utf8_lossy(&output.stdout);
        let platform = stdout.lines().last().unwrap_or_default();
        if platform.eq_ignore_ascii_case(&format!("{OS} {ARCH}")) {
            return Ok(());
        }
        Err(HostCallError::CannotRun(format!(
            "usher cannot run on {}: it is {platform}, and the gateway's executable is for {OS} \
             {ARCH}; run `usher worker` there yourself",
            self.host()
        )))
    }

    /// Puts the executable at `path`, unless another call has done so meanwhile.
    async fn upload(&self, executable: &OwnExecutable, path: &str) -> Result<(), HostCallError> {
        let mut last_failure = self.upload_lock.lock().await;
        let script = format!(r#"test -s "{path}" || exit {NO_COPY}"#);
        if !lacks_copy(&self.run(&script, ProgramInput::Line(String::new())).await?) {
            return Ok(());
        }
        if let Some((failed_at, reason)) = &*last_failure
            && failed_at.elapsed() < UPLOAD_PAUSE
        {
            return Err(self.cannot_copy(reason));
        }
        let file = OwnExecutable::open();
        let file = file.map_err(|error| self.cannot_copy(&error.to_string()))?;
        let script = upload_script(path, executable.length, &executable.sha256);
        let output = self.run(&script, ProgramInput::File(file)).await?;
        if output.status.success() {
            return Ok(());
        }
        let reason = output.last_error_line();
        *last_failure = Some((Instant::now(), reason.into()));
        Err(self.cannot_copy(reason))
    }

    fn cannot_copy(&self, reason: &str) -> HostCallError {
        let host = self.host();
        HostCallError::CannotRun(format!("cannot copy usher to ~/.usher on {host}: {reason}"))
    }

    fn explain_missing_reply(&self, output: &ProgramOutput) -> HostCallError {
        // The loader's and the shell's messages begin with the copy's long path.
        let line = output.last_error_line();
        let after_path = line.split_once("/bin/usher-").map(|(_, rest)| rest);
        let cause = after_path.and_then(|rest| rest.split_once(": "));
        let cause = cause.map_or(line, |(_, cause)| cause);
        let fix = if cause.contains("not found") {
            "; run the gateway from a portable build, which needs only an old glibc"
        } else if cause.contains("Permission denied") {
            "; its home folder has to allow executables"
        } else {
            ""
        };
        HostCallError::CannotRun(format!("usher cannot run on {}: {cause}{fix}", self.host()))
    }
}

fn lacks_copy(output: &ProgramOutput) -> bool {
    output.status.code() == Some(NO_COPY)
}

/// Returns a script that saves its standard input at `path`, if that has the given length and
/// digest. A cut connection looks like the end of the input, so the check is needed. `sha256sum` is
/// not part of POSIX, and without it only the length is checked.
fn upload_script(path: &str, length: u64, sha256: &str) -> String {
    [
        "set -e",
        "umask 077",
        &format!(r#"f="{path}""#),
        r#"p="$f.part$$""#,
        r#"mkdir -p "${f%/*}""#,
        r#"discard() { rm -f "$p"; exit 1; }"#,
        r#"damaged() { echo the upload was damaged >&2; discard; }"#,
        r#"cat >"$p" || discard"#,
        &format!(r#"test $(wc -c <"$p") -eq {length} || damaged"#),
        &format!(r#"sum=$(sha256sum <"$p" 2>/dev/null || echo {sha256})"#),
        &format!(r#"test "${{sum%% *}}" = {sha256} || damaged"#),
        r#"chmod 700 "$p""#,
        r#"mv -f "$p" "$f""#,
    ]
    .join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{protocol::secret::Digest, provider::subprocess::Subprocess};

    #[tokio::test]
    async fn an_upload_that_is_cut_short_or_altered_leaves_nothing() {
        let home = tempfile::tempdir().unwrap();
        let script = upload_script("$HOME/a b/usher-1", 6, &Digest::of("whole\n").hex());
        for (line, is_saved) in [("who", false), ("whale", false), ("whole", true)] {
            let mut sh = tokio::process::Command::new("sh");
            sh.args(["-c", &script]).env("HOME", home.path());
            let running = Subprocess::spawn(&mut sh, ProgramInput::Line(line.into())).unwrap();
            assert_eq!(running.finish().await.unwrap().status.success(), is_saved);
            let files = std::fs::read_dir(home.path().join("a b")).unwrap().count();
            assert_eq!(files, usize::from(is_saved), "{line}");
        }
    }
}
