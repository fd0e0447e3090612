//! Finds the paths and the method calls that a source file mentions.

use std::mem::take;

use super::tokens::{is_word, tokenize};

/// One path in the source, such as `tokio::spawn`, or one method call, written as `.elapsed`.
pub struct Mention {
    /// The path. One that began with `self` or `super` has been made to begin with `crate`.
    pub path: String,
    /// Whether the mention is in code that is compiled only for tests.
    pub in_test: bool,
}

/// What was true outside a brace that is still open.
struct OuterScope {
    module_depth: usize,
    in_test: bool,
}

/// Lists the mentions in the source of `module`, which is named without `crate::`.
pub fn mentions<'a>(module: &'a str, source: &'a str) -> Vec<Mention> {
    let tokens = tokenize(source);
    let mut tokens = tokens.as_slice();
    let mut current_module: Vec<_> = ["crate"].into_iter().chain(module.split("::")).collect();
    let mut outer_scopes = Vec::new();
    let mut in_test = current_module.contains(&"tests") || current_module.contains(&"testing");
    // This is set from a `#[cfg(test)]` until the item after it has opened its braces or has ended.
    let mut is_test_item = false;
    let mut found = Vec::new();
    loop {
        let mut paths = Vec::new();
        tokens = match tokens {
            [] => return found,
            ["#", "[", "cfg", "(", "test", ")", "]", rest @ ..] => {
                is_test_item = true;
                rest
            }
            [name @ "{", rest @ ..] | ["mod", name, "{", rest @ ..] => {
                outer_scopes.push(OuterScope {
                    module_depth: current_module.len(),
                    in_test,
                });
                if *name != "{" {
                    current_module.push(name);
                }
                in_test |= take(&mut is_test_item);
                rest
            }
            ["}", rest @ ..] => {
                if let Some(outer) = outer_scopes.pop() {
                    current_module.truncate(outer.module_depth);
                    in_test = outer.in_test;
                }
                is_test_item = false;
                rest
            }
            [";", rest @ ..] => {
                is_test_item = false;
                rest
            }
            [".", method, "(", rest @ ..] => {
                paths.push(format!(".{method}"));
                rest
            }
            [first, "::", ..] if is_word(first) => {
                let mut written = Vec::new();
                let rest = read_paths(tokens, Vec::new(), &mut written);
                paths.extend(written.iter().map(|path| resolve(&current_module, path)));
                rest
            }
            [_, rest @ ..] => rest,
        };
        let in_test = in_test || is_test_item;
        found.extend(paths.into_iter().map(|path| Mention { path, in_test }));
    }
}

/// Reads one path, or all paths of a `use` with braces, into `paths`. Each gets `prefix` in front.
///
/// Returns the tokens that follow.
fn read_paths<'a, 't>(
    tokens: &'t [&'a str],
    mut prefix: Vec<&'a str>,
    paths: &mut Vec<Vec<&'a str>>,
) -> &'t [&'a str] {
    match tokens {
        ["{", ..] => {
            let mut rest = tokens;
            while let ["{" | ",", next @ ..] = rest {
                rest = if next[0] == "}" {
                    next
                } else {
                    read_paths(next, prefix.clone(), paths)
                };
            }
            &rest[1..]
        }
        [name, "::", rest @ ..] if rest[0] != "<" => {
            prefix.push(name);
            read_paths(rest, prefix, paths)
        }
        [name, "as", _, rest @ ..] | [name, rest @ ..] => {
            prefix.push(name);
            paths.push(prefix);
            rest
        }
        [] => tokens,
    }
}

/// Joins a path, with any `self` and `super` resolved from `current_module`.
fn resolve(current_module: &[&str], path: &[&str]) -> String {
    let is_relative = matches!(path[0], "self" | "super");
    let mut segments = if is_relative {
        current_module.to_vec()
    } else {
        Vec::new()
    };
    for &name in path {
        match name {
            "self" => {}
            "super" => segments.truncate(segments.len() - 1),
            name => segments.push(name),
        }
    }
    segments.join("::")
}
