//! Keeps the bare engines in the pools in step with the config, and with what discovery finds.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::time::{sleep, timeout};

use super::{
    Directory, Gateway, TICK,
    endpoint::Endpoint,
    every,
    members::{Link, Member},
    search::Search,
};
use crate::{
    config::{BareWorker, Config},
    engine::EngineDriver,
    protocol::base_url::BaseUrl,
    routing::WorkerSpec,
};

/// Between the first probes of workers that come together. A thousand at once would all time out, and all try again.
const STAGGER: Duration = Duration::from_millis(2);
const LOOK_EVERY: Duration = Duration::from_millis(250);

pub struct BareWorkers {
    gateway: Arc<Gateway>,
    /// By endpoint and URL.
    kept: HashMap<(Arc<str>, BaseUrl), (BareWorker, Arc<Member>)>,
    searches: Vec<Search>,
    made_for: Weak<Directory>,
}

impl BareWorkers {
    pub fn start(gateway: Arc<Gateway>) -> Self {
        let mut workers = Self {
            gateway,
            kept: HashMap::new(),
            searches: Vec::new(),
            made_for: Weak::new(),
        };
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
        let directory = self.gateway.directory();
        if !std::mem::replace(&mut self.made_for, Arc::downgrade(&directory)).ptr_eq(&self.made_for)
        {
            self.restart_searches(&directory.config);
        } else if !self
            .searches
            .iter()
            .any(|search| search.found.has_changed().unwrap_or(false))
        {
            return;
        }
        let (gateway, mut earlier, mut listed) = (
            &self.gateway,
            std::mem::take(&mut self.kept),
            HashSet::new(),
        );
        let mut to_add = Vec::new();
        for (name, endpoint) in &directory.endpoints {
            let searches = self
                .searches
                .iter_mut()
                .filter(|search| search.settings.endpoint == *name);
            let found = searches.flat_map(|search| search.found.borrow_and_update().clone());
            for bare in endpoint.settings().workers.iter().cloned().chain(found) {
                let place = (name.clone(), bare.engine.url.clone());
                // Not by its name, which by default is its place in the list.
                let is_same = |(old, member): &(BareWorker, Arc<Member>)| {
                    (&old.engine, old.price) == (&bare.engine, bare.price)
                        && Arc::ptr_eq(&member.endpoint, endpoint)
                };
                match (
                    listed.insert(place.clone()),
                    earlier.get(&place).is_some_and(is_same),
                ) {
                    (true, true) => self.kept.extend(earlier.remove_entry(&place)),
                    (true, false) => to_add.push((place, bare, endpoint)),
                    (false, _) => {}
                }
            }
        }
        earlier
            .into_values()
            .for_each(|(_, member)| gateway.see_off(member, "it is no longer listed"));
        for (turn, (place, bare, endpoint)) in (0..).zip(to_add) {
            self.kept.extend(
                gateway
                    .add_bare(&bare, endpoint, turn * STAGGER)
                    .map(|member| (place, (bare, member))),
            );
        }
    }

    /// A table that has changed keeps the engines of the old one until it has found its own.
    fn restart_searches(&mut self, config: &Config) {
        let wanted = || {
            config
                .endpoints
                .iter()
                .flat_map(|endpoint| &endpoint.discover)
        };
        let ended: Vec<_> = self
            .searches
            .extract_if(.., |search| wanted().all(|it| *it != search.settings))
            .collect();
        for settings in wanted() {
            if self
                .searches
                .iter()
                .all(|search| search.settings != *settings)
            {
                let forerunners = ended
                    .iter()
                    .filter(|search| search.settings.endpoint == settings.endpoint);
                let so_far = forerunners
                    .flat_map(|search| search.found.borrow().clone())
                    .collect();
                self.searches
                    .push(Search::start(settings, &config.worker_networks, so_far));
            }
        }
    }
}

impl Gateway {
    fn add_bare(
        &self,
        BareWorker { id, price, engine }: &BareWorker,
        endpoint: &Arc<Endpoint>,
        delay: Duration,
    ) -> Option<Arc<Member>> {
        let relay = EngineDriver::new(
            crate::engine::Engine::new(self.http.clone(), engine.clone()),
            endpoint.name.clone(),
            endpoint.settings().terms,
        );
        // Its forerunner may still be draining.
        let id = if self.members.get(id.as_str()).is_some() {
            id.with_suffix(rand::random())
        } else {
            id.clone()
        };
        let spec = WorkerSpec {
            id,
            url: engine.url.clone(),
            price: *price,
            has_sidecar: false,
            relayed: true,
            launch: None,
        };
        let added = self.members.add(
            self.member(spec, endpoint, Link::Bare(relay.clone())),
            self.directory().config.max_workers,
        );
        let (member, _) = added
            .inspect_err(|error| {
                tracing::warn!("leaving out the engine at {}: {error}", engine.url)
            })
            .ok()?;
        self.watch_engine(member.clone(), relay, delay);
        Some(member)
    }

    /// Removes a worker once it has finished its requests, or `drain_timeout` is up.
    pub(super) fn see_off(self: &Arc<Self>, member: Arc<Member>, why: &'static str) {
        let is_busy = |member: &Member| {
            member
                .endpoint
                .drain(&member.spec.id, true)
                .is_some_and(|status| status.in_flight > 0)
        };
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
