//! Copies a gateway's books (what it knows only in memory) out of one process and into another.

use std::{collections::HashMap, sync::Arc, time::Instant};

use parking_lot::Mutex;

use super::{
    messages::{Books, Holdings, Preview, RequestRecords, WorkerName},
    state::BooksState,
};
use crate::{
    gateway::{Gateway, workers::WorkerHandle},
    limits::{IndexedResponse, ResponseIndex},
    protocol::ids::WorkerId,
    slots::Loan,
};

/// Which records to read.
#[derive(Clone, Copy)]
pub enum Selection {
    All,
    /// Those that were added since the last reading.
    New,
}

impl Selection {
    fn of<V: Clone>(self, index: &mut ResponseIndex<V>) -> Vec<IndexedResponse<V>> {
        match self {
            Self::All => index.export(),
            Self::New => index.take_changes(),
        }
    }
}

pub fn preview(gateway: &Gateway) -> Preview {
    Preview {
        gateway_id: Some(gateway.id.clone()),
        engine_ids: engine_ids(gateway),
        ready_engines: ready_engines(gateway),
        pyworkers: gateway.vast.export_pyworkers(),
    }
}

/// Lists the bare engines that would take a request.
pub fn ready_engines(gateway: &Gateway) -> Vec<WorkerName> {
    let mut workers = gateway.registry.all();
    workers.retain(|worker| !worker.spec.has_sidecar && worker.is_ready());
    workers
        .iter()
        .map(|worker| WorkerName::of(worker))
        .collect()
}

/// Returns the books, and from then on leaves the billing of sidecars' requests, the spending of
/// relay tickets and the lending of slots to the successor.
pub fn close(gateway: &Gateway) -> Books {
    // This lock keeps any round of an earlier predecessor from coming in between.
    let borrowers = gateway.handover.borrowers.lock();
    *gateway.handover.books.write() = BooksState::Closed {
        tickets_to_check: Mutex::default(),
    };
    gateway.usage.marks().is_frozen = true;
    let billing_marks = gateway.usage.marks().all();

    let records = read_records(gateway, Selection::All);
    let own_holdings = Holdings {
        loans: trim_loans(gateway),
        in_progress: in_progress_of(&records),
        queued: queued_requests(gateway),
    };
    let mut borrowers = borrowers.export();
    borrowers.push((gateway.handover.process, own_holdings));

    let workers = gateway.registry.all();
    let relays = workers
        .iter()
        .filter_map(|worker| Some((WorkerName::of(worker), worker.export_relay()?)));
    Books {
        billing_marks,
        sidecars: gateway.sidecars.export(),
        sidecar_config_version: gateway.sidecars.configs.version(),
        join_tokens: join_tokens(gateway),
        relays: relays.collect(),
        borrowers,
        records,
        unsaved_drains: gateway.registry.unsaved_drains(),
    }
}

/// Undoes [`close`], after a successor has failed. The sidecars are still repeating the requests
/// that finished meanwhile.
pub fn reopen(gateway: &Gateway) {
    let borrowers = gateway.handover.borrowers.lock();
    *gateway.handover.books.write() = BooksState::Open;
    gateway.usage.marks().is_frozen = false;
    borrowers.apply(gateway);
}

/// Installs a predecessor's books. With `is_restart`, a changed join token shuts out the sidecars
/// that joined with the old one, as it does in any other restart.
pub fn install(gateway: &Gateway, books: Books, is_restart: bool) {
    // The predecessor saves these marks itself, together with the usage that they stand for.
    gateway.usage.marks().merge_saved(books.billing_marks);
    gateway
        .sidecars
        .configs
        .continue_after(books.sidecar_config_version);

    let snapshot = gateway.endpoints.snapshot();
    let join_tokens = join_tokens(gateway);
    for sidecar in books.sidecars {
        let has_same_token =
            join_tokens.get(&sidecar.endpoint) == books.join_tokens.get(&sidecar.endpoint);
        if !is_restart || has_same_token || sidecar.launch.is_some() {
            gateway.sidecars.adopt(&snapshot, &sidecar);
            gateway.sidecars.apply_relayed(sidecar);
        }
    }
    let workers = workers_by_name(gateway);
    for (name, relay) in books.relays {
        if let Some(worker) = workers.get(&name) {
            worker.inherit_relay(relay, gateway.signing_keys.now_seconds());
        }
    }
    add_records(gateway, books.records);
    gateway.registry.inherit_drains(&books.unsaved_drains);

    let mut borrowers = gateway.handover.borrowers.lock();
    borrowers.import(books.borrowers, Instant::now());
    borrowers.apply(gateway);
}

