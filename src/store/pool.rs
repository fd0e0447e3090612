//! The connections to a store's database, on which the same `sqlx` queries run for SQLite and for
//! PostgreSQL.
//!
//! sqlx has such a pool itself, `AnyPool`. But it takes only a URL, and no URL keeps sqlx from
//! sending PostgreSQL the startup parameter `extra_float_digits`, which a stock PgBouncer refuses.
//! So PostgreSQL gets a pool of its own here, and its arguments and rows are converted as `AnyPool`
//! would convert them.
//!
//! A pooler in transaction mode may give each transaction another server connection, so behind a
//! pooler nothing depends on a session:
//!
//! - Settings are made with `SET LOCAL`, as each transaction begins.
//! - No prepared statement has a name, or is kept. `postgres.rs` turns their cache off for that.
//! - Even a single statement runs in a transaction, because sqlx prepares and runs it in two steps.
//!
//! That takes three more round trips for a statement, so a direct connection does without it.

use std::time::Duration;

use futures_util::{
    FutureExt, StreamExt, TryFutureExt, TryStreamExt,
    future::{self, BoxFuture},
    stream::{self, BoxStream},
};
use sqlx::{
    Any, AnyPool, Describe, Either, Execute, Executor, PgConnection, PgPool, Postgres, SqlStr,
    any::{AnyArguments, AnyQueryResult, AnyRow, AnyStatement, AnyTypeInfo},
    postgres::PgArguments,
};

/// Begins each transaction behind a pooler, with the settings that `postgres.rs` makes once for a
/// direct connection, and explains.
const POOLED_BEGIN: &str = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '3s'; \
                              SET LOCAL client_min_messages = warning";

/// The same for a connection that makes long reads.
const POOLED_BEGIN_READING: &str = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '3s'; \
                                    SET LOCAL statement_timeout = '60s'";

/// The most connections of [`Pools::reports`] and of [`Pools::exports`].
const MAX_REPORT_CONNECTIONS: u32 = 1;
const MAX_EXPORT_CONNECTIONS: u32 = 2;
/// How long a connection for long reads stays open without one.
pub(super) const READER_IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// All connections of a store.
///
/// A long read keeps its connection until the database has finished it, even if its caller has
/// left. So long reads have connections of their own, which are opened only when they are needed.
pub(super) struct Pools {
    /// For writes and short reads.
    pub main: ConnectionPool,
    /// For long reads that usher makes by itself.
    pub reports: ConnectionPool,
    /// For long reads that someone asks for.
    pub exports: ConnectionPool,
}

impl Pools {
    /// `new_readers` makes a pool for long reads, with at most the given number of connections.
    pub fn new(main: ConnectionPool, new_readers: impl Fn(u32) -> ConnectionPool) -> Self {
        Self {
            main,
            reports: new_readers(MAX_REPORT_CONNECTIONS),
            exports: new_readers(MAX_EXPORT_CONNECTIONS),
        }
    }
}

/// One thing that a query yields: a row (`Right`), or at its end the number of changed rows (`Left`).
type Step = Either<AnyQueryResult, AnyRow>;

/// A pool of connections. Clones share them.
#[derive(Debug, Clone)]
pub(super) enum ConnectionPool {
    Sqlite(AnyPool),
    Postgres {
        pool: PgPool,
        /// Whether no pooler stands between the gateway and the server.
        is_direct: bool,
        is_for_long_reads: bool,
    },
}

