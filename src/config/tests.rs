//! Tests of reading whole config files: the example, the ways of saving it, and each kind of
//! mistake.

use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

const EXAMPLE: &str = include_str!("../../config/usher.toml");
/// The shortest valid file. It has two lines, so text appended to it starts at line 3.
const MINIMAL: &str = "[[endpoints]]\nname = \"llama\"\n";

/// Parses a file in an environment that has only `APP_KEY` and `JOIN_TOKEN`.
fn read(text: impl AsRef<[u8]>) -> Result<Config, String> {
    let env = |name: &str, _| {
        ["APP_KEY", "JOIN_TOKEN"]
            .contains(&name)
            .then(|| format!("value-of-{name}"))
    };
    parse(text.as_ref(), &env).map_err(|error| error.to_string())
}

#[test]
fn the_example_is_valid_and_its_commented_values_are_the_defaults() {
    let example = read(EXAMPLE).unwrap();
    assert!(example.keys[0].digest.matches(Some("value-of-APP_KEY")));
    assert_eq!(example.warnings(), [""; 0]);

    // `#key = value` shows a default, and `# key = value` an example.
    let is_default = |line: &&str| line.starts_with(|c: char| c.is_ascii_lowercase());
    let lines: Vec<_> = EXAMPLE
        .lines()
        .map(|line| line.strip_prefix('#').filter(is_default).unwrap_or(line))
        .collect();
    assert_eq!(
        format!("{:?}", read(lines.join("\n")).unwrap()),
        format!("{example:?}")
    );
}

#[test]
fn the_memory_for_bodies_grows_with_the_other_limits_unless_it_is_set() {
    for (limits, mebibytes) in [
        ("waiting_bodies = '64MiB'", 512),
        ("waiting_bodies = '1GiB'", 2048),
        ("resume_memory = '1GiB'", 1024),
        ("body = '200MiB'", 1000),
        ("waiting_bodies = '1GiB'\nbody_memory = '200MiB'", 200),
        ("body_memory = '8GiB'", 8192),
    ] {
        let config = read(format!("[limits]\n{limits}\n[[endpoints]]\nname = 'a'")).unwrap();
        assert_eq!(config.max_body_memory >> 20, mebibytes, "{limits}");
    }
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = format!("{:?}", read(EXAMPLE).unwrap());
    let windows = format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"));
    let utf16_le: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let utf16_be: Vec<u8> = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let latin1 = [b"# caf\xe9\n", EXAMPLE.as_bytes()].concat();
    for saved in [
        windows.into_bytes(),
        utf16_le,
        utf16_be,
        latin1,
        EXAMPLE.replace('\n', "\r").into_bytes(),
    ] {
        assert_eq!(format!("{:?}", read(saved).unwrap()), clean);
    }
}

