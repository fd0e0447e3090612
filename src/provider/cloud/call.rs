//! One call to a cloud, and what its reply means where both clouds agree.
//!
//! A reply may hold secrets, such as a machine's environment. So only single fields are taken from
//! it, and it is never logged.

use bytes::Bytes;
use http::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::pacer::{CallKind, CallLimit};

/// The fixed facts about one cloud.
pub(super) struct CloudProfile {
    /// The cloud's name for messages.
    pub name: &'static str,
    /// Returns the cloud's published limit on calls of one kind.
    pub limit: fn(CallKind) -> CallLimit,
    /// The variable in which the cloud tells a container its own id.
    pub id_variable: &'static str,
    /// The variable in which the cloud gives a container a key that can remove only that container.
    pub key_variable: &'static str,
}

/// One call to a cloud.
pub(super) struct CloudCall {
    pub kind: CallKind,
    pub method: Method,
    /// The path from the API's root, with any query.
    pub path: String,
    pub body: Option<Value>,
}

/// A cloud's answer to a call.
pub(super) struct CloudReply {
    pub status: StatusCode,
    pub body: Bytes,
}

impl CloudReply {
    /// Parses the body. The parser's error is dropped, since it may quote the body.
    pub fn json<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&self.body).ok()
    }

    /// Returns a text field at the top of the body.
    pub fn field(&self, name: &str) -> Option<String> {
        Some(self.json::<Value>()?.get(name)?.as_str()?.to_owned())
    }

    /// Tells whether the cloud does not accept the API key. Vast may say so with a 404.
    pub fn is_wrong_key(&self) -> bool {
        self.status == StatusCode::UNAUTHORIZED
            || self.field("error").as_deref() == Some("auth_error")
    }

    pub fn is_out_of_credit(&self) -> bool {
        self.status == StatusCode::PAYMENT_REQUIRED
            || self.field("error").as_deref() == Some("insufficient_credit")
    }

    /// Tells whether the status shows that the cloud has not acted on the call.
    pub fn is_refusal(&self) -> bool {
        let is_refused = self.status.is_client_error() || self.status.is_redirection();
        is_refused && self.status != StatusCode::REQUEST_TIMEOUT
    }

    /// Tells whether the reply to a removal shows that the machine is gone, or already was.
    pub fn shows_machine_gone(&self) -> bool {
        let body: Value = self.json().unwrap_or_default();
        let was_gone = self.status == StatusCode::NOT_FOUND || body["error"] == "no_such_instance";
        (self.status.is_success() && body["success"] != false) || (was_gone && !self.is_wrong_key())
    }

    #[cfg(test)]
    pub fn of(status: u16, body: &Value) -> Self {
        Self {
            status: StatusCode::from_u16(status).unwrap(),
            body: body.to_string().into(),
        }
    }
}

/// Returns `path` with a query of these names and values.
pub(super) fn with_query(path: &str, query: &[(&str, String)]) -> String {
    let mut encoded = url::form_urlencoded::Serializer::new(String::new());
    format!("{path}?{}", encoded.extend_pairs(query).finish())
}
