//! Reads the parts of an incoming request: who sent it, its bearer token, its path and its body.

mod body;
mod caller;
mod encoding;

use axum::extract::{FromRequestParts, Path};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, header::AUTHORIZATION, request::Parts};

pub use self::{
    body::{BodyReader, read_body},
    caller::Caller,
    encoding::{decompress, refuse_compressed},
};
pub use super::principal::Principal;
use crate::protocol::error::{ApiError, Cause};

/// Extracts the one variable part of a route's path, such as the name in `/keys/{name}`. Unlike
/// axum's `Path`, it fails with an error in usher's JSON format.
pub struct PathParam(pub String);

impl<S: Send + Sync> FromRequestParts<S> for PathParam {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self, ApiError> {
        match Path::from_request_parts(head, state).await {
            Ok(Path(value)) => Ok(Self(value)),
            Err(_) => {
                Err(Cause::InvalidRequest
                    .because("the path is not UTF-8 once its %-escapes are read"))
            }
        }
    }
}

/// Makes the header `Authorization: Bearer TOKEN`. Returns `None` if no header can hold the token.
/// The request then goes without one, and the server's error asks for it.
pub fn authorization(token: &str) -> Option<(HeaderName, HeaderValue)> {
    let text = Bytes::from(["Bearer ", token].concat());
    let mut value = HeaderValue::from_maybe_shared(text).ok()?;
    value.set_sensitive(true);
    Some((AUTHORIZATION, value))
}

/// Returns the token of the header `Authorization: Bearer TOKEN`.
pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
