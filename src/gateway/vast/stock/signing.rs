//! The tickets that stock workers take: RSA over Python's rendering of some of their fields.

use std::sync::Arc;

use serde::Serialize;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::{gateway::vast::keys::WorkerKey, protocol::base_url::BaseUrl};

/// A worker refuses a `reqnum` that is 100 behind its highest, so only a few are between numbering and signing.
const AT_ONCE: usize = 16;

/// In the order in which they are signed. Names and URLs are ASCII, so Python escapes nothing else in them.
#[derive(Debug, Clone, Serialize)]
pub struct Fields {
    pub cost: u32,
    pub endpoint: Arc<str>,
    pub reqnum: u64,
    pub request_idx: u64,
    pub url: BaseUrl,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scheme {
    /// Up to version 1.0.
    AllFields,
    /// From 1.1, so a worker's tickets are all the same.
    UrlOnly,
}

impl Scheme {
    pub fn of(version: Option<&str>) -> Self {
        let mut numbers = version
            .unwrap_or_default()
            .split('.')
            .map(|number| number.parse::<u32>().unwrap_or(0));
        if (numbers.next(), numbers.next()) >= (Some(1), Some(1)) {
            Self::UrlOnly
        } else {
            Self::AllFields
        }
    }

    /// What keeps the requests under way within that window.
    pub fn default_slots(self) -> Option<u32> {
        (self == Self::AllFields).then_some(64)
    }

    /// `json.dumps(fields, indent=4, sort_keys=True)`.
    pub fn message(
        self,
        Fields {
            cost,
            endpoint,
            reqnum,
            request_idx,
            url,
        }: &Fields,
    ) -> String {
        let url = serde_json::Value::from(url.as_str());
        match self {
            Self::UrlOnly => format!("{{\n    \"url\": {url}\n}}"),
            Self::AllFields => format!(
                "{{\n    \"cost\": {cost},\n    \"endpoint\": \"{endpoint}\",\n    \"reqnum\": {reqnum},\n    \
                 \"request_idx\": {request_idx},\n    \"url\": {url}\n}}"
            ),
        }
    }
}

pub struct Notary {
    pub key: WorkerKey,
    desks: Semaphore,
}

impl Notary {
    pub fn new(key: WorkerKey) -> Self {
        Self {
            key,
            desks: Semaphore::new(AT_ONCE),
        }
    }

    pub async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        self.desks.acquire().await.ok()
    }

    pub async fn sign(self: &Arc<Self>, message: String) -> Option<String> {
        let notary = self.clone();
        tokio::task::spawn_blocking(move || notary.key.sign(&message))
            .await
            .ok()?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_gets_the_text_that_it_rebuilds() {
        let url = "http://10.0.0.5:3000".parse().unwrap();
        let fields = Fields {
            cost: 100,
            endpoint: "org/llm".into(),
            reqnum: 7,
            request_idx: 41,
            url,
        };
        let python = |value| {
            serde_json::to_string_pretty(&value)
                .unwrap()
                .replace("\n  ", "\n    ")
        };
        for version in [None, Some("0.3.0"), Some("1.0.0")] {
            assert_eq!(
                Scheme::of(version).message(&fields),
                python(serde_json::json!(fields))
            );
        }
        for version in ["1.1.0", "1.10.2", "2.0.0"] {
            assert_eq!(
                Scheme::of(Some(version)).message(&fields),
                python(serde_json::json!({"url": fields.url}))
            );
        }
    }
}
