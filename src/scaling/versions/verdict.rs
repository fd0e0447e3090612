//! Decides from a pool's evidence whether a group's new definition serves about as well as the old.
//!
//! Errors of every class count, since a broken engine may call every request the client's mistake.
//! But clients do make mistakes, and one API key must not be able to halt a good definition or to
//! pass a bad one. So each key's requests on the new workers are compared only with that key's own
//! on the old workers, and a key that floods the pool has no more say than a quiet one.
//!
//! - Proxied requests whose side was drawn at random cannot be aimed at a side. If those went
//!   worse, for one key or for all keys together, the definition fails.
//! - Other requests can be aimed: a ticket names its worker, and a repeated prompt returns to the
//!   worker that has it cached. So can cancellations. For those the keys vote. The definition fails
//!   if it is certainly worse for one key, and seems worse for most of the active keys. If the vote
//!   stays tied, or the difference stays uncertain, the rollout is *undecided*.
//! - With nothing against it, the definition passes once it has completed enough requests, or at
//!   once if there is no traffic. It does not pass if it has had requests and completed none. Each
//!   worker also has to pass a trial, which `proof` checks.
//!
//! For example, key A's requests all succeed, and half of key B's are malformed. B has 50% errors
//! on both sides, so a good definition passes. A definition that rejects A's tool calls fails after
//! about 8 of them on each side, however many of B's requests it completes.

use std::time::Duration;

use super::{
    difference::{Certainty, Difference, MIN_BAD_REQUESTS},
    evidence::{Evidence, KeyEvidence, Sides},
};

/// The completed requests that a definition needs, from each time since its first worker was ready.
/// The number falls, so that light traffic does not hold a rollout up for long.
const REQUESTS_NEEDED: [(Duration, f64); 4] = [
    (Duration::ZERO, 20.0),
    (Duration::from_secs(30), 5.0),
    (Duration::from_secs(60), 1.0),
    (LONGEST_WAIT, 0.0),
];
/// How long a definition waits for a request to complete on it, while there is traffic.
pub const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// How long a definition waits for every active key to have tried it.
const WAIT_FOR_KEYS: Duration = Duration::from_secs(30);
/// How long a mere hint, or a minority of the keys, holds a definition back.
const WAIT_FOR_DOUBTS: Duration = Duration::from_secs(120);
/// With this many random requests on each side, a key's other requests can only raise a doubt.
const RANDOM_REQUESTS_TO_PREFER: f64 = 4.0;
/// With this many random requests on each side, a key's other requests are ignored.
const RANDOM_REQUESTS_TO_RELY_ON: f64 = 100.0;

/// What the evidence says about a new definition. Each text is a clause for status output.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    Wait(String),
    /// The definition has long seemed worse for some keys, but not certainly for most.
    Undecided(String),
    Fail(String),
}

/// What a verdict depends on, besides the evidence.
#[derive(Debug, Clone, Copy)]
pub struct Circumstances {
    /// The time since the definition's first worker was ready.
    pub serving_for: Duration,
    /// Whether requests have completed lately, or are running.
    pub has_traffic: bool,
    /// Whether an old worker is serving. If none is, the keys' earlier requests stand in for it.
    pub is_old_serving: bool,
    /// Whether a new worker has failed a trial that an old one has passed. That counts as a vote.
    pub has_failed_a_trial: bool,
}

pub fn judge(evidence: &Evidence, circumstances: Circumstances) -> Verdict {
    let explain = |clause: String| match &evidence.last_error {
        Some(error) => format!("{clause}; its last error was: {error}"),
        None => clause,
    };
    if let Some(clause) = unbiased_failure(evidence) {
        return Verdict::Fail(explain(clause));
    }
    // A worker's own faults need no comparison if they are all that the clients get.
    let faults = evidence.total.faults;
    if !circumstances.is_old_serving && faults >= MIN_BAD_REQUESTS && serves_nobody(evidence) {
        let clause = format!("{faults:.0} requests failed on it, and it completed none");
        return Verdict::Fail(explain(clause));
    }

    let mut objections = Vec::new();
    let mut votes_for = 0;
    for (name, key) in &evidence.keys {
        if let Some(difference) = key_difference(key, circumstances.is_old_serving) {
            objections.push((name, difference));
        } else if key.all.new.completed > 0.0 || (key.is_active && is_served_by_old(key)) {
            votes_for += 1;
        }
    }
    let surest = objections
        .iter()
        .max_by_key(|(_, difference)| difference.certainty);
    if let Some((name, difference)) = surest {
        let clause = explain(difference.describe(&format!("of key {name}")));
        let is_likely = |difference: &Difference| difference.certainty >= Certainty::Likely;
        let likely = objections.iter().filter(|(_, found)| is_likely(found));
        let likely = likely.count();
        let votes_against = likely + usize::from(circumstances.has_failed_a_trial);
        // A key with a mere hint is not counted as against.
        let votes_for = votes_for + objections.len() - likely;
        if difference.certainty == Certainty::Certain && votes_against > votes_for {
            return Verdict::Fail(clause);
        }
        if circumstances.serving_for < WAIT_FOR_DOUBTS {
            return Verdict::Wait(format!("so far {clause}"));
        }
        if is_likely(difference) && votes_against >= votes_for {
            return Verdict::Undecided(clause);
        }
    }
    wait_for_requests(evidence, circumstances).map_or(Verdict::Pass, Verdict::Wait)
}

