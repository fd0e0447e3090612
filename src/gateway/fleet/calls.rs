//! One call to a provider, with what has to be written down before it and cleared away after it.

use std::{sync::Arc, time::Instant};

use tokio::time::timeout;

use super::{Fleet, Place, discreet::CREDENTIAL_PREFIX, setup::Way};
use crate::{
    config::Group,
    gateway::Gateway,
    http::unix_ms,
    protocol::{ids::LaunchId, secret::Secret},
    provider::LaunchSpec,
    scaling::{Call, CallFailure},
    store::LaunchRecord,
};

impl Fleet {
    /// A start comes with its group, and its GPUs if they were to be had.
    pub(super) async fn call(
        self: Arc<Self>,
        gateway: Arc<Gateway>,
        call: Call,
        id: LaunchId,
        site: usize,
        start: Option<(usize, Option<Vec<String>>)>,
    ) {
        let (
            _slot,
            Place {
                provider,
                call_timeout,
                ..
            },
        ) = (self.call_slots.acquire().await, &self.places[site]);
        self.until_it_may_act(&gateway).await;
        let calling = async {
            match (call, start) {
                (Call::Start, Some((group, gpus))) => {
                    let gpus = gpus.ok_or_else(|| {
                        CallFailure::Refused("other workers have its GPUs".into())
                    })?;
                    let starting = async {
                        let blueprint = self.prepare(&gateway, &id, group, gpus).await?;
                        self.until_it_may_act(&gateway).await;
                        provider.start(&blueprint).await
                    };
                    let given_up = || Err(CallFailure::InDoubt("the gateway is stopping".into()));
                    self.closing
                        .run_until_cancelled(starting)
                        .await
                        .unwrap_or_else(given_up)?
                }
                (Call::Resume, _) => provider.resume(&id).await?,
                (Call::Suspend, _) => provider
                    .suspend(&id)
                    .await
                    .map(|()| gateway.dismiss(&id, "it is a spare"))?,
                (Call::Stop | Call::Start, _) => return provider.stop(&id).await,
            }
            Ok(String::new())
        };
        let result = match timeout(*call_timeout, calling).await {
            Ok(Ok(output)) => Ok(self.discreet.last_lines(&output)),
            Ok(Err(CallFailure::Refused(why))) => {
                Err(CallFailure::Refused(self.discreet.line(&why)))
            }
            Ok(Err(CallFailure::InDoubt(why))) => {
                Err(CallFailure::InDoubt(self.discreet.line(&why)))
            }
            Err(_) => Err(CallFailure::InDoubt(format!(
                "its provider did not answer within call_timeout ({call_timeout:?})"
            ))),
        };
        self.scaler.lock().answered(&id, result, Instant::now());
    }

    pub(super) async fn forget(self: Arc<Self>, gateway: Arc<Gateway>, id: LaunchId) {
        gateway.roll.lock().remove(&id);
        gateway.dismiss(&id, "it has been stopped");
        // The next start finds it gone, and tries this again.
        if let Err(error) = gateway.store.forget(&id, self.epoch).await {
            tracing::warn!("cannot remove {id} from the state: {error:#}");
        }
    }

    /// Whatever happens after this, a restarted gateway knows what to look for.
    async fn prepare(
        &self,
        own: &Gateway,
        id: &LaunchId,
        index: usize,
        gpus: Vec<String>,
    ) -> Result<LaunchSpec, CallFailure> {
        let (
            group,
            Way {
                gateway,
                relay,
                revision,
            },
        ) = (
            self.plan.settings.groups[index].clone(),
            self.plan.ways[index].clone(),
        );
        let credential = Secret::from_random(CREDENTIAL_PREFIX, rand::random());
        let intent = LaunchRecord {
            id: id.clone(),
            endpoint: self.name.clone(),
            site: group.site.clone(),
            credential: credential.digest(),
            price: group.price,
            gpus: gpus.clone(),
            revision,
        };
        let recorded = own
            .store
            .record(&intent, (unix_ms() / 1000).cast_signed(), self.epoch)
            .await;
        recorded.map_err(|error| {
            CallFailure::Refused(format!(
                "the launch cannot be recorded in the state: {error:#}"
            ))
        })?;
        own.roll.lock().add(&intent);
        let (id, endpoint, benchmark) =
            (id.clone(), self.name.clone(), self.plan.settings.benchmark);
        let other_gateways = own.cluster.peer_urls();
        Ok(LaunchSpec {
            id,
            endpoint,
            group,
            gateway,
            other_gateways,
            credential,
            gpus,
            relay,
            benchmark,
        })
    }

    pub(super) fn gpu_room(&self, group: &Group) -> u32 {
        let taken = self.gpus.lock();
        let free = group
            .gpus
            .iter()
            .filter(|gpu| !taken.contains_key(*gpu))
            .count() as u32;
        if group.gpus.is_empty() {
            u32::MAX
        } else {
            free / group.gpus_per_worker
        }
    }

    pub(super) fn take_gpus(&self, id: &LaunchId, group: usize) -> Option<Vec<String>> {
        let (mut taken, group) = (self.gpus.lock(), &self.plan.settings.groups[group]);
        let wanted = group.gpus.len().min(group.gpus_per_worker as usize);
        let free: Vec<_> = group
            .gpus
            .iter()
            .filter(|gpu| !taken.contains_key(*gpu))
            .take(wanted)
            .cloned()
            .collect();
        let free = Some(free).filter(|free| free.len() == wanted)?;
        taken.extend(
            free.iter()
                .map(|gpu| (gpu.clone(), (id.clone(), self.name.clone()))),
        );
        Some(free)
    }
}
