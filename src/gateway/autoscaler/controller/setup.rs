//! Makes a controller, which carries out one endpoint's scaling, from its plan.
//!
//! After a reload, a controller goes on with the scaler of the one before it. Otherwise it adopts,
//! or takes over, the launches that the store (the database) has on record.
//!
//! A launch is one worker that was ordered from a provider, such as Docker. A group is a kind of
//! worker in the config, and a hook is a provider that runs the user's own commands.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{Controller, ControllerContext, ProviderEntry, Shared, snapshot_of};
use crate::{
    clock::unix_ms,
    config::{Group, ProviderConfig, ScalingConfig},
    gateway::autoscaler::{
        cloud_keys::with_key,
        plan::ControllerPlan,
        redactor::OutputRedactor,
        version_book::{PreviousDefinition, VersionBook},
    },
    protocol::ids::LaunchId,
    scaling::{AdoptedLaunch, Definition, GpuLedger, GroupSetup, Placement, Scaler},
    store::LaunchRecord,
};

/// The most provider calls, other than listings, that one endpoint makes at once, so that a large
/// order does not start hundreds of hook processes or API calls together.
const MAX_CONCURRENT_CALLS: usize = 32;

/// What the store has on one endpoint.
pub struct Stored<'a> {
    pub launches: Vec<&'a LaunchRecord>,
    /// When each launch was ordered, in Unix seconds. It may have other endpoints' launches too.
    pub ordered_at: &'a HashMap<LaunchId, i64>,
    pub book: VersionBook,
}

/// A plan's groups with their providers, ready to be given to a scaler.
struct Groups {
    providers: Vec<ProviderEntry>,
    setups: Vec<GroupSetup>,
    previous: Vec<Option<PreviousDefinition>>,
}

impl Controller {
    /// Makes a controller that adopts the stored launches, whose GPUs and join tokens replace all
    /// that the endpoint had before.
    pub fn new(
        context: Arc<ControllerContext>,
        gpus: Arc<Mutex<GpuLedger>>,
        plan: ControllerPlan,
        stored: Stored,
    ) -> anyhow::Result<Self> {
        let now = Instant::now();
        let endpoint = &plan.endpoint;
        let shared = Shared::new(&context, endpoint, stored.book);
        let mut groups = Groups::new(&plan, &shared, &stored.launches, &context)?;
        let owner_tag = owner_tag_of(&context.store_id, endpoint);
        let first_serial = rand::random();
        let mut scaler = Scaler::new(ScalingConfig::default(), &[], owner_tag, first_serial, now);
        let unplaced = |_: &LaunchId, provider_index| Placement {
            provider_index,
            gpus: None,
        };
        scaler.configure(plan.settings.clone(), groups.setups.clone(), unplaced, now);

        // One lock covers both, so that no other endpoint finds these GPUs free in between.
        let mut ledger = gpus.lock();
        ledger.free_endpoint(endpoint);
        for record in &stored.launches {
            let host = record.provider.hosts().first();
            ledger.adopt(&record.id, endpoint, host, &record.gpus);
        }
        drop(ledger);
        for record in &stored.launches {
            let provider_index =
                groups.provider_for(&record.id, &record.provider, &plan, &shared, &context)?;
            let ordered_at = stored.ordered_at.get(&record.id);
            let entry = &groups.providers[provider_index];
            let age = ordered_at.and_then(|&at| time_since(at));
            if let Some(age) = age {
                let ended_ago = age.saturating_sub(entry.call_timeout);
                entry.provider.expect_start(&record.id, ended_ago);
            }
            let time_left = age.and_then(|age| start_time_left(entry, age));
            let launch = AdoptedLaunch {
                id: record.id.clone(),
                placement: Placement {
                    provider_index,
                    gpus: Some(record.gpus.clone()),
                },
                price: record.price,
                revision: record.revision.as_str().into(),
                may_be_starting_until: time_left.and_then(|left| now.checked_add(left)),
            };
            scaler.adopt(launch, now);
        }
        let adopted = with_present_prices(&stored.launches, &scaler);
        context
            .launch_tokens
            .replace_for_endpoint(endpoint, &adopted);

        let scaler = Arc::new(Mutex::new(scaler));
        Ok(Self::assemble(
            context,
            gpus,
            plan,
            scaler,
            Arc::new(shared),
            groups,
        ))
    }

