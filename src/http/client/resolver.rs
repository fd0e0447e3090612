//! Looks up host names, and leaves out the addresses that usher may not connect to.

use std::{io, net::SocketAddr, sync::Arc, time::Instant, vec};

use futures_util::future::BoxFuture;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};

use super::moves::NameWatcher;
use crate::config::AllowList;

/// The system's name resolver, with an optional filter on its answers.
#[derive(Clone)]
pub struct Resolver {
    /// The addresses that a name may resolve to. `None` allows every address.
    allowed: Option<AllowList>,
    watcher: Arc<NameWatcher>,
}

impl Resolver {
    pub(super) fn unrestricted() -> Self {
        Self::new(None, NameWatcher::of_system())
    }

    pub fn restricted_to(allowed: AllowList) -> Self {
        Self::new(Some(allowed), NameWatcher::of_system())
    }

    pub(super) fn new(allowed: Option<AllowList>, watcher: NameWatcher) -> Self {
        let watcher = Arc::new(watcher);
        Self { allowed, watcher }
    }

    /// Returns when the host name in `url` last moved to another address. Connections to it from
    /// before that time must not be used again.
    pub fn last_move(&self, url: &str) -> Option<Instant> {
        self.watcher.last_move(url)
    }

    /// Returns the allowed addresses of the host `name`, with port 0.
    pub fn lookup(&self, name: &str) -> BoxFuture<'static, io::Result<vec::IntoIter<SocketAddr>>> {
        let name = name.to_owned();
        let Self { allowed, watcher } = self.clone();
        Box::pin(async move {
            let ips = watcher.resolve(name).await?.into_iter();
            let mut addresses = ips.map(|ip| SocketAddr::new(ip, 0)).collect();
            if let Some(allowed) = allowed {
                addresses = keep_allowed(addresses, &allowed).map_err(io::Error::other)?;
            }
            Ok(addresses.into_iter())
        })
    }
}

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let addresses = self.lookup(name.as_str());
        Box::pin(async { Ok(Box::new(addresses.await?) as Addrs) })
    }
}

/// Returns the allowed addresses. If all are refused, the error says why the last one was.
fn keep_allowed(
    addresses: Vec<SocketAddr>,
    allowed: &AllowList,
) -> Result<Vec<SocketAddr>, String> {
    let mut kept = Vec::new();
    let mut last_refusal = None;
    for address in addresses {
        match allowed.check(address.ip()) {
            Ok(()) => kept.push(address),
            Err(reason) => last_refusal = Some(reason),
        }
    }
    match last_refusal {
        Some(reason) if kept.is_empty() => Err(reason),
        _ => Ok(kept),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_only_its_allowed_addresses() {
        let metadata = "169.254.169.254:0".parse().unwrap();
        let worker = "10.0.0.5:0".parse().unwrap();
        let allowed = AllowList::default();
        assert_eq!(
            keep_allowed(vec![metadata, worker], &allowed),
            Ok(vec![worker])
        );
        let refusal = keep_allowed(vec![metadata], &allowed).unwrap_err();
        assert!(refusal.contains("link-local"));
    }
}
