//! Makes a fleet from the config and from what the state says is already out there.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Instant};

use parking_lot::Mutex;
use sha2::{Digest as _, Sha256};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::{Discreet, Fleet, Place};
use crate::{
    config::{Config, Group, ProviderConfig, Scaling},
    gateway::Gateway,
    protocol::{base_url::BaseUrl, ids::LaunchId, secret::Digest},
    provider::Provider,
    scaling::{Inherited, Scaler},
    store::LaunchRecord,
};

/// Of one endpoint, at a time.
const MAX_CALLS: usize = 32;

pub type Providers =
    Box<dyn Fn(&ProviderConfig) -> anyhow::Result<Arc<dyn Provider>> + Send + Sync>;

/// Each GPU that is in use, with its launch and that launch's endpoint. Groups of any endpoint may list the same ones.
pub(super) type Gpus = Mutex<HashMap<String, (LaunchId, Arc<str>)>>;

pub(super) struct Launcher {
    providers: Providers,
    gpus: Arc<Gpus>,
    listen: SocketAddr,
}

/// All that a fleet takes from the config.
#[derive(PartialEq)]
pub(super) struct Plan {
    pub settings: Scaling,
    /// One for each group.
    pub ways: Vec<Way>,
}

/// Where a group's workers find the gateway and whether they are relayed, and a digest of the group's definition.
#[derive(Clone, PartialEq)]
pub(super) struct Way {
    pub gateway: BaseUrl,
    pub relay: bool,
    pub revision: String,
}

impl Launcher {
    pub fn new(providers: Providers, listen: SocketAddr) -> Self {
        Self {
            providers,
            gpus: Arc::default(),
            listen,
        }
    }

    /// An endpoint that has left the config has no groups, so its workers are stopped.
    pub fn plan(&self, gateway: &Gateway, config: &Config, endpoint: &str) -> Plan {
        let settings = config
            .endpoints
            .iter()
            .find(|it| *it.name == *endpoint)
            .map(|it| it.scaling.clone())
            .unwrap_or_default();
        Plan {
            ways: settings
                .groups
                .iter()
                .map(|group| self.way(group, gateway, config))
                .collect(),
            settings,
        }
    }

    pub fn fleet(
        &self,
        gateway: &Gateway,
        name: Arc<str>,
        plan: Plan,
        epoch: Option<i64>,
        intents: &[LaunchRecord],
    ) -> anyhow::Result<Fleet> {
        let (Plan { settings, ways }, mut places, now) =
            (&plan, Vec::<Place>::new(), Instant::now());
        let mut place_of = |group: &Group| {
            let known = places.iter().position(|place| {
                place.site == group.site && place.call_timeout >= group.call_timeout
            });
            known.map_or_else(
                || {
                    let Group {
                        site, call_timeout, ..
                    } = group.clone();
                    places.push(Place {
                        provider: (self.providers)(&site)?,
                        site,
                        call_timeout,
                    });
                    anyhow::Ok(places.len() - 1)
                },
                Ok,
            )
        };
        let sites = settings
            .groups
            .iter()
            .map(&mut place_of)
            .collect::<Result<Vec<_>, _>>()?;
        let hash = Sha256::digest(format!("{} {name}", gateway.cluster.owner));
        let mark = u32::from_be_bytes([hash[0], hash[1], hash[2], hash[3]]);
        let mut scaler = Scaler::new(settings.clone(), &sites, mark, rand::random(), now);
        let mut own: Vec<_> = intents
            .iter()
            .filter(|intent| intent.endpoint == name)
            .cloned()
            .collect();
        self.gpus
            .lock()
            .retain(|_, (_, endpoint)| *endpoint != name);
        for intent in &mut own {
            let LaunchRecord {
                id,
                site,
                revision,
                price,
                gpus,
                ..
            } = intent.clone();
            let index = settings
                .groups
                .iter()
                .position(|group| Some(&*group.name) == id.group_under(mark));
            let has_its_gpus = |listed: &[String]| {
                gpus.is_empty() == listed.is_empty() && gpus.iter().all(|gpu| listed.contains(gpu))
            };
            let is_outdated = index.is_none_or(|index| {
                ways[index].revision != revision || !has_its_gpus(&settings.groups[index].gpus)
            });
            let price = index
                .filter(|_| !is_outdated)
                .map_or(price, |index| settings.groups[index].price);
            // A hook's commands may have been mended or moved since, and the old ones may be gone.
            let same_provider =
                index.filter(|&index| settings.groups[index].site.provider() == site.provider());
            let site = match same_provider
                .filter(|&index| settings.groups[index].site == site || !can_run(&site))
            {
                Some(index) => sites[index],
                None => place_of(&Group::new(name.clone(), site, 0))?,
            };
            intent.price = price;
            self.gpus.lock().extend(
                gpus.into_iter()
                    .map(|gpu| (gpu, (id.clone(), name.clone()))),
            );
            scaler.adopt(
                Inherited {
                    id,
                    site,
                    price,
                    is_outdated,
                },
                now,
            );
        }
        gateway.set_roll(&own, Some(&name));
        Ok(Fleet {
            discreet: Discreet::about(
                &settings.groups,
                std::env::vars_os()
                    .filter_map(|(k, v)| k.into_string().ok().zip(v.into_string().ok())),
            ),
            scaler: Mutex::new(scaler),
            gpus: self.gpus.clone(),
            call_slots: Semaphore::new(MAX_CALLS),
            stopping: CancellationToken::new(),
            closing: CancellationToken::new(),
            handing_over: CancellationToken::new(),
            name,
            plan,
            epoch,
            places,
        })
    }

    fn way(&self, group: &Group, own: &Gateway, config: &Config) -> Way {
        let recipe = &group.recipe;
        let from_afar = config
            .public_url
            .clone()
            .or(config.advertise.clone())
            .filter(|_| matches!(group.site, ProviderConfig::Hook(_)));
        let gateway = recipe
            .gateway_url
            .clone()
            .or(from_afar)
            .unwrap_or_else(|| own.local_url.clone());
        // Clients elsewhere can reach neither this machine's loopback nor a container's own network.
        let is_hidden = gateway.ip().is_some_and(|ip| ip.is_loopback())
            && (!self.listen.ip().is_loopback() || config.public_url.is_some());
        let relay = recipe
            .relay
            .unwrap_or(is_hidden || recipe.network.is_some());
        // Among several gateways a worker finds the others by itself, and a new leader must not replace it.
        let known_gateway = Some(&gateway).filter(|_| !own.store.is_shared());
        let definition = serde_json::json!([
            group.site,
            recipe,
            group.gpus_per_worker,
            known_gateway,
            relay
        ]);
        Way {
            revision: Digest::of(&definition.to_string()).hex(),
            gateway,
            relay,
        }
    }
}

fn can_run(site: &ProviderConfig) -> bool {
    let ProviderConfig::Hook(hooks) = site else {
        return true;
    };
    hooks
        .stop
        .first()
        .is_some_and(|program| which::which(program).is_ok())
}
