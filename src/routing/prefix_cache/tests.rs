//! Tests of the prefix cache's lookups, its learned capacity and its bounds.

use std::collections::VecDeque;

use proptest::prelude::*;

use super::{forgetting::MAX_BLOCKS, *};
use crate::{protocol::ids::TicketId, request::Flow, testing::seeded};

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

fn request(key: &str, prefix: Prefix, prompt_tokens: u32) -> RequestInfo {
    RequestInfo {
        prefix,
        prompt_tokens,
        ..RequestInfo::new(TicketId(0), key.into(), "gateway".into(), Flow::Proxy, 1)
    }
}

fn send(cache: &mut PrefixCache, worker_number: usize, parts: &[u32]) -> ExpectedHit {
    send_as("app", cache, worker_number, parts)
}

fn send_as(key: &str, cache: &mut PrefixCache, worker_number: usize, parts: &[u32]) -> ExpectedHit {
    let request = request(key, prompt(parts), 1000 * parts.len() as u32);
    let matches = cache.find(&request.prefix);
    cache.record_sent(
        &worker(worker_number),
        &request,
        0,
        &matches,
        Instant::now(),
    )
}

/// Sends a prompt to worker 0, and completes it with this many parts found in the engine's cache.
fn serve(key: &str, cache: &mut PrefixCache, parts: &[u32], cached_parts: u32) {
    let expected = send_as(key, cache, 0, parts);
    let measurement = Measurement {
        prompt_tokens: expected.prompt_tokens,
        cached_tokens: Some(1000 * cached_parts),
        ..Measurement::default()
    };
    cache.record_completed(&worker(0), Some(expected), &measurement, None);
}

/// Gives the key `flood` enough tickets for worker 0 to fill the index twice. None is ever used.
fn flood(cache: &mut PrefixCache, tokens_each: u32, now: Instant) {
    for number in 0..MAX_BLOCKS {
        let prefix = Prefix::named("flood", &number.to_string(), tokens_each);
        let request = request("flood", prefix, tokens_each);
        cache.record_sent(&worker(0), &request, 0, &Matches::default(), now);
    }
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
    flood(&mut cache, 1, Instant::now());
    assert!(cache.holders.len() <= MAX_BLOCKS / 2);
    assert!((MAX_BLOCKS / 100 * 99..=MAX_BLOCKS).contains(&cache.stored_blocks()));
    assert_eq!(cache.find(&Prefix::named("flood", "0", 1)).most_cached(), 0);
}

#[test]
fn a_flood_of_unused_tickets_takes_another_keys_prompts_only_once_they_are_idle() {
    let mut cache = PrefixCache::default();
    serve("quiet", &mut cache, &[1, 2], 0);
    // The flood's first prompts take over the index's entries for the start that they share.
    serve("flood", &mut cache, &[1, 3], 1);
    serve("flood", &mut cache, &[1, 4], 1);
    flood(&mut cache, 1000, Instant::now());
    assert_eq!(cached_parts(&cache, 0, &[1, 3]), 1);
    assert_eq!(cached_parts(&cache, 0, &[1, 2]), 2);

    flood(&mut cache, 1000, Instant::now() + 2 * IDLE_AFTER);
    assert_eq!(cached_parts(&cache, 0, &[1, 2]), 0);
}

#[test]
fn another_keys_huge_prompt_evicts_once_it_has_been_served_and_even_if_it_is_forgotten() {
    let mut cache = PrefixCache::default();
    serve("quiet", &mut cache, &[1], 0);
    let huge = request("other", prompt(&[2]), 8_000_000);
    let expected = cache.record_sent(&worker(0), &huge, 0, &Matches::default(), Instant::now());
    assert_eq!(cached_parts(&cache, 0, &[1]), 1);

    let measurement = Measurement {
        prompt_tokens: huge.prompt_tokens,
        ..Measurement::default()
    };
    cache.record_completed(&worker(0), Some(expected), &measurement, None);
    assert_eq!(cached_parts(&cache, 0, &[1]), 0);
    cache.cut("other", 0);
    serve("quiet", &mut cache, &[3], 0);
    assert_eq!([1, 3].map(|part| cached_parts(&cache, 0, &[part])), [0, 1]);
}

#[test]
fn one_keys_misses_do_not_undo_anothers_hits() {
    let mut cache = PrefixCache::default();
    for part in 0..10 {
        serve("quiet", &mut cache, &[part], 0);
    }
    serve("quiet", &mut cache, &[0], 1);
    for _ in 0..2000 {
        serve("missing", &mut cache, &[99], 0);
    }
    assert_eq!(cached_parts(&cache, 0, &[5]), 1);
}

#[test]
fn a_name_for_a_prefix_is_its_keys_own() {
    let mut cache = PrefixCache::default();
    let named = |key| Prefix::named(key, "system-prompt", 750);
    let sent = request("a", named("a"), 1000);
    cache.record_sent(&worker(0), &sent, 0, &Matches::default(), Instant::now());
    assert_eq!(
        ["a", "b"].map(|key| cache.find(&named(key)).most_cached()),
        [750, 0]
    );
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
        let mut sent_by_worker = <[VecDeque<(PromptId, Prefix)>; 4]>::default();
        for (target, parts, die_roll) in steps {
            let prefix = prompt(&parts);
            let matches = cache.find(&prefix);
            for (number, sent) in sent_by_worker.iter().enumerate() {
                let longest = sent.iter().map(|(_, earlier)| shared_tokens(earlier, &prefix)).max();
                prop_assert_eq!(matches.cached_on(&worker(number)), longest.unwrap_or(0));
            }
            // A quarter of the steps forget a prompt, and the others send one.
            if die_roll < 2 {
                if let Some((id, _)) = sent_by_worker[target].pop_front() {
                    cache.forget_prompt(&worker(target), id);
                }
            } else if !parts.is_empty() {
                let id = send(&mut cache, target, &parts).stored.unwrap().id;
                sent_by_worker[target].push_back((id, prefix));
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
            let key = ["a", "b", "c"][cached_tokens as usize % 3];
            let expected = send_as(key, &mut cache, target, &parts);
            prop_assert!(expected.cached_tokens <= expected.prompt_tokens);
            let measurement = Measurement {
                prompt_tokens: expected.prompt_tokens,
                cached_tokens: Some(cached_tokens),
                ..Measurement::default()
            };
            cache.record_completed(&worker(target), Some(expected), &measurement, None);
            if cached_tokens % 16 == 0 {
                cache.forget(&worker(target));
            } else if cached_tokens % 16 == 1 {
                cache.cut(key, 30);
            }
        }
        for number in 0..20 {
            cache.forget(&worker(number));
        }
        prop_assert!(cache.holders.is_empty());
        prop_assert!(cache.by_key.is_empty());
        prop_assert_eq!(cache.stored_blocks, 0);
    }
}
