//! The API keys of the config file and of the store (the database), and each key's quota: what it
//! has used of its limits at this gateway.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Instant,
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::{budgets::BudgetKeeper, quota_guard::QuotaGuard, record::KeyRecord};
use crate::{
    config::{KeyConfig, TeamConfig},
    limits::{LapsedTickets, LimitExceeded, OpenRequestCounts, Quota, RateStatus},
    protocol::{
        budget::Spender,
        error::{ApiError, Cause},
        ids::TicketId,
        keys::{KeyLimits, KeyStatus},
        secret::Digest,
        usage::Totals,
    },
    request::RequestInfo,
    store::StoredKey,
};

/// All API keys that this gateway knows.
#[derive(Default)]
pub struct ApiKeys {
    /// The lookup tables, which are replaced whole so that requests read them without a lock.
    index: ArcSwap<KeyIndex>,
    /// The lists that `index` is built from. Holding this lock makes rebuilds take turns.
    sources: Mutex<KeySources>,
    pub budgets: Arc<BudgetKeeper>,
    /// No other lock is taken while this one is held.
    pub lapsed_tickets: Mutex<LapsedTickets>,
}

#[derive(Default)]
struct KeySources {
    configured: Vec<KeyRecord>,
    stored: Vec<KeyRecord>,
}

#[derive(Default)]
struct KeyIndex {
    /// The keys by the digest of their secret.
    by_digest: HashMap<Digest, KeyRecord>,
    by_name: HashMap<Arc<str>, KeyRecord>,
    /// The quota of each key that has limits, by the key's name.
    quotas: HashMap<Arc<str>, Arc<Mutex<Quota>>>,
    /// The teams that active keys are in, and that the config does not have.
    unknown_teams: BTreeSet<Arc<str>>,
}

impl ApiKeys {
    /// Replaces the keys that come from the config file.
    pub fn set_configured(&self, keys: &[KeyConfig]) {
        let mut sources = self.sources.lock();
        sources.configured = keys.iter().map(KeyRecord::from).collect();
        self.rebuild_index(&sources);
        for team in self.unknown_teams() {
            tracing::warn!(
                "stored keys are in the team `{team}`, which the config does not have, so no team's \
                 budget limits them; add it to [[teams]], or move them with `usher keys update`"
            );
        }
    }

    /// Lists the teams that active keys are in, and that the config does not have.
    pub fn unknown_teams(&self) -> Vec<Arc<str>> {
        self.index.load().unknown_teams.iter().cloned().collect()
    }

    /// Replaces the teams, all of which come from the config file.
    pub fn set_teams(&self, teams: &[TeamConfig]) {
        let budgets = teams.iter().map(|team| (team.name.clone(), team.budgets));
        self.budgets.book().set_teams(budgets);
    }

    /// Replaces the keys that come from the store.
    pub fn set_stored(&self, keys: Vec<StoredKey>) {
        let mut sources = self.sources.lock();
        sources.stored = keys.into_iter().map(KeyRecord::from).collect();
        self.rebuild_index(&sources);
    }

    /// Finds the active key that has this secret.
    pub fn authenticate(&self, secret: Option<&str>) -> Result<Arc<KeyConfig>, ApiError> {
        let Some(secret) = secret else {
            return Err(Cause::InvalidKey.because("there is no API key; send it as a Bearer token"));
        };
        match self.index.load().by_digest.get(&Digest::of(secret)) {
            Some(record) => record.active_key(),
            None => Err(Cause::InvalidKey.because("the API key is not one of this gateway's")),
        }
    }

    /// Finds the key of this name, unless it has expired or been revoked.
    pub fn active_key(&self, name: &str) -> Option<Arc<KeyConfig>> {
        self.index.load().by_name.get(name)?.active_key().ok()
    }

    /// Finds the key of this name as its previous secret opens it, while that secret still works.
    pub fn active_previous_key(&self, name: &str) -> Option<Arc<KeyConfig>> {
        let record = self.index.load().by_name.get(name)?.for_previous_secret()?;
        record.active_key().ok()
    }

