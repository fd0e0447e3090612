//! Runs one endpoint's scaler: gives it the state of the pool and the providers' answers, and
//! carries out its orders.
//!
//! The scaler decides which workers to start and stop, and providers do so, as processes, as
//! containers or through the user's commands. A launch is one worker that the scaler has ordered,
//! and a group is a kind of worker that it may order. Only the leading gateway acts.
//!
//! A request never waits for a provider. At most it takes the scaler's lock, which is never held
//! across a provider call.

mod calls;
mod prices;
mod rollouts;
mod setup;

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::calls::{PreparedCall, Start};
pub use self::setup::Stored;
use super::{
    plan::ControllerPlan,
    redactor::OutputRedactor,
    version_book::{PreviousDefinition, VersionBook},
};
use crate::{
    config::{Group, ProviderConfig},
    gateway::{
        cluster::{Cluster, Leadership},
        endpoints::{Endpoint, Endpoints},
        ticks::every,
        workers::LaunchTokens,
    },
    protocol::ids::LaunchId,
    provider::Provider,
    routing::Pool,
    scaling::{GpuLedger, Order, PoolSnapshot, ProviderCall, STEP_INTERVAL, Scaler},
    store::Store,
};

/// How long a stopping gateway waits for its providers to stop the workers, after those have
/// drained.
const FINAL_STOPS_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the provider calls under way may still take when the workers are left running.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);

/// Makes the provider that a group's config describes.
pub type ProviderFactory =
    Box<dyn Fn(&ProviderConfig) -> anyhow::Result<Arc<dyn Provider>> + Send + Sync>;

/// What all controllers use of the rest of the gateway.
pub struct ControllerContext {
    pub endpoints: Arc<Endpoints>,
    pub cluster: Arc<Cluster>,
    pub launch_tokens: Arc<LaunchTokens>,
    pub store: Store,
    /// The database's random id. A hash of it is in every launch id, which tells the workers of
    /// this database's gateways from others that a provider lists.
    pub store_id: String,
    pub make_provider: ProviderFactory,
}

/// The scaler of one endpoint, with the providers that carry out its orders.
pub struct Controller {
    pub plan: ControllerPlan,
    pub scaler: Arc<Mutex<Scaler>>,
    shared: Arc<Shared>,
    context: Arc<ControllerContext>,
    /// For each group of the plan, the definition that it goes back to if its configured one fails.
    previous: Vec<Option<PreviousDefinition>>,
    /// The providers of the groups, and of the launches taken over from an earlier controller. The
    /// scaler names one by its index.
    providers: Vec<ProviderEntry>,
    /// The GPUs of all endpoints. Whoever locks both this and `scaler` locks `scaler` first.
    gpus: Arc<Mutex<GpuLedger>>,
    redactor: OutputRedactor,
    /// Cancelled when the gateway is stopping and no other gateway will take over the workers.
    shutdown: CancellationToken,
    /// Cancelled when the controller is to end and leave its workers to another controller.
    handover: CancellationToken,
}

/// What a controller passes on, with its scaler, to the controller that replaces it at a reload.
struct Shared {
    /// The provider calls and the deletions of records that are under way.
    calls: TaskTracker,
    /// Bounds the provider calls that run at once, other than listings.
    call_permits: Semaphore,
    /// Cancelled during a shutdown once the scaler has been told to stop all workers.
    stopping_all: CancellationToken,
    /// Cancelled when the last of these controllers has ended. It aborts every call except the
    /// starts that have reached their provider.
    ended: CancellationToken,
    /// Cancelled together with either of those two. It ends the starts that have reached their
    /// provider, but are still waiting for their turn at a cloud.
    starts_withdrawn: CancellationToken,
    /// The launches whose start was cut at its timeout, so that their machines may yet appear.
    timed_out_starts: Mutex<HashSet<LaunchId>>,
    /// The pool's count of requests when the first of these controllers began. Those requests must
    /// not make the scaler start a worker, unless they still wait.
    earlier_requests: u64,
    book: Mutex<VersionBook>,
    /// The book as it was last written to the store.
    saved_book: Mutex<Option<VersionBook>>,
    /// The gateway's environment variables, some of which hold secrets.
    environment: Vec<(String, String)>,
}

struct ProviderEntry {
    config: ProviderConfig,
    provider: Arc<dyn Provider>,
    call_timeout: Duration,
}

/// The result of one step of the scaler.
struct Step {
    orders: Vec<Order>,
    /// Whether the scaler was left with no launch. It is read under the same lock as `orders`,
    /// since a stop that ends a moment later queues an order that only the next step delivers.
    has_no_launches: bool,
}