/// Tells whether the key's requests seem to go worse on the new side, so that more of them should
/// be given a random side.
pub fn is_in_doubt(key: &KeyEvidence) -> bool {
    let is_old_serving = true;
    key_difference(key, is_old_serving).is_some()
}

/// Describes a certain difference that no single key can have arranged, if there is one.
fn unbiased_failure(evidence: &Evidence) -> Option<String> {
    let certain = |sides: &Sides| {
        Difference::in_answers(&sides.new, &sides.old)
            .filter(|difference| difference.certainty == Certainty::Certain)
    };
    let mut random = Sides::default();
    // Here each key counts as one request on a side, which finds a fault among many quiet keys.
    let mut one_for_each_key = Sides::default();
    for (name, key) in &evidence.keys {
        if let Some(difference) = certain(&key.random) {
            return Some(difference.describe(&format!("of key {name}")));
        }
        random.new.add(&key.random.new, 1.0);
        random.old.add(&key.random.old, 1.0);
        let Sides { new, old } = &key.all;
        one_for_each_key.new.add(new, new.requests.max(1.0).recip());
        one_for_each_key.old.add(old, old.requests.max(1.0).recip());
    }
    if let Some(difference) = certain(&random) {
        return Some(difference.describe("of all keys"));
    }
    Some(certain(&one_for_each_key)?.describe("of different keys"))
}

/// Returns how a key's requests went worse on the new side, by the best evidence that it has.
fn key_difference(key: &KeyEvidence, is_old_serving: bool) -> Option<Difference> {
    let in_random = Difference::between(&key.random.new, &key.random.old);
    let random_requests = key.random.fewest_requests();
    if random_requests >= RANDOM_REQUESTS_TO_RELY_ON {
        return in_random;
    }

    let has_run_side_by_side = key.all.old.requests > 0.0;
    let old = if has_run_side_by_side {
        &key.all.old
    } else {
        &key.earlier
    };
    // While an old worker serves, the key's requests may yet fail there too.
    let has_better_evidence_coming =
        is_old_serving && (!has_run_side_by_side || random_requests >= RANDOM_REQUESTS_TO_PREFER);
    let limit = if has_better_evidence_coming {
        Certainty::Likely
    } else {
        Certainty::Certain
    };
    let in_all = Difference::between(&key.all.new, old).map(|found| found.at_most(limit));
    in_random
        .into_iter()
        .chain(in_all)
        .max_by_key(|difference| difference.certainty)
}

fn is_served_by_old(key: &KeyEvidence) -> bool {
    key.all.old.completed + key.earlier.completed > 0.0
}

/// Tells whether the new side has had requests and completed none. Keys that got only errors from
/// the old side too do not count, or one broken client could hold up an idle pool's rollout.
fn serves_nobody(evidence: &Evidence) -> bool {
    let fails_anywhere =
        |key: &KeyEvidence| !is_served_by_old(key) && key.all.old.failed + key.earlier.failed > 0.0;
    let excused = evidence.keys.values().filter(|key| fails_anywhere(key));
    let excused_requests: f64 = excused.map(|key| key.all.new.requests).sum();
    evidence.total.completed == 0.0 && evidence.total.requests > excused_requests
}