    /// Makes the controller that goes on with this one's scaler and provider calls, under the plan
    /// of a reloaded config. This controller must not be running. If that fails, nothing changes.
    pub fn reloaded(
        &self,
        plan: ControllerPlan,
        launches: &[&LaunchRecord],
    ) -> anyhow::Result<Self> {
        let context = &self.context;
        self.update_book();
        let mut groups = Groups::new(&plan, &self.shared, launches, context)?;
        let mut scaler = self.scaler.lock();
        let mut provider_indexes = HashMap::new();
        for (id, index) in scaler.launch_providers() {
            let provider = &self.providers[index].config;
            let new_index = groups.provider_for(id, provider, &plan, &self.shared, context)?;
            let entry = &groups.providers[new_index];
            if entry.config != *provider {
                // With a rotated key, the provider knows nothing of the orders made with the old one.
                entry.provider.expect_start(id, Duration::ZERO);
            }
            provider_indexes.insert(id.clone(), new_index);
        }
        let place = |id: &LaunchId, _| Placement {
            provider_index: provider_indexes[id],
            gpus: Some(self.gpus.lock().held_by(id)),
        };
        scaler.configure(
            plan.settings.clone(),
            groups.setups.clone(),
            place,
            Instant::now(),
        );
        let repriced = with_present_prices(launches, &scaler);
        drop(scaler);

        for record in &repriced {
            context.launch_tokens.add(record);
        }
        Ok(Self::assemble(
            context.clone(),
            self.gpus.clone(),
            plan,
            self.scaler.clone(),
            self.shared.clone(),
            groups,
        ))
    }

    fn assemble(
        context: Arc<ControllerContext>,
        gpus: Arc<Mutex<GpuLedger>>,
        plan: ControllerPlan,
        scaler: Arc<Mutex<Scaler>>,
        shared: Arc<Shared>,
        groups: Groups,
    ) -> Self {
        let mut definitions = plan.settings.groups.clone();
        let previous = groups.previous.iter().flatten();
        definitions.extend(previous.map(|previous| previous.group.clone()));
        Self {
            redactor: OutputRedactor::new(&definitions, shared.environment.iter().cloned()),
            shutdown: CancellationToken::new(),
            handover: CancellationToken::new(),
            providers: groups.providers,
            previous: groups.previous,
            plan,
            scaler,
            shared,
            context,
            gpus,
        }
    }
}

impl Shared {
    fn new(context: &ControllerContext, endpoint: &str, book: VersionBook) -> Self {
        let environment = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        // A closed tracker still takes tasks, and can be waited on until it has none.
        let calls = TaskTracker::new();
        calls.close();
        let snapshot = snapshot_of(context.endpoints.get(endpoint).as_deref());
        Self {
            calls,
            call_permits: Semaphore::new(MAX_CONCURRENT_CALLS),
            stopping_all: CancellationToken::new(),
            ended: CancellationToken::new(),
            starts_withdrawn: CancellationToken::new(),
            timed_out_starts: Mutex::default(),
            earlier_requests: snapshot.traffic.requests,
            book: Mutex::new(book),
            saved_book: Mutex::default(),
            environment: environment.collect(),
        }
    }
}

impl Groups {
    fn new(
        plan: &ControllerPlan,
        shared: &Shared,
        launches: &[&LaunchRecord],
        context: &ControllerContext,
    ) -> anyhow::Result<Self> {
        let mut groups = Self {
            providers: Vec::new(),
            setups: Vec::new(),
            previous: Vec::new(),
        };
        let has_launch = |revision: &str| launches.iter().any(|record| record.revision == revision);
        let mut book = shared.book.lock();
        book.follow_rename(plan);
        for (index, group) in plan.settings.groups.iter().enumerate() {
            let (provider_index, host_providers) = groups.add_providers_of(group, context)?;
            let (record, previous) = book.look_up(plan, index, has_launch, &shared.environment);
            // A previous definition whose provider cannot be made is of no use.
            let definition = previous.as_ref().and_then(|previous| {
                let (provider_index, host_providers) =
                    groups.add_providers_of(&previous.group, context).ok()?;
                Some(Definition {
                    config: previous.group.clone(),
                    revision: previous.plan.revision.as_str().into(),
                    provider_index,
                    host_providers,
                })
            });
            groups.previous.push(previous);
            groups.setups.push(GroupSetup {
                revision: plan.groups[index].revision.as_str().into(),
                provider_index,
                host_providers,
                previous: definition,
                record,
            });
        }
        Ok(groups)
    }