impl Controller {
    /// Scales the endpoint until [`Self::hand_over`] or [`Self::shut_down`] has taken effect.
    ///
    /// For a reload the future is dropped instead, which leaves the provider calls running.
    pub async fn run(self: Arc<Self>) {
        let listings = (0..self.providers.len()).map(|index| self.keep_listing(index));
        let listings = async {
            join_all(listings).await;
            // A controller with no provider still has to end in one of the other ways.
            std::future::pending().await
        };
        let leaves_workers = tokio::select! {
            () = self.keep_stepping() => false,
            () = listings => false,
            () = self.keep_saving_versions() => false,
            () = self.keep_taking_decisions() => false,
            () = self.shutdown_deadline() => !self.plan.settings.stop_on_exit,
            () = self.handover.cancelled() => true,
        };
        // A gateway that no longer leads aborts its calls, which could undo the new leader's work.
        if self.is_leading() {
            if let Err(error) = self.save_versions().await {
                tracing::warn!("cannot save the groups' definitions: {error:#}");
            }
            if leaves_workers {
                let _ = timeout(HANDOVER_TIMEOUT, self.shared.calls.wait()).await;
            }
        }
        self.shared.ended.cancel();
        self.shared.starts_withdrawn.cancel();
        self.gpus.lock().withdraw(&self.plan.endpoint);
    }

    /// Makes the controller end soon, and leave its workers running.
    pub fn hand_over(&self) {
        self.handover.cancel();
    }

    /// Makes the controller end. With `stop_on_exit`, it first lets the endpoint's queue empty and
    /// stops its workers, within a time limit.
    pub fn shut_down(&self) {
        self.shutdown.cancel();
    }

    /// Tells whether the leadership for which this controller was made still holds.
    ///
    /// This goes by the clock, so a leader whose process was paused finds that its lease on the
    /// leadership has run out before it has heard anything from the store.
    pub fn is_leading(&self) -> bool {
        self.may_act_under(self.context.cluster.leadership())
    }

    /// Returns the controller's endpoint, or `None` if that has left the config.
    pub fn endpoint(&self) -> Option<Arc<Endpoint>> {
        self.context.endpoints.get(&self.plan.endpoint)
    }

    fn may_act_under(&self, leadership: Option<Leadership>) -> bool {
        leadership.is_some_and(|leadership| {
            leadership.epoch() == self.plan.epoch && leadership.is_valid_at(Instant::now())
        })
    }

    async fn wait_until_leading(&self) {
        let mut leadership = self.context.cluster.subscribe();
        // The wait cannot fail, because `context` keeps the channel's sender alive.
        let _ = leadership
            .wait_for(|leadership| self.may_act_under(*leadership))
            .await;
    }

    /// Waits for a shutdown and then, with `stop_on_exit`, for all the time that stopping the
    /// workers may take.
    async fn shutdown_deadline(&self) {
        self.shutdown.cancelled().await;
        let settings = &self.plan.settings;
        if settings.stop_on_exit {
            let queue_time = self
                .endpoint()
                .map(|endpoint| endpoint.settings().limits.max_queue_time);
            sleep(queue_time.unwrap_or_default() + settings.drain_timeout + FINAL_STOPS_TIMEOUT)
                .await;
        }
    }

    /// Asks the scaler for orders every [`STEP_INTERVAL`] and carries them out, until a shutdown
    /// has stopped all workers.
    async fn keep_stepping(self: &Arc<Self>) {
        let mut has_listed_after_last_stop = false;
        let mut ticks = every(STEP_INTERVAL);
        loop {
            ticks.tick().await;
            self.wait_until_leading().await;

            let endpoint = self.endpoint();
            let step = self.step(endpoint.as_deref());
            for order in step.orders {
                self.carry_out(order, endpoint.as_deref());
            }

            if self.shared.stopping_all.is_cancelled() && step.has_no_launches {
                self.shared.calls.wait().await;
                if has_listed_after_last_stop {
                    return;
                }
                // One more listing shows any worker that an aborted start has left behind.
                join_all((0..self.providers.len()).map(|index| self.list(index))).await;
                has_listed_after_last_stop = true;
            }
        }
    }

