//! Keeps the bare engines in the pools in step with the config.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::time::{sleep, timeout};

use super::{
    Directory, Gateway, TICK,
    chores::every,
    endpoint::Endpoint,
    members::{Link, Member},
};
use crate::{
    config::BareWorker,
    pool::{WorkerKind, WorkerSpec},
    relay::Relay,
    wire::base_url::BaseUrl,
};

const LOOK_EVERY: Duration = Duration::from_millis(250);

pub struct BareWorkers {
    gateway: Arc<Gateway>,
    /// By endpoint and URL.
    kept: HashMap<(Arc<str>, BaseUrl), (BareWorker, Arc<Member>)>,
    made_for: Weak<Directory>,
}

impl BareWorkers {
    pub fn start(gateway: Arc<Gateway>) -> Self {
        let mut workers = Self { gateway, kept: HashMap::new(), made_for: Weak::new() };
        workers.align();
        workers
    }

    pub async fn keep_in_step(mut self) {
        let mut ticks = every(LOOK_EVERY);
        loop {
            ticks.tick().await;
            self.align();
        }
    }

    fn align(&mut self) {
        let (gateway, directory) = (&self.gateway, self.gateway.directory());
        if std::mem::replace(&mut self.made_for, Arc::downgrade(&directory)).ptr_eq(&self.made_for) {
            return;
        }
        let (mut earlier, mut new) = (std::mem::take(&mut self.kept), Vec::new());
        for (name, endpoint) in &directory.endpoints {
            for bare in &endpoint.settings().workers {
                let place = (name.clone(), bare.engine.url.clone());
                // Not by its name, which by default is its place in the list.
                let is_same = |(old, member): &(BareWorker, Arc<Member>)| {
                    (&old.engine, old.price) == (&bare.engine, bare.price) && Arc::ptr_eq(&member.endpoint, endpoint)
                };
                match earlier.get(&place).is_some_and(is_same) {
                    true => self.kept.extend(earlier.remove_entry(&place)),
                    false => new.push((place, bare.clone(), endpoint)),
                }
            }
        }
        earlier.into_values().for_each(|(_, member)| gateway.see_off(member, "it is no longer listed"));
        for (place, bare, endpoint) in new {
            self.kept.extend(gateway.add_bare(&bare, endpoint).map(|member| (place, (bare, member))));
        }
    }
}

impl Gateway {
    fn add_bare(&self, BareWorker { id, price, engine }: &BareWorker, endpoint: &Arc<Endpoint>) -> Option<Arc<Member>> {
        let relay = Relay::new(self.http.clone(), engine.clone(), endpoint.name.clone(), endpoint.settings().terms);
        // Its forerunner may still be draining.
        let id = if self.members.get(id.as_str()).is_some() { id.with_suffix(rand::random()) } else { id.clone() };
        let spec = WorkerSpec { id, url: engine.url.clone(), price: *price, kind: WorkerKind::Bare, launch: None };
        let (member, _) = self.members.add(self.member(spec, endpoint, Link::Bare(relay.clone())), usize::MAX).ok()?;
        self.watch_engine(member.clone(), relay);
        Some(member)
    }

    /// Removes a worker once it has finished its requests, or `drain_timeout` is up.
    pub(super) fn see_off(self: &Arc<Self>, member: Arc<Member>, why: &'static str) {
        let is_busy =
            |member: &Member| member.endpoint.drain(&member.spec.id, true).is_some_and(|status| status.in_flight > 0);
        if !is_busy(&member) {
            return self.members.remove(&member.spec.id, why);
        }
        let (gateway, patience) = (self.clone(), self.directory().config.drain_timeout);
        tokio::spawn(member.gone.clone().run_until_cancelled_owned(async move {
            let _ = timeout(patience, async {
                while is_busy(&member) {
                    sleep(TICK).await
                }
            })
            .await;
            gateway.members.remove(&member.spec.id, why);
        }));
    }
}
