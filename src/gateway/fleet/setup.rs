//! Makes the fleets from the config and from what the state says is already out there.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Instant,
};

use parking_lot::Mutex;
use sha2::{Digest as _, Sha256};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::{Discreet, Fleet, Place, Roll};
use crate::{
    config::{Config, Group, Scaling, Site},
    net::server::Listener,
    provider::Provider,
    scaling::{Inherited, Scaler},
    store::{Intent, Store},
    wire::{base_url::BaseUrl, ids::LaunchId, secret::Digest},
};

/// Of one endpoint, at a time.
const MAX_CALLS: usize = 32;

type Providers = Box<dyn Fn(&Site) -> anyhow::Result<Arc<dyn Provider>>>;

/// What a gateway needs in order to start workers.
pub struct Launcher {
    owner: String,
    intents: Vec<Intent>,
    providers: Providers,
    shared: Arc<Shared>,
}

pub(super) struct Shared {
    pub store: tokio::sync::Mutex<Store>,
    /// Groups of any endpoint may list the same GPUs.
    pub gpus: Mutex<HashMap<String, LaunchId>>,
}

impl Launcher {
    pub async fn new(mut store: Store, providers: Providers) -> anyhow::Result<Self> {
        let (owner, intents) =
            (store.owner(&format!("{:032x}", rand::random::<u128>())).await?, store.intents().await?);
        let gpus = intents.iter().flat_map(|intent| intent.gpus.iter().map(|gpu| (gpu.clone(), intent.id.clone())));
        let shared = Arc::new(Shared { store: store.into(), gpus: Mutex::new(gpus.collect()) });
        Ok(Self { owner, intents, providers, shared })
    }

    /// One for each endpoint that has groups, or has workers from a config that did.
    pub(in crate::gateway) fn fleets(
        &self,
        config: &Config,
        public: &Listener,
    ) -> anyhow::Result<BTreeMap<Arc<str>, Arc<Fleet>>> {
        let grouped = config.endpoints.iter().filter(|endpoint| !endpoint.scaling.groups.is_empty());
        let mut settings: BTreeMap<_, _> =
            grouped.map(|endpoint| (endpoint.name.clone(), endpoint.scaling.clone())).collect();
        self.intents.iter().for_each(|intent| _ = settings.entry(intent.endpoint.clone()).or_default());
        let fleet = |(name, settings): (Arc<str>, Scaling)| {
            let ways = settings.groups.iter().map(|group| way(group, config, public)).collect();
            Ok((name.clone(), Arc::new(self.fleet(name, settings, ways)?)))
        };
        settings.into_iter().map(fleet).collect()
    }

    fn fleet(&self, name: Arc<str>, settings: Scaling, ways: Vec<(BaseUrl, bool, String)>) -> anyhow::Result<Fleet> {
        let (mut places, mut roll, now) = (Vec::<Place>::new(), Roll::default(), Instant::now());
        let mut place_of = |group: &Group| {
            let known =
                places.iter().position(|place| place.site == group.site && place.call_timeout >= group.call_timeout);
            known.map_or_else(
                || {
                    let Group { site, call_timeout, .. } = group.clone();
                    places.push(Place { provider: (self.providers)(&site)?, site, call_timeout });
                    anyhow::Ok(places.len() - 1)
                },
                Ok,
            )
        };
        let sites = settings.groups.iter().map(&mut place_of).collect::<Result<Vec<_>, _>>()?;
        let hash = Sha256::digest(format!("{} {name}", self.owner));
        let mark = u32::from_be_bytes([hash[0], hash[1], hash[2], hash[3]]);
        let mut scaler = Scaler::new(settings.clone(), &sites, mark, rand::random(), now);
        for Intent { id, site, revision, credential, price, gpus, .. } in
            self.intents.iter().filter(|it| it.endpoint == name).cloned()
        {
            let index = settings.groups.iter().position(|group| Some(&*group.name) == id.group_under(mark));
            let has_its_gpus =
                |listed: &[String]| gpus.is_empty() == listed.is_empty() && gpus.iter().all(|gpu| listed.contains(gpu));
            let is_outdated =
                index.is_none_or(|index| ways[index].2 != revision || !has_its_gpus(&settings.groups[index].gpus));
            let price = index.filter(|_| !is_outdated).map_or(price, |index| settings.groups[index].price);
            // A hook's commands may have been mended or moved since, and the old ones may be gone.
            let same_provider = index.filter(|&index| settings.groups[index].site.provider() == site.provider());
            let site = match same_provider.filter(|&index| settings.groups[index].site == site || !can_run(&site)) {
                Some(index) => sites[index],
                None => place_of(&Group::new(name.clone(), site, 0))?,
            };
            roll.by_credential.insert(credential, (id.clone(), price));
            scaler.adopt(Inherited { id, site, price, is_outdated }, now);
        }
        Ok(Fleet {
            discreet: Discreet::about(
                &settings.groups,
                std::env::vars_os().filter_map(|(k, v)| k.into_string().ok().zip(v.into_string().ok())),
            ),
            scaler: Mutex::new(scaler),
            roll: Mutex::new(roll),
            shared: self.shared.clone(),
            call_slots: Semaphore::new(MAX_CALLS),
            closing: CancellationToken::new(),
            name,
            settings,
            places,
            ways,
        })
    }
}

fn can_run(site: &Site) -> bool {
    let Site::Hook(hooks) = site else { return true };
    hooks.stop.first().is_some_and(|program| which::which(program).is_ok())
}

fn way(group: &Group, config: &Config, public: &Listener) -> (BaseUrl, bool, String) {
    let recipe = &group.recipe;
    let from_afar = config.public_url.clone().filter(|_| matches!(group.site, Site::Hook(_)));
    let gateway = recipe.gateway_url.clone().or(from_afar).unwrap_or_else(|| public.local_url());
    // Clients elsewhere can reach neither this machine's loopback nor a container's own network.
    let is_hidden = gateway.ip().is_some_and(|ip| ip.is_loopback())
        && (!public.address.ip().is_loopback() || config.public_url.is_some());
    let relay = recipe.relay.unwrap_or(is_hidden || recipe.network.is_some());
    let definition = serde_json::json!([group.site, recipe, group.gpus_per_worker, gateway, relay]);
    (gateway, relay, Digest::of(&definition.to_string()).hex())
}
