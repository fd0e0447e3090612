//! From the name that a client asks for to an endpoint that its key may use.

use std::sync::Arc;

use super::{Gateway, endpoint::Endpoint};
use crate::{
    config::Key,
    wire::{
        choice::suggest,
        error::{ApiError, Cause},
        excerpt,
    },
};

impl Gateway {
    /// The endpoints and further model names that a key may ask for.
    pub(super) fn names_for(&self, key: &Key) -> Vec<&str> {
        let usable = self.by_model.iter().filter(|(_, endpoint)| key.may_use(&endpoint.name));
        usable.map(|(name, _)| &**name).collect()
    }

    pub(super) fn endpoint_for(&self, name: &str, key: &Key) -> Result<&Arc<Endpoint>, ApiError> {
        let Some(endpoint) = self.by_model.get(name) else {
            let usable = self.names_for(key);
            let hint = if usable.is_empty() { "this key may use none".into() } else { suggest(name, &usable) };
            return Err(
                Cause::EndpointNotFound.because(format!("there is no endpoint `{}`; {hint}", excerpt(name, 60)))
            );
        };
        if !key.may_use(&endpoint.name) {
            let message = format!("key `{}` may not use `{name}`; add its endpoint to the key's `endpoints`", key.name);
            return Err(Cause::KeyNotAllowed.because(message));
        }
        Ok(endpoint)
    }
}
