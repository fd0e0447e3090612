//! Connects to PostgreSQL, and finds out whether a pooler such as PgBouncer stands in between.
//!
//! sqlx sends the startup parameter `extra_float_digits`. If the server says that it has got that
//! from its client, the connection is direct. A pooler refuses the parameter or keeps it to itself,
//! and is then no longer sent it. Floats travel in binary, so the parameter changes nothing.

use std::time::Duration;

use sqlx::{
    ConnectOptions, Connection, Executor, Row,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use url::Url;

use super::{
    LONG_TIMEOUT,
    pool::{ConnectionPool, Pools, READER_IDLE_TIMEOUT},
};

const MAX_CONNECTIONS: u32 = 4;
/// Runs on each new direct connection. The timeout keeps a gateway that freezes in a transaction
/// from holding its row locks, one of which is on the leadership lease.
const SESSION_SETUP: &str =
    "SET idle_in_transaction_session_timeout = '3s'; SET client_min_messages = warning";
/// The same for a connection that makes long reads. The server ends a read that has outlasted
/// [`LONG_TIMEOUT`], since nobody waits for it any more.
const READER_SETUP: &str =
    "SET idle_in_transaction_session_timeout = '3s'; SET statement_timeout = '60s'";
const IS_DIRECT: &str =
    "SELECT source = 'client' FROM pg_settings WHERE name = 'extra_float_digits'";

/// How to reach one PostgreSQL database.
pub(super) struct PostgresAddress {
    options: PgConnectOptions,
    is_direct: bool,
}

impl PostgresAddress {
    /// Makes a first connection. It fails with the real cause, where a pool would keep retrying and
    /// then report only that it had timed out.
    pub async fn probe(url: &Url) -> sqlx::Result<Self> {
        let options = PgConnectOptions::from_url(url)?;
        let for_pooler = options
            .clone()
            .extra_float_digits(None)
            .statement_cache_capacity(0);
        let mut connection = match options.connect().await {
            // A pooler may refuse the startup parameter. Any other refusal will come again.
            Err(sqlx::Error::Database(_)) => for_pooler.connect().await?,
            result => result?,
        };
        let rows = connection.fetch_all(IS_DIRECT).await?;
        connection.close().await?;
        let is_direct = rows
            .first()
            .is_some_and(|row| row.try_get(0).unwrap_or(false));
        Ok(Self {
            options: if is_direct { options } else { for_pooler },
            is_direct,
        })
    }

    /// Makes pools that have no connections yet.
    pub fn new_pools(&self) -> Pools {
        let main = PgPoolOptions::new().max_connections(MAX_CONNECTIONS);
        let is_for_long_reads = true;
        Pools::new(self.new_pool(main, !is_for_long_reads), |size| {
            let readers = PgPoolOptions::new().max_connections(size);
            self.new_pool(readers.idle_timeout(READER_IDLE_TIMEOUT), is_for_long_reads)
        })
    }

    fn new_pool(&self, options: PgPoolOptions, is_for_long_reads: bool) -> ConnectionPool {
        let is_direct = self.is_direct;
        let setup = if is_for_long_reads {
            READER_SETUP
        } else {
            SESSION_SETUP
        };
        let pool = options
            .acquire_timeout(LONG_TIMEOUT)
            .acquire_slow_threshold(Duration::MAX)
            .after_connect(move |connection, _| {
                Box::pin(async move {
                    if is_direct {
                        connection.execute(setup).await?;
                    }
                    Ok(())
                })
            })
            .connect_lazy_with(self.options.clone());
        ConnectionPool::Postgres {
            pool,
            is_direct,
            is_for_long_reads,
        }
    }
}
