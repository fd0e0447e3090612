//! The command line: a file for each subcommand.

/// `println!` without the panic when the reader has gone, as in `usher status | head -1`.
macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write as _;
        let _ = writeln!(std::io::stdout(), $($text)*);
    }};
}

mod admin;
mod benchmark;
mod check;
mod demo;
mod drain;
mod engine;
mod keys;
mod load;
mod parsers;
mod plan;
mod serve;
mod signals;
mod state;
mod status;
mod tls;
mod worker;

use std::{ffi::OsString, io::Write, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::runtime::Builder;
use tracing::level_filters::LevelFilter;

use crate::{
    http::{client::trust_everywhere, tls::read_pem},
    telemetry::logs,
};

/// The front door of a pool of GPU inference workers. New here? Try `usher demo`.
#[derive(Parser)]
#[command(name = "usher", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Trust the certificate authorities in this PEM file, besides the system's
    #[arg(
        long,
        global = true,
        env = "USHER_CA_CERT",
        value_name = "FILE",
        help_heading = "TLS"
    )]
    ca_cert: Option<PathBuf>,
    /// off, error, warn, info or debug [default: info for servers, else warn]
    #[arg(
        long,
        global = true,
        env = "USHER_LOG",
        value_name = "LEVEL",
        help_heading = "Logs"
    )]
    log: Option<LevelFilter>,
    /// How log lines are written, on standard error
    #[arg(
        long,
        global = true,
        env = "USHER_LOG_FORMAT",
        default_value = "text",
        ignore_case = true,
        help_heading = "Logs"
    )]
    log_format: logs::Format,
}

#[derive(Subcommand)]
enum Command {
    /// Run a gateway, a simulated pool that grows and shrinks, and a load test, with nothing to download
    Demo(demo::Args),
    /// Run the gateway
    Serve(Box<serve::Args>),
    /// Run a sidecar in front of an engine
    Worker(Box<worker::Args>),
    /// Benchmark a pool through signed tickets, or an engine directly
    Load(Box<load::Args>),
    /// Replay traffic against a config in virtual time, to see what it would cost
    Plan(Box<plan::Args>),
    /// Run a simulated batching engine
    Engine(engine::Args),
    /// Show a gateway's workers, or why a request went where it did
    Status(status::Args),
    /// Take a worker out gently: it finishes its requests and gets no more
    Drain(drain::Args),
    /// Create, change and revoke API keys, and export their usage
    Keys(Box<keys::Args>),
    /// Back up a state, or move it to PostgreSQL
    #[command(subcommand)]
    State(state::Command),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Check a config file
    Check(check::Args),
    #[command(name = crate::sidecar::TETHER, hide = true)]
    Tether {
        sidecar: Option<i32>,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
}

/// Runs the `usher` command. The first argument is the program's name, as in [`std::env::args_os`].
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let cli = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return ExitCode::from(usage.exit_code() as u8);
        }
    };
    cli.execute().unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "error: {error:#}");
        ExitCode::FAILURE
    })
}

impl Cli {
    fn execute(self) -> anyhow::Result<ExitCode> {
        let is_server = matches!(
            self.command,
            Command::Serve(_) | Command::Worker(_) | Command::Engine(_)
        );
        let level = self.log.unwrap_or(if is_server {
            LevelFilter::INFO
        } else {
            LevelFilter::WARN
        });
        let _flush_on_return =
            logs::init(level, self.log_format).context("cannot start a thread")?;
        if let Some(path) = &self.ca_cert {
            trust_everywhere(&read_pem(path)?)
                .with_context(|| format!("cannot use {} as --ca-cert", path.display()))?;
        }
        // The database and Kubernetes clients take the process's provider. A program that embeds usher may have set one.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        // Each stream is a socket or two, and the usual soft limit is 1,024.
        if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
        }
        let threads = self
            .command
            .threads(std::thread::available_parallelism().map_or(1, usize::from));
        let runtime = match (&self.command, threads) {
            // It has no other thread to wake or to steal from, which saves a tenth.
            (Command::Serve(_) | Command::Worker(_), 1) => {
                Builder::new_current_thread().enable_all().build()
            }
            _ => Builder::new_multi_thread()
                .worker_threads(threads)
                .enable_all()
                .build(),
        }?;
        let result = runtime.block_on(self.command.execute());
        // Not waiting for a name lookup that hangs.
        runtime.shutdown_timeout(Duration::from_secs(1));
        result
    }
}

impl Command {
    /// Threads with little to do spend more on waking each other than on the work, so none has more than it needs.
    fn threads(&self, cores: usize) -> usize {
        match self {
            // Half of a proxy's work is the kernel's, and network cards and log readers want cores too.
            Self::Serve(args) => args.threads.map_or(cores.div_ceil(2), usize::from),
            Self::Worker(args) => args.threads.into(),
            Self::Load(args) => args.threads(cores),
            Self::Tether { .. } => 1,
            _ => cores,
        }
    }

    async fn execute(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Demo(args) => signals::until_stopped(|stop| demo::run(args, stop)).await,
            Self::Serve(args) => signals::until_stopped(|stop| serve::run(*args, stop)).await,
            Self::Worker(args) => signals::until_stopped(|stop| worker::run(*args, stop)).await,
            Self::Load(args) => load::run(*args).await,
            Self::Engine(args) => signals::until_stopped(|stop| engine::run(args, stop)).await,
            Self::Status(args) => status::run(args).await,
            Self::Drain(args) => drain::run(args).await,
            Self::Keys(args) => keys::run(*args).await,
            Self::State(command) => state::run(command).await,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "usher", &mut script);
                say!("{}", String::from_utf8_lossy(&script));
                Ok(ExitCode::SUCCESS)
            }
            Self::Plan(args) => plan::run(&args),
            Self::Check(args) => check::run(&args),
            Self::Tether { sidecar, command } => crate::sidecar::tether(sidecar, &command).await,
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_flags_are_consistent() {
        <super::Cli as clap::CommandFactory>::command().debug_assert();
    }
}
