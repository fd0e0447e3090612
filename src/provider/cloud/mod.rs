//! The providers that rent containers by the hour, at Vast.ai and at RunPod.
//!
//! A *launch* is the order for one worker, and its id is the name of its machine at the cloud. The
//! machine runs a stock engine image, downloads usher from the gateway, and joins through a tunnel.
//!
//! | file | job |
//! | --- | --- |
//! | `api`, `vast`, `runpod` | each cloud's calls and replies |
//! | `call`, `client`, `pacer` | making those calls within the cloud's rate limits |
//! | `offers`, `rent` | choosing an offer, and ordering it |
//! | `inventory` | the machines that exist, though the cloud's list may lag |
//! | `boot`, `executable` | what a machine runs, and whether it can |

mod api;
mod boot;
mod call;
mod client;
mod executable;
mod inventory;
mod offers;
mod pacer;
mod rent;
mod runpod;
#[cfg(test)]
mod tests;
mod vast;

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use anyhow::Context;
use http::Method;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

pub use self::api::CloudOffer;
use self::{
    api::{CloudApi, RentedMachine},
    call::CloudCall,
    client::CloudClient,
    inventory::Inventory,
    offers::OfferCache,
    pacer::{CallKind, CallPacer},
};
use super::{LaunchList, LaunchSpec, Provider, ProviderError, ProviderFuture};
use crate::{
    config::{CloudAccount, Group, ProviderConfig},
    protocol::{base_url::BaseUrl, ids::LaunchId, secret::Secret},
};

/// The most pages of one list. This is 10,000 machines at Vast.
const MAX_PAGES: usize = 400;
/// How long a stop waits for a failed machine's log, while that machine is still paid for.
const LOGS_TIMEOUT: Duration = Duration::from_secs(15);
/// The bounds of the time between two regular lists.
const MIN_LIST_INTERVAL: Duration = Duration::from_secs(1);
const MAX_LIST_INTERVAL: Duration = Duration::from_secs(10);
/// The lists that look for a lost order's machine come this many times as often as the regular ones.
const SETTLING_SPEED_UP: u32 = 4;
/// After this many of those lists have failed in a row, the call fails and the order stays in doubt.
const MAX_FAILED_LISTS: u32 = 5;

/// Makes the cloud providers of one process. Those with the same account share its pace and all that
/// is known about it, across groups, endpoints and reloads.
#[derive(Default)]
pub struct CloudSessions {
    /// The sessions by the API's URL and the key's digest.
    by_account: Mutex<HashMap<(BaseUrl, String), Weak<CloudSession>>>,
}

#[derive(Default)]
struct CloudSession {
    pacer: Arc<Mutex<CallPacer>>,
    offers: Mutex<OfferCache>,
    inventory: Mutex<Inventory>,
    /// Held while a machine is chosen and ordered, so that two starts do not choose the same offer.
    renting: tokio::sync::Mutex<()>,
    /// Held while the machines are listed, so that an older list cannot replace a newer one.
    listing: tokio::sync::Mutex<()>,
}

/// Rents workers with one account.
pub struct CloudProvider {
    api: &'static dyn CloudApi,
    client: CloudClient,
    session: Arc<CloudSession>,
}

impl CloudSessions {
    /// Makes the provider that `config` describes, which has to be a cloud.
    pub fn provider(&self, config: &ProviderConfig) -> anyhow::Result<CloudProvider> {
        let (api, account) = api_of(config).context("this provider rents no machines")?;
        let mut sessions = self.by_account.lock();
        sessions.retain(|_, session| session.strong_count() > 0);
        let key = (account.api_url.clone(), account.key_digest.clone());
        let entry = sessions.entry(key).or_default();
        let session = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&session);
        let client = CloudClient {
            cloud: api.profile(),
            account: account.clone(),
            http: crate::http::client::client()?,
            pacer: session.pacer.clone(),
        };
        Ok(CloudProvider {
            api,
            client,
            session,
        })
    }
}

/// Fails if a group (a kind of worker) could rent nothing, because the gateway's executable would not
/// start on its machines, or its cloud would not take its command. It calls no cloud.
pub fn check_rental(group: &Group) -> Result<(), String> {
    let (Some(rental), Some((api, account))) = (&group.template.rental, api_of(&group.provider))
    else {
        return Ok(());
    };
    executable::check(rental)?;
    // The values that only a real launch has are of about these lengths.
    let spec = LaunchSpec {
        id: LaunchId::new(&group.name, 0, 0),
        endpoint: group.name.clone(),
        group: group.clone(),
        gateway: account.api_url.clone(),
        other_gateways: Vec::new(),
        launch_token: Secret::from_random("", Default::default()),
        gpus: Vec::new(),
        relay: true,
        benchmark: false,
        withdrawn: Default::default(),
    };
    boot::container(&spec, rental, api, &account.api_url).map(drop)
}

fn api_of(config: &ProviderConfig) -> Option<(&'static dyn CloudApi, &CloudAccount)> {
    match config {
        ProviderConfig::Vast(account) => Some((&vast::VastApi, account)),
        ProviderConfig::Runpod(account) => Some((&runpod::RunpodApi, account)),
        _ => None,
    }
}

impl Provider for CloudProvider {
    fn start<'a>(&'a self, spec: &'a LaunchSpec) -> ProviderFuture<'a, ()> {
        Box::pin(self.rent(spec))
    }

