use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;

fn time(text: &str) -> Timestamp {
    text.parse().unwrap()
}

fn noon() -> Timestamp {
    time("2028-02-28T12:00:00Z")
}

fn tokens(tokens: u64) -> Spend {
    Spend {
        tokens,
        dollars: 0.0,
    }
}

fn tokens_per_day(limit: u64) -> Budgets {
    Budgets {
        tokens_per_day: Some(limit),
        ..Budgets::default()
    }
}

fn in_team(key: &str, team: &str) -> Spender {
    Spender {
        key: key.into(),
        team: Some(team.into()),
    }
}

/// Makes a book with the keys `a` and `b` in the team `search`. Only `a` has the `own` budgets.
fn book(own: Budgets, team: Budgets) -> BudgetBook {
    let mut book = BudgetBook::default();
    book.set_teams([("search".into(), team)].into_iter());
    let keys = [
        (in_team("a", "search"), own),
        (in_team("b", "search"), Budgets::default()),
    ];
    book.set_keys(keys.into_iter());
    book.count_active_keys(["search", "search"].into_iter());
    book
}

/// Offers 60 requests of 100 tokens at once, and counts those that are admitted.
fn burst(book: &mut BudgetBook, key: &str) -> usize {
    (0..60)
        .filter(|_| book.hold(&key.into(), tokens(100), noon()).is_ok())
        .count()
}

#[test]
fn a_burst_gets_what_the_budget_has_room_for_and_unspent_holds_come_back() {
    let mut book = book(tokens_per_day(1000), Budgets::default());
    assert_eq!(burst(&mut book, "a"), 10);
    let refusal = book.hold(&"a".into(), tokens(1), noon()).unwrap_err();
    assert!(!refusal.is_used_up);
    for _ in 0..10 {
        let spender = book.record(&"a".into(), tokens(60), noon());
        book.release(&spender, tokens(100));
    }
    assert!(book.holds().is_empty());
    assert_eq!(burst(&mut book, "a"), 4);
}

#[test]
fn the_keys_of_a_team_share_its_budget_and_a_key_that_moves_leaves_its_spend() {
    let mut book = book(tokens_per_day(300), tokens_per_day(1000));
    book.record(&"a".into(), tokens(300), noon());
    assert_eq!((burst(&mut book, "a"), burst(&mut book, "b")), (0, 4));

    book.set_keys([(in_team("a", "ads"), Budgets::default())].into_iter());
    let (own, team) = book.spending_of(&"a".into(), noon());
    assert_eq!((own.today.tokens, team.unwrap().today.tokens), (300, 0));
    assert_eq!(book.report(noon()).teams[0].budgets[0].remaining, 700.0);
}

#[test]
fn one_keys_huge_hold_does_not_block_its_team() {
    let mut book = book(Budgets::default(), tokens_per_day(1000));
    let huge = tokens(1_000_000);
    let holder = book.hold(&"a".into(), huge, noon()).unwrap();
    assert!(book.hold(&"b".into(), huge, noon()).is_err());
    assert_eq!((burst(&mut book, "a"), burst(&mut book, "b")), (0, 5));
    book.release(&holder, huge);
    assert_eq!((burst(&mut book, "b"), burst(&mut book, "a")), (0, 5));
}

#[test]
fn no_choice_of_holds_leaves_another_key_less_than_a_third_of_their_teams_budget() {
    for seed in 0..300 {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut book = book(Budgets::default(), tokens_per_day(10_000));
        let mut open = Vec::new();
        for _ in 0..30 {
            let most = 10_u64.pow(rng.random_range(1..=5));
            let amount = tokens(rng.random_range(1..most));
            if let Ok(spender) = book.hold(&"a".into(), amount, noon()) {
                open.push((spender, amount));
            }
            if !open.is_empty() && rng.random_bool(0.3) {
                let (spender, amount) = open.swap_remove(rng.random_range(0..open.len()));
                book.release(&spender, amount);
            }
        }
        let admitted = burst(&mut book, "b");
        assert!(admitted > 33, "seed {seed}: {admitted}");
    }
}

#[test]
fn budgets_reset_at_midnight_and_a_clock_that_steps_back_resets_nothing() {
    let monthly = Budgets {
        dollars_per_month: Some(1.0),
        ..Budgets::default()
    };
    let mut book = book(tokens_per_day(10), monthly);
    let dime = Spend {
        tokens: 1,
        dollars: 0.1,
    };
    for _ in 0..10 {
        book.record(&"a".into(), dime, noon());
    }
    let mut refusal_at = |now| {
        let refusal = book.hold(&"a".into(), dime, time(now)).err()?;
        Some((refusal.budget, refusal.is_used_up, refusal.resets_at))
    };
    let until_march = Some((
        BudgetKind::DollarsPerMonth,
        true,
        time("2028-03-01T00:00:00Z"),
    ));
    assert_eq!(refusal_at("2028-02-28T23:59:59Z"), until_march);
    assert_eq!(refusal_at("2028-02-29T23:59:59Z"), until_march);
    assert_eq!(refusal_at("2028-01-31T00:00:00Z"), until_march);
    assert_eq!(refusal_at("2028-03-01T00:00:00Z"), None);
}

/// A gateway in a simulated cluster, with its open requests and what it last saved.
struct Gateway {
    book: BudgetBook,
    open: u32,
    spent: u64,
    saved: (u64, Vec<(Spender, Spend)>),
}

fn sync(gateways: &mut [Gateway], index: usize) {
    let gateway = &mut gateways[index];
    gateway.book.begin_sync();
    gateway.saved = (gateway.spent, gateway.book.holds());
    let mut elsewhere = SpendElsewhere {
        day: Day::of(noon()),
        ..SpendElsewhere::default()
    };
    for (_, other) in gateways.iter().enumerate().filter(|(at, _)| *at != index) {
        let spent = PeriodSpend {
            today: tokens(other.saved.0),
            this_month: tokens(other.saved.0),
        };
        elsewhere.spent.push((in_team("a", "search"), spent));
        elsewhere.held.extend(other.saved.1.clone());
    }
    gateways[index].book.finish_sync(elsewhere, true, noon());
}

#[test]
fn gateways_serve_a_whole_budget_and_overshoot_by_little_however_their_work_is_spread() {
    for seed in 0..300 {
        let mut rng = StdRng::seed_from_u64(seed);
        let count = rng.random_range(1..=4);
        let budget_for = rng.random_range(1..200);
        let new_gateway = |_| {
            let mut book = book(Budgets::default(), tokens_per_day(100 * budget_for));
            book.set_other_gateways(count as u32 - 1);
            Gateway {
                book,
                open: 0,
                spent: 0,
                saved: Default::default(),
            }
        };
        let mut gateways: Vec<_> = (0..count).map(new_gateway).collect();
        let mut served = 0;
        for step in 0..120 * count {
            for gateway in &mut gateways {
                if rng.random_bool(0.3) {
                    let admitted = burst(&mut gateway.book, "a");
                    gateway.open += admitted as u32;
                    served += admitted as u64;
                }
                for _ in 0..rng.random_range(0..=gateway.open) {
                    let spender = gateway.book.record(&"a".into(), tokens(100), noon());
                    gateway.book.release(&spender, tokens(100));
                    gateway.spent += 100;
                    gateway.open -= 1;
                }
            }
            sync(&mut gateways, step % count);
        }
        let most = budget_for + 2 * (count as u64 - 1) + budget_for * (count as u64 - 1) / 20;
        assert!(
            (budget_for..=most).contains(&served),
            "seed {seed}: {count} gateways served {served} of {budget_for}"
        );
    }
}
