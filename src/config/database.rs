//! Where the state is kept.

use std::{fmt, path::PathBuf, str::FromStr};

use url::Url;

/// It is displayed without its password.
#[derive(Clone, PartialEq, Eq)]
pub enum Database {
    File(PathBuf),
    Postgres(Url),
}

impl Database {
    /// The folder for the output of local workers.
    pub fn logs(&self) -> PathBuf {
        match self {
            Self::File(path) => path.with_added_extension("logs"),
            Self::Postgres(_) => "usher.logs".into(),
        }
    }
}

impl FromStr for Database {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let neither = "must be the path of a SQLite file, like usher.db, or a URL like postgres://user@host/database";
        let unescaped = "is not a URL like postgres://user:password@host/database; in a password, write @ : / ? # as %40 %3A %2F %3F %23";
        match text.trim().split_once("://") {
            Some((scheme, _))
                if ["postgres", "postgresql"].contains(&&*scheme.to_ascii_lowercase()) =>
            {
                // Either would be the rest of a password, which must not be shown as a database's name.
                let is_whole = |url: &Url| url.fragment().is_none() && !url.path().contains('@');
                Url::parse(text.trim())
                    .ok()
                    .filter(is_whole)
                    .map(Self::Postgres)
                    .ok_or(unescaped)
            }
            // The second is libpq's other syntax, which would make a file with a password in its name.
            None if !text.trim().is_empty()
                && !text.contains("dbname=")
                && !text.contains("host=") =>
            {
                Ok(Self::File(text.into()))
            }
            _ => Err(neither),
        }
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
