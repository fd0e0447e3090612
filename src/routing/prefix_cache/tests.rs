use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

fn worker(number: usize) -> WorkerId {
    WorkerId::lossy(&format!("w{number}"))
}

/// A prompt of these parts, of 1,000 tokens each.
fn prompt(parts: &[u32]) -> Prefix {
    let text: Vec<u8> = parts
        .iter()
        .flat_map(|part| part.to_le_bytes().repeat(1000))
        .collect();
    Prefix::of([&text[..]])
}

fn send(prefix_cache: &mut PrefixCache, to: usize, parts: &[u32]) -> ExpectedHit {
    let prefix = prompt(parts);
    prefix_cache.visit(
        &worker(to),
        &prefix,
        1000 * parts.len() as u32,
        0,
        &prefix_cache.find(&prefix),
    )
}

/// Thousands of tokens.
fn warm(prefix_cache: &PrefixCache, on: usize, parts: &[u32]) -> u32 {
    (prefix_cache.find(&prompt(parts)).warm(&worker(on)) + 500) / 1000
}

#[test]
fn each_worker_is_as_warm_as_the_longest_start_that_it_has_read() {
    let mut prefix_cache = PrefixCache::default();
    send(&mut prefix_cache, 0, &[1, 2, 3]);
    send(&mut prefix_cache, 1, &[1, 4]);
    assert_eq!(
        [0, 1, 2].map(|on| warm(&prefix_cache, on, &[1, 2, 3, 5])),
        [3, 1, 0]
    );
    prefix_cache.forget(&worker(0));
    assert_eq!([0, 1].map(|on| warm(&prefix_cache, on, &[1, 2, 3])), [0, 1]);
}

#[test]
fn a_start_that_many_workers_have_favours_none() {
    let mut prefix_cache = PrefixCache::default();
    (0..40).for_each(|on| _ = send(&mut prefix_cache, on, &[1, 100 + on as u32]));
    let matches = prefix_cache.find(&prompt(&[1, 130, 2]));
    assert_eq!(matches.warm_workers().collect::<Vec<_>>(), [&worker(30)]);
    assert_eq!(warm(&prefix_cache, 99, &[1, 130, 2]), 1);
}

#[test]
fn a_miss_shows_how_little_a_cache_holds_whether_the_engine_counts_or_only_takes_its_time() {
    let cold = Measure {
        prompt_tokens: 1000,
        batch: 1.0,
        ..Measure::default()
    };
    let counted = Measure {
        cached_tokens: Some(0),
        ..cold
    };
    let timed = Measure {
        first_output_us: Some(275_000),
        read_first: true,
        ..cold
    };
    for measure in [counted, timed] {
        let mut prefix_cache = PrefixCache::default();
        (0..10).for_each(|part| _ = send(&mut prefix_cache, 0, &[part]));
        let bet = send(&mut prefix_cache, 0, &[4]);
        assert_eq!(
            prefix_cache.settle(&worker(0), Some(bet), &measure, Some(Speed::ASSUMED)),
            0
        );
        assert_eq!(
            [3, 4, 5, 6, 9].map(|part| warm(&prefix_cache, 0, &[part])),
            [0, 1, 0, 1, 1]
        );
    }
}

#[test]
fn the_index_is_bounded() {
    let mut prefix_cache = PrefixCache::default();
    for number in 0..MAX_MARKS {
        let prefix = Prefix::named(&number.to_string(), 1);
        prefix_cache.visit(&worker(0), &prefix, 1, 0, &Matches::default());
    }
    assert!(
        prefix_cache.holders.len() <= MAX_MARKS / 2 && prefix_cache.order.len() <= MAX_MARKS / 2
    );
    assert_eq!(prefix_cache.find(&Prefix::named("0", 1)).warmest(), 0);
}

#[test]
fn a_prompt_takes_one_entry_beyond_what_it_shares() {
    let mut prefix_cache = PrefixCache::default();
    send(&mut prefix_cache, 0, &[1, 2, 3, 4]);
    assert_eq!(prefix_cache.holders.len(), 1);
    send(&mut prefix_cache, 1, &[1, 5, 6, 7]);
    assert_eq!(prefix_cache.holders.len(), prompt(&[1]).marks().len() + 2);
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn it_finds_what_a_search_of_every_prompt_finds(
        requests in prop::collection::vec((0..4usize, prop::collection::vec(0..3u32, 0..5), 0..8u8), 0..60),
    ) {
        let (mut prefix_cache, mut sent) = (PrefixCache::default(), <[VecDeque<Prefix>; 4]>::default());
        for (to, parts, fate) in requests {
            let (prefix, matches) = (prompt(&parts), prefix_cache.find(&prompt(&parts)));
            let shared = |earlier: &Prefix| -> u32 {
                earlier.marks().iter().zip(prefix.marks()).take_while(|(a, b)| a == b).map(|(a, _)| a.tokens).sum()
            };
            for (on, earlier) in sent.iter().enumerate() {
                prop_assert_eq!(matches.warm(&worker(on)), earlier.iter().map(shared).max().unwrap_or(0));
            }
            if fate < 2 {
                prefix_cache.forget_oldest(&worker(to));
                sent[to].pop_front();
            } else if !parts.is_empty() {
                send(&mut prefix_cache, to, &parts);
                sent[to].push_back(prefix);
            }
        }
    }

    #[test]
    fn nothing_is_left_once_every_worker_is_forgotten(
        requests in prop::collection::vec((0..20usize, prop::collection::vec(0..2u32, 0..4), 0..4000u32), 0..150),
    ) {
        let mut prefix_cache = PrefixCache::default();
        for (to, parts, cached) in requests {
            let bet = send(&mut prefix_cache, to, &parts);
            prop_assert!(bet.warm <= bet.prompt);
            let measure = Measure { prompt_tokens: bet.prompt, cached_tokens: Some(cached), ..Measure::default() };
            prefix_cache.settle(&worker(to), Some(bet), &measure, None);
            if cached % 16 == 0 {
                prefix_cache.forget(&worker(to));
            }
        }
        (0..20).for_each(|number| prefix_cache.forget(&worker(number)));
        prop_assert!(prefix_cache.holders.is_empty() && prefix_cache.order.is_empty() && prefix_cache.marks == 0);
    }
}
