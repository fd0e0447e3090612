//! Tests of reading teams, budgets and token prices from a config file.

use super::*;
use crate::protocol::usage::TokenPrices;

/// Parses `lines` after an endpoint of two lines, so that they start at line 3.
fn read(lines: &str) -> Result<Config, String> {
    let text = format!("[[endpoints]]\nname = 'chat'\n{lines}");
    parse(text.as_bytes(), &|_, _| None).map_err(|error| error.to_string())
}

const TEAM: &str = "[[teams]]\nname = 'search'";
const KEY: &str = "[[keys]]\nname = 'app'\nsecret = 's'";

#[test]
fn teams_budgets_and_prices_are_read() {
    let config = read(&format!(
        "input_price = 0\noutput_price = '$0.40'\n\
         {KEY}\nteam = 'search'\ntokens_per_day = 2e6\ndollars_per_day = 0.5\n\
         {TEAM}\ndollars_per_month = 500\ntokens_per_month = 9_000_000_000"
    ))
    .unwrap();
    let prices = TokenPrices {
        input: 0.0,
        output: 0.4,
    };
    assert_eq!(config.endpoints[0].token_prices, Some(prices));
    let key = &config.keys[0].settings;
    assert_eq!(key.team.as_deref(), Some("search"));
    let daily = Budgets {
        dollars_per_day: Some(0.5),
        tokens_per_day: Some(2_000_000),
        ..Budgets::default()
    };
    assert_eq!(key.budgets, daily);
    let monthly = Budgets {
        dollars_per_month: Some(500.0),
        tokens_per_month: Some(9_000_000_000),
        ..Budgets::default()
    };
    assert_eq!(config.teams[0].budgets, monthly);
}

#[test]
fn a_malformed_budget_is_refused_at_its_line() {
    let never_valid = ["0", "-1", "nan", "inf", "1e16", "'lots'", "''"];
    for (table, line) in [(TEAM, 5), (KEY, 6)] {
        for period in ["day", "month"] {
            let dollars = never_valid.map(|value| ("dollars", value));
            let tokens = never_valid.map(|value| ("tokens", value));
            for (unit, value) in dollars.into_iter().chain(tokens).chain([("tokens", "1.5")]) {
                let key = format!("{unit}_per_{period}");
                let error = read(&format!("{table}\n{key} = {value}")).unwrap_err();
                let start = format!("{line}:{}: {key}: must be", key.len() + 4);
                assert!(error.starts_with(&start), "{value}: {error}");
            }
        }
    }
}

#[test]
fn a_malformed_or_lone_token_price_is_refused_at_its_line() {
    for value in ["-0.1", "nan", "inf", "1e9", "'cheap'"] {
        let error = read(&format!("input_price = 1\noutput_price = {value}")).unwrap_err();
        assert!(error.starts_with("4:16: output_price: not a price; write dollars per million"));
    }
    for (given, missing) in [("input", "output"), ("output", "input")] {
        let error = read(&format!("{given}_price = 1")).unwrap_err();
        assert!(error.starts_with("3:"), "{error}");
        assert!(error.contains(&format!("write {missing}_price = 0")));
    }
}

#[test]
fn a_wrong_team_is_refused_at_its_line() {
    for (lines, expected) in [
        (
            format!("{KEY}\nteam = 'serch'\n{TEAM}"),
            "6:8: team: there is no team of this name; did you mean `search`?",
        ),
        (
            format!("{KEY}\nteam = 'search'"),
            "6:8: team: there is no team of this name; add a [[teams]] table",
        ),
        (format!("{TEAM}\n{TEAM}"), "6:8: another team has this name"),
        ("[[teams]]\nname = 'a b'".into(), "4:8: name: a name is"),
        (
            "[[teams]]\nname = 'None'".into(),
            "4:8: name: `--team none`",
        ),
        (
            format!("{TEAM}\ndollar_per_day = 1"),
            "5:1: unknown key `dollar_per_day`; did you mean `dollars_per_day`?",
        ),
    ] {
        let error = read(&lines).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_dollar_budget_is_warned_of_only_where_usage_is_certain_to_be_free() {
    let warning = |endpoint: &str, rest: &str| {
        let warnings = read(&format!("{endpoint}\n{rest}")).unwrap().warnings();
        warnings.into_iter().find(|text| text.contains("dollar"))
    };
    let free = "workers = [{ url = 'gpu1' }]";
    let key = format!("{KEY}\ndollars_per_day = 1");
    let team = format!("{TEAM}\ndollars_per_month = 1");
    assert!(warning(free, &key).unwrap().contains("of key `app`"));
    assert!(warning(free, &team).unwrap().contains("of team `search`"));

    for endpoint in [
        "workers = [{ url = 'gpu1' }, { url = 'gpu2', price = 1 }]",
        &format!("{free}\ninput_price = 0\noutput_price = 0"),
        &format!("{free}\njoin_token = 't'"),
        &format!("{free}\ndiscover = [{{ selector = 'a=b' }}]"),
        "vast = { prices = { 12 = 0.8 } }",
    ] {
        assert_eq!(warning(endpoint, &key), None, "{endpoint}");
    }
    for rest in [
        format!("{KEY}\ntokens_per_day = 1"),
        format!("{key}\nendpoints = []"),
        format!("{team}\n{KEY}\nteam = 'search'\nendpoints = []"),
    ] {
        assert_eq!(warning(free, &rest), None, "{rest}");
    }
}
