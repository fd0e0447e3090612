//! Finds the endpoint and the model that a client means by a name.
//!
//! The first of these that fits decides:
//!
//! 1. A name that the config spells out: an endpoint's own, one of its `models`, or an alias.
//! 2. A model that a worker lists, if its endpoint has `discover_models`. Workers are trusted less
//!    than the config, so this does not apply to a name that another endpoint's pattern matches,
//!    unless that pattern is only `*`.
//! 3. The alias pattern that matches with the most characters.

use std::{collections::BTreeSet, sync::Arc};

use super::{ConfigSnapshot, Endpoint};
use crate::{
    config::KeyConfig,
    protocol::{
        error::{ApiError, Cause},
        models::untagged,
    },
    text::{excerpt, most_similar},
};

/// The most names that the error for an unknown one lists.
const MAX_LISTED_NAMES: usize = 50;
/// How much of an unknown name that error quotes, in characters.
const MAX_QUOTED_NAME: usize = 60;

/// What a client's name stands for.
pub struct Target<'a> {
    pub endpoint: &'a Arc<Endpoint>,
    /// The model, or `None` for the one that answers under the endpoint's own name.
    pub model: Option<Arc<str>>,
}

impl<'a> Target<'a> {
    /// Stands for the model that answers under the endpoint's own name.
    pub fn usual_model_of(endpoint: &'a Arc<Endpoint>) -> Self {
        Self {
            endpoint,
            model: None,
        }
    }
}

impl ConfigSnapshot {
    /// Finds what a client has named, if the client's key may use it.
    pub fn resolve(&self, name: &str, key: &KeyConfig) -> Result<Target<'_>, ApiError> {
        let target = self
            .find(name, key)
            .ok_or_else(|| self.unknown_name(name, key))?;
        if !key.may_use(&target.endpoint.name) {
            return Err(Cause::KeyNotAllowed.because(format!(
                "key `{}` may not use `{name}`; add its endpoint to the key's `endpoints`",
                key.name
            )));
        }
        Ok(target)
    }

    /// Lists the names that a key may ask for, in order. Patterns are left out.
    pub fn names_for(&self, key: &KeyConfig) -> BTreeSet<Arc<str>> {
        let mut names = BTreeSet::new();
        for endpoint in self.endpoints_for(key) {
            let settings = endpoint.settings();
            names.extend(settings.exact_names().cloned());
            if settings.limits.names.discovers {
                let listed: Vec<Arc<str>> =
                    endpoint.read_pool(|pool, _| pool.model_names().map(Into::into).collect());
                names.extend(listed.into_iter().filter(|name| {
                    self.find_exact(name).is_none() && !self.is_claimed_by_other(name, endpoint)
                }));
            }
        }
        names
    }

    /// Finds the HTTP service that a path starts with, as in `image/render`. Returns the name that the
    /// path has for it, and the rest of the path.
    pub fn service_in<'p>(&self, path: &'p str) -> Option<(&'p str, &'p str)> {
        if !self.has_services {
            return None;
        }
        // A name may contain slashes, so the longest one that fits is meant.
        let is_start = |name: &&Arc<str>| {
            let rest = path.strip_prefix(&***name);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let name = self.by_model.keys().rfind(is_start)?;
        self.by_model[name].settings().limits.service.as_ref()?;
        let (name, route) = path.split_at(name.len());
        Some((name, if route.is_empty() { "/" } else { route }))
    }

    fn find(&self, name: &str, key: &KeyConfig) -> Option<Target<'_>> {
        let by_pattern = || {
            let matching = self
                .endpoints_for(key)
                .filter_map(|endpoint| Some((longest_match(endpoint, name)?, endpoint)));
            let (_, endpoint) = matching.max_by_key(|(length, _)| *length)?;
            Some(Target::usual_model_of(endpoint))
        };
        self.find_exact(name)
            .or_else(|| self.find_discovered(name, key))
            .or_else(by_pattern)
    }

    fn find_exact(&self, name: &str) -> Option<Target<'_>> {
        let found = |name| self.by_model.get_key_value(name);
        let (name, endpoint) = found(name).or_else(|| found(untagged(name)))?;
        let is_model = endpoint.settings().limits.names.models.contains(name);
        Some(Target {
            endpoint,
            model: is_model.then(|| name.clone()),
        })
    }

    fn find_discovered(&self, name: &str, key: &KeyConfig) -> Option<Target<'_>> {
        let find = |has_model: fn(&Endpoint, &str) -> bool| {
            self.endpoints_for(key).find(|endpoint| {
                endpoint.settings().limits.names.discovers
                    && has_model(endpoint, name)
                    && !self.is_claimed_by_other(name, endpoint)
            })
        };
        // An endpoint whose last worker with the model has left comes after those that have it now.
        let endpoint = find(|endpoint, name| endpoint.read_pool(|pool, _| pool.lists_model(name)))
            .or_else(|| {
                find(|endpoint, name| endpoint.read_pool(|pool, _| pool.has_model(name)))
            })?;
        Some(Target {
            endpoint,
            model: Some(name.into()),
        })
    }

    /// Tells whether a pattern of another endpoint than `own` matches the name, other than `*`.
    fn is_claimed_by_other(&self, name: &str, own: &Endpoint) -> bool {
        let mut others = self
            .endpoints
            .values()
            .filter(|other| other.name != own.name);
        others.any(|other| longest_match(other, name).is_some_and(|length| length > 0))
    }

    /// Makes the error for a name that means nothing, which lists those that the key may use.
    pub fn unknown_name(&self, name: &str, key: &KeyConfig) -> ApiError {
        let hint = self.suggest_other_names(name, key);
        let name = excerpt(name, MAX_QUOTED_NAME);
        Cause::EndpointNotFound.because(format!("there is no endpoint `{name}`; {hint}"))
    }

    /// Words the advice for a client whose `name` is not served, with the names that its key may use.
    pub fn suggest_other_names(&self, name: &str, key: &KeyConfig) -> String {
        let mut usable = self.names_for(key);
        usable.remove(name);
        let usable: Vec<&str> = usable.iter().map(|name| &**name).collect();
        let mut hint = match usable.split_at_checked(MAX_LISTED_NAMES) {
            _ if usable.is_empty() => "this key may use none".into(),
            Some((shown, [_, ..])) => {
                format!(
                    "use one of {}, or another from /v1/models",
                    shown.join(", ")
                )
            }
            _ => format!("use one of {}", usable.join(", ")),
        };
        if let Some(similar) = most_similar(name, &usable) {
            hint = format!("did you mean `{similar}`? If not, {hint}");
        }
        hint
    }
}

/// Returns the most fixed characters in any of an endpoint's aliases that matches the name.
fn longest_match(endpoint: &Endpoint, name: &str) -> Option<usize> {
    let settings = endpoint.settings();
    let aliases = settings.limits.names.aliases.iter();
    let matching = aliases.filter(|alias| alias.matches(name));
    matching.map(|alias| alias.fixed_length()).max()
}
