//! Tests of the spend at fallbacks, on SQLite and, with `--ignored`, on PostgreSQL.

use futures_util::future::try_join_all;
use jiff::Timestamp;

use super::{
    FallbackAccount, Store,
    tests::{new_postgres_database, test_on_both_databases},
};
use crate::{
    config::Database,
    limits::{Day, FallbackCap},
};

test_on_both_databases!(
    concurrent_gateways_fill_a_cap_exactly,
    an_adjustment_takes_back_only_the_keys_own_spend,
    absurd_amounts_do_not_overflow,
    days_and_fallbacks_are_kept_apart_and_old_days_are_deleted,
);

/// Returns the account of `key` at `fallback`, on the given day since 1970.
pub(super) fn account(day: i64, fallback: &str, key: &str) -> FallbackAccount {
    FallbackAccount {
        day: Day::of(Timestamp::from_second(day * 24 * 3600).unwrap()),
        fallback: fallback.into(),
        key: key.into(),
    }
}

async fn reserve(store: &Store, account: &FallbackAccount, amount: f64, cap: f64) -> bool {
    let cap = FallbackCap {
        dollars_per_day: cap,
        is_shared: true,
    };
    let reserved = store.reserve_fallback_spend(account, amount, cap);
    reserved.await.unwrap()
}

/// Returns the total and the key's own spend.
async fn spent(store: &Store, account: &FallbackAccount) -> (f64, f64) {
    let spend = store.fallback_spend(account).await.unwrap();
    (spend.total, spend.by_key)
}

/// Opens the database as three gateways would.
async fn three_stores(database: &Database) -> Vec<Store> {
    let mut stores = Vec::new();
    for _ in 0..3 {
        stores.push(Store::open(database).await.unwrap());
    }
    stores
}

/// Has each key try 10 times at each store, all at once, to reserve $0.10 of a cap of $3. Returns
/// the number of successes.
async fn reserve_at_once(stores: &[Store], keys: &[&str]) -> usize {
    let mut tasks = Vec::new();
    for key in keys.repeat(10) {
        for store in stores {
            let (store, account) = (store.clone(), account(0, "hosted", key));
            let task = async move { reserve(&store, &account, 0.1, 3.0).await };
            tasks.push(tokio::spawn(task));
        }
    }
    let results = try_join_all(tasks).await.unwrap();
    results.into_iter().filter(|&reserved| reserved).count()
}

async fn concurrent_gateways_fill_a_cap_exactly(database: &Database) {
    let stores = three_stores(database).await;
    let greedy = account(0, "hosted", "greedy");
    assert_eq!(reserve_at_once(&stores, &["greedy"]).await, 15);
    assert_eq!(reserve_at_once(&stores, &["a", "b"]).await, 15);
    assert_eq!(spent(&stores[0], &greedy).await, (3.0, 1.5));

    let refunds = stores.iter().cycle().take(12);
    let refunds = refunds.map(|store| store.adjust_fallback_spend(&greedy, -0.1));
    try_join_all(refunds).await.unwrap();
    let restarted = Store::open(database).await.unwrap();
    assert_eq!(spent(&restarted, &greedy).await, (1.8, 0.3));
}

async fn an_adjustment_takes_back_only_the_keys_own_spend(database: &Database) {
    let store = Store::open(database).await.unwrap();
    let [own, other] = ["own", "other"].map(|key| account(0, "hosted", key));
    assert!(reserve(&store, &own, 2.0, 10.0).await);
    assert!(reserve(&store, &other, 1.0, 10.0).await);
    for (change, expected) in [
        (-1.75, (1.25, 0.25)),
        (20.0, (21.25, 20.25)),
        (-50.0, (1.0, 0.0)),
    ] {
        store.adjust_fallback_spend(&own, change).await.unwrap();
        assert_eq!(spent(&store, &own).await, expected);
    }
}

async fn absurd_amounts_do_not_overflow(database: &Database) {
    let store = Store::open(database).await.unwrap();
    let [own, other] = ["own", "other"].map(|key| account(0, "hosted", key));
    for amount in [1e10, f64::MAX, f64::INFINITY, f64::NAN] {
        assert!(!reserve(&store, &own, amount, 1e12).await, "{amount}");
    }
    assert!(reserve(&store, &other, 1.0, 1e12).await);
    for change in [f64::MAX, f64::INFINITY, f64::NAN] {
        store.adjust_fallback_spend(&own, change).await.unwrap();
    }
    assert_eq!(spent(&store, &own).await.0, i64::MAX as f64 / 1e9);
    assert!(!reserve(&store, &other, 1.0, 1e12).await);
    store.adjust_fallback_spend(&own, f64::MIN).await.unwrap();
    assert_eq!(spent(&store, &own).await, (1.0, 0.0));
}

async fn days_and_fallbacks_are_kept_apart_and_old_days_are_deleted(database: &Database) {
    let stores = three_stores(database).await;
    let store = &stores[0];
    let earlier = [(0, "x", 1.0), (0, "y", 2.0), (1, "x", 3.0)];
    for (day, fallback, amount) in earlier {
        assert!(reserve(store, &account(day, fallback, "app"), amount, 6.0).await);
    }
    let totals = async || {
        let mut totals = Vec::new();
        for (day, fallback, _) in earlier {
            let day = account(day, fallback, "app").day;
            totals.push(store.fallback_total(day, fallback).await.unwrap());
        }
        totals
    };
    assert_eq!(totals().await, [1.0, 2.0, 3.0]);

    // Each of these is its fallback's first of the day, so all three delete at once.
    let [x, y, z] = ["x", "y", "z"].map(|fallback| account(31, fallback, "app"));
    let reserved = tokio::join!(
        reserve(&stores[0], &x, 3.0, 6.0),
        reserve(&stores[1], &y, 3.0, 6.0),
        reserve(&stores[2], &z, 3.0, 6.0),
    );
    assert_eq!(reserved, (true, true, true));
    assert_eq!(totals().await, [0.0, 0.0, 3.0]);
}