    /// Tells whether the config file has a key of this name.
    pub fn is_in_config(&self, name: &str) -> bool {
        let index = self.index.load();
        index.by_name.get(name).is_some_and(KeyRecord::is_in_config)
    }

    /// Tells whether more than one active key may use a fallback. `may_reach` tells whether a key
    /// may use an endpoint that leads to it.
    pub fn is_fallback_shared(&self, may_reach: impl Fn(&KeyConfig) -> bool) -> bool {
        let index = self.index.load();
        let mut users = index.by_name.values().filter(|record| {
            record.key.settings.allow_fallback && may_reach(&record.key) && record.is_active()
        });
        users.nth(1).is_some()
    }

    /// Counts the keys, expired and revoked ones included.
    pub fn count(&self) -> usize {
        self.index.load().by_name.len()
    }

    /// Describes one key for the admin API.
    pub fn status(&self, name: &str) -> Option<KeyStatus> {
        self.index.load().by_name.get(name).map(KeyRecord::status)
    }

    /// Describes all keys for the admin API, in the order of their names.
    pub fn statuses(&self) -> Vec<KeyStatus> {
        let index = self.index.load();
        let mut statuses: Vec<_> = index.by_name.values().map(KeyRecord::status).collect();
        statuses.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        statuses
    }

    /// Charges a request and its estimated tokens, prompt plus expected output, to its key. The
    /// error names the limit that the request exceeds. Lapsed tickets for which `max_concurrent` then
    /// has no place are revoked.
    ///
    /// `count_open` counts the key's open requests in the pools. It is called only if one of the
    /// key's limits depends on that, and with no lock held.
    pub fn charge(
        &self,
        request: &RequestInfo,
        count_open: impl FnOnce() -> OpenRequestCounts,
    ) -> Result<QuotaGuard, LimitExceeded> {
        let is_proxied = request.is_proxied();
        let quota = self.index.load().quotas.get(&request.key).cloned();
        if let Some(quota) = &quota {
            let needs_count = quota.lock().needs_ticket_counts(is_proxied);
            let open = if needs_count {
                count_open()
            } else {
                OpenRequestCounts::default()
            };
            let mut quota = quota.lock();
            let tokens = quota.estimate(request);
            quota.admit(request.ticket, tokens, is_proxied, open, Instant::now())?;
            let free_places = quota.free_places(open);
            drop(quota);
            if let Some(places) = free_places {
                let mut lapsed = self.lapsed_tickets.lock();
                lapsed.revoke_beyond(&request.key, places as usize, Instant::now());
            }
        }
        Ok(QuotaGuard::new(quota, request))
    }

    /// Counts a call that generates nothing toward its key's `requests_per_minute`.
    pub fn charge_request_only(&self, key: &str) -> Result<(), LimitExceeded> {
        match self.index.load().quotas.get(key) {
            Some(quota) => quota.lock().admit_request_only(Instant::now()),
            None => Ok(()),
        }
    }

    /// Replaces the tokens that were estimated for a request by those that it really used.
    pub fn settle(&self, key: &str, ticket: TicketId, used: &Totals) {
        if let Some(quota) = self.index.load().quotas.get(key) {
            let mut quota = quota.lock();
            quota.correct_token_charge(ticket, used.spend().tokens, Instant::now());
            if used.completion_tokens > 0 {
                quota.record_output(used.completion_tokens);
            }
        }
    }

    /// Gives back the tokens that were estimated for a request which no worker will report.
    pub fn refund(&self, key: &str, ticket: TicketId) {
        self.settle(key, ticket, &Totals::default());
    }

    /// Returns what a key has left of its requests and of its tokens a minute, where it has limits.
    pub fn rates(&self, key: &str) -> [Option<RateStatus>; 2] {
        match self.index.load().quotas.get(key) {
            Some(quota) => quota.lock().rates(Instant::now()),
            None => [None; 2],
        }
    }

    /// Calls `visit` with the name and the quota of each key that has limits.
    pub fn for_each_quota(&self, mut visit: impl FnMut(&Arc<str>, &mut Quota)) {
        for (name, quota) in &self.index.load().quotas {
            visit(name, &mut quota.lock());
        }
    }

