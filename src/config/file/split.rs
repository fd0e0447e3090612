//! Reads and checks the endpoints' `split` keys, which can be done only once all endpoints are known.

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};

use super::scalar::Scalar;
use crate::{
    config::{
        endpoint::EndpointConfig,
        source::Problem,
        split::{Share, SplitTarget},
    },
    text::{excerpt, suggest},
};

/// A `split` as written in the file: the share of each target.
#[derive(Default)]
pub(super) struct SplitTable(BTreeMap<String, Scalar>);

impl<'de> Deserialize<'de> for SplitTable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

/// The table is read by hand so that a value of another type gets an example of the right one.
impl<'de> Visitor<'de> for SplitTable {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a percentage for each endpoint, like { chat-v2 = 10 }")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((target, share)) = entries.next_entry()? {
            self.0.insert(target, share);
        }
        Ok(self)
    }
}

/// Gives the endpoint at `index` its split. Call this for one endpoint after another, so that a
/// loop is found at the entry that closes it.
pub(super) fn apply(
    table: &SplitTable,
    index: usize,
    endpoints: &mut [EndpointConfig],
) -> Result<(), Problem> {
    let name = endpoints[index].name.clone();
    let mut entries: Vec<_> = table.0.iter().collect();
    entries.sort_by_key(|(_, share)| share.offset());
    for (target, share) in entries {
        let problem = |why: String| share.problem(format!("split: {why}"));
        check_exists(target, endpoints).map_err(problem)?;
        if let Some(path) = find_path(target, &name, endpoints, &mut HashSet::new()) {
            return Err(problem(format!(
                "`{name}` -> {path} is a loop; remove one of these splits"
            )));
        }
        let split = &mut endpoints[index].split;
        split.0.push(SplitTarget {
            endpoint: target.as_str().into(),
            share: share.read("split", str::parse)?,
        });
        let total = split.total();
        if total > Share::ALL {
            return Err(problem(format!(
                "the shares add up to {total}; lower them to 100 or less in all"
            )));
        }
    }
    Ok(())
}

fn check_exists(target: &str, endpoints: &[EndpointConfig]) -> Result<(), String> {
    let names: Vec<_> = endpoints.iter().map(|endpoint| &*endpoint.name).collect();
    if names.contains(&target) {
        return Ok(());
    }
    Err(format!(
        "there is no endpoint `{}`; add an [[endpoints]] table for it, or correct the name: {}",
        excerpt(target, 60),
        suggest(target, &names)
    ))
}

/// Describes the splits that lead from one endpoint to another, if any do.
fn find_path<'a>(
    from: &'a str,
    to: &str,
    endpoints: &'a [EndpointConfig],
    visited: &mut HashSet<&'a str>,
) -> Option<String> {
    if from == to {
        return Some(format!("`{to}`"));
    }
    if !visited.insert(from) {
        return None;
    }
    let endpoint = endpoints.iter().find(|endpoint| &*endpoint.name == from)?;
    let mut targets = endpoint.split.endpoints();
    let rest = targets.find_map(|target| find_path(target, to, endpoints, visited))?;
    Some(format!("`{from}` -> {rest}"))
}
