//! What a sidecar knows of its gateways, all together.
//!
//! It is given some, and they tell it of the others. Two URLs may lead to one gateway, as a load balancer's does.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    ticket::KeySet,
    wire::{
        base_url::BaseUrl,
        control::{Briefing, Receipt, Stance},
        secret::Digest,
    },
};

const MAX_LINKS: usize = 64;

#[derive(Debug, Default)]
pub struct Links(BTreeMap<BaseUrl, Link>);

#[derive(Debug, Default)]
pub struct Link {
    /// It was named at the start, so it is never given up.
    is_given: bool,
    pub briefing: Option<Briefing>,
    pub has_refused: bool,
    /// Stands for the gateway that it leads to.
    pub leads_to: Option<Digest>,
    /// Of the links to one gateway, one reports.
    pub is_reporting: bool,
    pub acknowledged: u64,
    /// The gateway's last word, while it answers.
    heard: Option<(bool, Stance)>,
}

impl Link {
    pub fn hear(&mut self, Receipt { condition, reserved, retired, drained, acknowledged, .. }: &Receipt) {
        let stance = Stance { drained: *drained, retired: *retired, may_send: condition.is_ready() || *reserved > 0 };
        (self.heard, self.acknowledged) = (Some((condition.is_ready(), stance)), *acknowledged);
    }

    pub fn lose(&mut self) {
        (self.heard, self.is_reporting) = (None, false);
    }

    pub fn stance(&self) -> Stance {
        self.heard.map(|(_, stance)| stance).unwrap_or_default()
    }
}

impl Links {
    pub fn given(urls: &[BaseUrl]) -> Self {
        Self(urls.iter().map(|url| (url.clone(), Link { is_given: true, ..Link::default() })).collect())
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
        let new: BTreeSet<_> = self.named().filter(|url| !self.0.contains_key(url)).cloned().collect();
        let new: Vec<_> = new.into_iter().take(MAX_LINKS.saturating_sub(self.0.len())).collect();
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
        self.others(Some(url)).find(|link| link.is_reporting && link.leads_to == gateway)
    }

    /// Of all gateways, or of all `but` one.
    pub fn stance(&self, but: Option<&BaseUrl>) -> Stance {
        self.others(but).map(Link::stance).fold(Stance::default(), Stance::or)
    }

    pub fn any_sees_it_ready(&self) -> bool {
        self.0.values().any(|link| link.heard.is_some_and(|(is_ready, _)| is_ready))
    }

    pub fn all_have_refused(&self) -> bool {
        self.0.values().all(|link| link.has_refused && link.briefing.is_none())
    }

    /// A gateway that is down may have issued tickets. But what it last said must not keep a retired key trusted, so
    /// it counts only while no gateway of the same state answers.
    pub fn keys(&self) -> KeySet {
        let keys = |is_live: bool| {
            let links = self.0.values().filter(move |link| link.is_reporting == is_live);
            links.filter_map(|link| link.briefing.as_ref())
        };
        let is_replaced = |old: &&Briefing| keys(true).any(|live| live.state == old.state);
        keys(true).chain(keys(false).filter(|old| !is_replaced(old))).map(|briefing| briefing.keys.clone()).collect()
    }

    fn others(&self, but: Option<&BaseUrl>) -> impl Iterator<Item = &Link> {
        self.0.iter().filter(move |(url, _)| Some(*url) != but).map(|(_, link)| link)
    }

    fn named(&self) -> impl Iterator<Item = &BaseUrl> {
        let live = self.0.values().filter(|link| link.is_reporting);
        live.filter_map(|link| link.briefing.as_ref()).flat_map(|briefing| &briefing.gateways)
    }
}
