//! Makes a controller, which carries out one endpoint's scaling, from its plan.
//!
//! A new controller adopts, or takes over, the launches that the store (the database) has on
//! record. A launch is one worker that was ordered from a provider, such as Docker. A group is a
//! kind of worker in the config, and a hook is a provider that runs the user's own commands.

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::{Controller, ControllerContext, ProviderEntry};
use crate::{
    config::{Group, ProviderConfig},
    gateway::autoscaler::{gpus::GpuAllocator, plan::ControllerPlan, redactor::OutputRedactor},
    scaling::{AdoptedLaunch, Scaler},
    store::LaunchRecord,
};

/// The most provider calls, other than listings, that one endpoint makes at once, so that a large
/// order does not start hundreds of hook processes or API calls together.
const MAX_CONCURRENT_CALLS: usize = 32;

impl Controller {
    /// Makes the controller. Of `records` it adopts those of the plan's endpoint, whose GPUs and
    /// join tokens replace all that the endpoint had before.
    pub fn new(
        context: Arc<ControllerContext>,
        gpus: Arc<GpuAllocator>,
        plan: ControllerPlan,
        records: &[LaunchRecord],
    ) -> anyhow::Result<Self> {
        let now = Instant::now();
        let endpoint = &plan.endpoint;
        let groups = &plan.settings.groups;
        let mut providers = Vec::new();
        let mut provider_of_group = Vec::new();
        for group in groups {
            provider_of_group.push(find_or_add_provider(&mut providers, group, &context)?);
        }
        let owner_tag = owner_tag_of(&context.store_id, endpoint);
        let first_serial = rand::random();
        let mut scaler = Scaler::new(
            plan.settings.clone(),
            &provider_of_group,
            owner_tag,
            first_serial,
            now,
        );

        gpus.free_endpoint(endpoint);
        let mut adopted = Vec::new();
        for record in records.iter().filter(|record| record.endpoint == *endpoint) {
            let group_name = record.id.group_if_owned_by(owner_tag);
            let group_index = groups
                .iter()
                .position(|group| Some(&*group.name) == group_name);
            // An up-to-date launch takes its group's current price. An outdated one keeps its own.
            let current_group = group_index.filter(|&index| is_up_to_date(record, &plan, index));
            let price = current_group.map_or(record.price, |index| groups[index].price);
            let provider_index = match group_index {
                Some(index) if is_managed_by(record, &groups[index]) => provider_of_group[index],
                _ => {
                    // This stand-in group only carries the recorded provider, and starts nothing.
                    let max_workers = 0;
                    let as_recorded =
                        Group::new(endpoint.clone(), record.provider.clone(), max_workers);
                    find_or_add_provider(&mut providers, &as_recorded, &context)?
                }
            };

            gpus.adopt(&record.gpus, &record.id, endpoint);
            let launch = AdoptedLaunch {
                id: record.id.clone(),
                provider_index,
                price,
                is_outdated: current_group.is_none(),
            };
            scaler.adopt(launch, now);
            adopted.push(LaunchRecord {
                price,
                ..record.clone()
            });
        }
        context
            .launch_tokens
            .replace_for_endpoint(endpoint, &adopted);

        let environment = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Ok(Self {
            redactor: OutputRedactor::new(groups, environment),
            scaler: Arc::new(Mutex::new(scaler)),
            call_permits: Semaphore::new(MAX_CONCURRENT_CALLS),
            shutdown: CancellationToken::new(),
            stopping_all: CancellationToken::new(),
            handover: CancellationToken::new(),
            plan,
            context,
            providers,
            gpus,
        })
    }
}

/// Returns the index of a provider that serves `group`. Groups share one where they can.
fn find_or_add_provider(
    providers: &mut Vec<ProviderEntry>,
    group: &Group,
    context: &ControllerContext,
) -> anyhow::Result<usize> {
    let serves_group = |entry: &ProviderEntry| {
        entry.config == group.provider && entry.call_timeout >= group.call_timeout
    };
    if let Some(index) = providers.iter().position(serves_group) {
        return Ok(index);
    }
    providers.push(ProviderEntry {
        provider: (context.make_provider)(&group.provider)?,
        config: group.provider.clone(),
        call_timeout: group.call_timeout,
    });
    Ok(providers.len() - 1)
}

/// Returns the number that is part of every launch id of one endpoint and store. The number tells
/// these workers from others that the same provider lists. Running workers carry it, so it must not
/// change.
fn owner_tag_of(store_id: &str, endpoint: &str) -> u32 {
    let hash = Sha256::digest(format!("{store_id} {endpoint}"));
    u32::from_be_bytes([hash[0], hash[1], hash[2], hash[3]])
}

/// Tells whether a launch is what its group would start now, on GPUs that the group still lists.
fn is_up_to_date(record: &LaunchRecord, plan: &ControllerPlan, group_index: usize) -> bool {
    let listed_gpus = &plan.settings.groups[group_index].gpus;
    record.revision == plan.groups[group_index].revision
        && record.gpus.is_empty() == listed_gpus.is_empty()
        && record.gpus.iter().all(|gpu| listed_gpus.contains(gpu))
}

/// Tells whether a launch is to be stopped through its group's provider as the config has it now,
/// and not through the provider in its record.
fn is_managed_by(record: &LaunchRecord, group: &Group) -> bool {
    match (&record.provider, &group.provider) {
        (recorded, current) if recorded == current => true,
        // If the recorded stop command has been moved or deleted, only the current one can work.
        (ProviderConfig::Hook(recorded), ProviderConfig::Hook(_)) => recorded
            .stop
            .first()
            .is_none_or(|program| which::which(program).is_err()),
        _ => false,
    }
}
