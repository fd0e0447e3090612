//! `usher state`: works on a gateway's store (its database), which users know as its state.

use std::process::ExitCode;

use anyhow::{Context, ensure};

use super::secret_parser::secret_parser;
use crate::{
    config::Database,
    store::{HOLDS_A_STATE, Store},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy a state into a new file or an empty database: to move it to PostgreSQL, or to back it
    /// up while it is in use
    Copy {
        /// The state to copy: a SQLite file, or postgres://…
        #[arg(
            long,
            env = "USHER_STATE",
            hide_env_values = true,
            default_value = "usher.db",
            value_name = "PATH|URL",
            value_parser = secret_parser::<Database>()
        )]
        from: Database,
        /// Where to copy it, in the same forms. Use PGPASSWORD to keep a password off the command
        /// line
        #[arg(long, value_name = "PATH|URL", value_parser = secret_parser::<Database>())]
        to: Database,
    },
}

pub async fn run(Command::Copy { from, to }: Command) -> anyhow::Result<ExitCode> {
    ensure!(from != to, "--from and --to are both {from}");
    let cannot_read = || format!("cannot read {from}");
    ensure!(
        Store::exists_in(&from).await.with_context(cannot_read)?,
        "{from} holds no state of usher's; correct --from"
    );
    // Copying would migrate the target. A file that does not exist yet gives an error here.
    ensure!(
        !Store::exists_in(&to).await.unwrap_or(false),
        "cannot copy into {to}: {HOLDS_A_STATE}"
    );
    let source = open_source(&from).await.with_context(cannot_read)?;
    let destination = Store::open_as_it_is(&to)
        .await
        .with_context(|| format!("cannot use {to}"))?;
    let row_counts = source
        .copy_into(&destination)
        .await
        .with_context(|| format!("cannot copy into {to}"));
    // Both stores are closed even if the copy has failed.
    tokio::join!(source.close(), destination.close());
    let counts: Vec<_> = row_counts?
        .iter()
        .map(|(table, rows)| format!("{table} {rows}"))
        .collect();
    print_line!("Copied {from} to {to}. Rows: {}.", counts.join(", "));
    Ok(ExitCode::SUCCESS)
}

/// Opens the state to copy. Only one of an earlier release is written to, so that a standby or a
/// role that may only read is enough for a backup.
async fn open_source(database: &Database) -> anyhow::Result<Store> {
    let store = Store::open_unmigrated(database).await?;
    if !store.is_up_to_date().await {
        store.migrate().await?;
    }
    if store.has_later_tables().await? {
        print_line!(
            "A later release has added tables to {database}. They are not copied, unless that \
             release makes the copy."
        );
    }
    Ok(store)
}
