//! Checks a *link*: a split or a fallback by which one endpoint sends requests to another.

use std::collections::HashSet;

use crate::{
    config::endpoint::EndpointConfig,
    text::{excerpt, suggest},
};

/// Checks that `from` may get a link to `target`: that endpoint exists, takes the same kind of
/// request, and does not lead back.
pub(super) fn check_link(
    from: &EndpointConfig,
    target: &str,
    endpoints: &[EndpointConfig],
) -> Result<(), String> {
    let name = &from.name;
    let Some(found) = endpoints.iter().find(|other| &*other.name == target) else {
        let names: Vec<_> = endpoints.iter().map(|endpoint| &*endpoint.name).collect();
        return Err(format!(
            "there is no endpoint `{}`; add an [[endpoints]] table for it, or correct the name: {}",
            excerpt(target, 60),
            suggest(target, &names)
        ));
    };
    if found.limits.service.is_some() != from.limits.service.is_some() {
        return Err(format!(
            "only one of `{name}` and `{target}` has backend = \"http\", so they take different \
             requests; name another endpoint"
        ));
    }
    match find_path(target, name, endpoints, &mut HashSet::new()) {
        Some(path) => Err(format!(
            "`{name}` -> {path} is a loop; remove one of these splits or fallbacks"
        )),
        None => Ok(()),
    }
}

/// Describes the links that lead from one endpoint to another, if any do.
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
    let mut targets = endpoint.linked_endpoints();
    let rest = targets.find_map(|target| find_path(target, to, endpoints, visited))?;
    Some(format!("`{from}` -> {rest}"))
}
