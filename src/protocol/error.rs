//! The errors that usher answers with: their causes, the HTTP status of each, and their JSON body.

use std::time::Duration;

use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::error_class::ErrorClass;
use crate::json::JsonError;

/// Why a request was refused or failed. The cause decides the HTTP status and the error code.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// The request is malformed, or holds a wrong value.
    InvalidRequest,
    /// The API key or admin token is missing or not valid.
    InvalidKey,
    /// The ticket is missing, forged, expired, used, or for another worker.
    InvalidTicket,
    /// The join token does not open the endpoint that a worker asked to join.
    InvalidJoinToken,
    /// The gateway does not know the worker that sent a report, so the worker must join again.
    UnknownWorker,
    /// The API key may not use this endpoint.
    KeyNotAllowed,
    /// The gateway will not call, or certify, the address that a worker gave.
    AddressNotAllowed,
    /// A call to the admin address has a `Host` or `Origin` that is not the address's own.
    ForeignOrigin,
    /// No endpoint has the name that was asked for.
    EndpointNotFound,
    /// The request names a model that its ticket does not open.
    ModelNotAllowed,
    /// The endpoint offers the name, but its workers do not have that model.
    ModelNotFound,
    /// The server has no such path.
    RouteNotFound,
    /// The path is known, but the thing that it names does not exist.
    NotFound,
    MethodNotAllowed,
    /// The request's body did not arrive in time.
    RequestTimeout,
    /// Another worker has already joined under this id.
    WorkerIdTaken,
    /// An admin's change clashes with what is stored, or with another change.
    Conflict,
    /// The request is above a size limit.
    TooLarge,
    /// The request's body is compressed in a way that usher cannot read.
    UnsupportedEncoding,
    /// This worker cannot take the request at the moment, though another worker might. A gateway
    /// too answers so while the caller's share of the memory for bodies is used up.
    WorkerBusy,
    /// The engine refused the request with this status, which is not always a 4xx.
    EngineRefused(StatusCode),
    /// The API key has reached one of its limits.
    OverLimit,
    /// The API key or its team has no room in one of its budgets.
    BudgetExceeded,
    /// The worker or its engine failed while it had the request.
    WorkerFailed,
    /// The engine stopped sending output, or its sidecar left or stopped reporting.
    WorkerStalled,
    /// No worker is ready. A worker also answers so while its own engine is not ready.
    NoWorkers,
    /// No worker is ready, but one is starting. A launched worker also gets this if it joins a
    /// gateway that has not heard of its launch.
    Starting,
    /// A queue or another limit on capacity is full, no slot came free in time, or the gateway is
    /// shutting down.
    NoRoom,
    /// The store cannot be read or written at the moment.
    StoreDown,
}

impl Cause {
    fn status_and_code(self) -> (StatusCode, &'static str) {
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
            Self::ModelNotAllowed => (StatusCode::FORBIDDEN, "model_not_allowed"),
            Self::ModelNotFound => (StatusCode::NOT_FOUND, "model_not_found"),
            Self::RouteNotFound => (StatusCode::NOT_FOUND, "route_not_found"),
            Self::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            Self::MethodNotAllowed => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed"),
            Self::RequestTimeout => (StatusCode::REQUEST_TIMEOUT, "request_timeout"),
            Self::WorkerIdTaken => (StatusCode::CONFLICT, "worker_id_taken"),
            Self::Conflict => (StatusCode::CONFLICT, "conflict"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            Self::UnsupportedEncoding => {
                (StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_encoding")
            }
            Self::WorkerBusy => (StatusCode::TOO_MANY_REQUESTS, "worker_busy"),
            Self::OverLimit => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded"),
            Self::BudgetExceeded => (StatusCode::TOO_MANY_REQUESTS, "budget_exceeded"),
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
        self.status_and_code().0
    }

    /// Tells whose fault an error with this cause is.
    pub fn class(self) -> ErrorClass {
        ErrorClass::of_status(self.status())
    }

    /// Returns the `code` of the error's body, which programs can match on.
    pub fn code(self) -> &'static str {
        self.status_and_code().1
    }

    /// Makes an error with this cause. The message should say what is wrong and what to do.
    pub fn because(self, message: impl Into<String>) -> ApiError {
        ApiError {
            cause: self,
            message: message.into(),
            retry_after: None,
            is_unsent: false,
        }
    }
}

/// An error that is ready to be sent as an HTTP response.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub cause: Cause,
    /// What is wrong and what to do, for people to read.
    pub message: String,
    /// The value of the `Retry-After` header, if the response should have one. It is sent rounded
    /// up to whole seconds, from 1 to 3,600.
    pub retry_after: Option<Duration>,
    /// Whether the request is known not to have reached its worker.
    pub is_unsent: bool,
}

impl From<JsonError> for ApiError {
    fn from(error: JsonError) -> Self {
        Cause::InvalidRequest.because(error.to_string())
    }
}

impl ApiError {
    /// Says whether the error came before any of the request had been sent to its worker.
    pub fn before_sending(self, is_unsent: bool) -> Self {
        Self { is_unsent, ..self }
    }

    /// Tells whether the request is sure to have had no effect: it was not sent, or usher itself had
    /// no room for it.
    pub fn is_before_start(&self) -> bool {
        let is_engines_error = matches!(self.cause, Cause::EngineRefused(_));
        self.is_unsent || (self.cause.class() == ErrorClass::Refusal && !is_engines_error)
    }

    /// Tells the client to try again after `pause`.
    pub fn retry_after(self, pause: Duration) -> Self {
        Self {
            retry_after: Some(pause),
            ..self
        }
    }

    /// Builds the JSON body of the response.
    pub fn body(&self) -> ErrorBody {
        // These are the types of error that OpenAI's and Anthropic's SDKs know.
        let error_type = match self.cause.status().as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            429 => "rate_limit_error",
            503 | 529 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        let error = ErrorDetail {
            code: self.cause.code().into(),
            message: self.message.clone(),
            error_type: error_type.into(),
        };
        ErrorBody { error }
    }
}

/// The body of every error response, in the shape that OpenAI's API uses.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Error, examples(json!({"error": {
    "code": "not_found",
    "message": "there is no worker `w-1`; `usher status` lists them",
    "type": "not_found_error"
}})))]
pub struct ErrorBody {
    /// The error.
    pub error: ErrorDetail,
}

/// What went wrong with a request.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ErrorDetail {
    /// The cause, as a fixed name that programs can match on, such as `invalid_api_key`.
    pub code: String,
    /// What is wrong and what to do, for people to read.
    pub message: String,
    /// The broad type of the error, as OpenAI's and Anthropic's SDKs name it, such as
    /// `authentication_error`.
    #[serde(rename = "type")]
    pub error_type: String,
}
