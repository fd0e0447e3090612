//! A sidecar's view of all its gateways. This file only keeps the state, and `uplink` makes the
//! calls.
//!
//! Several gateways may share one pool. Any of them may send this worker a request, so the sidecar
//! has to report to each and trust each one's signing keys. But gateways come and go, and the
//! sidecar may have been given only the URL of a load balancer in front of them.
//!
//! So the sidecar keeps a [`Link`] for each URL that it knows, by these rules:
//!
//! - Each gateway that answers lists the gateways that it knows of, and a listed URL gets a link.
//! - A link whose call fails is removed if the gateways that answer no longer list its URL. The
//!   URLs given with `--gateway` are never removed.
//! - If two links lead to the same gateway, one reports and the other stands by.
//! - Each report tells its gateway the [`GatewayView`] of the others: whether any of them has
//!   drained the worker (for an operator) or retired it (in order to scale down), or may still send
//!   it requests.
//!
//! For example, a sidecar is given a load balancer's URL, L, and joins gateway A through it. A
//! lists A and B, which makes 3 links. L and A turn out to lead to the same gateway, so only 2 of
//! them report. When B is shut down, its link retries every second until A stops listing B, and is
//! then removed. L stays for good, so the sidecar finds new gateways even if A goes too.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::protocol::{
    base_url::BaseUrl,
    control::{GatewayView, ReportResponse, SidecarConfig},
    jwks::KeySet,
    secret::Digest,
};

/// Once there are this many links, no further listed gateway gets one. That bounds the reports that
/// a faulty list can cause.
const MAX_LINKS: usize = 64;

/// All of a sidecar's links, by the URL that each one calls.
#[derive(Debug, Default)]
pub struct Links(BTreeMap<BaseUrl, Link>);

/// What a sidecar knows about the gateway at one URL.
#[derive(Debug, Default)]
pub struct Link {
    /// Whether the URL was given with `--gateway`, so that the link is never removed.
    is_permanent: bool,
    /// The config that the gateway last sent, or `None` if it has never accepted this sidecar.
    pub config: Option<SidecarConfig>,
    /// Whether the gateway's latest refusal of this sidecar had a 4xx status.
    pub has_refused: bool,
    /// The digest of the secret that the gateway gave this worker when it joined. Two links with
    /// the same digest lead to the same gateway process.
    pub secret_digest: Option<Digest>,
    /// The id with which the gateway issues its tickets.
    pub gateway_id: Option<Arc<str>>,
    /// Whether this link sends the reports. Only one of the links to a gateway does.
    pub is_reporting: bool,
    /// The number of the last finished request that the gateway has acknowledged.
    pub acknowledged: u64,
    /// What the gateway last said of this worker, or `None` while it does not answer.
    last_response: Option<LastResponse>,
}

/// What one response to a report says of this worker.
#[derive(Debug, Clone, Copy)]
struct LastResponse {
    is_ready: bool,
    view: GatewayView,
}

impl Link {
    /// Records the gateway's response to a report.
    pub fn record_response(&mut self, response: &ReportResponse) {
        let is_ready = response.condition.is_ready();
        let view = GatewayView {
            drained: response.drained,
            retired: response.retired,
            may_send: is_ready || response.reserved > 0,
        };
        self.last_response = Some(LastResponse { is_ready, view });
        self.acknowledged = response.acknowledged;
    }

    /// Records that a call failed, which lets another link to the same gateway take over.
    pub fn record_failure(&mut self) {
        self.last_response = None;
        self.is_reporting = false;
    }

    /// Tells whether the gateway has answered a report on this link, with no failure since.
    pub fn is_answering(&self) -> bool {
        self.last_response.is_some()
    }

    /// Returns how the gateway treats this worker. One that does not answer has the default view.
    pub fn view(&self) -> GatewayView {
        self.last_response
            .map(|response| response.view)
            .unwrap_or_default()
    }
}

impl Links {
    /// Makes a link for each URL. A link to one of `peers` is removed once that gateway has gone,
    /// unless its URL is also in `permanent`.
    pub fn new(permanent: &[BaseUrl], peers: &[BaseUrl]) -> Self {
        let mut links = Self::default();
        for url in permanent.iter().chain(peers) {
            links.get_or_insert(url).is_permanent = permanent.contains(url);
        }
        links
    }

    pub fn urls(&self) -> impl Iterator<Item = &BaseUrl> {
        self.0.keys()
    }

    pub fn get(&self, url: &BaseUrl) -> Option<&Link> {
        self.0.get(url)
    }

    pub fn get_or_insert(&mut self, url: &BaseUrl) -> &mut Link {
        self.0.entry(url.clone()).or_default()
    }

    /// Tells whether [`Self::add_listed`] would add a link.
    pub fn has_listed_to_add(&self) -> bool {
        self.0.len() < MAX_LINKS && self.listed_urls().any(|url| !self.0.contains_key(url))
    }

