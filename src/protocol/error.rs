//! The one shape that every refusal takes, and the one mapping from cause to status.

use std::time::Duration;

use http::StatusCode;
use serde::{Deserialize, Serialize};

use crate::json::JsonError;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    InvalidRequest,
    InvalidKey,
    InvalidTicket,
    InvalidJoinToken,
    UnknownWorker,
    KeyNotAllowed,
    AddressNotAllowed,
    ForeignOrigin,
    EndpointNotFound,
    RouteNotFound,
    NotFound,
    MethodNotAllowed,
    RequestTimeout,
    WorkerIdTaken,
    Conflict,
    TooLarge,
    WorkerBusy,
    /// The engine turned down a translated request, with this 4xx status.
    EngineRefused(StatusCode),
    OverLimit,
    WorkerFailed,
    WorkerStalled,
    NoWorkers,
    /// No worker is ready, but one is on its way.
    Starting,
    NoRoom,
    StoreDown,
}

impl Cause {
    fn meaning(self) -> (StatusCode, &'static str) {
        match self {
            Self::InvalidRequest => (StatusCode::BAD_REQUEST, "invalid_request"),
            Self::InvalidKey => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Self::InvalidTicket => (StatusCode::UNAUTHORIZED, "invalid_ticket"),
            Self::InvalidJoinToken => (StatusCode::UNAUTHORIZED, "invalid_join_token"),
            Self::UnknownWorker => (StatusCode::UNAUTHORIZED, "unknown_worker"),
            Self::KeyNotAllowed => (StatusCode::FORBIDDEN, "key_not_allowed"),
            Self::AddressNotAllowed => (StatusCode::FORBIDDEN, "address_not_allowed"),
            Self::ForeignOrigin => (StatusCode::FORBIDDEN, "foreign_origin"),
            Self::EndpointNotFound => (StatusCode::NOT_FOUND, "endpoint_not_found"),
            Self::RouteNotFound => (StatusCode::NOT_FOUND, "route_not_found"),
            Self::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            Self::MethodNotAllowed => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed"),
            Self::RequestTimeout => (StatusCode::REQUEST_TIMEOUT, "request_timeout"),
            Self::WorkerIdTaken => (StatusCode::CONFLICT, "worker_id_taken"),
            Self::Conflict => (StatusCode::CONFLICT, "conflict"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            Self::WorkerBusy => (StatusCode::TOO_MANY_REQUESTS, "worker_busy"),
            Self::OverLimit => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded"),
            Self::EngineRefused(status) => (status, "engine_refused"),
            Self::WorkerFailed => (StatusCode::BAD_GATEWAY, "worker_failed"),
            Self::WorkerStalled => (StatusCode::GATEWAY_TIMEOUT, "worker_stalled"),
            Self::NoWorkers => (StatusCode::SERVICE_UNAVAILABLE, "no_workers"),
            Self::Starting => (StatusCode::SERVICE_UNAVAILABLE, "starting"),
            Self::NoRoom => (StatusCode::SERVICE_UNAVAILABLE, "no_room"),
            Self::StoreDown => (StatusCode::SERVICE_UNAVAILABLE, "store_down"),
        }
    }

    pub fn status(self) -> StatusCode {
        self.meaning().0
    }

    pub fn code(self) -> &'static str {
        self.meaning().1
    }

    pub fn because(self, message: impl Into<String>) -> ApiError {
        ApiError {
            cause: self,
            message: message.into(),
            retry_after: None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub cause: Cause,
    pub message: String,
    pub retry_after: Option<Duration>,
}

impl From<JsonError> for ApiError {
    fn from(error: JsonError) -> Self {
        Cause::InvalidRequest.because(error.to_string())
    }
}

impl ApiError {
    pub fn retry_after(self, pause: Duration) -> Self {
        Self {
            retry_after: Some(pause),
            ..self
        }
    }

    pub fn body(&self) -> ErrorBody {
        // The families that OpenAI's and Anthropic's SDKs know.
        let family = match self.cause.status().as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            429 => "rate_limit_error",
            503 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        let error = ErrorDetail {
            code: self.cause.code().into(),
            message: self.message.clone(),
            family: family.into(),
        };
        ErrorBody { error }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: ErrorDetail,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ErrorDetail {
    pub code: String,
    pub message: String,
    #[serde(rename = "type")]
    pub family: String,
}
