//! Tests of the prefix cache's lookups, its learned capacity and its bounds.

use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

fn worker(number: usize) -> WorkerId {
    WorkerId::sanitized(&format!("w{number}"))
}

/// Returns a prompt made of parts of 4,000 bytes, which count as 1,000 tokens each. Equal numbers
/// stand for equal text.
fn prompt(parts: &[u32]) -> Prefix {
    let text: Vec<u8> = parts
        .iter()
        .flat_map(|part| part.to_le_bytes().repeat(1000))
        .collect();
    Prefix::of([&text[..]])
}

fn send(cache: &mut PrefixCache, worker_number: usize, parts: &[u32]) -> ExpectedHit {
    let prefix = prompt(parts);
    let matches = cache.find(&prefix);
    let tokens = 1000 * parts.len() as u32;
    cache.record_sent(&worker(worker_number), &prefix, tokens, 0, &matches)
}

/// Returns how many of a prompt's parts a worker has cached, to the nearest whole part.
fn cached_parts(cache: &PrefixCache, worker_number: usize, parts: &[u32]) -> u32 {
    let tokens = cache.find(&prompt(parts)).cached_on(&worker(worker_number));
    (tokens + 500) / 1000
}

/// Returns the tokens that two prompts share at their start.
fn shared_tokens(first: &Prefix, second: &Prefix) -> u32 {
    let pairs = first.blocks().iter().zip(second.blocks());
    pairs
        .take_while(|(left, right)| left == right)
        .map(|(block, _)| block.tokens)
        .sum()
}

#[test]
fn each_worker_has_cached_the_longest_start_that_it_was_sent() {
    let mut cache = PrefixCache::default();
    send(&mut cache, 0, &[1, 2, 3]);
    send(&mut cache, 1, &[1, 4]);
    assert_eq!(
        [0, 1, 2].map(|number| cached_parts(&cache, number, &[1, 2, 3, 5])),
        [3, 1, 0]
    );
    cache.forget(&worker(0));
    assert_eq!(
        [0, 1].map(|number| cached_parts(&cache, number, &[1, 2, 3])),
        [0, 1]
    );
}

#[test]
fn a_start_that_many_workers_have_favours_none() {
    let mut cache = PrefixCache::default();
    for number in 0..40 {
        send(&mut cache, number, &[1, 100 + number as u32]);
    }
    let matches = cache.find(&prompt(&[1, 130, 2]));
    let favoured: Vec<_> = matches.workers_with_extra_cached().collect();
    assert_eq!(favoured, [&worker(30)]);
    assert_eq!(cached_parts(&cache, 99, &[1, 130, 2]), 1);
}

#[test]
fn a_miss_lowers_the_capacity_whether_the_engine_reports_it_or_the_timing_shows_it() {
    let request = Measurement {
        prompt_tokens: 1000,
        mean_batch_size: 1.0,
        ..Measurement::default()
    };
    let reported_miss = Measurement {
        cached_tokens: Some(0),
        ..request
    };
    let timed_miss = Measurement {
        // At the assumed speed, that is a full prefill (250 ms) and one step (25 ms).
        first_output_us: Some(275_000),
        prefill_started_alone: true,
        ..request
    };
    for miss in [reported_miss, timed_miss] {
        let mut cache = PrefixCache::default();
        for part in 0..10 {
            send(&mut cache, 0, &[part]);
        }
        let expected = send(&mut cache, 0, &[4]);
        let cached_tokens =
            cache.record_completed(&worker(0), Some(expected), &miss, Some(Speed::ASSUMED));
        assert_eq!(cached_tokens, 0);
        assert_eq!(
            [3, 4, 5, 6, 9].map(|part| cached_parts(&cache, 0, &[part])),
            [0, 1, 0, 1, 1]
        );
    }
}

#[test]
fn the_index_is_bounded() {
    let mut cache = PrefixCache::default();
    for number in 0..MAX_BLOCKS {
        let prefix = Prefix::named(&number.to_string(), 1);
        cache.record_sent(&worker(0), &prefix, 1, 0, &Matches::default());
    }
    assert!(cache.holders.len() <= MAX_BLOCKS / 2);
    assert!(cache.send_order.len() <= MAX_BLOCKS / 2);
    assert_eq!(cache.find(&Prefix::named("0", 1)).most_cached(), 0);
}

#[test]
fn a_prompt_takes_one_entry_beyond_what_it_shares() {
    let mut cache = PrefixCache::default();
    send(&mut cache, 0, &[1, 2, 3, 4]);
    assert_eq!(cache.holders.len(), 1);
    send(&mut cache, 1, &[1, 5, 6, 7]);
    assert_eq!(cache.holders.len(), prompt(&[1]).blocks().len() + 2);
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn the_index_finds_what_a_search_of_every_prompt_finds(
        steps in prop::collection::vec(
            (0..4usize, prop::collection::vec(0..3u32, 0..5), 0..8u8),
            0..60,
        ),
    ) {
        let mut cache = PrefixCache::default();
        let mut sent_by_worker = <[VecDeque<Prefix>; 4]>::default();
        for (target, parts, die_roll) in steps {
            let prefix = prompt(&parts);
            let matches = cache.find(&prefix);
            for (number, sent) in sent_by_worker.iter().enumerate() {
                let longest = sent.iter().map(|earlier| shared_tokens(earlier, &prefix)).max();
                prop_assert_eq!(matches.cached_on(&worker(number)), longest.unwrap_or(0));
            }
            // A quarter of the steps forget a prompt, and the others send one.
            if die_roll < 2 {
                cache.forget_oldest(&worker(target));
                sent_by_worker[target].pop_front();
            } else if !parts.is_empty() {
                send(&mut cache, target, &parts);
                sent_by_worker[target].push_back(prefix);
            }
        }
    }

    #[test]
    fn nothing_is_left_once_every_worker_is_forgotten(
        requests in prop::collection::vec(
            (0..20usize, prop::collection::vec(0..2u32, 0..4), 0..4000u32),
            0..150,
        ),
    ) {
        let mut cache = PrefixCache::default();
        for (target, parts, cached_tokens) in requests {
            let expected = send(&mut cache, target, &parts);
            prop_assert!(expected.cached_tokens <= expected.prompt_tokens);
            let measurement = Measurement {
                prompt_tokens: expected.prompt_tokens,
                cached_tokens: Some(cached_tokens),
                ..Measurement::default()
            };
            cache.record_completed(&worker(target), Some(expected), &measurement, None);
            if cached_tokens % 16 == 0 {
                cache.forget(&worker(target));
            }
        }
        for number in 0..20 {
            cache.forget(&worker(number));
        }
        prop_assert!(cache.holders.is_empty());
        prop_assert!(cache.send_order.is_empty());
        prop_assert_eq!(cache.stored_blocks, 0);
    }
}
