//! The names that an endpoint has beside its own. The gateway routes by them, and workers check the
//! requests that come with a ticket against them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// An endpoint's settings about the names that clients may ask for as `model`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelNames {
    /// The names of further models, such as adapters. They reach the engine unchanged.
    pub models: Vec<Arc<str>>,
    /// The names that mean the same as the endpoint's own.
    pub aliases: Vec<Alias>,
    /// Whether every model that a worker lists is offered too.
    pub discovers: bool,
    /// Whether a ticket opens only these names, and no other model of the engine.
    pub is_strict: bool,
}

/// Another name for an endpoint, or a pattern of names in which `*` stands for any text.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Alias(pub Arc<str>);

impl Alias {
    pub fn is_pattern(&self) -> bool {
        self.0.contains('*')
    }

    /// Counts the characters other than `*`. Of two patterns that match a name, the one with more
    /// wins.
    pub fn fixed_length(&self) -> usize {
        self.0.bytes().filter(|&byte| byte != b'*').count()
    }

    pub fn matches(&self, name: &str) -> bool {
        let Some((start, rest)) = self.0.split_once('*') else {
            return *self.0 == *name;
        };
        let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
        let between = name
            .strip_prefix(start)
            .and_then(|rest| rest.strip_suffix(end));
        let after_middle = between.and_then(|between| {
            let mut pieces = middle.split('*');
            pieces.try_fold(between, |rest, piece| Some(rest.split_once(piece)?.1))
        });
        after_middle.is_some()
    }
}

impl ModelNames {
    /// Tells whether `name` is a further model that the endpoint offers. `is_listed` says whether a
    /// worker lists it.
    pub fn has_model(&self, name: &str, is_listed: bool) -> bool {
        (self.discovers && is_listed) || self.models.iter().any(|model| **model == *name)
    }

    /// Tells whether `name` means the same as the endpoint's own. A model's exact name wins over a
    /// pattern.
    pub fn is_alias(&self, name: &str, is_listed: bool) -> bool {
        self.aliases.iter().any(|alias| {
            alias.matches(name) && !(alias.is_pattern() && self.has_model(name, is_listed))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text() {
        for (pattern, name, matches) in [
            ("gpt-4o", "gpt-4o", true),
            ("gpt-4o", "gpt-4o-mini", false),
            ("claude-*", "claude-", true),
            ("claude-*", "claude-opus/4", true),
            ("claude-*", "my-claude-3", false),
            ("*-mini", "gpt-4o-mini", true),
            ("a*a", "a", false),
            ("gpt-*-mini*", "gpt-4o-mini-2024", true),
            ("a*b*c*d", "acbd", false),
            ("*", "anything", true),
        ] {
            let alias = Alias(pattern.into());
            assert_eq!(alias.matches(name), matches, "{pattern} and {name}");
        }
    }
}
