//! Ways to make the simulated engine misbehave: `--faults JSON` at the start, `POST /sim/faults` later.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Faults {
    /// Makes no tokens, but accepts requests and passes probes.
    pub hang: bool,
    /// Makes every step this many times longer.
    pub slowdown: Option<std::num::NonZeroU16>,
    /// Fails this many of the next probes.
    pub failing_probes: u32,
    pub probe_delay_ms: u32,
    /// Refuses every nth request, with `fail_status` or else 500.
    pub fail_every: Option<std::num::NonZeroU64>,
    pub fail_status: Option<u16>,
    /// After this many tokens, a reply gets an error event inside its 200,
    pub error_after: Option<u32>,
    /// or loses its connection,
    pub cut_after: Option<u32>,
    /// or ends cleanly without its end marker.
    pub truncate_after: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mishap {
    Error,
    Cut,
    Truncation,
}

impl Faults {
    /// What befalls a reply that has `sent` tokens out.
    pub fn mishap(&self, sent: u32) -> Option<Mishap> {
        [
            (self.error_after, Mishap::Error),
            (self.cut_after, Mishap::Cut),
            (self.truncate_after, Mishap::Truncation),
        ]
        .into_iter()
        .find_map(|(after, mishap)| after.is_some_and(|after| sent >= after).then_some(mishap))
    }
}
