//! The machines of the simulated cloud in which the scaler is tested, and the ways in which they and
//! their providers can fail. A *group* is a kind of worker, and a *provider* is what starts it.

use std::time::{Duration, Instant};

/// How long a worker that is going to crash or turn unhealthy works first.
pub const TIME_TO_FAILURE: Duration = Duration::from_secs(1);

/// How a group's provider, or the workers that it starts, behave.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Behavior {
    Healthy,
    /// The provider refuses every start and resume.
    SoldOut,
    /// The provider creates the machine, but its answer is lost.
    StartTimesOut,
    /// Every call to the provider fails.
    ProviderDown,
    /// Each new worker exits a second after it is ready.
    Crashes,
    NeverReady,
    /// Each new worker turns unhealthy a second after it is ready.
    TurnsUnhealthy,
    /// Each new worker passes its probes, but every request fails on it.
    FailsEveryRequest,
    /// Each new worker calls every request the client's mistake.
    RejectsEveryRequest,
    /// Each new worker passes its trial, but rejects two requests in five.
    RejectsSomeRequests,
    /// Each new worker passes its trial, but breaks off every client's request.
    FailsAfterItsTrial,
    /// Each new worker passes its trial, but is so slow to begin that every client leaves.
    OutlastsClients,
    /// Each new worker's answers are empty.
    AnswersNothing,
    /// Each new worker's requests report five times the usual time per token.
    Slow,
    /// The provider reports that it has stopped a machine, and leaves it running.
    StopLies,
}

/// The ways in which a new definition can be bad.
pub const FLAWS: [Behavior; 10] = [
    Behavior::SoldOut,
    Behavior::StartTimesOut,
    Behavior::Crashes,
    Behavior::NeverReady,
    Behavior::TurnsUnhealthy,
    Behavior::FailsEveryRequest,
    Behavior::RejectsEveryRequest,
    Behavior::RejectsSomeRequests,
    Behavior::AnswersNothing,
    Behavior::Slow,
];

/// One worker in the simulated cloud.
#[derive(Debug)]
pub struct Machine {
    pub group: usize,
    /// The group's behavior when this machine was started.
    pub behavior: Behavior,
    pub ready_at: Instant,
    pub exits_at: Option<Instant>,
    pub is_suspended: bool,
    /// Whether the scaler has taken the machine out of routing.
    pub is_retired: bool,
    /// Open requests that end only when a test says so.
    pub held_requests: u32,
    /// The provider's own template when this machine was started.
    pub template: &'static str,
}

impl Machine {
    pub fn new(group: usize, behavior: Behavior, ready_at: Instant) -> Self {
        Self {
            group,
            behavior,
            ready_at,
            exits_at: (behavior == Behavior::Crashes).then_some(ready_at + TIME_TO_FAILURE),
            is_suspended: false,
            is_retired: false,
            held_requests: 0,
            template: "",
        }
    }
}