    fn suspend<'a>(&'a self, _: &'a LaunchId) -> ProviderFuture<'a, ()> {
        let why = "a rented machine cannot be a spare, since others may take its GPU meanwhile";
        Box::pin(async { Err(ProviderError::Refused(why.into())) })
    }

    fn resume<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, ()> {
        self.suspend(id)
    }

    /// Returns no output, since only a failed worker's is worth the calls and the wait.
    fn stop<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, String> {
        let has_failed = false;
        Box::pin(self.remove(id, has_failed))
    }

    fn stop_failed<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, String> {
        let has_failed = true;
        Box::pin(self.remove(id, has_failed))
    }

    fn list(&self) -> ProviderFuture<'_, LaunchList> {
        Box::pin(async {
            self.refresh().await.map_err(ProviderError::Refused)?;
            Ok(self.session.inventory.lock().launches())
        })
    }

    fn list_interval(&self) -> Duration {
        // This leaves nine tenths of the allowed calls for starts and stops.
        let gap = self.client.limit(CallKind::List).gap;
        (10 * gap).clamp(MIN_LIST_INTERVAL, MAX_LIST_INTERVAL)
    }

    fn true_price(&self, id: &LaunchId) -> Option<f64> {
        self.session.inventory.lock().price_of(id)
    }

    fn expect_start(&self, id: &LaunchId, ago: Duration) {
        if let Some(left) = self.client.account.list_lag.checked_sub(ago) {
            let mut inventory = self.session.inventory.lock();
            inventory.await_machine(id, None, Instant::now() + left);
        }
    }
}

impl CloudProvider {
    /// Notes that an order has just made, or may have made, a machine.
    fn await_machine(&self, id: &LaunchId, machine: Option<RentedMachine>) {
        let until = Instant::now() + self.client.account.list_lag;
        let mut inventory = self.session.inventory.lock();
        inventory.await_machine(id, machine, until);
    }

    /// Brings the inventory up to date. Callers that wait together share one list.
    async fn refresh(&self) -> Result<(), String> {
        let called_at = Instant::now();
        let _turn = self.session.listing.lock().await;
        if self.session.inventory.lock().has_list_since(called_at) {
            return Ok(());
        }
        let api = self.api;
        let asked_at = Instant::now();
        let mut machines = Vec::new();
        let mut cursor = None;
        for _ in 0..MAX_PAGES {
            let call = api.list_call(cursor.as_deref());
            let page = self.client.fetch(&call, |reply| api.read_page(reply));
            let page = page.await?;
            machines.extend(page.machines);
            cursor = page.next;
            if cursor.is_none() {
                let mut inventory = self.session.inventory.lock();
                inventory.record_list(machines, asked_at);
                return Ok(());
            }
        }
        Err(format!(
            "{}'s list has over {MAX_PAGES} pages",
            api.profile().name
        ))
    }

    /// Lists until it is known whether a launch has a machine. Fails if the last list does.
    async fn settle(&self, id: &LaunchId) -> Result<(), String> {
        let mut failures_in_a_row = 0;
        loop {
            let result = self.refresh().await;
            failures_in_a_row = if result.is_ok() {
                0
            } else {
                failures_in_a_row + 1
            };
            let is_in_doubt = self.session.inventory.lock().is_in_doubt(id);
            if !is_in_doubt || failures_in_a_row == MAX_FAILED_LISTS {
                return result;
            }
            sleep(self.list_interval() / SETTLING_SPEED_UP).await;
        }
    }

    /// Removes every machine of a launch. If it has failed, returns its last output, and has its host
    /// avoided.
    async fn remove(&self, id: &LaunchId, has_failed: bool) -> Result<String, ProviderError> {
        let api = self.api;
        if self.client.account.api_key.is_none() {
            // A stop that kept failing would keep the worker's token valid, and so its machine alive.
            tracing::warn!(
                "{id} cannot be removed, since the config no longer has an api_key for {0}. It \
                 removes itself after its orphan_timeout; check that at {0}",
                api.profile().name
            );
            return Ok(String::new());
        }
        // The machines that are known already are removed even if the list fails.
        let listed = self.settle(id).await;
        let machines = self.session.inventory.lock().machines_of(id).to_vec();
        let mut output = String::new();
        for machine in &machines {
            if has_failed {
                let offers = &self.session.offers;
                offers
                    .lock()
                    .record_failed_host(&machine.host, Instant::now());
                let logs = timeout(LOGS_TIMEOUT, api.logs(&self.client, &machine.id));
                output.extend(logs.await.ok().flatten());
            }
            let destroyed = self.destroy(&machine.id).await;
            destroyed.map_err(ProviderError::OutcomeUnknown)?;
            self.session.offers.lock().forget_searches();
        }
        self.session.inventory.lock().record_removal(id);
        listed.map_err(ProviderError::OutcomeUnknown)?;
        Ok(output)
    }

    async fn destroy(&self, machine_id: &str) -> Result<(), String> {
        let call = CloudCall {
            kind: CallKind::Destroy,
            method: Method::DELETE,
            path: self.api.machine_path(machine_id),
            body: None,
        };
        let reply = self.client.call(&call, None).await?;
        if reply.shows_machine_gone() {
            Ok(())
        } else {
            Err(self.client.explain(&reply))
        }
    }
}
