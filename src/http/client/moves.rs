//! Notices when a host name moves to another address.
//!
//! A name is resolved only when a connection is opened, and steady traffic keeps connections open
//! for ever. So each name that is in use is also looked up again in the background. If it has lost
//! an address, the clients stop reusing the connections that they opened to it before.
//!
//! A lookup that fails changes nothing, so kept connections outlast an outage of the name server.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::{Duration, Instant},
};

use dashmap::DashMap;
use futures_util::future::BoxFuture;
use tokio::{runtime::Handle, sync::Semaphore};

/// How often a name that is in use is looked up again. A name whose answers rotate among several
/// addresses loses its connections no more often than this.
const RECHECK_INTERVAL: Duration = Duration::from_secs(5);
/// Each lookup takes a thread, which a silent name server holds for many seconds.
const MAX_CONCURRENT_RECHECKS: usize = 16;
/// Names beyond this number are not watched. It is above the default limit on workers.
const MAX_NAMES: usize = 1 << 16;
const MAX_ADDRESSES_PER_NAME: usize = 64;
/// A name that has been out of use for this long may give its place to another.
const FORGET_AFTER: Duration = Duration::from_secs(3600);

/// Returns the addresses of a host name.
pub type NameLookup = dyn Fn(String) -> BoxFuture<'static, io::Result<Vec<IpAddr>>> + Send + Sync;

/// Looks up host names, and remembers when each one last lost an address.
pub struct NameWatcher {
    lookup: Box<NameLookup>,
    recheck_interval: Duration,
    names: DashMap<String, WatchedName, foldhash::fast::RandomState>,
    recheck_permits: Semaphore,
}

struct WatchedName {
    /// The addresses to which there may be connections that are still reused.
    addresses: BTreeSet<IpAddr>,
    moved_at: Option<Instant>,
    /// When the last recheck ended, or `None` while one is running.
    checked_at: Option<Instant>,
}

impl WatchedName {
    fn add(&mut self, addresses: &[IpAddr]) {
        let room = MAX_ADDRESSES_PER_NAME.saturating_sub(self.addresses.len());
        self.addresses.extend(addresses.iter().take(room));
    }

    /// Tells whether a recheck is due, and if so counts it as running.
    fn start_recheck(&mut self, interval: Duration, now: Instant) -> bool {
        self.checked_at
            .take_if(|at| now >= *at + interval)
            .is_some()
    }

    /// Takes in a recheck's answer, which is empty if the lookup has failed.
    fn finish_recheck(&mut self, answer: &[IpAddr], now: Instant) {
        self.checked_at = Some(now);
        if !answer.is_empty() && self.addresses.iter().any(|old| !answer.contains(old)) {
            self.moved_at = Some(now);
            self.addresses.clear();
            self.add(answer);
        }
    }
}

impl NameWatcher {
    /// Makes a watcher that asks the system's resolver.
    pub fn of_system() -> Self {
        let lookup = |name: String| -> BoxFuture<'static, _> {
            Box::pin(async move {
                let addresses = tokio::net::lookup_host((name, 0)).await?;
                Ok(addresses.map(|address| address.ip()).collect())
            })
        };
        Self::new(Box::new(lookup), RECHECK_INTERVAL)
    }

    pub fn new(lookup: Box<NameLookup>, recheck_interval: Duration) -> Self {
        Self {
            lookup,
            recheck_interval,
            names: DashMap::default(),
            recheck_permits: Semaphore::new(MAX_CONCURRENT_RECHECKS),
        }
    }

    /// Looks up a name for a new connection, and watches it from now on.
    pub async fn resolve(&self, name: String) -> io::Result<Vec<IpAddr>> {
        let addresses = (self.lookup)(name.clone()).await?;
        if self.names.contains_key(&name) || self.make_room() {
            let new = || WatchedName {
                addresses: BTreeSet::new(),
                moved_at: None,
                checked_at: Some(Instant::now()),
            };
            self.names.entry(name).or_insert_with(new).add(&addresses);
        }
        Ok(addresses)
    }

    /// Returns when the host of `url` last lost an address, if it is a name and ever has. It never
    /// waits, but starts a recheck if one is due.
    pub fn last_move(self: &Arc<Self>, url: &str) -> Option<Instant> {
        let name = host_name(url)?;
        let mut watched = self.names.get_mut(name)?;
        if let Ok(runtime) = Handle::try_current()
            && watched.start_recheck(self.recheck_interval, Instant::now())
        {
            runtime.spawn(self.clone().recheck(name.to_owned()));
        }
        watched.moved_at
    }

    async fn recheck(self: Arc<Self>, name: String) {
        let _permit = self.recheck_permits.acquire().await;
        let answer = (self.lookup)(name.clone()).await.unwrap_or_default();
        if let Some(mut watched) = self.names.get_mut(&name) {
            watched.finish_recheck(&answer, Instant::now());
        }
    }

    /// Tells whether another name fits, after forgetting unused ones if necessary.
    fn make_room(&self) -> bool {
        if self.names.len() >= MAX_NAMES {
            self.names
                .retain(|_, name| name.checked_at.is_none_or(|at| at.elapsed() < FORGET_AFTER));
        }
        self.names.len() < MAX_NAMES
    }
}

/// Returns the host of a normalized URL, or `None` if it is an IP address. This runs for every
/// request, so it does not parse the whole URL.
fn host_name(url: &str) -> Option<&str> {
    let (_scheme, rest) = url.split_once("://")?;
    let host = rest.split([':', '/']).next()?;
    let is_address = host.starts_with('[') || host.parse::<Ipv4Addr>().is_ok();
    (!is_address).then_some(host)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_are_watched() {
        assert_eq!(host_name("http://gpu1:8000/health"), Some("gpu1"));
        assert_eq!(host_name("https://a.example/x:y"), Some("a.example"));
        assert_eq!(host_name("http://10.0.0.5:8000"), None);
        assert_eq!(host_name("http://[fd00::5]:8000"), None);
    }

    #[test]
    fn a_name_moves_when_it_loses_an_address_and_not_when_it_gains_one_or_its_lookup_fails() {
        let [old, new] = [[10, 0, 0, 1], [10, 0, 0, 2]].map(IpAddr::from);
        let start = Instant::now();
        let mut name = WatchedName {
            addresses: [old].into(),
            moved_at: None,
            checked_at: Some(start),
        };
        assert!(!name.start_recheck(RECHECK_INTERVAL, start));

        let time_of_move = Some(start + 4 * RECHECK_INTERVAL);
        let mut now = start;
        for (answer, moved_at) in [
            (&[old][..], None),
            (&[], None),
            (&[new, old], None),
            (&[new], time_of_move),
            (&[new], time_of_move),
        ] {
            now += RECHECK_INTERVAL;
            assert!(name.start_recheck(RECHECK_INTERVAL, now));
            assert!(!name.start_recheck(RECHECK_INTERVAL, now));
            name.finish_recheck(answer, now);
            assert_eq!(name.moved_at, moved_at, "{answer:?}");
        }
    }
}
