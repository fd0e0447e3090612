//! Remembers an account's latest searches and the hosts that have failed, and chooses among offers.
//!
//! Searches are cached because Vast allows ten a minute, and has a daily quota too.
//!
//! A host on which a worker has failed comes after all others, whatever its price. It is not ruled
//! out, because the fault may lie in the worker's own command. Then every host fails, and the
//! operator has to see that error, and not "no offer".

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use super::api::{CloudOffer, WantedMachine};

/// How long the result of a search is used.
const SEARCH_LIFE: Duration = Duration::from_secs(60);
/// How long a host that has failed comes last.
const FAILURE_LIFE: Duration = Duration::from_secs(6 * 3600);
/// The most failed hosts that are remembered.
const MAX_FAILED_HOSTS: usize = 1000;

#[derive(Default)]
pub(super) struct OfferCache {
    searches: Vec<CachedSearch>,
    /// When each host last failed.
    failed_hosts: HashMap<String, Instant>,
}

struct CachedSearch {
    wanted: WantedMachine,
    offers: Vec<CloudOffer>,
    made_at: Instant,
}

impl OfferCache {
    pub fn store(&mut self, wanted: &WantedMachine, offers: Vec<CloudOffer>, now: Instant) {
        self.searches
            .retain(|search| search.wanted != *wanted && now - search.made_at < SEARCH_LIFE);
        self.searches.push(CachedSearch {
            wanted: wanted.clone(),
            offers,
            made_at: now,
        });
    }

    /// Returns the cached offers at `max_price` or less, best first, or else why there are none.
    ///
    /// Returns `None` if a search is needed. If no offer fits, that is so once `retry_after` has
    /// passed since the last one.
    pub fn ranked(
        &self,
        wanted: &WantedMachine,
        max_price: f64,
        retry_after: Duration,
        now: Instant,
    ) -> Option<Result<Vec<CloudOffer>, String>> {
        let mut searches = self.searches.iter();
        let search = searches.find(|search| search.wanted == *wanted)?;
        let ranked = self.rank(&search.offers, wanted, max_price, now);
        let life = if ranked.is_ok() {
            SEARCH_LIFE
        } else {
            retry_after
        };
        (now - search.made_at < life).then_some(ranked)
    }

    /// Returns those of `offers` at `max_price` or less, best first. If there are none, the error
    /// continues a sentence that starts with the cloud's name.
    pub fn rank(
        &self,
        offers: &[CloudOffer],
        wanted: &WantedMachine,
        max_price: f64,
        now: Instant,
    ) -> Result<Vec<CloudOffer>, String> {
        let mut fitting = offers.to_vec();
        fitting.retain(|offer| offer.price <= max_price);
        // The bits of floats that are not negative sort as the floats do.
        fitting.sort_by_key(|offer| {
            let failed_at = self.failed_hosts.get(&offer.host);
            let failed_at = failed_at.filter(|&&at| now - at < FAILURE_LIFE);
            (failed_at, offer.price.to_bits())
        });
        if !fitting.is_empty() {
            return Ok(fitting);
        }
        let gpus = format!("{} x {}", wanted.gpu_count, wanted.rental.gpu);
        Err(
            match offers.iter().map(|offer| offer.price).reduce(f64::min) {
                Some(cheapest) => format!(
                    "has no offer of {gpus} for ${max_price} an hour or less; \
                 the cheapest costs ${cheapest}, so raise price"
                ),
                None => format!(
                    "has no offer of {gpus} that fits; check the name in gpu, \
                 or ask for less in gpu_memory, disk, cuda or secure"
                ),
            },
        )
    }

    /// Drops an offer that has been rented, or that the cloud has turned down.
    pub fn remove(&mut self, offer: &CloudOffer) {
        for search in &mut self.searches {
            search
                .offers
                .retain(|other| other.id != offer.id || other.host != offer.host);
        }
    }

    /// Drops all searches. A machine that was given back may now be the cheapest offer.
    pub fn forget_searches(&mut self) {
        self.searches.clear();
    }

    pub fn record_failed_host(&mut self, host: &str, now: Instant) {
        self.failed_hosts.retain(|_, at| now - *at < FAILURE_LIFE);
        if self.failed_hosts.len() < MAX_FAILED_HOSTS {
            self.failed_hosts.insert(host.into(), now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::provider::cloud::tests::wanted;

    const RETRY: Duration = Duration::from_secs(10);

    fn offer(host: &str, price: f64) -> CloudOffer {
        CloudOffer {
            id: host.into(),
            price,
            gpus: String::new(),
            host: host.into(),
            is_secure: false,
            data_center: None,
            is_repeatable: false,
        }
    }

    fn cache(now: Instant) -> OfferCache {
        let mut cache = OfferCache::default();
        let offers = vec![offer("b", 0.4), offer("dear", 0.9), offer("a", 0.3)];
        cache.store(&wanted(), offers, now);
        cache
    }

    fn hosts(cache: &OfferCache, now: Instant) -> Vec<String> {
        let offers = cache.ranked(&wanted(), 0.5, RETRY, now).unwrap().unwrap();
        offers.into_iter().map(|offer| offer.host).collect()
    }

    #[test]
    fn the_cheapest_comes_first_and_the_latest_failure_last() {
        let now = Instant::now();
        let mut cache = cache(now);
        assert_eq!(hosts(&cache, now), ["a", "b"]);
        cache.record_failed_host("a", now);
        assert_eq!(hosts(&cache, now), ["b", "a"]);
        cache.record_failed_host("b", now + RETRY);
        assert_eq!(hosts(&cache, now + RETRY), ["a", "b"]);
        cache.remove(&offer("a", 0.3));
        assert_eq!(hosts(&cache, now + RETRY), ["b"]);
    }

    #[test]
    fn a_search_that_found_nothing_names_the_cheapest_price_and_is_repeated_sooner() {
        let now = Instant::now();
        let cache = cache(now);
        let why = cache.ranked(&wanted(), 0.1, RETRY, now).unwrap();
        assert!(why.unwrap_err().contains("the cheapest costs $0.3,"));
        assert!(cache.ranked(&wanted(), 0.1, RETRY, now + RETRY).is_none());
        let late = now + SEARCH_LIFE;
        assert!(cache.ranked(&wanted(), 0.5, RETRY, late).is_none());
    }
}
