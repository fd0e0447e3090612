//! The command line. This file parses the arguments, sets up the process, and runs a subcommand.
//!
//! Each subcommand but `completions` and the two hidden ones has a module of its name, and the other
//! modules are their helpers. The doc comment of a clap field or variant is its `--help` text, and
//! a bare `long` makes the field's name its flag.

/// Prints a line to standard output. Unlike `println!`, it does not panic when the reader has gone,
/// as in `usher status | head -1`.
macro_rules! print_line {
    ($($text:tt)*) => {{
        use std::io::Write as _;
        let _ = writeln!(std::io::stdout(), $($text)*);
    }};
}

mod admin;
mod benchmark;
mod check;
mod config_file;
mod dataset_file;
mod demo;
mod doctor;
mod drain;
mod engine;
mod examples;
mod keys;
mod load;
mod output_file;
mod plan;
mod pod_address;
mod rollout;
mod secret_parser;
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
use tokio::runtime::{Builder, Runtime};
use tracing::level_filters::LevelFilter;

use self::signals::{
    OnTerminalClosed, ignore_user_signals, run_with_last_grace, run_with_shutdown,
};
use crate::{
    http::{client::trust_extra_authorities, tls::read_pem},
    telemetry::logs,
};

/// How long the process waits for blocking tasks when it exits. Without a limit, a DNS lookup that
/// hangs would keep it alive.
const RUNTIME_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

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
    /// The log level: off, error, warn, info or debug [default: info for servers, else warn]
    #[arg(
        long,
        global = true,
        env = "USHER_LOG",
        value_name = "LEVEL",
        help_heading = "Logs"
    )]
    log: Option<LevelFilter>,
    /// The format of log lines, which go to standard error
    #[arg(
        long,
        global = true,
        env = "USHER_LOG_FORMAT",
        default_value = "text",
        ignore_case = true,
        help_heading = "Logs"
    )]
    log_format: logs::LogFormat,
}

#[derive(Subcommand)]
enum Command {
    /// Run a gateway, an autoscaled pool of simulated workers and a load test, with nothing to
    /// download
    Demo(demo::Args),
    /// Run the gateway
    Serve(Box<serve::Args>),
    /// Run a sidecar in front of an engine
    Worker(Box<worker::Args>),
    /// Show what usher detects about an engine, and which of its flags would help
    Doctor(doctor::Args),
    /// Benchmark a pool through signed tickets, or an engine directly
    Load(Box<load::Args>),
    /// Replay traffic against a config in virtual time, to see what it would cost
    Plan(Box<plan::Args>),
    /// Run a simulated batching engine
    Engine(engine::Args),
    /// Show a gateway's workers, or why a request went where it did
    Status(status::Args),
    /// Stop sending new requests to a worker, and let its open requests finish
    Drain(drain::Args),
    /// Retry or accept a group's new definition
    Rollout(rollout::Args),
    /// Create, change and revoke API keys, and export their usage
    Keys(Box<keys::Args>),
    /// Back up a gateway's state (its database), or move it to PostgreSQL
    #[command(subcommand)]
    State(state::Command),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Check a config file
    Check(check::Args),
    // A sidecar starts its engine through this hidden subcommand, which stops the engine if the
    // sidecar dies. `sidecar` is the sidecar's process id, by which the subcommand notices a
    // sidecar that has died already. `command` is the engine's command line.
    #[command(name = crate::sidecar::TETHER, hide = true)]
    Tether {
        sidecar: Option<i32>,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    // The ssh provider runs this hidden subcommand on its hosts, to start, list and stop workers.
    #[command(name = crate::provider::HOST_CALL, hide = true)]
    HostCall,
}

/// Runs the `usher` command. The first argument is the program's name, as in [`std::env::args_os`].
///
/// This sets up the whole process: it installs a logger, raises the limit on open files and builds
/// its own async runtime.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let cli = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        // clap returns `--help` and `--version` as errors too, with an exit code of 0.
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(error.exit_code() as u8);
        }
    };
    cli.execute().unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "error: {error:#}");
        ExitCode::FAILURE
    })
}

