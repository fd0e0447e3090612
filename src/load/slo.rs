//! The service level objective (SLO) of a load test: the latency limits within which a request
//! counts as good.

use std::{fmt, str::FromStr, time::Duration};

use super::sample::RequestSample;
use crate::{config::values, text::choose};

const USAGE: &str = "write it like ttft=500ms,tpot=50ms,e2el=10s";

/// Inclusive upper limits on a request's latencies. `None` means no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Slo {
    /// The limit on the time to first token.
    ttft: Option<Duration>,
    /// The limit on the time per output token.
    tpot: Option<Duration>,
    /// The limit on the end-to-end latency.
    e2el: Option<Duration>,
}

impl Slo {
    /// Returns whether a request stayed within every limit. A reply that was not streamed, or that
    /// ended or was dropped before any output, counts as having its first token at its end.
    pub fn is_met_by(&self, sample: &RequestSample) -> bool {
        let end_to_end = sample.end_to_end();
        let first_token = sample.ttft().unwrap_or(end_to_end);
        self.is_met(first_token, sample.tpot(), end_to_end)
    }

    /// Returns whether these latencies are within every limit. `per_token` is `None` for a reply
    /// that came as one token or one event, which cannot miss that limit.
    pub fn is_met(
        &self,
        first_token: Duration,
        per_token: Option<Duration>,
        end_to_end: Duration,
    ) -> bool {
        let is_within =
            |latency, limit: Option<Duration>| limit.is_none_or(|limit| latency <= limit);
        is_within(first_token, self.ttft)
            && per_token.is_none_or(|per_token| is_within(per_token, self.tpot))
            && is_within(end_to_end, self.e2el)
    }

    /// Returns whether a limit is on a latency that only a streamed reply has.
    pub fn needs_stream(&self) -> bool {
        self.ttft.is_some() || self.tpot.is_some()
    }
}

/// Parses `ttft=500ms,tpot=50ms`, or the form of `vllm bench serve`, which is in milliseconds:
/// `ttft:500 tpot:50`.
impl FromStr for Slo {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut slo = Self::default();
        for item in text.split([',', ' ']).filter(|item| !item.is_empty()) {
            let (name, value) = item.split_once(['=', ':']).ok_or(USAGE)?;
            let name = if name == "e2e" { "e2el" } else { name };
            let limit = match choose("latency", name, &["ttft", "tpot", "e2el"], |name| name)? {
                "ttft" => &mut slo.ttft,
                "tpot" => &mut slo.tpot,
                _ => &mut slo.e2el,
            };
            let is_bare_number = value.parse::<f64>().is_ok();
            let unit = if is_bare_number { "ms" } else { "" };
            *limit = Some(values::duration(&format!("{value}{unit}"))?);
        }
        if slo == Self::default() {
            return Err(USAGE.into());
        }
        Ok(slo)
    }
}

impl fmt::Display for Slo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut items = Vec::new();
        for (name, limit) in [
            ("ttft", self.ttft),
            ("tpot", self.tpot),
            ("e2el", self.e2el),
        ] {
            if let Some(limit) = limit {
                items.push(format!("{name}={limit:?}"));
            }
        }
        f.write_str(&items.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_syntax_and_vllms_give_the_same_limits() {
        for text in ["e2e=2s,TTFT=0.5s", "ttft:500 e2el:2000"] {
            let slo: Slo = text.parse().unwrap();
            assert_eq!(slo.to_string(), "ttft=500ms,e2el=2s");
        }
    }

    #[test]
    fn malformed_limits_are_refused() {
        for text in ["", "ttft", "itl=5ms", "ttft=-1"] {
            assert!(text.parse::<Slo>().is_err(), "{text}");
        }
    }
}
