//! The location of the gateway's store, as `--state` and the `state` key give it.

use std::{fmt, path::PathBuf, str::FromStr};

use url::Url;

/// A SQLite file or a PostgreSQL database. `Display` and `Debug` both leave out the password.
#[derive(Clone, PartialEq, Eq)]
pub enum Database {
    File(PathBuf),
    Postgres(Url),
}

impl Database {
    /// Returns the directory for the output of workers that run as local processes.
    pub fn log_dir(&self) -> PathBuf {
        match self {
            Self::File(path) => path.with_added_extension("logs"),
            Self::Postgres(_) => "usher.logs".into(),
        }
    }
}

impl FromStr for Database {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const NEITHER: &str = "must be the path of a SQLite file, like usher.db, \
                               or a URL like postgres://user@host/database";
        let trimmed = text.trim();
        if let Some((scheme, _)) = trimmed.split_once("://") {
            return match &*scheme.to_ascii_lowercase() {
                "postgres" | "postgresql" => parse_postgres_url(trimmed).map(Self::Postgres),
                _ => Err(NEITHER),
            };
        }
        // Taken as a path, libpq's `host=… password=…` syntax would put a password in a file's
        // name.
        let is_libpq_syntax = text.contains("dbname=") || text.contains("host=");
        if trimmed.is_empty() || is_libpq_syntax {
            return Err(NEITHER);
        }
        Ok(Self::File(text.into()))
    }
}

fn parse_postgres_url(text: &str) -> Result<Url, &'static str> {
    // An unescaped `#` or `/` in a password pushes the rest of it into the fragment or the path,
    // and the path is displayed as the database's name.
    let has_spilled_password = |url: &Url| url.fragment().is_some() || url.path().contains('@');
    match Url::parse(text) {
        Ok(url) if !has_spilled_password(&url) => Ok(url),
        _ => Err("is not a URL like postgres://user:password@host/database; \
                  in a password, write @ : / ? # as %40 %3A %2F %3F %23"),
    }
}

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Postgres(url) => {
                let port = url
                    .port()
                    .map(|port| format!(":{port}"))
                    .unwrap_or_default();
                write!(
                    f,
                    "postgres://{}{port}{}",
                    url.host_str().unwrap_or_default(),
                    url.path()
                )
            }
        }
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_is_never_shown() {
        let shown = |text: &str| format!("{:?}", text.parse::<Database>());
        assert_eq!(
            shown("PostgreSQL://me:hunter2@db:5433/usher?password=hunter2"),
            "Ok(postgres://db:5433/usher)"
        );
        for text in [
            "postgres://me:12/hunter2@db/usher",
            "postgres://me:#hunter2@db",
            "mysql://me:hunter2@db",
            "host=db password=hunter2",
        ] {
            assert!(
                shown(text).starts_with("Err") && !shown(text).contains("hunter2"),
                "{text}"
            );
        }
    }
}
