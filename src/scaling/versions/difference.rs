//! Measures how much worse one set of requests (the *new* one) went than another (the *old* one),
//! and how likely it is that chance alone made that difference.
//!
//! The ways to be worse are more errors, more empty answers, far slower tokens, more cancellations,
//! and no completed request at all. A difference counts only if it is large enough to matter. Its
//! certainty is then given as a z-score: by a G-test for the shares, and by Welch's test on
//! logarithms for the times.
//!
//! For example, 8 errors in 8 requests against none in 8 give z = 4.7, which is certain. So are 15
//! in 150 against none in 150. But 2 in 20 against none in 20 give z = 1.7, which is only a hint.

use super::evidence::Tally;

/// A share of bad requests must be higher by this much to matter.
const SHARE_MARGIN: f64 = 0.03;
/// It must also be higher by this part of the old share.
const RELATIVE_SHARE_MARGIN: f64 = 0.25;
/// Tokens must take this many times as long to matter. Load alone can double their time.
const SLOW_FACTOR: f64 = 2.5;
/// Tokens must also take this many seconds longer, since the times of a fast engine are noisy.
const SLOW_MARGIN_SECONDS: f64 = 0.01;
/// The least variance that is assumed for the logarithms of the times. A few requests may agree by
/// chance.
const MIN_LOG_TIME_VARIANCE: f64 = 0.1;

/// The z-score from which a difference is certain. Chance reaches it once in 75,000 looks, which
/// allows for looking four times a second at every key.
const CERTAIN_Z: f64 = 4.2;
/// The fewest bad requests that can make a difference certain.
pub const MIN_BAD_REQUESTS: f64 = 8.0;
/// A run of requests with no completion is a certain difference if it is less likely than this.
const MAX_CHANCE_OF_RUN: f64 = 0.001;
const LIKELY_Z: f64 = 2.0;
/// A share that is higher by this much is a likely difference, however few the requests.
const LIKELY_SHARE_EXCESS: f64 = 0.5;
const HINT_Z: f64 = 1.0;

/// How sure it is that the new requests went worse.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Certainty {
    Hint,
    Likely,
    Certain,
}

/// The way in which the new requests went worse.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Difference {
    pub certainty: Certainty,
    symptom: Symptom,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Symptom {
    Errors { new: Share, old: Share },
    EmptyAnswers { new: Share, old: Share },
    Slowness { factor: f64 },
    Cancellations { new: Share, old: Share },
    NoCompletion { requests: f64 },
}

/// How many of some requests were bad.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Share {
    bad: f64,
    of: f64,
}

impl Difference {
    /// Returns the surest way in which `new` went worse than `old`, or `None` if it did not.
    pub fn between(new: &Tally, old: &Tally) -> Option<Self> {
        let cancelled = |tally: &Tally| Share {
            bad: tally.cancelled(),
            of: tally.requests,
        };
        let in_cancellations =
            compare_shares(cancelled(new), cancelled(old)).map(|certainty| Self {
                certainty,
                symptom: Symptom::Cancellations {
                    new: cancelled(new),
                    old: cancelled(old),
                },
            });
        [
            run_without_completion(new, old),
            in_cancellations,
            Self::in_answers(new, old),
        ]
        .into_iter()
        .flatten()
        .max_by_key(|difference| difference.certainty)
    }

    /// Does the same as [`Self::between`], but leaves cancellations out. A client can decide on
    /// those after it has seen which worker answers.
    pub fn in_answers(new: &Tally, old: &Tally) -> Option<Self> {
        let errors = |tally: &Tally| Share {
            bad: tally.failed,
            of: tally.requests,
        };
        let empty = |tally: &Tally| Share {
            bad: tally.empty,
            of: tally.completed,
        };
        let in_errors = compare_shares(errors(new), errors(old)).map(|certainty| Self {
            certainty,
            symptom: Symptom::Errors {
                new: errors(new),
                old: errors(old),
            },
        });
        let in_empty_answers = compare_shares(empty(new), empty(old)).map(|certainty| Self {
            certainty,
            symptom: Symptom::EmptyAnswers {
                new: empty(new),
                old: empty(old),
            },
        });
        [compare_times(new, old), in_empty_answers, in_errors]
            .into_iter()
            .flatten()
            .max_by_key(|difference| difference.certainty)
    }

    /// Lowers the certainty to `limit` if it is higher.
    pub fn at_most(mut self, limit: Certainty) -> Self {
        self.certainty = self.certainty.min(limit);
        self
    }