impl Cli {
    fn execute(self) -> anyhow::Result<ExitCode> {
        let level = self.log.unwrap_or(self.command.default_log_level());
        let _flush_on_return = logs::init(level, self.log_format);
        if let Some(path) = &self.ca_cert {
            trust_extra_authorities(&read_pem(path)?)
                .with_context(|| format!("cannot use {} as --ca-cert", path.display()))?;
        }
        // The database and Kubernetes clients use the process's default TLS crypto provider. This
        // fails harmlessly if a program that embeds usher has already installed one.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        raise_open_file_limit();

        let runtime = self.command.build_runtime()?;
        let result = runtime.block_on(self.command.execute(self.log_format));
        runtime.shutdown_timeout(RUNTIME_SHUTDOWN_TIMEOUT);
        result
    }
}

/// Raises the soft limit on open files to the hard limit, if it can. Each stream needs a socket or
/// two, and the usual soft limit is only 1,024.
fn raise_open_file_limit() {
    if let Ok((_soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

impl Command {
    fn default_log_level(&self) -> LevelFilter {
        match self {
            Self::Serve(_) | Self::Worker(_) | Self::Engine(_) => LevelFilter::INFO,
            _ => LevelFilter::WARN,
        }
    }

    fn build_runtime(&self) -> std::io::Result<Runtime> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = self.threads(cores);
        if threads == 1 && matches!(self, Self::Serve(_) | Self::Worker(_)) {
            // The single-threaded runtime has no other thread to wake or to steal work from, which
            // saves a tenth of the CPU time.
            return Builder::new_current_thread().enable_all().build();
        }
        Builder::new_multi_thread()
            .worker_threads(threads)
            .enable_all()
            .build()
    }

    /// Returns the number of runtime threads for this command. `serve`, `worker` and `load` may get
    /// fewer than one a core, because threads with little to do spend more time on waking each
    /// other than on the work.
    fn threads(&self, cores: usize) -> usize {
        match self {
            // By default, the gateway takes half of the cores. Half of a proxy's work is done by
            // the kernel, and network cards and log readers need cores too.
            Self::Serve(args) => args.threads.map_or(cores.div_ceil(2), usize::from),
            Self::Worker(args) => args.threads.into(),
            Self::Load(args) => args.threads(cores),
            Self::Tether { .. } | Self::HostCall => 1,
            _ => cores,
        }
    }

    async fn execute(self, log_format: logs::LogFormat) -> anyhow::Result<ExitCode> {
        use OnTerminalClosed::{Continue, Stop};

        ignore_user_signals()?;
        match self {
            Self::Demo(args) => run_with_shutdown(Stop, |stop| demo::run(args, stop)).await,
            Self::Serve(args) => {
                run_with_shutdown(Continue, |stop| serve::run(*args, log_format, stop)).await
            }
            Self::Worker(args) => {
                let grace = args.grace_after_second_signal();
                run_with_last_grace(Stop, grace, |stop| worker::run(*args, stop)).await
            }
            Self::Doctor(args) => doctor::run(args).await,
            Self::Load(args) => load::run(*args).await,
            Self::Engine(args) => run_with_shutdown(Stop, |stop| engine::run(args, stop)).await,
            Self::Status(args) => status::run(args).await,
            Self::Drain(args) => drain::run(args).await,
            Self::Rollout(args) => rollout::run(args).await,
            Self::Keys(args) => keys::run(*args).await,
            Self::State(command) => state::run(command).await,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "usher", &mut script);
                print_line!("{}", String::from_utf8_lossy(&script));
                Ok(ExitCode::SUCCESS)
            }
            Self::Plan(args) => plan::run(&args),
            Self::Check(args) => check::run(&args).await,
            Self::Tether { sidecar, command } => crate::sidecar::tether(sidecar, &command).await,
            Self::HostCall => {
                print_line!("{}", crate::provider::answer_host_call().await?);
                Ok(ExitCode::SUCCESS)
            }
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
