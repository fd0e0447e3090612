//! What a gateway keeps between starts, in SQLite.

mod launches;

use std::{
    fs::{File, OpenOptions, Permissions},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::Path,
};

use anyhow::{Context, anyhow, bail};
use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};
use sqlx::{
    Connection, SqliteConnection,
    migrate::{MigrateError, Migrator},
    sqlite::{SqliteConnectOptions, SqliteJournalMode},
};

pub use self::launches::{Intent, try_to_control};

static MIGRATIONS: Migrator = sqlx::migrate!("src/store/migrations");

pub struct Store {
    connection: SqliteConnection,
    /// Outlives the connection: closing any handle to a file drops the locks that SQLite holds on it.
    _file: Option<File>,
}

impl Store {
    /// Opens the file, making or upgrading it as needed.
    pub async fn open(path: &Path) -> anyhow::Result<Self> {
        // SQLite would make the file readable by all. It gives its journal files the mode of the main one.
        let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
        // Two gateways that start together would both run the migrations.
        file.lock()?;
        let options = SqliteConnectOptions::new().filename(path).journal_mode(SqliteJournalMode::Wal);
        let mut connection = SqliteConnection::connect_with(&options)
            .await
            .map_err(|error| anyhow!("SQLite cannot open it: {error}"))?;
        if file.metadata()?.permissions().mode() & 0o077 != 0 {
            file.set_permissions(Permissions::from_mode(0o600)).context("other users can read it")?;
        }
        match MIGRATIONS.run(&mut connection).await {
            Ok(()) => Ok(file.unlock().map(|()| Self { connection, _file: Some(file) })?),
            Err(MigrateError::VersionMissing(_)) => bail!("a later release of usher has upgraded it"),
            Err(error) => bail!("{error}"),
        }
    }

    pub async fn in_memory() -> anyhow::Result<Self> {
        let mut connection = SqliteConnection::connect("sqlite::memory:").await?;
        MIGRATIONS.run(&mut connection).await?;
        Ok(Self { connection, _file: None })
    }

    /// The signing key's seed. On the first start, `fresh` becomes it.
    pub async fn signing_seed(&mut self, fresh: [u8; 32], unix_seconds: i64) -> anyhow::Result<[u8; 32]> {
        sqlx::query("INSERT INTO signing_keys (id, seed, created_at) VALUES (1, $1, $2) ON CONFLICT DO NOTHING")
            .bind(URL_SAFE_NO_PAD.encode(fresh))
            .bind(unix_seconds)
            .execute(&mut self.connection)
            .await?;
        let seed: String = sqlx::query_scalar("SELECT seed FROM signing_keys ORDER BY id DESC LIMIT 1")
            .fetch_one(&mut self.connection)
            .await?;
        URL_SAFE_NO_PAD.decode(seed).ok().and_then(|seed| seed.try_into().ok()).context("its signing key is damaged")
    }

    /// On the first call for a name, what `make` gives becomes it.
    pub async fn secret(
        &mut self,
        name: &str,
        make: impl FnOnce() -> anyhow::Result<Vec<u8>>,
    ) -> anyhow::Result<Vec<u8>> {
        let select = || sqlx::query_scalar::<_, String>("SELECT value FROM secrets WHERE name = $1").bind(name);
        if select().fetch_optional(&mut self.connection).await?.is_none() {
            let insert = sqlx::query("INSERT INTO secrets (name, value) VALUES ($1, $2) ON CONFLICT DO NOTHING");
            insert.bind(name).bind(URL_SAFE_NO_PAD.encode(make()?)).execute(&mut self.connection).await?;
        }
        URL_SAFE_NO_PAD.decode(select().fetch_one(&mut self.connection).await?).context("one of its keys is damaged")
    }

    /// Folds the journal into the main file, so that copying that one file is a whole backup.
    async fn fold_journal(&mut self) -> anyhow::Result<()> {
        sqlx::query("PRAGMA wal_checkpoint(PASSIVE)").execute(&mut self.connection).await?;
        Ok(())
    }

    /// It also folds the journal.
    pub async fn close(self) -> anyhow::Result<()> {
        Ok(self.connection.close().await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn seed_of(path: &Path, fresh: u8) -> anyhow::Result<[u8; 32]> {
        let mut store = Store::open(path).await?;
        let seed = store.signing_seed([fresh; 32], 0).await?;
        store.close().await.map(|()| seed)
    }

    #[tokio::test]
    async fn the_first_key_stays_in_a_file_that_only_its_owner_reads() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("usher.db");
        let mode = || path.metadata().unwrap().permissions().mode() & 0o777;
        assert_eq!((seed_of(&path, 1).await.unwrap(), mode()), ([1; 32], 0o600));

        std::fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
        assert_eq!((seed_of(&path, 2).await.unwrap(), mode()), ([1; 32], 0o600));
    }

    #[tokio::test]
    async fn a_file_that_is_something_else_is_left_alone() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = "listen = 8080\n".repeat(100);
        std::fs::write(&file, &text).unwrap();
        assert!(seed_of(file.path(), 1).await.unwrap_err().to_string().contains("not a database"));
        assert_eq!(std::fs::read_to_string(&file).unwrap(), text);
    }
}