    /// Adds a link for each listed gateway that has none, and returns the new links' URLs.
    pub fn add_listed(&mut self) -> Vec<BaseUrl> {
        let unlinked: BTreeSet<_> = self
            .listed_urls()
            .filter(|url| !self.0.contains_key(url))
            .cloned()
            .collect();
        let room = MAX_LINKS.saturating_sub(self.0.len());
        let added: Vec<_> = unlinked.into_iter().take(room).collect();
        for url in &added {
            self.get_or_insert(url);
        }
        added
    }

    /// Removes a link that has failed if its gateway is no longer listed, and tells whether it did.
    /// With no list at all, the fault may be in the sidecar's own network, so the link stays.
    pub fn remove_if_unlisted(&mut self, url: &BaseUrl) -> bool {
        let is_removable = self.get(url).is_some_and(|link| !link.is_permanent);
        let has_list = self.listed_urls().next().is_some();
        let should_remove = is_removable && has_list && !self.is_listed(url);
        if should_remove {
            self.0.remove(url);
        }
        should_remove
    }

    /// Returns another link that already reports to the gateway that `url` leads to.
    pub fn other_reporting_link(&self, url: &BaseUrl) -> Option<&Link> {
        let secret_digest = self.get(url)?.secret_digest;
        self.all_except(url)
            .find(|link| link.is_reporting && link.secret_digest == secret_digest)
    }

    /// Combines the views of all gateways. A flag is set if any gateway sets it.
    pub fn view(&self) -> GatewayView {
        combined_view(self.0.values())
    }

    /// Combines the views of all links except the one to `url`.
    pub fn view_of_others(&self, url: &BaseUrl) -> GatewayView {
        combined_view(self.all_except(url))
    }

    pub fn is_any_answering(&self) -> bool {
        self.0.values().any(Link::is_answering)
    }

    /// Tells whether any gateway has this worker in its pool as ready.
    pub fn is_ready_at_any_gateway(&self) -> bool {
        self.0
            .values()
            .any(|link| link.last_response.is_some_and(|response| response.is_ready))
    }

    /// Tells whether every gateway has refused this sidecar with a 4xx status, and none has ever
    /// accepted it.
    pub fn all_have_refused(&self) -> bool {
        self.0
            .values()
            .all(|link| link.has_refused && link.config.is_none())
    }

    /// Tells whether a gateway has published `url` as its own, so that it is no load balancer's. A
    /// link that is not permanent always has such a URL, because it came from a gateway's list or
    /// from `--peer`.
    pub fn is_direct(&self, url: &BaseUrl) -> bool {
        self.get(url).is_some_and(|link| !link.is_permanent) || self.is_listed(url)
    }

    /// Tells whether the gateway with this id neither answers on any link, nor is listed by those
    /// that do. That is also so once its URL leads to a gateway with another id.
    pub fn has_gone(&self, gateway_id: &str) -> bool {
        self.0
            .iter()
            .filter(|(_, link)| link.gateway_id.as_deref() == Some(gateway_id))
            .all(|(url, link)| !link.is_answering() && !self.is_listed(url))
    }

    /// Records the config that the gateway at `url` has sent.
    ///
    /// Gateways that share a store (their database) share their signing keys. So the links to those
    /// that do not answer get the new keys too, and none of them keeps a superseded key trusted.
    pub fn set_config(&mut self, url: &BaseUrl, config: SidecarConfig) {
        for link in self.0.values_mut() {
            if !link.is_answering()
                && let Some(stale) = &mut link.config
                && stale.store_fingerprint == config.store_fingerprint
                && stale.keys != config.keys
            {
                stale.keys = config.keys.clone();
                // Version 0 makes that gateway send its config again once it answers.
                stale.version = 0;
            }
        }
        self.get_or_insert(url).config = Some(config);
    }

    /// Returns the public keys of all gateways. That includes gateways that are down, because their
    /// tickets may still arrive.
    pub fn keys(&self) -> KeySet {
        let configs = self.0.values().filter_map(|link| link.config.as_ref());
        configs.map(|config| config.keys.clone()).collect()
    }

    fn all_except(&self, excluded: &BaseUrl) -> impl Iterator<Item = &Link> {
        let others = self.0.iter().filter(move |(url, _)| *url != excluded);
        others.map(|(_, link)| link)
    }

    fn is_listed(&self, url: &BaseUrl) -> bool {
        self.listed_urls().any(|listed| listed == url)
    }

    /// Returns the URLs of gateways that the answering gateways list. A URL may come more than
    /// once.
    fn listed_urls(&self) -> impl Iterator<Item = &BaseUrl> {
        self.0
            .values()
            .filter(|link| link.is_answering())
            .filter_map(|link| link.config.as_ref())
            .flat_map(|config| &config.gateways)
    }
}

fn combined_view<'a>(links: impl Iterator<Item = &'a Link>) -> GatewayView {
    links
        .map(Link::view)
        .fold(GatewayView::default(), GatewayView::merge)
}