    /// Builds the lookup tables anew. What a key has used of its limits carries over.
    fn rebuild_index(&self, sources: &KeySources) {
        let now = Instant::now();
        let old = self.index.load();
        let mut new = KeyIndex::default();
        // The config's keys come last, so that they hide stored keys of the same name.
        for record in sources.stored.iter().chain(&sources.configured) {
            new.by_name.insert(record.key.name.clone(), record.clone());
        }
        for (name, record) in &new.by_name {
            new.by_digest.insert(record.key.digest, record.clone());
            if let Some(previous) = record.for_previous_secret() {
                // A config key that has been given this very secret goes first.
                new.by_digest.entry(previous.key.digest).or_insert(previous);
            }
            let limits = record.key.settings.limits;
            if limits == KeyLimits::default() {
                continue;
            }
            let quota = match old.quotas.get(name) {
                Some(quota) => quota.clone(),
                None => Arc::new(Mutex::new(Quota::new(limits, now))),
            };
            quota.lock().set_limits(limits, now);
            new.quotas.insert(name.clone(), quota);
        }
        let budgets = new.by_name.values().map(|KeyRecord { key, .. }| {
            let spender = Spender {
                key: key.name.clone(),
                team: key.settings.team.clone(),
            };
            (spender, key.settings.budgets)
        });
        let active = new.by_name.values().filter(|record| record.is_active());
        let teams = active.filter_map(|record| record.key.settings.team.as_deref());
        let mut book = self.budgets.book();
        book.set_keys(budgets);
        book.count_active_keys(teams.clone());
        new.unknown_teams = teams
            .filter(|team| !book.has_team(team))
            .map(Arc::from)
            .collect();
        drop(book);
        self.index.store(Arc::new(new));
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::{
        protocol::{budget::Spend, keys::KeySettings},
        request::Flow,
    };

    fn limited_key(limits: KeyLimits) -> KeyConfig {
        let mut key = KeyConfig::unlimited("app".into(), Digest::of("secret"));
        key.settings.limits = limits;
        key
    }

    fn stored_key(name: &str, secret: &str, revoked_at: Option<Timestamp>) -> StoredKey {
        StoredKey {
            name: name.into(),
            digest: Digest::of(secret),
            settings: KeySettings::default(),
            created_at: Timestamp::UNIX_EPOCH,
            revoked_at,
            previous_secret: None,
        }
    }

    fn charge(keys: &ApiKeys, cost: u32) -> Result<QuotaGuard, &'static str> {
        let ticket = TicketId(rand::random());
        let request = RequestInfo::new(ticket, "app".into(), "gateway".into(), Flow::Proxy, cost);
        let charged = keys.charge(&request, OpenRequestCounts::default);
        charged.map_err(|exceeded| exceeded.limit)
    }

    #[test]
    fn a_request_that_goes_back_into_the_queue_stays_charged_until_it_leaves() {
        let keys = ApiKeys::default();
        keys.set_configured(&[limited_key(KeyLimits {
            tokens_per_minute: Some(300),
            ..KeyLimits::default()
        })]);
        let mut request = RequestInfo::new(
            TicketId(1),
            "app".into(),
            "gateway".into(),
            Flow::Proxy,
            250,
        );
        let mut guard = keys.charge(&request, OpenRequestCounts::default).unwrap();
        guard.commit();
        keys.refund("app", request.ticket);
        request.ticket = TicketId(2);
        guard.renew(&request);
        assert_eq!(charge(&keys, 250).err(), Some("tokens_per_minute"));
        drop(guard);
        assert!(charge(&keys, 250).is_ok());
    }

    #[test]
    fn a_high_output_limit_is_charged_only_once_the_key_writes_that_much() {
        let admitted_after = |output_tokens| {
            let keys = ApiKeys::default();
            keys.set_configured(&[limited_key(KeyLimits {
                tokens_per_minute: Some(10_000),
                ..KeyLimits::default()
            })]);
            let used = Totals {
                completion_tokens: output_tokens,
                ..Totals::default()
            };
            keys.settle("app", TicketId(1), &used);
            let open: Vec<_> = (0..20).map_while(|_| charge(&keys, 32_000).ok()).collect();
            open.len()
        };
        assert_eq!(admitted_after(50), 20);
        assert_eq!(admitted_after(5000), 2);
    }