/// Says which requests the definition still waits for, or returns `None` if it has had enough.
fn wait_for_requests(evidence: &Evidence, circumstances: Circumstances) -> Option<String> {
    let completed = evidence.total.completed;
    if serves_nobody(evidence) {
        return Some("no request on it has completed so far".into());
    }
    if !circumstances.has_traffic {
        return None;
    }

    let (_, needed) = REQUESTS_NEEDED
        .into_iter()
        .rfind(|(from, _)| circumstances.serving_for >= *from)?;
    if completed < needed {
        return Some(format!(
            "it has completed {completed:.0} of the {needed:.0} requests that it needs"
        ));
    }
    if circumstances.serving_for >= WAIT_FOR_KEYS {
        return None;
    }
    let has_yet_to_try =
        |key: &KeyEvidence| key.is_active && is_served_by_old(key) && key.all.new.requests == 0.0;
    let (name, _) = evidence.keys.iter().find(|(_, key)| has_yet_to_try(key))?;
    Some(format!("it has had no request of key {name} yet"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scaling::Tally;

    /// The failed requests and all requests of one side.
    type Counts = (u32, u32);

    fn tally((failed, requests): Counts) -> Tally {
        Tally {
            requests: requests.into(),
            failed: failed.into(),
            completed: (requests - failed).into(),
            ..Tally::default()
        }
    }

    /// Returns the evidence of a key that could choose its requests' sides, as with tickets.
    fn aimed(new: Counts, old: Counts) -> KeyEvidence {
        KeyEvidence {
            all: Sides {
                new: tally(new),
                old: tally(old),
            },
            is_active: true,
            ..KeyEvidence::default()
        }
    }

    fn random(new: Counts, old: Counts) -> KeyEvidence {
        let key = aimed(new, old);
        KeyEvidence {
            random: key.all,
            ..key
        }
    }

    /// Returns the verdicts after 10 s and after 10 minutes, each as its first letter.
    fn verdicts(keys: &[KeyEvidence]) -> String {
        let mut evidence = Evidence::default();
        for (index, key) in keys.iter().enumerate() {
            evidence.keys.insert(index.to_string().into(), *key);
            evidence.total.add(&key.all.new, 1.0);
        }
        let after = |seconds| {
            let circumstances = Circumstances {
                serving_for: Duration::from_secs(seconds),
                has_traffic: true,
                is_old_serving: true,
                has_failed_a_trial: false,
            };
            format!("{:?}", judge(&evidence, circumstances)).remove(0)
        };
        String::from_iter([after(10), after(600)])
    }

    #[test]
    fn a_keys_own_mistakes_do_not_count_against_a_definition() {
        let good = random((0, 30), (0, 30));
        assert_eq!(verdicts(&[good, random((500, 500), (480, 480))]), "PP");
        assert_eq!(verdicts(&[random((31, 100), (27, 100))]), "PP");
        // This key has never been seen on an old worker.
        assert_eq!(verdicts(&[good, aimed((900, 900), (0, 0))]), "PP");
    }

    #[test]
    fn a_key_that_aims_bad_requests_at_the_new_side_cannot_fail_it() {
        let good = aimed((0, 30), (0, 30));
        let hostile = aimed((5000, 5000), (0, 5000));
        assert_eq!(verdicts(&[good, hostile]), "WU");
        assert_eq!(verdicts(&[good, good, hostile]), "WP");
        // A key's malformed prompt keeps returning to the new worker, but fails on both sides.
        let sticky = KeyEvidence {
            all: aimed((2000, 2100), (50, 2000)).all,
            ..random((50, 100), (50, 100))
        };
        assert_eq!(verdicts(&[sticky]), "PP");
    }

    #[test]
    fn a_flood_from_one_key_cannot_pass_a_definition_that_fails_another() {
        for flood in [random((0, 9000), (0, 9000)), aimed((0, 9000), (9000, 9000))] {
            assert_eq!(verdicts(&[flood, random((8, 8), (0, 8))]), "FF");
            assert_eq!(verdicts(&[flood, aimed((8, 8), (0, 8))]), "WU");
            assert_eq!(
                verdicts(&[flood, aimed((8, 8), (0, 8)), aimed((2, 2), (0, 2))]),
                "FF"
            );
            assert_eq!(verdicts(&[flood, aimed((0, 0), (0, 1))]), "WP");
        }
    }

    #[test]
    fn a_difference_fails_a_definition_only_if_it_is_large_and_certain() {
        assert_eq!(verdicts(&[aimed((15, 150), (0, 150))]), "FF");
        assert_eq!(verdicts(&[aimed((3, 3), (0, 500))]), "WU");
        assert_eq!(verdicts(&[aimed((1, 25), (0, 25))]), "WP");
        assert_eq!(verdicts(&[aimed((200, 10_000), (0, 10_000))]), "PP");
    }

    /// Returns the evidence of a key whose clients left each request on the new side.
    fn cancelling(requests: u32, old: Counts) -> KeyEvidence {
        let mut key = random((0, requests), old);
        key.all.new.completed = 0.0;
        key.random = key.all;
        key
    }

    #[test]
    fn cancelled_requests_are_not_successes_and_the_keys_vote_on_them() {
        assert_eq!(verdicts(&[cancelling(8, (0, 8))]), "FF");
        assert_eq!(verdicts(&[cancelling(50, (0, 0))]), "WW");
        let good = random((0, 30), (0, 30));
        assert_eq!(verdicts(&[good, good, cancelling(50, (0, 50))]), "WP");

        let mut half_cancelled = random((0, 60), (0, 60));
        half_cancelled.all.new.completed = 30.0;
        half_cancelled.random = half_cancelled.all;
        assert_eq!(verdicts(&[half_cancelled]), "FF");
    }

    #[test]
    fn one_old_request_is_enough_against_a_definition_that_completes_none() {
        assert_eq!(verdicts(&[aimed((8, 8), (0, 1))]), "FF");
        assert_eq!(verdicts(&[aimed((7, 7), (0, 1))]), "WU");
        assert_eq!(verdicts(&[aimed((8, 8), (99, 100))]), "WW");
        assert_eq!(verdicts(&[aimed((8, 8), (8, 8))]), "WP");
    }

    #[test]
    fn many_keys_with_one_request_each_can_fail_a_definition() {
        let keys = [[aimed((1, 1), (0, 0)); 10], [aimed((0, 0), (0, 1)); 10]];
        assert_eq!(verdicts(keys.as_flattened()), "FF");
    }
}
