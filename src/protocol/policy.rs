//! The routing policies, which a config chooses from and the admin API reports. `routing::policy`
//! holds the score that each one gives a worker.

use std::str::FromStr;

use utoipa::ToSchema;

use crate::text::choose;

/// The rule by which an endpoint chooses a worker for a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ToSchema)]
#[schema(rename_all = "kebab-case")]
pub enum Policy {
    /// Takes the worker on which the request costs the least time: its own, plus the delay that it
    /// adds to the other requests there. The worker's price and its recent errors adjust that time.
    Balanced,
    /// Takes the worker with the lowest price for the request, among those that would delay it by
    /// at most `latency_target` and whose error rate is under 50%. If there is no such worker, it
    /// chooses as `Balanced` does.
    Cheapest,
    /// Takes the worker with the fewest open requests, among those with a free slot.
    LeastLoad,
    /// Takes the workers with a free slot in turn.
    RoundRobin,
}

impl Policy {
    /// The policies that a config may name.
    pub const ALL: [Self; 4] = [
        Self::Balanced,
        Self::Cheapest,
        Self::LeastLoad,
        Self::RoundRobin,
    ];

    /// Returns the policy's name, as the config spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Balanced => "balanced",
            Self::Cheapest => "cheapest",
            Self::LeastLoad => "least-load",
            Self::RoundRobin => "round-robin",
        }
    }
}

impl FromStr for Policy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        choose("policy", text, &Self::ALL, Self::name)
    }
}