#[test]
fn each_mistake_is_named_at_its_line() {
    // Each case is the lines to append to the minimal file, and a part of the error.
    let cases = [
        (
            "polcy = \"balanced\"",
            "3:1: unknown key `polcy`; did you mean `policy`?",
        ),
        (
            "Ticket-TTL = \"5s\"",
            "3:1: unknown key `Ticket-TTL`; did you mean `ticket_ttl`?",
        ),
        (
            "policy = \"cheepest\"",
            "3:10: policy: unknown policy `cheepest`; did you mean `cheapest`?",
        ),
        (
            "[limits]\nbody_memory = \"64MiB\"",
            "4:15: body_memory has to be at least 160.0 MiB",
        ),
        ("ticket_ttl = \"soon\"", "3:14: ticket_ttl: not a duration"),
        (
            "ticket_ttl = \"10ms\"",
            "3:14: ticket_ttl: must be at least 1s",
        ),
        (
            "join_token = \"${NOPE}\"",
            "3:14: the environment variable NOPE is not set",
        ),
        ("join_token = true", "3:14: expected a string or a number"),
        (
            "split = { lama = 10 }",
            "3:18: split: there is no endpoint `lama`",
        ),
        (
            "split = { llama = 10 }",
            "`llama` -> `llama` is a loop; remove",
        ),
        ("split = 10", "like { chat-v2 = 10 }"),
        (
            "split = { b = 1 }\n[[endpoints]]\nname = 'b'\nsplit = { llama = 1 }",
            "6:19: split: `b` -> `llama` -> `b` is a loop",
        ),
        (
            "split = { b = 101 }\n[[endpoints]]\nname = 'b'",
            "3:15: split: a share is a percentage from 0 to 100",
        ),
        (
            "split = { c = 60, b = 40.5 }\n[[endpoints]]\nname = 'b'\n[[endpoints]]\nname = 'c'",
            "3:23: split: the shares add up to 100.5%; lower them",
        ),
        ("policy = “balanced”", "replace the curly quotes"),
        (
            "\n[[endpoints]]\nname = \"llama\"",
            "5:8: another endpoint has this name",
        ),
        (
            "[endpoints.workers]\nurl = \"gpu1\"",
            "3:1: expected a list: [[double brackets]]",
        ),
        (
            "[[endpoints.workers]]\nprice = 1",
            "3:1: this table needs a key `url`",
        ),
        (
            "[[endpoints.workers]]\nurl = \"gpu1\"\nslots = 0",
            "5:9: slots: must be a whole number from 1",
        ),
        (
            "[[endpoints.workers]]\nurl = \"gpu1\"\nprice = -1",
            "5:9: price: not a price",
        ),
        (
            "[[endpoints.workers]]\nurl = \"http://169.254.169.254\"",
            "4:7: 169.254.169.254 is a link-local",
        ),
        (
            "[[endpoints.discover]]\nselector = \" \"",
            "4:12: selector: write labels as",
        ),
        (
            "[[endpoints.discover]]\nselector = \"a\"\nnamespace = \"../x\"",
            "5:13: namespace: a name in Kubernetes",
        ),
        (
            "[[keys]]\nname = \"a\"",
            "4:8: a key needs `secret` or `secret_sha256`",
        ),
        (
            "[[keys]]\nname = \"a\"\nsecret = \"s\"\nendpoints = [\"lama\"]",
            "6:14: endpoints: there is no endpoint of",
        ),
    ];
    for (lines, expected) in cases {
        let error = read(format!("{MINIMAL}{lines}")).unwrap_err();
        assert!(error.contains(expected), "{lines}: {error}");
    }
}

