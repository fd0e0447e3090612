//! The example commands that `usher serve` and `usher demo` print for a new user.

use crate::protocol::base_url::BaseUrl;

/// Returns commands to paste into a shell, for the gateway at `url`. Besides usher, they need only
/// curl and sed.
pub fn example_commands(url: &BaseUrl, admin: &BaseUrl, endpoint: &str, key: &str) -> String {
    format!(
        r#"Point any OpenAI client at {url}/v1, with "{endpoint}" as the model:
  curl -sN {url}/v1/chat/completions -H "Authorization: Bearer {key}" \
    -d '{{"model": "{endpoint}", "messages": [{{"role": "user", "content": "Hi"}}], "max_tokens": 12}}'

Or get a ticket, so that tokens need not cross the gateway:
  curl -s {url}/route/ -H "Authorization: Bearer {key}" -d '{{"endpoint": "{endpoint}"}}'

Get one and spend it:
  ticket=$(curl -s {url}/route/ -H "Authorization: Bearer {key}" -d '{{"endpoint": "{endpoint}"}}')
  curl -sN "$(echo "$ticket" | sed 's/.*"url":"\([^"]*\)".*/\1/')/generate_stream" \
    -d '{{"auth_data": '"$ticket"', "payload": {{"inputs": "Once upon a time", "parameters": {{"max_new_tokens": 12}}}}}}'

Look at the pool, here or at {admin} in a browser, and measure it:
  usher status --admin {admin}
  USHER_API_KEY={key} usher load --gateway {url} --endpoint {endpoint}
  curl -s {admin}/metrics
"#
    )
}
