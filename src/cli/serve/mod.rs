//! `usher serve`: runs the gateway, reloads its config file on SIGHUP, and hands over to a new
//! process on SIGUSR2.

mod args;
mod process_tree;
mod quick_start;
mod supervisor;
mod systemd;
mod upgrade;

use std::{path::Path, process::ExitCode, sync::Arc};

use anyhow::Context;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    task::spawn_blocking,
};
use tokio_util::sync::CancellationToken;

pub use self::args::Args;
use self::{quick_start::QuickStart, supervisor::Supervisor, upgrade::Upgrader};
use crate::{
    config::Config,
    gateway::{Gateway, InvitationCode, Server, tell_inviter_of_error},
    provider,
    store::Store,
    telemetry::{logs::LogFormat, spans},
};

pub async fn run(
    args: Args,
    log_format: LogFormat,
    stop: CancellationToken,
) -> anyhow::Result<ExitCode> {
    // A signal that comes during the start is acted on afterwards.
    let hangups = signal(SignalKind::hangup())?;
    let upgrades = signal(SignalKind::user_defined2())?;
    let invitation = upgrade::invitation()?;
    let is_successor = invitation.is_some();
    let supervisor = Supervisor::detect(is_successor);
    let args = Arc::new(args);
    let config_path = args.config_path();
    let (config, quick_start) = match config_path {
        Some(path) => {
            args.warn_of_ignored_flags(path);
            (args.load_config(path), None)
        }
        None => {
            let quick_start = QuickStart::new(&args);
            (args.apply_to(quick_start.config(&args)), Some(quick_start))
        }
    };
    let config = tell_inviter_of_error(invitation.as_ref(), config).await?;
    for warning in config.warnings() {
        tracing::warn!("{warning}");
    }

    let mut endpoints = config.endpoints.iter();
    let joinable = endpoints
        .find(|endpoint| endpoint.join_token.is_some())
        .map(|endpoint| endpoint.name.clone());

    let _spans = spans::init();
    let secrets = quick_start.iter().flat_map(QuickStart::secrets).collect();
    let upgrader = Upgrader::new(supervisor, secrets, is_successor)?;
    let server = start(config, invitation, &stop).await?;
    systemd::notify_ready(std::process::id().into());
    let gateway = server.gateway();
    if let Some(quick_start) = quick_start.filter(|_| !is_successor) {
        quick_start.print_instructions(&args, &server);
    }
    // A collector of JSON logs often reads standard output too, and expects nothing else there.
    let has_banner = !is_successor && matches!(log_format, LogFormat::Text);
    let joinable = joinable.filter(|_| has_banner);
    tokio::spawn(print_join_command(gateway.clone(), joinable));
    tokio::select! {
        result = server.run(stop.clone()) => result?,
        () = upgrader.upgrade_on(upgrades, &gateway, &stop) => {}
        () = reload_on_hangup(hangups, &gateway, &args, config_path) => {}
    }
    Ok(ExitCode::SUCCESS)
}

/// Hashes the executable, which every join command names, and prints the command for any `endpoint`.
async fn print_join_command(gateway: Arc<Gateway>, endpoint: Option<Arc<str>>) {
    if provider::OwnExecutable::get().await.is_ok()
        && let Some(endpoint) = endpoint
        && let Some(command) = gateway.join_command(&endpoint)
    {
        print_line!(
            "Add any Linux machine to \"{endpoint}\", even behind NAT. Put in the join token and \
             the engine's URL:\n  {command}"
        );
    }
}

/// Opens the store (the gateway's database) and the gateway's listeners.
async fn start(
    config: Config,
    invitation: Option<InvitationCode>,
    stop: &CancellationToken,
) -> anyhow::Result<Server> {
    let store = Store::open_unmigrated(&config.database)
        .await
        .with_context(|| format!("cannot use {} as the --state", config.database));
    let store = tell_inviter_of_error(invitation.as_ref(), store).await?;
    // The process and Docker providers, which start workers for the gateway, run sidecars from this
    // executable. Its path is looked up at the start, because the lookup gives no usable path once
    // an upgrade has replaced the file.
    let executable = std::env::current_exe()?;
    let log_folder = std::path::absolute(config.database.log_dir())?;
    let clouds = provider::CloudSessions::default();
    let server = Server::start(
        config,
        store,
        Box::new(move |provider_config| {
            provider::from_config(provider_config, executable.clone(), &log_folder, &clouds)
        }),
        invitation,
        stop,
    )
    .await?;
    Ok(server)
}

/// Reads the config file again after each SIGHUP, and gives the gateway the new config or the
/// error.
async fn reload_on_hangup(
    mut hangups: Signal,
    gateway: &Arc<Gateway>,
    args: &Arc<Args>,
    config_path: Option<&Path>,
) {
    while hangups.recv().await.is_some() {
        let Some(path) = config_path.map(Path::to_owned) else {
            tracing::warn!("there is no config file to reload");
            continue;
        };
        // A large file, or a mount that hangs, must not block a thread that serves requests.
        let args = args.clone();
        let config = spawn_blocking(move || args.load_config(&path))
            .await
            .unwrap_or_else(|error| Err(error.into()));
        gateway.reload(config);
    }
}
