//! Tests of the config's keys for further names, HTTP services and fallbacks.

use super::*;

fn read(text: &str) -> Result<Config, String> {
    let file = format!("[[endpoints]]\nname = 'chat'\n{text}");
    parse(file.as_bytes(), &|_, _| None).map_err(|error| error.to_string())
}

#[test]
fn a_fallback_has_defaults_from_its_endpoint() {
    let config = read(
        "latency_target = '3s'
         fallbacks = [
            { endpoint = 'small', after = '1s' },
            { url = 'https://a.example/v1', model = 'big', input_price = 1, output_price = 2 },
            { url = 'https://b.example/v1', model = 'big' },
         ]
         [[endpoints]]
         name = 'small'",
    )
    .unwrap();
    let fallbacks = config.endpoints[0].fallbacks.iter();
    let described: Vec<_> = fallbacks
        .map(|one| (&*one.name, one.after.as_secs()))
        .collect();
    assert_eq!(described, [("small", 1), ("big", 3), ("big-3", 3)]);
    let pools: Vec<_> = config.endpoints[0]
        .hosted_pools()
        .map(|pool| pool.pool_id())
        .collect();
    assert_eq!(pools, ["chat big".into(), "chat big-3".into()]);
}

#[test]
fn each_mistake_is_explained() {
    let other = "\n[[endpoints]]\nname = 'other'\n";
    let service = "backend = 'http'\nroutes = ['POST /a']\n";
    for (text, expected) in [
        ("aliases = ['chat']".into(), "has this name already"),
        (
            format!("aliases = ['other']{other}aliases = ['chat']"),
            "has this name",
        ),
        (
            format!("aliases = ['a*']{other}aliases = ['a*']"),
            "has this name already",
        ),
        ("aliases = ['a b']".into(), "`*` stands for any text"),
        (
            "fallbacks = [{ endpoint = 'chat' }]".into(),
            "`chat` -> `chat` is a loop",
        ),
        (
            format!("split = {{ other = 5 }}{other}fallbacks = [{{ endpoint = 'chat' }}]"),
            "`other` -> `chat` -> `other` is a loop",
        ),
        (
            format!("fallbacks = [{{ endpoint = 'othre' }}]{other}"),
            "did you mean `other`?",
        ),
        (
            format!("fallbacks = [{{ endpoint = 'other', model = 'm' }}]{other}"),
            "model is for",
        ),
        (
            format!("fallbacks = [{{ endpoint = 'other' }}]{other}{service}"),
            "only one of",
        ),
        ("fallbacks = [{ after = '1s' }]".into(), "leads nowhere"),
        (
            "fallbacks = [{ url = 'a.example', endpoint = 'b' }]".into(),
            "either `url` or",
        ),
        (
            "fallbacks = [{ url = 'a.example', dollars_per_day = 5 }]".into(),
            "needs the API's prices",
        ),
        (
            "fallbacks = [{ url = 'a.example', input_price = 5 }]".into(),
            "output_price is missing",
        ),
        (
            format!("{service}fallbacks = [{{ url = 'a.example' }}]"),
            "cannot stand in",
        ),
        ("backend = 'http'".into(), "needs the routes"),
        ("routes = ['POST /a']".into(), "add backend = \"http\""),
        (
            format!("{service}retry_routes = ['POST /b']"),
            "to `routes` too",
        ),
        (format!("{service}health_path = 'ping'"), "starts with `/`"),
        (format!("{service}models = ['m']"), "remove models"),
        (
            "workers = [{ url = 'a.example', backend = 'http' }]".into(),
            "for a whole endpoint",
        ),
    ] {
        let error = read(&text).map(drop).unwrap_err();
        assert!(error.contains(expected), "{text}\n{error}");
    }
}

#[test]
fn a_hosted_fallback_is_warned_of_unless_it_is_capped_or_free() {
    let warnings = |settings: &str| {
        let text = format!("fallbacks = [{{ url = 'a.example', {settings} }}]");
        let mut warnings = read(&text).unwrap().warnings();
        warnings.retain(|warning| !warning.starts_with("no key"));
        warnings.join("\n")
    };
    let unpriced = warnings("model = 'big'");
    assert!(unpriced.starts_with("fallback `big` of endpoint `chat` has no prices"));
    let priced = "input_price = 1, output_price = 2";
    assert!(warnings(priced).ends_with("has no cap on its spend; set dollars_per_day"));
    assert_eq!(warnings(&format!("{priced}, dollars_per_day = 5")), "");
    assert_eq!(warnings("input_price = 0, output_price = 0"), "");
}

#[test]
fn an_endpoint_that_is_a_fallback_needs_no_key_of_its_own() {
    let config = read("fallbacks = [{ endpoint = 'small' }]\n[[endpoints]]\nname = 'small'");
    let warnings = config.unwrap().warnings().join("\n");
    assert!(warnings.contains("may use endpoint `chat`"), "{warnings}");
    assert!(!warnings.contains("may use endpoint `small`"), "{warnings}");
}
