//! Turns an [`ApiError`] into an HTTP response, and makes the errors that every server shares.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::{HeaderValue, Method, Uri, header::RETRY_AFTER};

use super::TRY_ELSEWHERE;
use crate::{
    protocol::error::{ApiError, Cause},
    text::excerpt,
};

/// A client's path is cut to this length in messages and logs.
pub(super) const MAX_PATH_LENGTH: usize = 100;
/// A client's method is cut to this length in messages.
const MAX_METHOD_LENGTH: usize = 20;
const MAX_RETRY_AFTER_SECONDS: f64 = 3600.0;

/// Answers a request whose route exists, but does not take its method.
pub(super) async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let path = excerpt(uri.path(), MAX_PATH_LENGTH);
    let method = excerpt(method.as_str(), MAX_METHOD_LENGTH);
    Cause::MethodNotAllowed.because(format!(
        "{path} does not take {method}; see the Allow header"
    ))
}

/// Makes the error for an unknown route. `hint` tells the client which routes exist.
pub fn no_such_route(path: &str, hint: &str) -> ApiError {
    let path = excerpt(path, MAX_PATH_LENGTH);
    Cause::RouteNotFound.because(format!("there is no route {path}; {hint}"))
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.cause.status(), Json(self.body())).into_response();
        let headers = response.headers_mut();
        if let Some(pause) = self.retry_after {
            let seconds = pause
                .as_secs_f64()
                .ceil()
                .clamp(1.0, MAX_RETRY_AFTER_SECONDS);
            headers.insert(RETRY_AFTER, HeaderValue::from(seconds as u64));
        }
        if matches!(self.cause, Cause::WorkerBusy | Cause::InvalidTicket) {
            let (name, value) = TRY_ELSEWHERE;
            headers.insert(name, HeaderValue::from_static(value));
        }
        // The server takes the error out again, and logs it with the request's id.
        response.extensions_mut().insert(self);
        response
    }
}