    /// Gives the scaler the state of the pool, and returns its orders.
    fn step(&self, endpoint: Option<&Endpoint>) -> Step {
        let mut snapshot = snapshot_of(endpoint);
        let earlier_requests = self.shared.earlier_requests;
        snapshot.traffic.requests = snapshot.traffic.requests.wrapping_sub(earlier_requests);
        let queued = endpoint.map_or(0, |endpoint| {
            // The processes that have handed over to this one depend on its workers too.
            let at_predecessors = endpoint.scaling.waiting_at_predecessors() as usize;
            endpoint.read_pool(|pool, _| pool.queue_depth()) + at_predecessors
        });

        let settings = &self.plan.settings;
        let mut scaler = self.scaler.lock();
        // A shutdown first lets the waiting requests get their workers.
        if self.shutdown.is_cancelled() && settings.stop_on_exit && queued == 0 {
            scaler.close();
            self.shared.stopping_all.cancel();
            self.shared.starts_withdrawn.cancel();
        }
        let name = &self.plan.endpoint;
        let orders = scaler.step_with_gpus(snapshot, &mut self.gpus.lock(), name, Instant::now());
        Step {
            orders,
            has_no_launches: scaler.is_empty(),
        }
    }

    /// Carries out one order.
    fn carry_out(self: &Arc<Self>, order: Order, endpoint: Option<&Endpoint>) {
        let name = &self.plan.endpoint;
        let calls = &self.shared.calls;
        match order {
            Order::Call {
                call,
                id,
                provider_index,
                group,
                is_rolled_back,
            } => {
                let call = match (call, group) {
                    (ProviderCall::Start, Some(index)) => {
                        let (group, plan) = match &self.previous[index] {
                            Some(previous) if is_rolled_back => (&previous.group, &previous.plan),
                            _ => (&self.plan.settings.groups[index], &self.plan.groups[index]),
                        };
                        PreparedCall::Start(Box::new(Start {
                            gpus: self.gpus.lock().held_by(&id),
                            group: self.on_chosen_host(group, provider_index),
                            plan: plan.clone(),
                        }))
                    }
                    (ProviderCall::Resume, _) => PreparedCall::Resume,
                    (ProviderCall::Suspend, _) => PreparedCall::Suspend,
                    // A launch whose group has left the config cannot be started.
                    (ProviderCall::Stop, _) | (ProviderCall::Start, None) => PreparedCall::Stop,
                };
                calls.spawn(self.clone().call_provider(provider_index, id, call));
            }
            Order::Forget(id) => {
                calls.spawn(self.clone().delete_record(id));
            }
            Order::SetRetired { worker, retired } => {
                if let Some(endpoint) = endpoint {
                    endpoint.set_retired(&worker, retired);
                }
            }
            Order::Compare(comparisons) => {
                if let Some(endpoint) = endpoint {
                    endpoint.update_pool(|pool, _| pool.set_comparisons(comparisons));
                }
            }
            Order::Log { text, is_warning } => {
                if is_warning {
                    tracing::warn!(endpoint = &**name, "{text}");
                } else {
                    tracing::info!(endpoint = &**name, "{text}");
                }
            }
        }
    }

    /// Returns a group whose provider has only the host that the scaler has chosen, if it has hosts.
    fn on_chosen_host(&self, group: &Group, provider_index: usize) -> Group {
        let mut group = group.clone();
        if !group.provider.hosts().is_empty() {
            group.provider = self.providers[provider_index].config.clone();
        }
        group
    }

    /// Lists a provider's workers at its interval, and sooner if that would confirm a stop.
    async fn keep_listing(&self, provider_index: usize) {
        let interval = self.providers[provider_index].provider.list_interval();
        loop {
            self.list(provider_index).await;
            let until_a_stop = async {
                loop {
                    sleep(STEP_INTERVAL).await;
                    if self.scaler.lock().has_stop_to_confirm(provider_index) {
                        return;
                    }
                }
            };
            let _ = timeout(interval, until_a_stop).await;
        }
    }

    /// Asks one provider which workers it has, and tells the scaler.
    async fn list(&self, provider_index: usize) {
        let ProviderEntry {
            provider,
            call_timeout,
            ..
        } = &self.providers[provider_index];
        let asked_at = Instant::now();
        let list = match timeout(*call_timeout, provider.list()).await {
            Ok(list) => list.map_err(|failure| self.redactor.line(&failure.to_string())),
            Err(_) => Err(format!(
                "there was no list within call_timeout ({call_timeout:?})"
            )),
        };
        self.scaler
            .lock()
            .handle_provider_list(provider_index, list, asked_at, Instant::now());
        self.record_true_prices(provider_index).await;
    }
}

/// Describes an endpoint's pool. An endpoint that has left the config has an empty one.
fn snapshot_of(endpoint: Option<&Endpoint>) -> PoolSnapshot {
    match endpoint {
        Some(endpoint) => endpoint.pool_snapshot(),
        None => Pool::<()>::new(Default::default()).snapshot(),
    }
}