#[test]
fn groups_and_bounds_that_cannot_work_are_refused() {
    let process = "provider = 'process'\ncommand = ['vllm']\nprice = 2";
    let hook = "provider = 'hook'\nstart = ['a']\nstop = ['b']\nlist = ['c']\nmax_workers = 4";
    let pods =
        "provider = 'kubernetes'\ntemplate = 'vllm'\ngateway_url = 'usher:8080'\nmax_workers = 4";
    // Each case is the keys of [endpoints.scaling], the keys of one group, and a part of the error.
    let cases = [
        (
            "min_workers = 3\nmax_workers = 2",
            process,
            "3:1: min_workers is 3 but max_workers is 2",
        ),
        (
            "min_workers = 3\nmax_price_per_hour = 5",
            process,
            "cost $6.00/h but max_price_per_hour is 5",
        ),
        (
            "max_price_per_hour = 1",
            process,
            "the cheapest worker costs $2.00/h",
        ),
        (
            "min_workers = 5",
            hook,
            "the groups' max_workers add up to 4",
        ),
        (
            "max_workers = 1",
            &format!("{hook}\nmin_workers = 2"),
            "the groups' min_workers add up to 2",
        ),
        (
            "",
            &format!("{hook}\nmin_workers = 5"),
            "min_workers is 5 but max_workers is 4",
        ),
        (
            "cold_workers = 1",
            hook,
            "give the hook `suspend` and `resume`",
        ),
        (
            "",
            &format!("{hook}\nsuspend = ['d']"),
            "provider hook needs `resume`",
        ),
        ("", process, "nothing limits this group"),
        (
            "",
            &format!("{process}\ngpus = [0, 1]\nmax_workers = 3"),
            "its gpus hold 2 workers",
        ),
        (
            "",
            &format!("{process}\ngpus_per_worker = 2\nmax_workers = 3"),
            "no `gpus` to hand out",
        ),
        (
            "",
            &format!("{process}\ngpus = ['0,1']"),
            "list each GPU by itself",
        ),
        (
            "",
            &format!("{process}\nvolumes = []"),
            "`volumes` is for provider docker",
        ),
        (
            "",
            &format!("{process}\nmax_workers = 2\nport = 80"),
            "only one could have this port",
        ),
        (
            "cold_workers = 2\nmax_price_per_hour = 2",
            &format!("{process}\ncold_price = 0.1\nmax_workers = 2"),
            "the other spares cost $2.10/h",
        ),
        ("", "provider = 'Docker'", "provider docker needs `image`"),
        (
            "",
            "provider = 'kubernetes'\nimage = 'vllm'",
            "provider kubernetes needs `template`",
        ),
        (
            "",
            "provider = 'kubernetes'\ntemplate = 'vllm'",
            "provider kubernetes needs `gateway_url`",
        ),
        (
            "",
            &format!("{pods}\nport = 9001"),
            "port and sidecar_port must differ",
        ),
        ("cold_workers = 1", pods, "a pod cannot be"),
        ("", "provider = 'proces'", "did you mean `process`?"),
        (
            "idle_afer = '1s'",
            hook,
            "4:1: unknown key `idle_afer`; did you mean `idle_after`?",
        ),
        (
            "target_util = 90",
            hook,
            "target_util: must be a number from 0 to 1",
        ),
    ];
    for (scaling, group, expected) in cases {
        let error = read(format!(
            "{MINIMAL}[endpoints.scaling]\n{scaling}\n[[endpoints.groups]]\nname = 'g'\n{group}"
        ))
        .unwrap_err();
        assert!(error.contains(expected), "{scaling} {group}: {error}");
    }
}

#[test]
fn an_exposed_admin_address_needs_a_token() {
    let exposed = format!("admin_listen = \"0.0.0.0:8081\"\n{MINIMAL}");
    assert!(
        read(&exposed)
            .unwrap_err()
            .starts_with("1:16: the admin address 0.0.0.0:8081 is open")
    );
    assert!(read(format!("admin_token = \"t\"\n{exposed}")).is_ok());
}

#[test]
fn no_error_repeats_a_secret() {
    for line in [
        "keys = \"hunter2\"",
        "keys = [\"hunter2\"]",
        "admin_token = hunter2",
        "state = \"mysql://me:hunter2@db\"",
    ] {
        let error = read(format!("{line}\n{MINIMAL}")).unwrap_err();
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[test]
fn variables_have_defaults_and_an_escape() {
    let config = read(format!(
        "state = \"${{DIR:-/var}}/$${{x}}-${{APP_KEY}}\"\n{MINIMAL}"
    ))
    .unwrap();
    assert_eq!(config.database.to_string(), "/var/${x}-value-of-APP_KEY");
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn a_damaged_file_is_read_or_refused_at_a_line_that_it_has(
        at: prop::sample::Index,
        patch in "[\\[\\]\"=$\\{\\}\né0-9]{1,4}",
    ) {
        let lines: Vec<_> = EXAMPLE.lines().filter(|line| !line.starts_with('#')).collect();
        let mut bytes = lines.join("\n").into_bytes();
        let at = at.index(bytes.len());
        bytes.splice(at..=at, patch.bytes());
        if let Err(error) = parse(&bytes, &|_, _| Some("x".into())) {
            // The patch may have added up to four lines.
            prop_assert!((1..=lines.len() + 4).contains(&error.line));
            prop_assert!(!error.message.is_empty());
        }
    }
}
