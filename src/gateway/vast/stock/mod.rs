//! Vast's own workers in a pool. To the rest of the gateway, each is a bare engine with a courier in front of it.

mod direct;
mod messages;
mod signing;
mod worker;

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::{
    extract::{Request, State},
    response::IntoResponse,
};
use http::{StatusCode, Uri};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::time::sleep;
use xxhash_rust::xxh3::xxh3_64;

use self::{
    messages::{Deletions, Status},
    signing::{Notary, Scheme},
    worker::{Post, Stock},
};
use super::keys::WorkerKey;
use crate::{
    config::{EngineSettings, PyWorkerSettings},
    engine::EngineDriver,
    gateway::{
        Gateway,
        endpoint::Endpoint,
        members::{Link, Member},
    },
    http::{request::read_body, server::no_such_route},
    json::Object,
    protocol::{
        error::{ApiError, Cause},
        ids::{LaunchId, WorkerId},
    },
    routing::WorkerSpec,
    text::excerpt,
};

/// A worker sends all that ended while the gateway was away in one message.
const MAX_MESSAGE: usize = 16 << 20;
const FORGET_AFTER: Duration = Duration::from_secs(90);
const NAME_PREFIX: &str = "vast-";

/// One endpoint's stock workers.
pub struct Depot {
    settings: PyWorkerSettings,
    notary: Arc<Notary>,
    /// By their `CONTAINER_ID`.
    workers: Mutex<HashMap<u64, Arc<Stock>>>,
}

impl Depot {
    pub fn new(settings: PyWorkerSettings, key: WorkerKey) -> Self {
        Self {
            settings,
            notary: Arc::new(Notary::new(key)),
            workers: Mutex::default(),
        }
    }
}

/// A stock worker's `CONTAINER_ID`.
pub fn number_of(worker: &WorkerId) -> Option<u64> {
    worker
        .as_str()
        .strip_prefix(NAME_PREFIX)?
        .split_once('-')?
        .0
        .parse()
        .ok()
}

pub async fn public_key(State(gateway): State<Arc<Gateway>>, uri: Uri) -> Result<String, ApiError> {
    match gateway.depot_at(uri.path())? {
        (_, depot, "pubkey") => Ok(depot.notary.key.public_pem.clone()),
        _ => Err(no_such_route(
            uri.path(),
            "a stock worker gets /pubkey/ under its REPORT_ADDR",
        )),
    }
}

pub async fn report(
    State(gateway): State<Arc<Gateway>>,
    request: Request,
) -> Result<impl IntoResponse, ApiError> {
    let (head, body) = request.into_parts();
    let (endpoint, depot, route) = gateway.depot_at(head.uri.path())?;
    let body = Object::parse(read_body(body, MAX_MESSAGE).await?)?;
    let token = body.peek::<String>("mtoken");
    let launch = gateway
        .roll
        .lock()
        .launch_of(token.as_deref(), &endpoint.name);
    if launch.is_none()
        && !depot
            .settings
            .master_token
            .is_some_and(|digest| digest.matches(token.as_deref()))
    {
        return Err(Cause::InvalidJoinToken
            .because("the mtoken is wrong; set MASTER_TOKEN to the endpoint's master_token"));
    }
    match route {
        "worker_status" => gateway.hear_status(&endpoint, depot, decode(body)?, launch)?,
        "delete_requests" => {
            let deletions: Deletions = decode(body)?;
            let worker = depot.workers.lock().get(&deletions.worker_id).cloned();
            worker
                .filter(|worker| worker.spec.launch == launch.map(|(id, _)| id))
                .inspect(|worker| worker.delete(&deletions));
        }
        _ => {
            return Err(no_such_route(
                head.uri.path(),
                "a stock worker posts to /worker_status/ and /delete_requests/",
            ));
        }
    }
    Ok(StatusCode::NO_CONTENT)
}

pub async fn misdirected() -> ApiError {
    Cause::RouteNotFound.because("a stock worker's REPORT_ADDR has to end in /vast/ENDPOINT")
}

fn decode<T: DeserializeOwned>(body: Object) -> Result<T, ApiError> {
    serde_json::from_slice(&body.into_bytes()).map_err(|error| {
        Cause::InvalidRequest.because(format!(
            "this is not a stock worker's message: {}",
            excerpt(&error.to_string(), 200)
        ))
    })
}

impl Gateway {
    pub(super) fn stock_worker(&self, endpoint: &str, id: &WorkerId) -> Option<Arc<Stock>> {
        self.vast
            .depots
            .get(endpoint)?
            .workers
            .lock()
            .get(&number_of(id)?)
            .filter(|worker| worker.spec.id == *id)
            .cloned()
    }

