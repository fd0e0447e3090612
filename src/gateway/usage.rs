//! Counts what each key uses, and keeps it in memory until the state has it.

use std::{collections::BTreeMap, sync::Arc};

use dashmap::DashMap;
use jiff::Timestamp;

use super::Gateway;
use crate::protocol::usage::{Period, Totals, UsageRow};

/// With this many rows unsaved, further usage waits uncounted by hour, and is booked when the state is back.
const MAX_ROWS: usize = 200_000;
/// To a transaction.
const BATCH: usize = 200;

/// A key's name and an endpoint's.
type Account = (Arc<str>, Arc<str>);

#[derive(Default)]
pub struct Meter {
    fresh: DashMap<Account, Totals>,
    hours: tokio::sync::Mutex<Hours>,
}

/// Each hour's totals, and whether the state has them as they are.
#[derive(Default)]
struct Hours {
    rows: BTreeMap<(Timestamp, Account), (Totals, bool)>,
    /// It never goes back, or a row that has been dropped here would be written again from zero.
    current: Timestamp,
}

impl Meter {
    pub fn add(&self, key: &Arc<str>, endpoint: &Arc<str>, used: Totals) {
        // The name is a worker's word, and one that the database refuses would hold up all the others.
        let is_name =
            (1..=64).contains(&key.len()) && key.bytes().all(|b| matches!(b, b' '..=b'~'));
        let account = (key.clone(), endpoint.clone());
        if is_name && (self.fresh.contains_key(&account) || self.fresh.len() < MAX_ROWS) {
            *self.fresh.entry(account).or_default() += used;
        }
    }
}

impl Hours {
    /// Takes in what is fresh, and returns the rows that have to be saved.
    fn unsaved(&mut self, fresh: &DashMap<Account, Totals>, now: Timestamp) -> Vec<UsageRow> {
        let hour = Period::Hour.seconds();
        self.current = Timestamp::from_second(now.as_second() / hour * hour)
            .unwrap_or_default()
            .max(self.current);
        self.rows
            .retain(|(start, _), (_, is_saved)| *start == self.current || !*is_saved);
        fresh.retain(|account, used| {
            let place = (self.current, account.clone());
            let has_room = self.rows.len() < MAX_ROWS || self.rows.contains_key(&place);
            if has_room {
                let (totals, is_saved) = self.rows.entry(place).or_default();
                *totals += *used;
                *is_saved = false;
            }
            !has_room
        });
        let unsaved = self.rows.iter().filter(|(_, (_, is_saved))| !is_saved);
        let rows = unsaved.map(|((start, (key, endpoint)), &(totals, _))| UsageRow {
            start: Some(*start),
            key: key.clone(),
            endpoint: endpoint.clone(),
            totals,
        });
        rows.collect()
    }

    fn saved(&mut self, rows: &[UsageRow]) {
        for UsageRow {
            start,
            key,
            endpoint,
            ..
        } in rows
        {
            let place = (start.unwrap_or_default(), (key.clone(), endpoint.clone()));
            self.rows
                .entry(place)
                .and_modify(|(_, is_saved)| *is_saved = true);
        }
    }
}

impl Gateway {
    pub(super) async fn save_usage(&self) -> anyhow::Result<()> {
        let Meter { fresh, hours } = &self.accounts.meter;
        let mut hours = hours.lock().await;
        for batch in hours.unsaved(fresh, Timestamp::now()).chunks(BATCH) {
            self.store.save_usage(self.boot, batch).await?;
            hours.saved(batch);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_hour_is_kept_until_it_is_saved_and_is_never_begun_twice() {
        let (meter, mut hours) = (Meter::default(), Hours::default());
        let mut one_more = |second, is_saved| {
            meter.add(
                &"app".into(),
                &"llm".into(),
                Totals {
                    requests: 1,
                    ..Totals::default()
                },
            );
            meter.add(&"a\0".into(), &"llm".into(), Totals::default());
            let rows = hours.unsaved(&meter.fresh, Timestamp::from_second(second).unwrap());
            hours.saved(if is_saved { &rows } else { &[] });
            rows.iter()
                .map(|row| (row.start.unwrap().as_second(), row.totals.requests))
                .collect::<Vec<_>>()
        };
        assert_eq!(one_more(10, true), [(0, 1)]);
        assert_eq!(one_more(20, false), [(0, 2)]);
        assert_eq!(one_more(3700, true), [(0, 2), (3600, 1)]);
        assert_eq!(
            one_more(30, true),
            [(3600, 2)],
            "the clock has been set back"
        );
    }
}
