//! Finds modules that import each other, directly or through others.
//!
//! Modules are compared with their siblings, at every depth. If `gateway::api::proxy` imports from
//! `gateway::keys::usage`, that is an import of `gateway::keys` by `gateway::api`. A child may use
//! what its parent defines, and test code may import anything.

use std::collections::{BTreeMap, BTreeSet};

use super::{SourceFile, mentions::mentions};

/// Each module with the siblings that it imports.
type ImportGraph = BTreeMap<String, BTreeSet<String>>;

/// Lists the modules that are part of an import cycle.
pub fn modules_in_cycles(files: &[SourceFile]) -> Vec<String> {
    let graph = import_graph(files);
    let in_cycle = graph.keys().filter(|module| reaches_itself(&graph, module));
    in_cycle.cloned().collect()
}

fn import_graph(files: &[SourceFile]) -> ImportGraph {
    let mut imports = Vec::new();
    // A module that imports `child::Item` lets its other children write `super::Item` for it.
    let mut aliases = BTreeMap::new();
    for file in files {
        for mention in mentions(&file.module, &file.source) {
            let Some(path) = mention.path.strip_prefix("crate::") else {
                continue;
            };
            if mention.in_test {
                continue;
            }
            if let Some((_, name)) = path.rsplit_once("::") {
                aliases.insert(format!("{}::{name}", file.module), path.to_owned());
            }
            imports.push((&file.module, path.to_owned()));
        }
    }

    let mut graph = ImportGraph::new();
    for (module, path) in imports {
        let path = aliases.get(&path).unwrap_or(&path);
        if let Some((importer, imported)) = siblings_between(module, path) {
            graph.entry(importer).or_default().insert(imported);
        }
    }
    graph
}

/// Cuts two paths off after the first segment in which they differ, if they do.
fn siblings_between(from: &str, to: &str) -> Option<(String, String)> {
    let from: Vec<_> = from.split("::").collect();
    let to: Vec<_> = to.split("::").collect();
    let depth = from.iter().zip(&to).position(|(a, b)| a != b)?;
    Some((from[..=depth].join("::"), to[..=depth].join("::")))
}

fn reaches_itself(graph: &ImportGraph, start: &str) -> bool {
    let mut reached = BTreeSet::new();
    let mut to_visit = vec![start];
    while let Some(module) = to_visit.pop() {
        for imported in graph.get(module).into_iter().flatten() {
            if reached.insert(imported.as_str()) {
                to_visit.push(imported);
            }
        }
    }
    reached.contains(start)
}
