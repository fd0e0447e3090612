//! Gives each kind of index one bound for the whole gateway, with a fair share for each API key.
//!
//! Every endpoint has indexes of its own, behind its own locks, and each has a bound that one busy
//! endpoint can use in full. Requests share no lock for the gateway's bound. This file adds the
//! indexes up a few times a second instead, and cuts them back (see [`fair_cuts`]). So they can be
//! above the bound by what has come since the last time.

use std::{sync::Arc, time::Duration};

use super::{Gateway, endpoints::Endpoint, ticks::every};
use crate::limits::{KeyUse, fair_cuts};

const INTERVAL: Duration = Duration::from_millis(250);
/// The most block hashes in all prefix caches, which is four times one endpoint's bound.
const MAX_PREFIX_BLOCKS: usize = 1 << 20;
/// The most stored responses that all endpoints remember, which is four times one endpoint's bound.
/// The drivers of all bare engines remember as many again.
const MAX_RESPONSES: usize = 400_000;
/// The most billing corrections for resumed streams, which is twice one endpoint's bound.
const MAX_CORRECTIONS: usize = 1 << 17;

/// Keeps the indexes within their bounds, for as long as the gateway runs.
pub async fn keep_within_bounds(gateway: Arc<Gateway>) {
    let mut ticks = every(INTERVAL);
    loop {
        ticks.tick().await;
        let mut endpoints = gateway.endpoints.removed();
        endpoints.extend(gateway.endpoints.snapshot().pools().cloned());
        cut_endpoints(&endpoints);

        let workers = gateway.registry.all();
        let drivers = workers.iter().filter_map(|worker| worker.engine_driver());
        cut_to_fit(
            &drivers.collect::<Vec<_>>(),
            MAX_RESPONSES,
            |driver| driver.with_stored_responses(|index| index.entries().entry_count()),
            |driver| driver.with_stored_responses(|index| index.entries().uses()),
            |driver, key, keep| driver.with_stored_responses(|index| index.cut(key, keep)),
        );
    }
}

fn cut_endpoints(endpoints: &[Arc<Endpoint>]) {
    cut_to_fit(
        endpoints,
        MAX_PREFIX_BLOCKS,
        |endpoint| endpoint.read_pool(|pool, _| pool.prefix_cache().stored_blocks()),
        |endpoint| endpoint.read_pool(|pool, now| pool.prefix_cache().uses(now)),
        |endpoint, key, keep| endpoint.update_pool(|pool, _| pool.cut_prefix_cache(key, keep)),
    );
    cut_to_fit(
        endpoints,
        MAX_RESPONSES,
        |endpoint| endpoint.responses.index().entries().entry_count(),
        |endpoint| endpoint.responses.index().entries().uses(),
        |endpoint, key, keep| endpoint.responses.index().cut(key, keep),
    );
    // Corrections pile up only when workers are lost, so the shares go to endpoints and not to keys.
    cut_to_fit(
        endpoints,
        MAX_CORRECTIONS,
        |endpoint| endpoint.corrections.count(),
        |endpoint| {
            vec![KeyUse {
                key: endpoint.name.clone(),
                entries: endpoint.corrections.count(),
                is_idle: false,
            }]
        },
        |endpoint, _, keep| endpoint.corrections.cut(keep),
    );
}

/// Cuts the indexes of `owners` until they have at most `capacity` entries together. The keys are
/// listed only if that is needed.
fn cut_to_fit<Owner>(
    owners: &[Owner],
    capacity: usize,
    count: impl Fn(&Owner) -> usize,
    list_uses: impl Fn(&Owner) -> Vec<KeyUse>,
    apply_cut: impl Fn(&Owner, &str, usize),
) {
    if owners.iter().map(count).sum::<usize>() <= capacity {
        return;
    }
    let uses: Vec<_> = owners.iter().map(list_uses).collect();
    for cut in fair_cuts(&uses, capacity) {
        apply_cut(&owners[cut.index], &cut.key, cut.keep);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        gateway::{
            endpoints::Correction,
            testing::{Components, config_with},
        },
        protocol::ids::{TicketId, WorkerId},
        request::{Flow, RequestInfo, prefix::Prefix},
        routing::SlotRequest,
    };

    /// Assigns a request with this prefix to the endpoint's worker, and frees its slot again.
    fn send(endpoint: &Endpoint, key: &str, prefix: &Prefix) {
        let info = RequestInfo {
            prefix: prefix.clone(),
            ..RequestInfo::new(TicketId(0), key.into(), "gateway".into(), Flow::Proxy, 1)
        };
        let assignment = endpoint.update_pool(|pool, now| {
            pool.try_assign(&SlotRequest::new(info, now, Duration::ZERO), now)
        });
        endpoint.release(&assignment.unwrap().worker.id, TicketId(0));
    }

    #[test]
    fn the_prefix_caches_of_all_endpoints_are_cut_to_the_bound_and_spare_a_quiet_key() {
        let long = Prefix::of([&vec![b'a'; 30 << 20][..]]);
        let quiet = Prefix::named("quiet", "name", 1000);
        let mut endpoints = Vec::new();
        for _ in 0..5 {
            let gateway = Components::new(config_with(&["chat"]));
            gateway.add_ready_sidecar("worker");
            let endpoint = gateway.endpoint();
            send(&endpoint, "quiet", &quiet);
            for _ in 0..MAX_PREFIX_BLOCKS / 4 / long.blocks().len() {
                send(&endpoint, "busy", &long);
            }
            endpoints.push(endpoint);
        }
        let blocks = |endpoint: &Arc<Endpoint>| {
            endpoint.read_pool(|pool, _| pool.prefix_cache().stored_blocks())
        };
        assert!(endpoints.iter().map(blocks).sum::<usize>() > MAX_PREFIX_BLOCKS);

        cut_endpoints(&endpoints);
        let total: usize = endpoints.iter().map(blocks).sum();
        assert!((MAX_PREFIX_BLOCKS / 100 * 99..=MAX_PREFIX_BLOCKS).contains(&total));
        for endpoint in &endpoints {
            let matches = endpoint.read_pool(|pool, _| pool.prefix_cache().find(&quiet));
            assert_eq!(matches.most_cached(), 1000);
        }
    }

    #[test]
    fn a_flood_over_many_endpoints_is_cut_to_the_bound_and_spares_a_quiet_key() {
        let names = ["a", "b", "c", "d", "e"];
        let snapshot = Components::new(config_with(&names)).endpoints.snapshot();
        let endpoints: Vec<_> = snapshot.endpoints.values().cloned().collect();
        let worker = WorkerId::sanitized("worker");
        let busy = Arc::from("busy");
        for endpoint in &endpoints {
            let responses = &endpoint.responses;
            responses.record(&"quiet".into(), "mine", &worker);
            for number in 0..90_000 {
                responses.record(&busy, &number.to_string(), &worker);
            }
            for ticket in (0..30_000).map(TicketId) {
                endpoint.corrections.insert(ticket, Correction::Test);
            }
        }

        cut_endpoints(&endpoints);
        for endpoint in &endpoints {
            let responses = &endpoint.responses;
            assert_eq!(responses.index().entries().entry_count(), MAX_RESPONSES / 5);
            assert!(responses.worker_of("quiet", "mine").is_some());
            assert!(responses.worker_of("busy", "89999").is_some());
            assert_eq!(endpoint.corrections.count(), MAX_CORRECTIONS / 5);
            assert!(endpoint.corrections.take(TicketId(29_999)).is_some());
        }
    }
}
