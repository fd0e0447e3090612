//! `usher state`.

use std::process::ExitCode;

use anyhow::{Context, ensure};

use super::parsers::discreet;
use crate::{config::Database, store::Store};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy a state into a new file or an empty database: to move it to PostgreSQL, or to back it up while it is in use
    Copy {
        /// A SQLite file, or postgres://…
        #[arg(long, env = "USHER_STATE", hide_env_values = true, default_value = "usher.db", value_name = "PATH|URL", value_parser = discreet::<Database>())]
        from: Database,
        /// The same. PGPASSWORD keeps a password off the command line
        #[arg(long, value_name = "PATH|URL", value_parser = discreet::<Database>())]
        to: Database,
    },
}

pub async fn run(Command::Copy { from, to }: Command) -> anyhow::Result<ExitCode> {
    ensure!(from != to, "--from and --to are both {from}");
    let unreadable = || format!("cannot read {from}");
    ensure!(
        Store::is_in(&from).await.with_context(unreadable)?,
        "{from} holds no state of usher's; correct --from"
    );
    let source = Store::open(&from).await.with_context(unreadable)?;
    let target = Store::open(&to)
        .await
        .with_context(|| format!("cannot use {to}"))?;
    let copied = source
        .copy_into(&target)
        .await
        .with_context(|| format!("cannot copy into {to}"));
    tokio::join!(source.close(), target.close());
    let counts: Vec<_> = copied?
        .iter()
        .map(|(table, rows)| format!("{table} {rows}"))
        .collect();
    say!("Copied {from} to {to}. Rows: {}.", counts.join(", "));
    Ok(ExitCode::SUCCESS)
}
