//! Checks the token with which a sidecar joins: an endpoint's join token, or the launch token that
//! the scaler has made for one worker.

use std::sync::Arc;

use super::{launch_tokens::LAUNCH_TOKEN_PREFIX, sidecars::Sidecars};
use crate::{
    gateway::endpoints::{ConfigSnapshot, Endpoint},
    protocol::error::{ApiError, Cause},
    text::excerpt,
};

impl Sidecars {
    /// Checks that `token` is good for some endpoint.
    pub fn authorize(
        &self,
        snapshot: &ConfigSnapshot,
        token: Option<&str>,
    ) -> Result<(), ApiError> {
        if self.endpoint_of(snapshot, token).is_some() {
            return Ok(());
        }
        let message = "the join token is wrong; use the one that the gateway has for the endpoint";
        Err(self.refuse(token, message.into()))
    }

    /// Finds the endpoint that a sidecar asks to join, if `token` is good for that endpoint.
    pub(super) fn authorize_join<'a>(
        &self,
        snapshot: &'a ConfigSnapshot,
        name: &str,
        token: Option<&str>,
    ) -> Result<&'a Arc<Endpoint>, ApiError> {
        let named = snapshot.endpoints.get(name);
        if let Some(endpoint) = named.filter(|endpoint| self.accepts(endpoint, token)) {
            return Ok(endpoint);
        }
        let name = excerpt(name, 60);
        // Only a caller who holds a valid token is told the name of an endpoint.
        let message = match self.endpoint_of(snapshot, token) {
            Some(other) => format!(
                "this join token is for endpoint `{}`, not `{name}`; correct --endpoint",
                other.name
            ),
            None => format!(
                "the join token is wrong; use the one that the gateway has for endpoint `{name}`"
            ),
        };
        Err(self.refuse(token, message))
    }

    fn endpoint_of<'a>(
        &self,
        snapshot: &'a ConfigSnapshot,
        token: Option<&str>,
    ) -> Option<&'a Arc<Endpoint>> {
        let mut endpoints = snapshot.endpoints.values();
        endpoints.find(|endpoint| self.accepts(endpoint, token))
    }

    fn accepts(&self, endpoint: &Endpoint, token: Option<&str>) -> bool {
        let join_token = endpoint.settings().join_token;
        let launch = || self.launch_tokens.launch_of(token, &endpoint.name);
        join_token.is_some_and(|digest| digest.matches(token)) || launch().is_some()
    }

    fn refuse(&self, token: Option<&str>, message: String) -> ApiError {
        // The leader may have recorded this launch since this gateway last read the store. So the
        // answer is a 503, which invites another try, and not a 401.
        if self.is_store_shared && token.is_some_and(|token| token.starts_with(LAUNCH_TOKEN_PREFIX))
        {
            let message = "this gateway has no record of this launch, or not yet";
            return Cause::Starting.because(message);
        }
        Cause::InvalidJoinToken.because(message)
    }
}
