//! `usher keys`: manages a running gateway's API keys through its admin API.

mod output;
mod settings;
mod usage;

use std::{io::Write, process::ExitCode};

use http::Method;
use serde_json::json;

pub use self::output::describe_budgets;
use self::{
    output::{OutputFormat, key_table},
    settings::KeyFlags,
};
use super::admin::{AdminClient, url_encode};
use crate::protocol::keys::{KEYS_PATH, KeyStatus, ROTATE_SUFFIX, Rotation, SIGNING_KEYS_PATH};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Print the admin API's JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    admin: AdminClient,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the keys, without their secrets (the default)
    List,
    /// Create a key and print its secret, which cannot be shown again
    Create {
        name: String,
        #[command(flatten)]
        settings: KeyFlags,
    },
    /// Change a key's endpoints, limits, team, budgets or expiry
    #[command(arg_required_else_help = true)]
    Update {
        name: String,
        #[command(flatten)]
        settings: KeyFlags,
    },
    /// Give a key a new secret and print it. The key keeps its name, limits, budgets and usage
    Rotate {
        name: String,
        /// How long the old secret goes on working, from 0 to 30d. Any secret before that one ends
        /// at once [default: 1h]
        #[arg(long, allow_hyphen_values = true, value_name = "DURATION")]
        grace: Option<String>,
    },
    /// Disable a key permanently. The record of its usage is kept
    Revoke { name: String },
    /// Show or export the requests, tokens and dollars of each key
    Usage(usage::Args),
    /// Replace the key that signs tickets, without failing any request
    RotateSigningKey,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let admin = &args.admin;
    let format = if args.json {
        OutputFormat::Json
    } else {
        OutputFormat::Text
    };
    match args.command.unwrap_or(Command::List) {
        Command::List => list(admin, format).await,
        Command::Create { name, settings } => create(admin, format, name, settings).await,
        Command::Update { name, settings } => update(admin, format, &name, settings).await,
        Command::Rotate { name, grace } => rotate(admin, format, &name, grace).await,
        Command::Revoke { name } => revoke(admin, format, &name).await,
        Command::Usage(args) => usage::run(admin, format, args).await,
        Command::RotateSigningKey => rotate_signing_key(admin, format).await,
    }?;
    Ok(ExitCode::SUCCESS)
}

async fn list(admin: &AdminClient, format: OutputFormat) -> anyhow::Result<()> {
    let keys: Vec<KeyStatus> = admin.call(Method::GET, KEYS_PATH).await?;
    format.print(&keys, || key_table(&keys))
}

async fn create(
    admin: &AdminClient,
    format: OutputFormat,
    name: String,
    settings: KeyFlags,
) -> anyhow::Result<()> {
    let mut body = settings.into_json()?;
    body["name"] = name.into();
    let key: KeyStatus = admin.call_with_body(Method::POST, KEYS_PATH, &body).await?;
    print_secret(format, &key, &format!("Created `{}`.", key.name))
}

async fn rotate(
    admin: &AdminClient,
    format: OutputFormat,
    name: &str,
    grace: Option<String>,
) -> anyhow::Result<()> {
    let path = key_path(name) + ROTATE_SUFFIX;
    let body = json!({"grace": grace});
    let key: KeyStatus = admin.call_with_body(Method::POST, &path, &body).await?;
    let end = key.previous_secret_expires_at.unwrap_or_default();
    let news = format!(
        "Rotated `{}`. Its old secret is refused from {end}.",
        key.name
    );
    print_secret(format, &key, &news)
}

/// Prints a key's new secret. Only that goes to standard output, so that a script can capture it.
fn print_secret(format: OutputFormat, key: &KeyStatus, news: &str) -> anyhow::Result<()> {
    let _ = writeln!(
        std::io::stderr(),
        "{news} Keep the new secret now: it cannot be shown again."
    );
    format.print(key, || match &key.secret {
        Some(secret) => secret.expose().into(),
        None => String::new(),
    })
}

async fn update(
    admin: &AdminClient,
    format: OutputFormat,
    name: &str,
    settings: KeyFlags,
) -> anyhow::Result<()> {
    let body = settings.into_json()?;
    let key: KeyStatus = admin
        .call_with_body(Method::PATCH, &key_path(name), &body)
        .await?;
    format.print(&key, || key_table(std::slice::from_ref(&key)))
}

async fn revoke(admin: &AdminClient, format: OutputFormat, name: &str) -> anyhow::Result<()> {
    let key: KeyStatus = admin.call(Method::DELETE, &key_path(name)).await?;
    format.print(&key, || {
        format!(
            "`{}` is revoked. Its open requests and its tickets run to their end.",
            key.name
        )
    })
}

async fn rotate_signing_key(admin: &AdminClient, format: OutputFormat) -> anyhow::Result<()> {
    let rotation: Rotation = admin.call(Method::POST, SIGNING_KEYS_PATH).await?;
    format.print(&rotation, || {
        format!(
            "The key {} signs from {}.\nFrom {}, workers trust no earlier one.",
            rotation.kid, rotation.signs_from, rotation.earlier_keys_end
        )
    })
}

fn key_path(name: &str) -> String {
    format!("{KEYS_PATH}/{}", url_encode(name))
}
