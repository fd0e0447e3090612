//! Removes whole, literal copies of a load test's keys from the errors of its requests and from raw
//! traffic. Servers quote requests in their error messages, and those messages go into reports.

use super::options::{Destination, RequestOptions};
use crate::{protocol::secret::Secret, text::mask_secrets};

/// A shorter value is not redacted, because it would also match ordinary words.
const MIN_SECRET_BYTES: usize = 8;

/// Removes known secrets from text.
pub struct ReplyRedactor {
    secrets: Vec<String>,
}

impl ReplyRedactor {
    /// Collects the API keys, the static token and the values of the user's headers.
    pub fn new(destination: &Destination, options: &RequestOptions) -> Self {
        let mut keys: Vec<&Secret> = match destination {
            Destination::Gateway { api_key, .. } => vec![api_key],
            Destination::Engines {
                api_key,
                openai_key,
                ..
            } => api_key.iter().chain(openai_key).collect(),
        };
        keys.extend(&options.static_token);
        // In a value such as `Bearer abc123`, the secret is the last word.
        let header_secrets = options
            .headers
            .values()
            .filter_map(|value| value.to_str().ok()?.rsplit(' ').next());
        let secrets = keys
            .into_iter()
            .map(Secret::expose)
            .chain(header_secrets)
            .filter(|secret| secret.len() >= MIN_SECRET_BYTES)
            .map(String::from)
            .collect();
        Self { secrets }
    }

    /// Returns `text` with `[secret]` in place of each secret of at least [`MIN_SECRET_BYTES`].
    pub fn redact(&self, text: String) -> String {
        mask_secrets(text, &self.secrets)
    }
}
