//! An endpoint's fallbacks: where a request goes that its pool cannot start in time, or has failed.

use std::{sync::Arc, time::Duration};

use crate::protocol::{base_url::BaseUrl, secret::Secret, usage::TokenPrices};

/// One `[[endpoints.fallbacks]]` table.
#[derive(Debug, Clone, PartialEq)]
pub struct Fallback {
    /// The name that replies, metrics and the status show.
    pub name: Arc<str>,
    pub target: FallbackTarget,
    /// How long a request waits for the endpoint's own pool before it may go here.
    pub after: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub enum FallbackTarget {
    /// Another endpoint of this gateway, by its name.
    Endpoint(Arc<str>),
    Hosted(HostedApi),
}

/// Somebody else's server with OpenAI's API, which is paid for by the token.
#[derive(Debug, Clone, PartialEq)]
pub struct HostedApi {
    /// The URL that an OpenAI client would be given, which usually ends in `/v1`.
    pub url: BaseUrl,
    pub key: Option<Secret>,
    /// The model that every request asks the API for.
    pub model: Arc<str>,
    pub prices: TokenPrices,
    /// Whether the file gives the prices. If not, they are 0, although the API may not be free.
    pub has_prices: bool,
    /// The most that all gateways together spend here in a calendar day in UTC.
    pub dollars_per_day: Option<f64>,
}

impl Fallback {
    /// Returns the name of the endpoint that this fallback leads to, unless it is a hosted API.
    pub fn endpoint(&self) -> Option<&Arc<str>> {
        match &self.target {
            FallbackTarget::Endpoint(name) => Some(name),
            FallbackTarget::Hosted(_) => None,
        }
    }

    /// Returns the name of a hosted API's pool, under which the store also keeps its spend. No
    /// endpoint can have that name, because of the space.
    pub fn pool_id(&self, endpoint: &str) -> Arc<str> {
        format!("{endpoint} {}", self.name).into()
    }

    pub fn hosted(&self) -> Option<&HostedApi> {
        match &self.target {
            FallbackTarget::Endpoint(_) => None,
            FallbackTarget::Hosted(api) => Some(api),
        }
    }
}