    /// Also returns the path's last part. An endpoint's name may hold slashes.
    fn depot_at<'a>(&self, path: &'a str) -> Result<(Arc<Endpoint>, &Depot, &'a str), ApiError> {
        let found = path
            .strip_prefix("/vast/")
            .and_then(|rest| rest.trim_end_matches('/').rsplit_once('/'));
        let found = found.and_then(|(name, route)| {
            Some((
                self.directory().endpoints.get(name)?.clone(),
                self.vast.depots.get(name)?,
                route,
            ))
        });
        found.ok_or_else(|| {
            no_such_route(
                path,
                "REPORT_ADDR has to end in /vast/ENDPOINT, for an endpoint with an [endpoints.vast] table",
            )
        })
    }

    fn hear_status(
        self: &Arc<Self>,
        endpoint: &Arc<Endpoint>,
        depot: &Depot,
        status: Status,
        launch: Option<(LaunchId, f64)>,
    ) -> Result<(), ApiError> {
        let mut workers = depot.workers.lock();
        let ((launch, price), number) = (launch.unzip(), status.id);
        if let Some(known) = workers
            .get(&number)
            .filter(|known| !known.gone.is_cancelled())
        {
            if (&known.spec.url, &known.spec.launch) == (&status.url, &launch) {
                known.hear(&status);
                return Ok(());
            } else if known.spec.url != status.url && known.relay.condition().is_ready() {
                let message = format!(
                    "the worker at {} has CONTAINER_ID {number} too; give each its own",
                    known.spec.url
                );
                return Err(Cause::WorkerIdTaken.because(message));
            }
            self.members
                .remove(&known.spec.id, "another has its CONTAINER_ID");
        }
        let (config, settings) = (&self.directory().config, endpoint.settings());
        config
            .worker_networks
            .check_url(&status.url)
            .map_err(|why| Cause::AddressNotAllowed.because(why))?;

        let PyWorkerSettings {
            slots,
            model,
            prices,
            ..
        } = depot.settings.clone();
        let slots = slots.or(Scheme::of(status.version.as_deref()).default_slots());
        let place = xxh3_64(format!("{} {}", endpoint.name, status.url).as_bytes()) as u32;
        let spec = WorkerSpec {
            id: WorkerId::lossy(&format!("{NAME_PREFIX}{number}-{place:08x}")),
            url: status.url.clone(),
            price: price
                .or(prices.get(&number).copied())
                .unwrap_or(depot.settings.price),
            has_sidecar: false,
            relayed: true,
            launch,
        };
        let post = Arc::new(Post::new(
            self.http.clone(),
            endpoint.name.clone(),
            depot.notary.clone(),
            &status,
        ));
        let engine = EngineSettings {
            url: spec.url.clone(),
            slots,
            model,
            ..EngineSettings::at(&spec.url)
        };
        let relay = EngineDriver::new(
            crate::engine::Engine::with_transport(post.clone(), engine),
            endpoint.name.clone(),
            settings.terms,
        );
        let member = self.member(spec.clone(), endpoint, Link::Bare(relay.clone()));
        let (member, true) = self.members.add(member, config.max_workers)? else {
            return Err(
                Cause::WorkerIdTaken.because(format!("another worker is named {}", spec.id))
            );
        };
        let (is_direct, ticket_hold, gone) = (
            depot.settings.direct_tickets,
            settings.scheduling.ticket_hold,
            member.gone.clone(),
        );
        let worker = Arc::new(Stock {
            spec,
            relay: relay.clone(),
            is_direct,
            gone,
            post,
            ticket_hold,
            book: Mutex::default(),
        });
        worker.hear(&status);
        // Its URL is only its word, so it replaces none but its own kind at its own endpoint.
        for earlier in workers
            .values()
            .filter(|earlier| earlier.spec.url == status.url && !earlier.gone.is_cancelled())
        {
            self.members.remove(
                &earlier.spec.id,
                &format!("{} has taken over its URL", member.spec.id),
            );
        }
        workers.insert(number, worker.clone());
        self.welcome(&member);
        self.watch_engine(member.clone(), relay, Duration::ZERO);
        tokio::spawn(self.clone().attend(member, worker, number));
        Ok(())
    }

    async fn attend(self: Arc<Self>, member: Arc<Member>, worker: Arc<Stock>, number: u64) {
        while member
            .gone
            .run_until_cancelled(sleep(Duration::from_secs(1)))
            .await
            .is_some()
        {
            if worker.tick() >= FORGET_AFTER {
                self.members.remove(
                    &member.spec.id,
                    &format!("it has been silent for {FORGET_AFTER:?}"),
                );
            }
        }
        if let Some(mut workers) = self
            .vast
            .depots
            .get(&member.endpoint.name)
            .map(|depot| depot.workers.lock())
            && workers
                .get(&number)
                .is_some_and(|known| Arc::ptr_eq(known, &worker))
        {
            workers.remove(&number);
        }
    }
}
