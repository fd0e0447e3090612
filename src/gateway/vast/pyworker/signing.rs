//! Signs the tickets that PyWorker, Vast's own sidecar, takes: RSA over a ticket's fields, as
//! Python prints them. An "older" PyWorker is one up to version 1.0.

use std::sync::Arc;

use serde::Serialize;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::{gateway::vast::keys::RsaKey, protocol::base_url::BaseUrl};

/// How many tickets may have their serial number, `reqnum`, and still wait for their signature. An
/// older PyWorker refuses a `reqnum` that is 100 behind the highest that it has seen, so this stays
/// well below that.
const MAX_CONCURRENT_SIGNINGS: usize = 16;
/// The slots of an older PyWorker if `[endpoints.vast]` sets none. With so few requests on their
/// way at once, a `reqnum` seldom arrives 100 behind.
const OLDER_WORKER_SLOTS: u32 = 64;

/// The fields of a PyWorker's ticket, in the alphabetical order in which they are signed.
#[derive(Debug, Clone, Serialize)]
pub struct TicketFields {
    /// The request's expected output in tokens.
    pub cost: u32,
    pub endpoint: Arc<str>,
    /// A number that rises with each ticket for one worker, by which older versions detect replays.
    pub reqnum: u64,
    /// The index by which the worker's messages name the request.
    pub request_idx: u64,
    /// The worker's URL.
    pub url: BaseUrl,
}

/// Which of a ticket's fields a PyWorker expects the signature to cover.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SignedFields {
    /// Versions up to 1.0 verify all fields.
    All,
    /// Versions from 1.1 verify only the URL, so all tickets for one worker have the same
    /// signature.
    UrlOnly,
}

impl SignedFields {
    /// Chooses by the version that a PyWorker reports. The oldest ones report none.
    pub fn of_version(version: Option<&str>) -> Self {
        let parts = version.unwrap_or_default().split('.');
        let mut numbers = parts.map(|part| part.parse::<u32>().unwrap_or(0));
        let major = numbers.next();
        let minor = numbers.next();
        if (major, minor) >= (Some(1), Some(1)) {
            Self::UrlOnly
        } else {
            Self::All
        }
    }

    /// Returns a worker's slots if `[endpoints.vast]` sets none. `None` means no limit.
    pub fn default_slots(self) -> Option<u32> {
        (self == Self::All).then_some(OLDER_WORKER_SLOTS)
    }

    /// Returns the text to sign, which is Python's `json.dumps(fields, indent=4, sort_keys=True)`.
    ///
    /// Endpoint names and URLs are ASCII, so Python escapes nothing in them that serde does not.
    pub fn message(self, fields: &TicketFields) -> String {
        let TicketFields {
            cost,
            endpoint,
            reqnum,
            request_idx,
            url,
        } = fields;
        let url = serde_json::Value::from(url.as_str());
        match self {
            Self::UrlOnly => format!("{{\n    \"url\": {url}\n}}"),
            Self::All => format!(
                "{{\n    \"cost\": {cost},\n    \"endpoint\": \"{endpoint}\",\n    \
                 \"reqnum\": {reqnum},\n    \"request_idx\": {request_idx},\n    \
                 \"url\": {url}\n}}"
            ),
        }
    }
}

/// Signs with one endpoint's key, on threads that may block.
pub struct RsaSigner {
    key: RsaKey,
    permits: Semaphore,
}

impl RsaSigner {
    pub fn new(key: RsaKey) -> Self {
        Self {
            key,
            permits: Semaphore::new(MAX_CONCURRENT_SIGNINGS),
        }
    }

    pub fn public_pem(&self) -> &str {
        &self.key.public_pem
    }

    /// Waits for a permit, which the caller holds from numbering a ticket until it is signed.
    pub async fn permit(&self) -> Option<SemaphorePermit<'_>> {
        self.permits.acquire().await.ok()
    }

    /// Returns the signature of a message in base64, or `None` if signing fails.
    pub async fn sign(self: &Arc<Self>, message: String) -> Option<String> {
        let signer = self.clone();
        tokio::task::spawn_blocking(move || signer.key.sign(&message))
            .await
            .ok()?
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Prints a flat object as Python does with an indent of four spaces.
    fn python_dumps(object: Value) -> String {
        serde_json::to_string_pretty(&object)
            .unwrap()
            .replace("\n  ", "\n    ")
    }

    #[test]
    fn each_version_gets_the_text_that_it_rebuilds_to_verify() {
        let fields = TicketFields {
            cost: 100,
            endpoint: "org/llm".into(),
            reqnum: 7,
            request_idx: 41,
            url: "http://10.0.0.5:3000".parse().unwrap(),
        };
        let message = |version| SignedFields::of_version(version).message(&fields);
        for version in [None, Some("0.3.0"), Some("1.0.0")] {
            assert_eq!(message(version), python_dumps(json!(fields)));
        }
        for version in ["1.1.0", "1.10.2", "2.0.0"] {
            assert_eq!(
                message(Some(version)),
                python_dumps(json!({"url": fields.url}))
            );
        }
    }
}
