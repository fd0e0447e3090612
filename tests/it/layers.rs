//! Holds `src/` to the table of layers in `docs/architecture.md`, by reading the paths that each file names.

use std::{fs, path::Path};

use Layer::{Adapters, Commands, Decisions, Services, Vocabulary};

#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
enum Layer {
    Vocabulary,
    Decisions,
    Adapters,
    Services,
    Commands,
}

/// The longest name that fits a module decides.
const LAYERS: [(Layer, &[&str]); 5] = [
    (Commands, &["cli"]),
    (Services, &["gateway", "worker", "load", "sim"]),
    (
        Adapters,
        &["relay", "net", "provider", "store", "telemetry"],
    ),
    (Decisions, &["pool", "scaling", "sim::model", "sim::fleet"]),
    (
        Vocabulary,
        &["ticket", "dialect", "config", "wire", "testing"],
    ),
];

/// What the two lowest layers may not touch. Each counts anywhere in a path, and a leading dot makes it a method.
const OUTSIDE: [(&str, &[&str]); 5] = [
    ("the runtime", &["tokio", "tokio_util", "std::thread"]),
    (
        "sockets",
        &[
            "TcpListener",
            "TcpStream",
            "UdpSocket",
            "ToSocketAddrs",
            "axum",
            "hyper",
            "reqwest",
            "socket2",
        ],
    ),
    (
        "files and processes",
        &[
            "std::fs",
            "std::io",
            "std::os",
            "std::env",
            "std::process",
            "nix",
            "sqlx",
            "kube",
        ],
    ),
    (
        "the clock",
        &[
            "Instant::now",
            "Timestamp::now",
            "Zoned::now",
            "SystemTime",
            ".elapsed",
        ],
    ),
    (
        "an unseeded RNG",
        &[
            "rand::rng",
            "rand::make_rng",
            "rand::fill",
            "rand::random",
            "rand::random_bool",
            "rand::random_iter",
            "rand::random_range",
            "rand::random_ratio",
            "ThreadRng",
            "SysRng",
        ],
    ),
];

/// An `Instant` can only be had from the clock. Virtual time counts from this one, so its value decides nothing.
const EXCUSED: [&str; 1] = ["sim::fleet::scheduler touches the clock: Instant::now"];

#[test]
fn the_source_keeps_to_its_layers() {
    let mut found = Vec::new();
    check_folder(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("src"),
        &[],
        &mut found,
    );
    assert_eq!(found, EXCUSED);
}

#[test]
fn an_import_may_not_point_up_or_to_another_service() {
    let up = ["pool::pick imports from a higher layer: net::client::call"];
    assert_eq!(
        check(
            "pool::pick",
            "use crate::{wire::{a, b}, net::{client::{call as c}}};"
        ),
        up
    );
    assert_eq!(
        check("pool::pick", "fn f() { crate::net::client::call::<u8>() }"),
        up
    );
    assert_eq!(
        check(
            "pool::pick",
            "mod inner { use super::super::super::net::client::call; }"
        ),
        up
    );
    assert_eq!(
        check("sim::fleet", "use super::{Engine, model::Job};").len(),
        1
    );
    assert_eq!(
        check("load", "use crate::gateway::*;"),
        ["load imports another service: gateway::*"]
    );
    assert_eq!(
        check("cli", "use crate::novel;"),
        ["cli imports what is in no layer: novel"]
    );
    assert_eq!(check("novel", ""), ["novel is in no layer"]);
}

#[test]
fn decisions_may_touch_the_outside_only_in_tests() {
    for code in [
        "use std::{fs::File};",
        "tokio::spawn(f)",
        "at.elapsed()",
        "rand::random()",
        "Instant::now()",
    ] {
        assert_eq!(
            check(
                "scaling",
                &format!("#[cfg(test)] mod tests; fn f() {{ {code} }}")
            )
            .len(),
            1,
            "{code}"
        );
        assert!(
            check(
                "scaling",
                &format!("#[cfg(test)] mod checks {{ fn f() {{ {code} }} }}")
            )
            .is_empty(),
            "{code}"
        );
        assert!(
            check("scaling::tests", code).is_empty() && check("relay", code).is_empty(),
            "{code}"
        );
    }
}