    /// Describes the difference in a clause whose subject is the new definition. `whose` names the
    /// requests, as in "of key app".
    pub fn describe(&self, whose: &str) -> String {
        let against = |old: Share| format!("against {:.0} of {:.0} on the old", old.bad, old.of);
        match self.symptom {
            Symptom::Errors { new, old } => format!(
                "it answered {:.0} of {:.0} requests {whose} with an error, {}",
                new.bad,
                new.of,
                against(old)
            ),
            Symptom::EmptyAnswers { new, old } => format!(
                "{:.0} of its {:.0} answers to requests {whose} were empty, {}",
                new.bad,
                new.of,
                against(old)
            ),
            Symptom::Cancellations { new, old } => format!(
                "clients gave up on {:.0} of its {:.0} requests {whose}, {}",
                new.bad,
                new.of,
                against(old)
            ),
            Symptom::NoCompletion { requests } => format!(
                "it completed none of {requests:.0} requests {whose}, though the old completed some"
            ),
            Symptom::Slowness { factor } => {
                format!("its tokens for requests {whose} took {factor:.1} times as long as the old")
            }
        }
    }
}

/// Finds a run of new requests with no completion that the old requests make too unlikely. The
/// G-test cannot, if the old are few: 127 errors in 127 against none in 1 give only z = 3.4.
fn run_without_completion(new: &Tally, old: &Tally) -> Option<Difference> {
    // One more request of each kind keeps a few old requests from giving a chance of zero.
    let chance_of_one = (old.requests - old.completed + 1.0) / (old.requests + 2.0);
    let is_certain = new.completed == 0.0
        && old.completed > 0.0
        && new.requests >= MIN_BAD_REQUESTS
        && chance_of_one.powf(new.requests) < MAX_CHANCE_OF_RUN;
    is_certain.then_some(Difference {
        certainty: Certainty::Certain,
        symptom: Symptom::NoCompletion {
            requests: new.requests,
        },
    })
}

fn compare_shares(new: Share, old: Share) -> Option<Certainty> {
    if new.of <= 0.0 || old.of <= 0.0 {
        return None;
    }
    let old_rate = old.bad / old.of;
    let excess = new.bad / new.of - old_rate;
    if excess <= SHARE_MARGIN + RELATIVE_SHARE_MARGIN * old_rate {
        return None;
    }

    // G = 2 Σ observed × ln(observed / expected), over the good and bad requests of both sides.
    let common_rate = (new.bad + old.bad) / (new.of + old.of);
    let term = |observed: f64, expected: f64| {
        if observed > 0.0 {
            observed * (observed / expected).ln()
        } else {
            0.0
        }
    };
    let side = |share: Share| {
        term(share.bad, share.of * common_rate)
            + term(share.of - share.bad, share.of * (1.0 - common_rate))
    };
    let z = (2.0 * (side(new) + side(old))).sqrt();
    let for_large_excess = (excess >= LIKELY_SHARE_EXCESS).then_some(Certainty::Likely);
    certainty_of(z, new.bad).max(for_large_excess)
}

fn compare_times(new: &Tally, old: &Tally) -> Option<Difference> {
    if new.timed <= 0.0 || old.timed <= 0.0 {
        return None;
    }
    let mean = |tally: &Tally| tally.log_time_sum / tally.timed;
    let variance_of_mean = |tally: &Tally| {
        let variance = tally.log_time_squares / tally.timed - mean(tally).powi(2);
        variance.max(MIN_LOG_TIME_VARIANCE) / tally.timed
    };
    let new_seconds = mean(new).exp();
    let old_seconds = mean(old).exp();
    let factor = new_seconds / old_seconds;
    if factor < SLOW_FACTOR || new_seconds - old_seconds < SLOW_MARGIN_SECONDS {
        return None;
    }
    let z = factor.ln() / (variance_of_mean(new) + variance_of_mean(old)).sqrt();
    Some(Difference {
        certainty: certainty_of(z, new.timed.min(old.timed))?,
        symptom: Symptom::Slowness { factor },
    })
}

fn certainty_of(z: f64, bad_requests: f64) -> Option<Certainty> {
    if z >= CERTAIN_Z && bad_requests >= MIN_BAD_REQUESTS {
        Some(Certainty::Certain)
    } else if z >= LIKELY_Z {
        Some(Certainty::Likely)
    } else {
        (z >= HINT_Z).then_some(Certainty::Hint)
    }
}