    /// Returns the index of a group's provider, and that of each of its hosts' providers. A group
    /// with hosts has no provider of its own, so its first host's stands in.
    fn add_providers_of(
        &mut self,
        group: &Group,
        context: &ControllerContext,
    ) -> anyhow::Result<(usize, Vec<usize>)> {
        let mut add = |config: &ProviderConfig| {
            find_or_add_provider(&mut self.providers, config, group.call_timeout, context)
        };
        let hosts = group.provider.for_each_host();
        let host_providers: Vec<_> = hosts.iter().map(&mut add).collect::<Result<_, _>>()?;
        let provider_index = match host_providers.first() {
            Some(first) => *first,
            None => add(&group.provider)?,
        };
        Ok((provider_index, host_providers))
    }

    /// Returns the index of the provider that is to manage a launch which `recorded` has started.
    fn provider_for(
        &mut self,
        id: &LaunchId,
        recorded: &ProviderConfig,
        plan: &ControllerPlan,
        shared: &Shared,
        context: &ControllerContext,
    ) -> anyhow::Result<usize> {
        let mut groups = plan.settings.groups.iter().zip(&self.setups);
        let own = groups.find(|(group, _)| *group.name == *id.group());
        let own_provider = own.map(|(group, _)| &group.provider);
        let recorded = &with_key(recorded, own_provider, &plan.clouds, &shared.environment);
        if let Some((group, setup)) = own {
            // A host that is still listed is reached with the present options.
            let previous_hosts = setup.previous.iter().flat_map(|old| &old.host_providers);
            let mut hosts = setup.host_providers.iter().chain(previous_hosts);
            let is_its_host =
                |index: &&usize| self.providers[**index].config.hosts() == recorded.hosts();
            if let Some(index) = hosts.find(is_its_host) {
                return Ok(*index);
            }
            if is_managed_by(recorded, group) {
                return Ok(setup.provider_index);
            }
            if let Some(previous) = &setup.previous
                && previous.config.provider == *recorded
            {
                return Ok(previous.provider_index);
            }
        }
        // This stand-in group only gives the recorded provider's default timeout.
        let max_workers = 0;
        let as_recorded = Group::new(plan.endpoint.clone(), recorded.clone(), max_workers);
        find_or_add_provider(
            &mut self.providers,
            recorded,
            as_recorded.call_timeout,
            context,
        )
    }
}

/// Returns the records of the launches that the scaler has, with the prices that it gives them.
fn with_present_prices(launches: &[&LaunchRecord], scaler: &Scaler) -> Vec<LaunchRecord> {
    let repriced = launches.iter().filter_map(|&record| {
        Some(LaunchRecord {
            price: scaler.price_of(&record.id)?,
            ..record.clone()
        })
    });
    repriced.collect()
}

fn time_since(unix_seconds: i64) -> Option<Duration> {
    let seconds = (unix_ms() / 1000).saturating_sub(unix_seconds.try_into().ok()?);
    Some(Duration::from_secs(seconds))
}

/// Returns for how much longer a start that was ordered `age` ago may take effect. Only a hook's
/// work can outlast the gateway that began it.
fn start_time_left(provider: &ProviderEntry, age: Duration) -> Option<Duration> {
    if !matches!(provider.config, ProviderConfig::Hook(_)) {
        return None;
    }
    provider.call_timeout.checked_sub(age)
}

/// Returns the index of a provider with this config and at least this timeout. Groups share one where they can.
fn find_or_add_provider(
    providers: &mut Vec<ProviderEntry>,
    config: &ProviderConfig,
    call_timeout: Duration,
    context: &ControllerContext,
) -> anyhow::Result<usize> {
    let serves_group =
        |entry: &ProviderEntry| entry.config == *config && entry.call_timeout >= call_timeout;
    if let Some(index) = providers.iter().position(serves_group) {
        return Ok(index);
    }
    providers.push(ProviderEntry {
        provider: (context.make_provider)(config)?,
        config: config.clone(),
        call_timeout,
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

/// Tells whether a launch is to be stopped through its group's provider as the config has it now,
/// and not through the `recorded` one, which started it.
fn is_managed_by(recorded: &ProviderConfig, group: &Group) -> bool {
    match (recorded, &group.provider) {
        (recorded, current) if recorded == current => true,
        // If the recorded stop command has been moved or deleted, only the current one can work.
        (ProviderConfig::Hook(recorded), ProviderConfig::Hook(_)) => recorded
            .stop
            .first()
            .is_none_or(|program| which::which(program).is_err()),
        _ => false,
    }
}