    #[test]
    fn a_configured_key_hides_a_stored_key_of_the_same_name() {
        let keys = ApiKeys::default();
        keys.set_stored(vec![stored_key("app", "stored", None)]);
        assert!(keys.authenticate(Some("stored")).is_ok());

        keys.set_configured(&[KeyConfig::unlimited("app".into(), Digest::of("configured"))]);
        assert!(keys.authenticate(Some("stored")).is_err());
        assert!(keys.authenticate(Some("configured")).is_ok());
    }

    #[test]
    fn a_fallback_is_shared_only_among_active_keys_that_may_use_it() {
        let keys = ApiKeys::default();
        let mut barred = stored_key("barred", "1", None);
        barred.settings.allow_fallback = false;
        keys.set_stored(vec![
            barred,
            stored_key("revoked", "2", Some(Timestamp::UNIX_EPOCH)),
            stored_key("first", "3", None),
            stored_key("second", "4", None),
        ]);
        assert!(keys.is_fallback_shared(|_| true));
        assert!(!keys.is_fallback_shared(|key| &*key.name != "second"));
    }

    #[test]
    fn a_revoked_key_is_refused_with_the_reason() {
        let keys = ApiKeys::default();
        keys.set_stored(vec![stored_key(
            "old",
            "secret",
            Some(Timestamp::UNIX_EPOCH),
        )]);
        let refusal = keys.authenticate(Some("secret")).unwrap_err();
        assert!(refusal.message.contains("`old` has been revoked"));
    }

    #[test]
    fn a_revoked_key_takes_no_share_of_its_teams_budget() {
        let admitted_beside = |revoked_at| {
            let keys = ApiKeys::default();
            let mut team = TeamConfig {
                name: "search".into(),
                budgets: Default::default(),
            };
            team.budgets.tokens_per_day = Some(10);
            keys.set_teams(&[team]);
            let mut stored = vec![
                stored_key("new", "1", None),
                stored_key("old", "2", revoked_at),
            ];
            for key in &mut stored {
                key.settings.team = Some("search".into());
            }
            keys.set_stored(stored);
            let one_token = Spend {
                tokens: 1,
                dollars: 0.0,
            };
            let mut book = keys.budgets.book();
            let holds = (0..20).map(|_| book.hold(&"new".into(), one_token, Timestamp::now()));
            holds.take_while(Result::is_ok).count()
        };
        assert_eq!(admitted_beside(None), 5);
        assert_eq!(admitted_beside(Some(Timestamp::UNIX_EPOCH)), 10);
    }

    #[test]
    fn a_team_that_the_config_lacks_is_reported_while_it_has_an_active_key() {
        let keys = ApiKeys::default();
        let mut key = stored_key("app", "secret", None);
        key.settings.team = Some("renamed".into());
        keys.set_stored(vec![key.clone()]);
        assert_eq!(keys.unknown_teams(), ["renamed".into()]);
        key.revoked_at = Some(Timestamp::UNIX_EPOCH);
        keys.set_stored(vec![key]);
        assert_eq!(keys.unknown_teams(), []);
    }

    #[test]
    fn an_open_request_counts_across_a_reload_until_its_guard_is_dropped() {
        let config = [limited_key(KeyLimits {
            max_concurrent: Some(1),
            ..KeyLimits::default()
        })];
        let keys = ApiKeys::default();
        keys.set_configured(&config);
        let first = charge(&keys, 1).unwrap();
        keys.set_configured(&config);
        assert_eq!(charge(&keys, 1).err(), Some("max_concurrent"));
        drop(first);
        assert!(charge(&keys, 1).is_ok());
    }

    #[test]
    fn tokens_are_refunded_only_for_a_request_that_got_no_worker() {
        let keys = ApiKeys::default();
        keys.set_configured(&[limited_key(KeyLimits {
            tokens_per_minute: Some(100),
            ..KeyLimits::default()
        })]);
        drop(charge(&keys, 100).unwrap());
        charge(&keys, 100).unwrap().commit();
        assert_eq!(charge(&keys, 100).err(), Some("tokens_per_minute"));
    }
}
