//! Checks the structure of `src/` by reading the paths that each file mentions.
//!
//! Imports point down the table of layers in `docs/architecture.md`, no service imports another,
//! and no sibling modules form a cycle. The two lowest layers touch no clock, socket or file. Test
//! code is exempt from the last two rules only.

mod cycles;
mod mentions;
mod tokens;

use std::{fs, path::Path};

use Layer::{Adapters, Commands, Decisions, Services, Types};

use self::{
    cycles::modules_in_cycles,
    mentions::{Mention, mentions},
};

/// The layers, lowest first.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
enum Layer {
    Types,
    Decisions,
    Adapters,
    Services,
    Commands,
}

/// The modules of each layer. If several entries fit a module, the longest one counts.
const LAYERS: [(Layer, &[&str]); 5] = [
    (Commands, &["cli"]),
    (Services, &["gateway", "sidecar", "load", "sim"]),
    (
        Adapters,
        &[
            "engine",
            "transport",
            "http",
            "provider",
            "store",
            "telemetry",
            "report",
            "clock",
        ],
    ),
    (
        Decisions,
        &[
            "routing",
            "slots",
            "limits",
            "scaling",
            "speed",
            "sim::model",
            "sim::fleet",
        ],
    ),
    (
        Types,
        &[
            "dialect", "ticket", "config", "request", "protocol", "json", "text", "testing",
        ],
    ),
];

/// What the two lowest layers may not touch, with the names that show it. A name counts anywhere
/// in a path, and one with a leading dot is a method.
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

/// The one allowed exception. An `Instant` can only be had from the clock, so virtual time counts
/// from a real one, whose value decides nothing.
const ALLOWED_VIOLATIONS: [&str; 1] = ["sim::fleet::scheduler touches the clock: Instant::now"];

#[test]
fn the_source_keeps_to_its_layers() {
    let files = source_files();
    let found: Vec<_> = files
        .iter()
        .flat_map(|file| check(&file.module, &file.source))
        .collect();
    assert_eq!(found, ALLOWED_VIOLATIONS);
}

#[test]
fn no_modules_import_each_other() {
    assert_eq!(modules_in_cycles(&source_files()), [""; 0]);
}

#[test]
fn a_cycle_is_found_through_a_parent_and_at_any_depth() {
    let files = [
        ("a", "use self::y::Y;"),
        ("a::x::deep", "use crate::a::Y;"),
        ("a::y", "use super::x::X;"),
        (
            "a::z",
            "use super::{Parent, x::X}; #[cfg(test)] use crate::b::B;",
        ),
        ("b", "use crate::a::z::Z;"),
    ];
    let files = files.map(|(module, source)| SourceFile {
        module: module.into(),
        source: source.into(),
    });
    assert_eq!(modules_in_cycles(&files), ["a::x", "a::y"]);
}

#[test]
fn an_import_may_not_point_up_or_to_another_service() {
    let up = ["routing::pick imports from a higher layer: http::client::call"];
    assert_eq!(
        check(
            "routing::pick",
            "use crate::{protocol::{a, b}, http::{client::{call as c}}};"
        ),
        up
    );
    assert_eq!(
        check(
            "routing::pick",
            "fn f() { crate::http::client::call::<u8>() }"
        ),
        up
    );
    assert_eq!(
        check(
            "routing::pick",
            "mod inner { use super::super::super::http::client::call; }"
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
            check("scaling::tests", code).is_empty() && check("engine", code).is_empty(),
            "{code}"
        );
    }
}

#[test]
fn comments_and_literals_name_nothing() {
    let text = r##"f::<'a>('"', '\'', "\" crate::cli", r#"" crate::cli"#); /* crate::cli */ // crate::cli"##;
    assert_eq!(
        check("protocol", &format!("{text}\ncrate::cli::run()")).len(),
        1
    );
}

struct SourceFile {
    /// The file's module path, without `crate::`.
    module: String,
    source: String,
}

/// Reads every module under `src/`.
fn source_files() -> Vec<SourceFile> {
    let mut files = Vec::new();
    read_folder(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("src"),
        &[],
        &mut files,
    );
    files.retain(|file| !["lib", "main"].contains(&file.module.as_str()));
    files
}

fn read_folder(folder: &Path, parent: &[&str], files: &mut Vec<SourceFile>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let mut module = parent.to_vec();
        if name != "mod" {
            module.push(name);
        }
        if path.is_dir() {
            read_folder(&path, &module, files);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(SourceFile {
                module: module.join("::"),
                source: fs::read_to_string(&path).unwrap(),
            });
        }
    }
}

/// Describes every violation of the layers in one module's source.
fn check(module: &str, source: &str) -> Vec<String> {
    let Some((layer, entry)) = layer_of(module) else {
        return vec![format!("{module} is in no layer")];
    };
    let mut violations = Vec::new();
    for Mention { path, in_test } in mentions(module, source) {
        if let Some(target) = path.strip_prefix("crate::") {
            if let Some(problem) = import_problem(layer, entry, target) {
                violations.push(format!("{module} {problem}: {target}"));
            }
        } else if layer <= Decisions
            && !in_test
            && let Some(what) = outside_thing_in(&path)
        {
            violations.push(format!("{module} touches {what}: {path}"));
        }
    }
    violations
}

/// Tells what is wrong with importing `target` in a module that belongs to `entry` of `layer`.
fn import_problem(layer: Layer, entry: &str, target: &str) -> Option<&'static str> {
    let Some((target_layer, target_entry)) = layer_of(target) else {
        return Some("imports what is in no layer");
    };
    if target_layer > layer {
        Some("imports from a higher layer")
    } else if layer == Services && target_layer == Services && target_entry != entry {
        Some("imports another service")
    } else {
        None
    }
}

/// Tells which of the things in [`OUTSIDE`] a path names, if any.
fn outside_thing_in(path: &str) -> Option<&'static str> {
    let delimited = format!("::{path}::");
    let is_in_path = |name: &&str| delimited.contains(&format!("::{name}::"));
    let (what, _) = OUTSIDE
        .iter()
        .find(|(_, names)| names.iter().any(is_in_path))?;
    Some(what)
}

/// Returns the layer that a path belongs to, and the entry of [`LAYERS`] that says so.
fn layer_of(path: &str) -> Option<(Layer, &'static str)> {
    LAYERS
        .iter()
        .flat_map(|&(layer, entries)| entries.iter().map(move |&entry| (layer, entry)))
        .filter(|(_, entry)| format!("{path}::").starts_with(&format!("{entry}::")))
        .max_by_key(|(_, entry)| entry.len())
}
