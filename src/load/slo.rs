//! The latency limits under which a request counts as good.

use std::{fmt, str::FromStr, time::Duration};

use super::Sample;
use crate::{config::values, text::choose};

const NAMES: [&str; 3] = ["ttft", "tpot", "e2el"];

/// In the order of [`NAMES`]. Limits are inclusive.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Slo([Option<Duration>; 3]);

impl Slo {
    /// A reply that was not streamed had its first token at its end. A single token has no time per token to miss with.
    pub fn is_met_by(&self, sample: &Sample) -> bool {
        self.is_met(
            sample.ttft().unwrap_or(sample.end_to_end()),
            sample.tpot(),
            sample.end_to_end(),
        )
    }

    pub fn is_met(
        &self,
        first_token: Duration,
        per_token: Option<Duration>,
        end_to_end: Duration,
    ) -> bool {
        [Some(first_token), per_token, Some(end_to_end)]
            .into_iter()
            .zip(self.0)
            .all(|(figure, limit)| {
                figure
                    .zip(limit)
                    .is_none_or(|(figure, limit)| figure <= limit)
            })
    }

    pub fn needs_stream(&self) -> bool {
        self.0[0].or(self.0[1]).is_some()
    }
}

/// `ttft=500ms,tpot=50ms`, or `ttft:500 tpot:50` in milliseconds, as `vllm bench serve` writes it.
impl FromStr for Slo {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut slo, usage) = (
            Self::default(),
            "write it like ttft=500ms,tpot=50ms,e2el=10s",
        );
        for limit in text.split([',', ' ']).filter(|limit| !limit.is_empty()) {
            let (name, value) = limit.split_once(['=', ':']).ok_or(usage)?;
            let index = choose(
                "latency",
                if name == "e2e" { "e2el" } else { name },
                &[0, 1, 2],
                |index| NAMES[index],
            )?;
            let unit = if value.parse::<f64>().is_ok() {
                "ms"
            } else {
                ""
            };
            slo.0[index] = Some(values::duration(&format!("{value}{unit}"))?);
        }
        if slo == Self::default() {
            Err(usage.into())
        } else {
            Ok(slo)
        }
    }
}

impl fmt::Display for Slo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limits = NAMES
            .iter()
            .zip(self.0)
            .filter_map(|(name, limit)| Some(format!("{name}={:?}", limit?)));
        f.write_str(&limits.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_spellings_read_alike() {
        for text in ["e2e=2s,TTFT=0.5s", "ttft:500 e2el:2000"] {
            assert_eq!(
                text.parse::<Slo>().unwrap().to_string(),
                "ttft=500ms,e2el=2s"
            );
        }
        assert!(
            ["", "ttft", "itl=5ms", "ttft=-1"]
                .iter()
                .all(|text| text.parse::<Slo>().is_err())
        );
    }
}