#[test]
fn comments_and_literals_name_nothing() {
    let text = r##"f::<'a>('"', '\'', "\" crate::cli", r#"" crate::cli"#); /* crate::cli */ // crate::cli"##;
    assert_eq!(
        check("wire", &format!("{text}\ncrate::cli::run()")).len(),
        1
    );
}

fn check_folder(folder: &Path, module: &[&str], found: &mut Vec<String>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let inner = if name == "mod" {
            module.to_vec()
        } else {
            [module, &[name]].concat()
        };
        if path.is_dir() {
            check_folder(&path, &inner, found);
        } else if path.extension().is_some_and(|end| end == "rs")
            && inner != ["lib"]
            && inner != ["main"]
        {
            found.extend(check(
                &inner.join("::"),
                &fs::read_to_string(&path).unwrap(),
            ));
        }
    }
}

/// Every breach in one file.
fn check(module: &str, source: &str) -> Vec<String> {
    let Some((layer, unit)) = layer_of(module) else {
        return vec![format!("{module} is in no layer")];
    };
    let judge = |Mention { path, in_test }| {
        if let Some(target) = path.strip_prefix("crate::") {
            let fault = match layer_of(target) {
                None => "imports what is in no layer",
                Some((other, _)) if other > layer => "imports from a higher layer",
                Some((Services, other)) if layer == Services && other != unit => {
                    "imports another service"
                }
                Some(_) => return None,
            };
            return Some(format!("{module} {fault}: {target}"));
        }
        let is_named = |name: &&str| format!("::{path}::").contains(&format!("::{name}::"));
        let (what, _) = OUTSIDE
            .iter()
            .find(|(_, names)| names.iter().any(is_named))?;
        (layer <= Decisions && !in_test).then(|| format!("{module} touches {what}: {path}"))
    };
    mentions(module, &tokens(source))
        .into_iter()
        .filter_map(judge)
        .collect()
}

/// With the name under which the table has it.
fn layer_of(path: &str) -> Option<(Layer, &'static str)> {
    let units = LAYERS
        .iter()
        .flat_map(|&(layer, units)| units.iter().map(move |&unit| (layer, unit)));
    units
        .filter(|(_, unit)| format!("{path}::").starts_with(&format!("{unit}::")))
        .max_by_key(|(_, unit)| unit.len())
}

struct Mention {
    /// One that began with `self` or `super` begins with `crate`.
    path: String,
    in_test: bool,
}

fn mentions<'a>(module: &'a str, mut tokens: &[&'a str]) -> Vec<Mention> {
    let mut here: Vec<_> = ["crate"].into_iter().chain(module.split("::")).collect();
    let (mut found, mut is_next_a_test) = (Vec::new(), false);
    // For each open brace: how long `here` was, and whether that was test code.
    let (mut outer, mut in_test) = (Vec::new(), here.contains(&"tests"));
    loop {
        let mut paths = Vec::new();
        tokens = match tokens {
            [] => return found,
            ["#", "[", "cfg", "(", "test", ")", "]", rest @ ..] => {
                is_next_a_test = true;
                rest
            }
            [opening @ "{", rest @ ..] | ["mod", opening, "{", rest @ ..] => {
                outer.push((here.len(), in_test));
                here.extend(Some(*opening).filter(|name| *name != "{"));
                in_test |= std::mem::take(&mut is_next_a_test);
                rest
            }
            [end @ ("}" | ";"), rest @ ..] => {
                if let Some((length, was_test)) = outer.pop_if(|_| *end == "}") {
                    here.truncate(length);
                    in_test = was_test;
                }
                is_next_a_test = false;
                rest
            }
            [".", method, "(", rest @ ..] => {
                found.push(Mention {
                    path: format!(".{method}"),
                    in_test: in_test || is_next_a_test,
                });
                rest
            }
            [first, "::", ..] if is_word(first) => expand(tokens, Vec::new(), &mut paths),
            [_, rest @ ..] => rest,
        };
        let in_test = in_test || is_next_a_test;
        found.extend(paths.iter().map(|path| Mention {
            path: resolve(&here, path),
            in_test,
        }));
    }
}