/// An open transaction. Dropping it rolls it back.
#[derive(Debug)]
pub(super) enum Transaction {
    Sqlite(sqlx::Transaction<'static, Any>),
    Postgres(sqlx::Transaction<'static, Postgres>),
}

impl ConnectionPool {
    /// Begins a transaction. Queries run on it as `&mut *transaction`.
    pub async fn begin(&self) -> sqlx::Result<Box<Transaction>> {
        let transaction = match self {
            Self::Sqlite(pool) => Transaction::Sqlite(pool.begin().await?),
            Self::Postgres {
                pool,
                is_direct,
                is_for_long_reads,
            } => {
                let begin = match (is_direct, is_for_long_reads) {
                    (true, _) => "BEGIN",
                    (false, false) => POOLED_BEGIN,
                    (false, true) => POOLED_BEGIN_READING,
                };
                Transaction::Postgres(pool.begin_with(begin).await?)
            }
        };
        Ok(Box::new(transaction))
    }

    pub async fn close(&self) {
        match self {
            Self::Sqlite(pool) => pool.close().await,
            Self::Postgres { pool, .. } => pool.close().await,
        }
    }

    /// Runs one statement to its end.
    async fn run<'q>(&self, query: impl 'q + Execute<'q, Any>) -> sqlx::Result<Vec<Step>> {
        if let Self::Postgres {
            pool,
            is_direct: true,
            ..
        } = self
        {
            let mut connection = pool.acquire().await?;
            let steps = run_on_postgres(&mut connection, query);
            return steps.try_collect().await;
        }
        let mut transaction = self.begin().await?;
        let steps = (&mut *transaction).fetch_many(query).try_collect().await?;
        transaction.commit().await?;
        Ok(steps)
    }
}

impl Transaction {
    pub async fn commit(self) -> sqlx::Result<()> {
        match self {
            Self::Sqlite(transaction) => transaction.commit().await,
            Self::Postgres(transaction) => transaction.commit().await,
        }
    }

    pub async fn rollback(self) -> sqlx::Result<()> {
        match self {
            Self::Sqlite(transaction) => transaction.rollback().await,
            Self::Postgres(transaction) => transaction.rollback().await,
        }
    }
}

/// Implements the methods of [`Executor`] that follow from its `fetch_many`, and those that the
/// store has no use for.
macro_rules! other_executor_methods {
    () => {
        fn fetch_optional<'e, 'q: 'e, E>(
            self,
            query: E,
        ) -> BoxFuture<'e, sqlx::Result<Option<AnyRow>>>
        where
            'c: 'e,
            E: 'q + Execute<'q, Any>,
        {
            let rows = self.fetch_all(query);
            rows.map_ok(|rows| rows.into_iter().next()).boxed()
        }

        fn prepare_with<'e>(
            self,
            _: SqlStr,
            _: &'e [AnyTypeInfo],
        ) -> BoxFuture<'e, sqlx::Result<AnyStatement>>
        where
            'c: 'e,
        {
            refuse_to_prepare()
        }

        fn describe<'e>(self, _: SqlStr) -> BoxFuture<'e, sqlx::Result<Describe<Any>>>
        where
            'c: 'e,
        {
            refuse_to_prepare()
        }
    };
}

impl<'c> Executor<'c> for &'c ConnectionPool {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, sqlx::Result<Step>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Any>,
    {
        match self {
            ConnectionPool::Sqlite(pool) => pool.fetch_many(query),
            ConnectionPool::Postgres { .. } => self
                .run(query)
                .map_ok(|steps| stream::iter(steps).map(Ok))
                .try_flatten_stream()
                .boxed(),
        }
    }

    other_executor_methods!();
}

impl<'c> Executor<'c> for &'c mut Transaction {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, sqlx::Result<Step>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Any>,
    {
        match self {
            Transaction::Sqlite(transaction) => (&mut **transaction).fetch_many(query),
            Transaction::Postgres(transaction) => run_on_postgres(transaction, query),
        }
    }

    other_executor_methods!();
}

fn run_on_postgres<'e, 'q>(
    connection: &'e mut PgConnection,
    mut query: impl Execute<'q, Any>,
) -> BoxStream<'e, sqlx::Result<Step>> {
    let arguments = query.take_arguments().and_then(|arguments| {
        arguments
            .map(AnyArguments::convert_into::<PgArguments>)
            .transpose()
    });
    let arguments = match arguments {
        Ok(arguments) => arguments,
        Err(error) => return stream::iter([Err(sqlx::Error::Encode(error))]).boxed(),
    };
    let steps = connection.fetch_many((query.sql(), arguments));
    let converted = steps.map(|step| match step? {
        Either::Left(result) => Ok(Either::Left(result.into())),
        Either::Right(row) => AnyRow::try_from(&row).map(Either::Right),
    });
    converted.boxed()
}

fn refuse_to_prepare<'e, T: Send + 'e>() -> BoxFuture<'e, sqlx::Result<T>> {
    let message = "a prepared statement would not outlast its transaction";
    future::err(sqlx::Error::InvalidArgument(message.into())).boxed()
}
