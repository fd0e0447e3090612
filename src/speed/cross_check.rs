//! Keeps one API key's requests from making a worker look faster or slower than it is.
//!
//! A request's timing depends on what its client asks for, and a worker does not recognize every way
//! of slowing one down. So each key's latest step time on the worker is kept, scaled to a batch of
//! one. A sample is accepted only if it is within a factor of two of the median over the keys. A key
//! has one vote, however many requests it sends. A worker that really changes does so for all keys.
//!
//! With an even number of keys there are two medians. A client can make its requests look fast as
//! well as slow, so the one that is nearer to the expected step time counts.
//!
//! *Unusual* samples, such as those of requests with a grammar, vote only if there have been no
//! ordinary ones for ten minutes. A pool that gets no other requests still learns its speeds.
//! A grammar slows a request down. So where several keys' unusual samples set the pace, one key's
//! ordinary sample cannot overrule them by being slower yet.
//!
//! For example, keys A and B last had steps of 20 and 24 ms, and C now has one of 200 ms. The median
//! is 24 ms, so C's sample is left out. Once B has a step of 190 ms too, both are accepted.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// The factor by which two step times may differ and still agree.
const TOLERANCE: f64 = 2.0;
/// How long a key's latest step time counts against other keys.
const VOTE_LASTS: Duration = Duration::from_secs(60);
/// How long an ordinary step time counts against unusual ones.
const ORDINARY_VOTE_LASTS: Duration = Duration::from_secs(600);
/// The most votes that are kept. Each key has at most an ordinary and an unusual one.
const MAX_VOTES: usize = 16;

/// One key's latest sample of one kind.
#[derive(Debug, Clone)]
pub struct Vote {
    pub key: Arc<str>,
    /// The seconds that a step would have taken with no other request running.
    pub step_alone: f64,
    pub is_unusual: bool,
    pub at: Instant,
}

/// What to do with a sample.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SampleVerdict {
    Reject,
    /// The sample is unusual, and ordinary ones agree with its step time. They are still the better
    /// guide to the prefill rate.
    AcceptStepTime,
    Accept,
    /// The sample is the first ordinary one, and contradicts the unusual ones before it.
    StartOver,
}

#[derive(Debug, Clone, Default)]
pub struct CrossCheck {
    /// The latest votes, oldest first.
    votes: Vec<Vote>,
}

impl CrossCheck {
    /// Records a sample's vote, and judges the sample. A tie between two medians goes to the one
    /// that is nearer to the `expected` step time.
    pub fn judge(&mut self, vote: &Vote, expected: f64) -> SampleVerdict {
        let age = |other: &Vote| vote.at.saturating_duration_since(other.at);
        self.votes.retain(|other| age(other) < ORDINARY_VOTE_LASTS);
        if self.is_slower_than_unusual_ones(vote, expected) {
            return SampleVerdict::Reject;
        }
        let has_ordinary = self.votes.iter().any(|other| !other.is_unusual);
        let contradicts_latest = self
            .votes
            .last()
            .is_some_and(|last| !agree(last.step_alone, vote.step_alone));
        self.record(vote.clone());

        let is_outranked = vote.is_unusual && has_ordinary;
        let counts = |other: &&Vote| {
            if is_outranked {
                !other.is_unusual
            } else {
                other.is_unusual == vote.is_unusual && age(other) < VOTE_LASTS
            }
        };
        let steps = self
            .votes
            .iter()
            .filter(counts)
            .map(|other| other.step_alone);
        let median = median(steps.collect(), expected);
        if median.is_some_and(|median| !agree(median, vote.step_alone)) {
            SampleVerdict::Reject
        } else if is_outranked {
            SampleVerdict::AcceptStepTime
        } else if !vote.is_unusual && !has_ordinary && contradicts_latest {
            SampleVerdict::StartOver
        } else {
            SampleVerdict::Accept
        }
    }

    /// Tells whether several other keys have only unusual samples, and this ordinary one is far
    /// slower. One key is not enough, or it could have every other key's samples rejected.
    fn is_slower_than_unusual_ones(&self, vote: &Vote, expected: f64) -> bool {
        let others = || self.votes.iter().filter(|other| other.key != vote.key);
        if vote.is_unusual || others().any(|other| !other.is_unusual) {
            return false;
        }
        let recent = others().filter(|other| vote.at < other.at + VOTE_LASTS);
        let steps: Vec<f64> = recent.map(|other| other.step_alone).collect();
        steps.len() > 1
            && median(steps, expected).is_some_and(|median| vote.step_alone > median * TOLERANCE)
    }

    fn record(&mut self, vote: Vote) {
        self.votes
            .retain(|other| other.key != vote.key || other.is_unusual != vote.is_unusual);
        if self.votes.len() == MAX_VOTES {
            self.votes.remove(0);
        }
        self.votes.push(vote);
    }
}

fn agree(first: f64, second: f64) -> bool {
    first <= second * TOLERANCE && second <= first * TOLERANCE
}

fn median(mut steps: Vec<f64>, expected: f64) -> Option<f64> {
    steps.sort_unstable_by(f64::total_cmp);
    let slower = *steps.get(steps.len() / 2)?;
    let faster = steps[(steps.len() - 1) / 2];
    let prefers_slower = expected > (faster * slower).sqrt();
    Some(if prefers_slower { slower } else { faster })
}

#[cfg(test)]
mod tests {
    use super::{SampleVerdict::*, *};

    /// Judges samples in turn. Each is a key, a step time, whether it is unusual, and its verdict.
    #[track_caller]
    fn assert_verdicts(expected: f64, samples: &[(&str, f64, bool, SampleVerdict)]) {
        let mut check = CrossCheck::default();
        let at = Instant::now();
        for (index, &(key, step_alone, is_unusual, verdict)) in samples.iter().enumerate() {
            let vote = Vote {
                key: key.into(),
                step_alone,
                is_unusual,
                at,
            };
            assert_eq!(check.judge(&vote, expected), verdict, "sample {index}");
        }
    }

    #[test]
    fn a_change_counts_once_most_keys_show_it() {
        assert_verdicts(
            20.0,
            &[
                ("a", 20.0, false, Accept),
                ("c", 200.0, false, Reject),
                ("b", 24.0, false, Accept),
                ("c", 200.0, false, Reject),
                ("b", 190.0, false, Accept),
                ("c", 200.0, false, Accept),
            ],
        );
    }

    #[test]
    fn the_expected_step_time_breaks_a_tie() {
        assert_verdicts(
            30.0,
            &[
                ("a", 4.0, false, Accept),
                ("b", 32.0, false, Accept),
                ("a", 4.0, false, Reject),
            ],
        );
    }

    #[test]
    fn one_slow_ordinary_sample_does_not_overrule_other_keys_unusual_ones() {
        assert_verdicts(
            20.0,
            &[
                ("a", 20.0, true, Accept),
                ("b", 24.0, true, Accept),
                ("c", 200.0, false, Reject),
                ("a", 20.0, true, Accept),
            ],
        );
    }

    #[test]
    fn one_keys_fast_unusual_sample_does_not_shut_out_ordinary_ones() {
        assert_verdicts(
            20.0,
            &[("a", 8.0, true, Accept), ("b", 20.0, false, StartOver)],
        );
    }

    #[test]
    fn unusual_samples_count_only_as_far_as_ordinary_ones_agree() {
        assert_verdicts(
            20.0,
            &[
                ("a", 200.0, true, Accept),
                ("a", 20.0, false, StartOver),
                ("a", 200.0, true, Reject),
                ("b", 25.0, true, AcceptStepTime),
            ],
        );
    }
}