/// Gives up the slots that this process has no request for, and lists the rest.
pub fn trim_loans(gateway: &Gateway) -> HashMap<WorkerId, (WorkerName, Loan)> {
    let mut loans = HashMap::new();
    for worker in gateway.registry.all() {
        if let Some(loan) = worker.engine_driver().map(|driver| driver.trim_loan())
            && loan.wanted > 0
        {
            loans.insert(worker.spec.id.clone(), (WorkerName::of(&worker), loan));
        }
    }
    loans
}

pub fn queued_requests(gateway: &Gateway) -> HashMap<Arc<str>, u32> {
    let mut queued = HashMap::new();
    for (name, endpoint) in &gateway.endpoints.snapshot().endpoints {
        let requests = endpoint.read_pool(|pool, _| pool.queue_depth());
        if requests > 0 {
            queued.insert(name.clone(), requests as u32);
        }
    }
    queued
}

pub fn read_records(gateway: &Gateway, selection: Selection) -> RequestRecords {
    let mut records = RequestRecords::default();
    gateway.api_keys.for_each_quota(|key, quota| {
        let used = match selection {
            Selection::All => quota.export(Instant::now()),
            Selection::New => quota.take_changes(),
        };
        if !used.is_empty() {
            records.quotas.insert(key.clone(), used);
        }
    });
    for endpoint in gateway.endpoints.snapshot().pools() {
        let name = &endpoint.id;
        let corrections = match selection {
            Selection::All => endpoint.corrections.export(),
            Selection::New => endpoint.corrections.take_changes(),
        };
        if !corrections.is_empty() {
            records.corrections.insert(name.clone(), corrections);
        }
        let responses = selection.of(&mut endpoint.responses.index());
        if !responses.is_empty() {
            records.responses.insert(name.clone(), responses);
        }
    }
    if !records.responses.is_empty() {
        records.engine_ids = engine_ids(gateway);
    }
    for worker in gateway.registry.all() {
        if let Some(driver) = worker.engine_driver() {
            let responses = driver.with_stored_responses(|index| selection.of(index));
            if !responses.is_empty() {
                records
                    .engine_responses
                    .push((WorkerName::of(&worker), responses));
            }
        }
    }
    records
}

pub fn add_records(gateway: &Gateway, mut records: RequestRecords) {
    if !records.quotas.is_empty() {
        gateway.api_keys.for_each_quota(|key, quota| {
            if let Some(used) = records.quotas.remove(key) {
                quota.import(used, Instant::now());
            }
        });
    }
    for (name, corrections) in records.corrections {
        if let Some(endpoint) = gateway.endpoints.get(&name) {
            for (ticket, correction) in corrections {
                endpoint.corrections.insert(ticket, correction);
            }
        }
    }
    if records.responses.is_empty() && records.engine_responses.is_empty() {
        return;
    }

    let workers = workers_by_name(gateway);
    let engine_ids = records.engine_ids.into_iter();
    let own_ids: HashMap<_, _> = engine_ids
        .filter_map(|(name, id)| Some((id, workers.get(&name)?.spec.id.clone())))
        .collect();
    let snapshot = gateway.endpoints.snapshot();
    for (name, responses) in records.responses {
        let Some(endpoint) = snapshot.pool(&name) else {
            continue;
        };
        let mut index = endpoint.responses.index();
        for response in responses {
            index.import(response.map(|id| own_ids.get(&id).cloned().unwrap_or(id)));
        }
    }
    for (name, responses) in records.engine_responses {
        if let Some(driver) = workers.get(&name).and_then(|worker| worker.engine_driver()) {
            driver.with_stored_responses(|index| {
                responses
                    .into_iter()
                    .for_each(|response| index.import(response));
            });
        }
    }
}

/// Returns how many requests of each key the process that made `records` is answering.
pub fn in_progress_of(records: &RequestRecords) -> HashMap<Arc<str>, u32> {
    let quotas = records.quotas.iter();
    quotas
        .map(|(key, used)| (key.clone(), used.in_progress))
        .collect()
}

pub fn workers_by_name(gateway: &Gateway) -> HashMap<WorkerName, Arc<WorkerHandle>> {
    let workers = gateway.registry.all().into_iter();
    workers
        .map(|worker| (WorkerName::of(&worker), worker))
        .collect()
}

fn engine_ids(gateway: &Gateway) -> Vec<(WorkerName, WorkerId)> {
    let workers = gateway.registry.all().into_iter();
    let engines = workers.filter(|worker| !worker.spec.has_sidecar);
    engines
        .map(|worker| (WorkerName::of(&worker), worker.spec.id.clone()))
        .collect()
}

fn join_tokens(gateway: &Gateway) -> HashMap<Arc<str>, String> {
    let snapshot = gateway.endpoints.snapshot();
    let endpoints = snapshot.config.endpoints.iter();
    endpoints
        .filter_map(|endpoint| Some((endpoint.name.clone(), endpoint.join_token?.hex())))
        .collect()
}
