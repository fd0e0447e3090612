//! One version of the config with its endpoints, and the way from the name that a client asks for to one of them.

use std::{collections::BTreeMap, sync::Arc};

use super::{Accounts, endpoint::Endpoint};
use crate::{
    config::{Config, Key},
    protocol::error::{ApiError, Cause},
    telemetry::metrics::Metrics,
    text::{excerpt, suggest},
};

pub struct Directory {
    pub config: Config,
    pub endpoints: BTreeMap<Arc<str>, Arc<Endpoint>>,
    /// The same, by every name that a client may ask for.
    pub by_model: BTreeMap<Arc<str>, Arc<Endpoint>>,
    pub max_body: usize,
}

impl Directory {
    /// An endpoint that the `earlier` one has too gets its new settings, and keeps its workers and its queue.
    pub fn new(
        config: Config,
        earlier: Option<&Self>,
        gateway_id: &Arc<str>,
        accounts: &Arc<Accounts>,
        metrics: &Metrics,
    ) -> Self {
        let (mut endpoints, mut by_model) = (BTreeMap::new(), BTreeMap::new());
        for settings in &config.endpoints {
            let kept = earlier
                .and_then(|earlier| earlier.endpoints.get(&settings.name))
                .cloned();
            let endpoint = kept
                .inspect(|endpoint| endpoint.configure(settings))
                .unwrap_or_else(|| {
                    Arc::new(Endpoint::new(
                        settings,
                        gateway_id.clone(),
                        accounts.clone(),
                        metrics,
                    ))
                });
            by_model.extend(
                settings
                    .models
                    .iter()
                    .chain([&settings.name])
                    .map(|name| (name.clone(), endpoint.clone())),
            );
            endpoints.insert(settings.name.clone(), endpoint);
        }
        let max_body = config
            .endpoints
            .iter()
            .map(|settings| settings.terms.max_body)
            .max()
            .unwrap_or(0);
        Self {
            config,
            endpoints,
            by_model,
            max_body,
        }
    }

    /// The endpoints and further model names that a key may ask for.
    pub fn names_for(&self, key: &Key) -> Vec<&str> {
        let usable = self
            .by_model
            .iter()
            .filter(|(_, endpoint)| key.may_use(&endpoint.name));
        usable.map(|(name, _)| &**name).collect()
    }

    pub fn endpoint_for(&self, name: &str, key: &Key) -> Result<&Arc<Endpoint>, ApiError> {
        let Some(endpoint) = self.by_model.get(name) else {
            let usable = self.names_for(key);
            let hint = if usable.is_empty() {
                "this key may use none".into()
            } else {
                suggest(name, &usable)
            };
            return Err(Cause::EndpointNotFound.because(format!(
                "there is no endpoint `{}`; {hint}",
                excerpt(name, 60)
            )));
        };
        if !key.may_use(&endpoint.name) {
            let message = format!(
                "key `{}` may not use `{name}`; add its endpoint to the key's `endpoints`",
                key.name
            );
            return Err(Cause::KeyNotAllowed.because(message));
        }
        Ok(endpoint)
    }
}