/// Reads one path, or all those of a `use` with groups. Returns the tokens after it.
fn expand<'a, 't>(
    tokens: &'t [&'a str],
    mut path: Vec<&'a str>,
    paths: &mut Vec<Vec<&'a str>>,
) -> &'t [&'a str] {
    match tokens {
        ["{", ..] => {
            let mut rest = tokens;
            while let ["{" | ",", next @ ..] = rest {
                rest = if next[0] == "}" {
                    next
                } else {
                    expand(next, path.clone(), paths)
                };
            }
            &rest[1..]
        }
        [name, "::", rest @ ..] if rest[0] != "<" => {
            path.push(name);
            expand(rest, path, paths)
        }
        [name, "as", _, rest @ ..] | [name, rest @ ..] => {
            path.push(name);
            paths.push(path);
            rest
        }
        [] => tokens,
    }
}

fn resolve(here: &[&str], path: &[&str]) -> String {
    let mut whole = if matches!(path[0], "self" | "super") {
        here.to_vec()
    } else {
        Vec::new()
    };
    for &name in path {
        match name {
            "self" => {}
            "super" => whole.truncate(whole.len() - 1),
            name => whole.push(name),
        }
    }
    whole.join("::")
}

/// Words, `::` and single marks. Comments and literals are left out.
fn tokens(mut text: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let length = ignored(text).unwrap_or_else(|| {
            let word = text
                .find(|c: char| !c.is_alphanumeric() && c != '_')
                .unwrap_or(text.len());
            let length = if text.starts_with("::") {
                2
            } else {
                word.max(first.len_utf8())
            };
            tokens.push(&text[..length]);
            length
        });
        text = &text[length..];
    }
    tokens
}

/// The length of the space, comment or literal that the text starts with.
fn ignored(text: &str) -> Option<usize> {
    let through = |from: usize, end: &str| {
        text[from..]
            .find(end)
            .map_or(text.len(), |at| from + at + end.len())
    };
    let raw = text
        .strip_prefix('r')
        .or_else(|| text.strip_prefix("br"))
        .map(|rest| rest.trim_start_matches('#'));
    if let Some(rest) = raw.filter(|rest| rest.starts_with('"')) {
        let opening = &text[..=text.len() - rest.len()];
        return Some(through(
            opening.len(),
            &format!("\"{}", opening.trim_matches(['b', 'r', '"'])),
        ));
    }
    let mut chars = text.chars();
    match [
        chars.next()?,
        chars.next().unwrap_or(' '),
        chars.next().unwrap_or(' '),
    ] {
        [space, ..] if space.is_whitespace() => Some(space.len_utf8()),
        ['/', '/', _] => Some(through(2, "\n")),
        ['/', '*', _] => Some(through(2, "*/")),
        ['\'', '\\', _] => Some(through(3, "'")),
        ['\'', only, '\''] => Some(only.len_utf8() + 2),
        ['"', ..] => {
            let mut is_escaped = true;
            let closes = |c: char| {
                let is_plain = !is_escaped;
                is_escaped = is_plain && c == '\\';
                is_plain && c == '"'
            };
            text.find(closes).map(|at| at + 1)
        }
        _ => None,
    }
}

fn is_word(token: &str) -> bool {
    token.starts_with(|c: char| c.is_alphabetic() || c == '_')
}
