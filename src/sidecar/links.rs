//! What a sidecar knows of its gateways, all together.
//!
//! It is given some, and they tell it of the others. Two URLs may lead to one gateway, as a load balancer's does.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::protocol::{
    base_url::BaseUrl,
    control::{ReportResponse, SidecarConfig, Stance},
    jwks::KeySet,
    secret::Digest,
};

const MAX_LINKS: usize = 64;

#[derive(Debug, Default)]
pub struct Links(BTreeMap<BaseUrl, Link>);

#[derive(Debug, Default)]
pub struct Link {
    /// It was named at the start, so it is never given up.
    is_given: bool,
    pub briefing: Option<SidecarConfig>,
    pub has_refused: bool,
    /// Stands for the process that it leads to.
    pub leads_to: Option<Digest>,
    pub gateway_id: Option<Arc<str>>,
    /// Of the links to one gateway, one reports.
    pub is_reporting: bool,
    pub acknowledged: u64,
    /// The gateway's last word, while it answers.
    heard: Option<(bool, Stance)>,
}

impl Link {
    pub fn hear(
        &mut self,
        ReportResponse {
            condition,
            reserved,
            retired,
            drained,
            acknowledged,
            ..
        }: &ReportResponse,
    ) {
        let stance = Stance {
            drained: *drained,
            retired: *retired,
            may_send: condition.is_ready() || *reserved > 0,
        };
        (self.heard, self.acknowledged) = (Some((condition.is_ready(), stance)), *acknowledged);
    }

    pub fn is_heard(&self) -> bool {
        self.heard.is_some()
    }

    pub fn lose(&mut self) {
        (self.heard, self.is_reporting) = (None, false);
    }

    pub fn stance(&self) -> Stance {
        self.heard.map(|(_, stance)| stance).unwrap_or_default()
    }
}

impl Links {
    pub fn new(given: &[BaseUrl], peers: &[BaseUrl]) -> Self {
        let link = |url: &BaseUrl| {
            (
                url.clone(),
                Link {
                    is_given: given.contains(url),
                    ..Link::default()
                },
            )
        };
        Self(given.iter().chain(peers).map(link).collect())
    }

    pub fn urls(&self) -> impl Iterator<Item = &BaseUrl> {
        self.0.keys()
    }

    pub fn at(&mut self, url: &BaseUrl) -> &mut Link {
        self.0.entry(url.clone()).or_default()
    }

    pub fn get(&self, url: &BaseUrl) -> Option<&Link> {
        self.0.get(url)
    }

    /// Adds a link for each gateway that a live one has named, and returns their URLs.
    pub fn add_named(&mut self) -> Vec<BaseUrl> {
        let new: BTreeSet<_> = self
            .named()
            .filter(|url| !self.0.contains_key(url))
            .cloned()
            .collect();
        let new: Vec<_> = new
            .into_iter()
            .take(MAX_LINKS.saturating_sub(self.0.len()))
            .collect();
        new.iter().for_each(|url| _ = self.at(url));
        new
    }

    pub fn has_news(&self) -> bool {
        self.0.len() < MAX_LINKS && self.named().any(|url| !self.0.contains_key(url))
    }

    /// For a link that has failed: drops it, if the gateways that do answer no longer name it.
    pub fn give_up(&mut self, url: &BaseUrl) -> bool {
        let is_unwanted = self.0.get(url).is_some_and(|link| !link.is_given)
            && self.named().next().is_some()
            && self.named().all(|named| named != url);
        is_unwanted && self.0.remove(url).is_some()
    }

    /// The other link that reports to the gateway that this one leads to.
    pub fn twin_of(&self, url: &BaseUrl) -> Option<&Link> {
        let gateway = self.0.get(url)?.leads_to;
        self.others(Some(url))
            .find(|link| link.is_reporting && link.leads_to == gateway)
    }

    /// Of all gateways, or of all `but` one.
    pub fn stance(&self, but: Option<&BaseUrl>) -> Stance {
        self.others(but)
            .map(Link::stance)
            .fold(Stance::default(), Stance::or)
    }

    pub fn any_sees_it_ready(&self) -> bool {
        self.0
            .values()
            .any(|link| link.heard.is_some_and(|(is_ready, _)| is_ready))
    }

    pub fn all_have_refused(&self) -> bool {
        self.0
            .values()
            .all(|link| link.has_refused && link.briefing.is_none())
    }

    /// Whether a gateway has published this URL as its own.
    pub fn is_direct(&self, url: &BaseUrl) -> bool {
        self.0.get(url).is_some_and(|link| !link.is_given) || self.named().any(|named| named == url)
    }

    /// A link that is only trying does not count.
    pub fn reaches(&self, gateway: &str) -> bool {
        self.0
            .values()
            .any(|link| link.is_heard() && link.gateway_id.as_deref() == Some(gateway))
    }

    /// The links to the same state that are not being heard get these keys too, so that none keeps a retired one.
    pub fn brief(&mut self, url: &BaseUrl, briefing: SidecarConfig) {
        let unheard = self
            .0
            .values_mut()
            .filter(|link| !link.is_heard())
            .filter_map(|link| link.briefing.as_mut());
        for old in unheard.filter(|old| old.state == briefing.state && old.keys != briefing.keys) {
            // With no version, it is briefed anew once it is heard.
            (old.keys, old.version) = (briefing.keys.clone(), 0);
        }
        self.at(url).briefing = Some(briefing);
    }

    /// Also of the gateways that are down, which may have issued tickets.
    pub fn keys(&self) -> KeySet {
        self.0
            .values()
            .filter_map(|link| Some(link.briefing.as_ref()?.keys.clone()))
            .collect()
    }

    fn others(&self, but: Option<&BaseUrl>) -> impl Iterator<Item = &Link> {
        self.0
            .iter()
            .filter(move |(url, _)| Some(*url) != but)
            .map(|(_, link)| link)
    }

    fn named(&self) -> impl Iterator<Item = &BaseUrl> {
        let live = self.0.values().filter(|link| link.is_heard());
        live.filter_map(|link| link.briefing.as_ref())
            .flat_map(|briefing| &briefing.gateways)
    }
}
