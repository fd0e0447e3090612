//! `usher keys`.

mod terms;
mod usage;

use std::{io::Write, process::ExitCode};

use http::Method;
use jiff::Timestamp;

use self::terms::Terms;
use super::admin::{Admin, escaped};
use crate::{
    protocol::keys::{KEYS_PATH, KeyLimits, KeyState, KeyStatus, Rotation, SIGNING_KEYS_PATH},
    report::table::table,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Print the admin API's JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    admin: Admin,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the keys, without their secrets [default]
    List,
    /// Make a key, and print its secret. That is the only time that it is shown
    Create {
        name: String,
        #[command(flatten)]
        terms: Terms,
    },
    /// Change a key's endpoints, limits or expiry
    #[command(arg_required_else_help = true)]
    Update {
        name: String,
        #[command(flatten)]
        terms: Terms,
    },
    /// End a key for good. Its usage is kept
    Revoke { name: String },
    /// Show or export the requests, tokens and dollars of each key
    Usage(usage::Args),
    /// Replace the key that signs tickets. No request fails
    RotateSigningKey,
}

pub async fn run(
    Args {
        command,
        json,
        admin,
    }: Args,
) -> anyhow::Result<ExitCode> {
    let path_of = |name: &str| format!("{KEYS_PATH}/{}", escaped(name));
    match command.unwrap_or(Command::List) {
        Command::List => show(
            &admin.call::<Vec<KeyStatus>>(Method::GET, KEYS_PATH).await?,
            json,
            |keys| listing(keys),
        )?,
        Command::Create { name, terms } => {
            let mut fields = terms.fields()?;
            fields["name"] = name.into();
            let key: KeyStatus = admin.send(Method::POST, KEYS_PATH, Some(&fields)).await?;
            // Only the secret goes to standard output, so that a script can take it.
            let _ = writeln!(
                std::io::stderr(),
                "Created `{}`. Keep its secret now: it cannot be shown again.",
                key.name
            );
            show(&key, json, |key| {
                key.secret
                    .as_ref()
                    .map(|secret| secret.expose().into())
                    .unwrap_or_default()
            })?;
        }
        Command::Update { name, terms } => {
            let key: KeyStatus = admin
                .send(Method::PATCH, &path_of(&name), Some(&terms.fields()?))
                .await?;
            show(&key, json, |key| listing(std::slice::from_ref(key)))?;
        }
        Command::Revoke { name } => {
            let key: KeyStatus = admin.call(Method::DELETE, &path_of(&name)).await?;
            show(&key, json, |key| {
                format!(
                    "`{}` is revoked. Its open requests and its tickets run to their end.",
                    key.name
                )
            })?;
        }
        Command::Usage(args) => usage::run(args, json, &admin).await?,
        Command::RotateSigningKey => show(
            &admin.call(Method::POST, SIGNING_KEYS_PATH).await?,
            json,
            |rotation| {
                let Rotation {
                    kid,
                    signs_from,
                    earlier_keys_end,
                } = rotation;
                format!(
                    "The key {kid} signs from {signs_from}.\nFrom {earlier_keys_end}, workers trust no earlier one."
                )
            },
        )?,
    }
    Ok(ExitCode::SUCCESS)
}

fn show<T: serde::Serialize>(
    answer: &T,
    json: bool,
    text: impl Fn(&T) -> String,
) -> anyhow::Result<()> {
    say!(
        "{}",
        if json {
            serde_json::to_string_pretty(answer)?
        } else {
            text(answer)
        }
    );
    Ok(())
}

fn listing(keys: &[KeyStatus]) -> String {
    if keys.is_empty() {
        return "There are no keys; `usher keys create NAME` makes one.".into();
    }
    table(
        [
            "key",
            "state",
            "endpoints",
            "limits",
            ">priority",
            "expires (UTC)",
            "created (UTC)",
        ],
        keys.iter().map(row),
    )
}

fn row(
    KeyStatus {
        name,
        state,
        terms,
        created_at,
        ..
    }: &KeyStatus,
) -> [String; 7] {
    let KeyLimits {
        requests_per_minute,
        tokens_per_minute,
        max_concurrent,
        max_unused_tickets,
    } = terms.limits;
    let limits = [
        (requests_per_minute, "requests/min"),
        (tokens_per_minute, "tokens/min"),
        (max_concurrent, "at once"),
        (max_unused_tickets, "unused tickets"),
    ];
    let state = match state {
        KeyState::Active => "active",
        KeyState::Expired => "expired",
        KeyState::Revoked => "revoked",
    };
    [
        name.to_string(),
        state.into(),
        terms
            .endpoints
            .as_ref()
            .map_or("all".into(), |names| names.join(", ")),
        limits
            .iter()
            .filter_map(|(limit, unit)| Some(format!("{} {unit}", (*limit)?)))
            .collect::<Vec<_>>()
            .join(", "),
        terms.priority.to_string(),
        terms.expires_at.map(to_the_minute).unwrap_or_default(),
        created_at.map_or("in the config".into(), to_the_minute),
    ]
}

fn to_the_minute(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M").to_string()
}
