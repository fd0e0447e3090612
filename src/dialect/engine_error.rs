//! Reads an error that an engine reports, and decides whose fault it is.
//!
//! An engine reports an error by the status of its reply, or as an event inside a stream that began
//! with 200. Both become an [`EngineError`]: a status and a message. An event's status is the code
//! that it carries, or else the status that its type stands for.
//!
//! The status usually gives the [`ErrorClass`], but every engine has errors whose status misleads.
//! TGI gives 422 to every error in a chat stream, SGLang calls every error in a stream of
//! `/v1/responses` a server error, and llama.cpp and Ollama give 500 to a field of the wrong type.
//! The message then decides: see [`KNOWN_MESSAGES`].
//!
//! A 503 can mean "full" or "broken". Unless its message says which, it is a refusal only if the
//! engine is running other requests from usher, since an idle engine cannot be full.

use http::StatusCode;
use serde_json::Value;

use crate::{
    protocol::{
        error::{ApiError, Cause},
        error_class::ErrorClass,
    },
    text::excerpt,
};

/// The longest excerpt of an engine's own error message that is passed on, in characters.
const MAX_MESSAGE: usize = 300;

/// The starts of the messages that decide the class, whatever the status. Only the start is
/// compared, because the rest of a message may quote the client's own text.
const KNOWN_MESSAGES: [(&str, ErrorClass); 28] = [
    // These are TGI's and LoRAX's.
    ("Model is overloaded", ErrorClass::Refusal),
    ("Request failed during generation", ErrorClass::Failure),
    ("Incomplete generation", ErrorClass::Failure),
    // These are SGLang's.
    ("The request queue is full", ErrorClass::Refusal),
    ("Request waiting timeout reached", ErrorClass::Refusal),
    ("The request is aborted by a higher", ErrorClass::Refusal),
    ("Failed to compile json", ErrorClass::Client),
    ("Failed to compile regex", ErrorClass::Client),
    ("Failed to compile ebnf", ErrorClass::Client),
    ("Failed to compile structural_tag", ErrorClass::Client),
    ("Input length (", ErrorClass::Client),
    ("The input (", ErrorClass::Client),
    ("Requested token count exceeds", ErrorClass::Client),
    // These are llama.cpp's, for bad JSON, a missing field or flag, a token id that the model
    // lacks, and messages that the template rejects.
    ("[json.exception.", ErrorClass::Client),
    ("'messages' is required", ErrorClass::Client),
    ("vector::_M_range_check", ErrorClass::Client),
    ("tools param requires", ErrorClass::Client),
    ("tool_choice param requires", ErrorClass::Client),
    ("image input is not supported", ErrorClass::Client),
    ("audio input is not supported", ErrorClass::Client),
    ("Failed to parse messages", ErrorClass::Client),
    ("------------ While executing", ErrorClass::Client),
    // These are llama.cpp's, for a text that is too long to embed, and a chat with an embedder.
    ("input (", ErrorClass::Client),
    ("the current context does not logits", ErrorClass::Client),
    // These are Ollama's, for a bad option, output format or image.
    ("option \"", ErrorClass::Client),
    ("invalid format", ErrorClass::Client),
    ("invalid JSON schema", ErrorClass::Client),
    ("failed to process inputs", ErrorClass::Client),
];
/// Words by which a 503 says that the engine is full.
const FULL_WORDS: [&str; 6] = [
    "busy", "full", "overload", "backlog", "capacity", "too many",
];
/// Words by which a 503 says that the engine cannot work at all.
const BROKEN_WORDS: [&str; 5] = ["faulted", "dead", "loading model", "shutdown", "shutting"];
/// Words by which a 403 says that the worker has no access.
const ACCESS_WORDS: [&str; 6] = ["key", "auth", "token", "forbidden", "access", "permission"];
/// The options that SGLang checks only after it has begun a stream.
const SAMPLING_OPTIONS: [&str; 9] = [
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "min_new_tokens",
    "max_new_tokens",
];
/// The whole messages with which the engines' web frameworks answer an unknown route.
const NO_ROUTE_MESSAGES: [&str; 4] = ["", "Not Found", "File Not Found", "404 page not found"];
/// Words by which an engine says that a request does not fit its context, in lower case. In order,
/// they are those of vLLM and SGLang, of llama.cpp, of TGI's family and of OpenAI's API.
const TOO_LONG_WORDS: [&str; 13] = [
    "context length",
    "maximum model length",
    "greater than max_model_len",
    "maximum allowed length",
    "tokens is too large",
    "tokens' is too large",
    "context size",
    "is too large to process",
    "must have less than",
    "`max_new_tokens` must be <=",
    "context_length_exceeded",
    "context window",
    "prompt is too long",
];
/// Words by which an engine says that its model cannot do what a route asks for, in lower case.
const WRONG_KIND_WORDS: [&str; 6] = [
    "the model does not support",
    "this server does not support",
    "does not appear to be an embedding model",
    "the current context does not logits",
    "lora adapter that has never been loaded",
    "lora adapters are not loaded",
];

/// An error that an engine has reported.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct EngineError {
    /// The reply's status, or the status that an error event stands for.
    pub status: StatusCode,
    /// The engine's own words, on one line and cut to a short length.
    pub message: String,
    /// Whether the error came inside a reply with status 200.
    is_event: bool,
}

impl EngineError {
    /// Makes the error of an event that stands for `status`.
    pub fn new(status: StatusCode, message: &str) -> Self {
        Self {
            status,
            message: excerpt(message, MAX_MESSAGE),
            is_event: true,
        }
    }

    /// Makes the error of an engine that has failed, and has given no status.
    pub fn failure(message: &str) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// Reads a reply with an error status.
    pub fn from_reply(status: StatusCode, body: &[u8]) -> Self {
        Self {
            status,
            message: error_message(body),
            is_event: false,
        }
    }

    /// Reads an error inside a reply with status 200. `error` is the object that describes it, or
    /// only its text.
    pub(super) fn from_event(error: &Value) -> Self {
        Self {
            status: status_in(error).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
            message: message_of(error),
            is_event: true,
        }
    }

    /// Decides whose fault the error is. `is_engine_idle` says that the engine was running no other
    /// request from usher at the time.
    pub fn class(&self, is_engine_idle: bool) -> ErrorClass {
        let known = KNOWN_MESSAGES
            .iter()
            .find(|(start, _)| self.message.starts_with(start));
        if let Some(&(_, class)) = known {
            return class;
        }
        if self.is_about_an_option() {
            return ErrorClass::Client;
        }
        // 424 is TGI's status for a failed generation.
        if self.is_about_engine_key() || self.status == StatusCode::FAILED_DEPENDENCY {
            return ErrorClass::Failure;
        }
        if self.status == StatusCode::SERVICE_UNAVAILABLE
            && (self.says(&BROKEN_WORDS) || (is_engine_idle && !self.says(&FULL_WORDS)))
        {
            return ErrorClass::Failure;
        }
        ErrorClass::of_status(self.status)
    }

    /// Recognizes an event such as "top_p must be in (0, 1]", which names a sampling option.
    fn is_about_an_option(&self) -> bool {
        let name = self.message.split_once(" must be ").map(|(name, _)| name);
        self.is_event && name.is_some_and(|name| SAMPLING_OPTIONS.contains(&name))
    }

    /// Tells whether the engine refuses the worker's own key. No client's key reaches an engine, so
    /// the client is not to blame. A 403 may instead be about the request's content.
    pub fn is_about_engine_key(&self) -> bool {
        match self.status {
            StatusCode::UNAUTHORIZED => true,
            StatusCode::FORBIDDEN => self.message.is_empty() || self.says(&ACCESS_WORDS),
            _ => false,
        }
    }

    /// Tells whether the message contains any of these texts, even as a part of a longer word.
    fn says(&self, words: &[&str]) -> bool {
        contains_any(&self.message, words)
    }

    /// Tells whether the engine lacks the route, as opposed to a model or a stored response.
    pub fn is_about_route(&self) -> bool {
        self.status == StatusCode::NOT_FOUND && NO_ROUTE_MESSAGES.contains(&self.message.as_str())
    }

    /// Returns the status with which to pass the error on. Clients decide by the status whether to
    /// try again, so one that does not stand for `class` is corrected. A failure keeps its own.
    pub fn status_for_client(&self, class: ErrorClass) -> StatusCode {
        let is_misleading = ErrorClass::of_status(self.status) != class;
        match class {
            ErrorClass::Client if is_misleading => StatusCode::BAD_REQUEST,
            ErrorClass::Refusal if is_misleading => StatusCode::SERVICE_UNAVAILABLE,
            _ => self.status,
        }
    }

    /// Words the error for a client, with a status that stands for `class`.
    pub fn to_api_error(&self, class: ErrorClass) -> ApiError {
        match class {
            ErrorClass::Client | ErrorClass::Refusal => {
                Cause::EngineRefused(self.status_for_client(class))
                    .because(format!("the engine refused the request: {self}"))
            }
            // The engine's message is left out, since it may quote the key.
            ErrorClass::Failure if self.is_about_engine_key() => Cause::WorkerFailed.because(
                "the engine refused this worker's engine key; correct engine_key or --engine-key",
            ),
            ErrorClass::Failure if self.is_event => {
                Cause::WorkerFailed.because(format!("the engine reported an error: {self}"))
            }
            ErrorClass::Failure => {
                Cause::WorkerFailed.because(format!("the engine answered {}: {self}", self.status))
            }
        }
    }
}

/// Tells whether an error, as a message or as the start of a reply, says that the request is too long
/// for the engine's context. A worker with a larger one may serve it.
pub fn says_too_long(error: &str) -> bool {
    contains_any(error, &TOO_LONG_WORDS)
}

/// Tells whether an error, as a message or as the start of a reply, says that the engine lacks the
/// request's route or model. Another worker may have it.
pub fn says_unsupported(status: StatusCode, error: &str) -> bool {
    matches!(status, StatusCode::NOT_FOUND | StatusCode::NOT_IMPLEMENTED)
        || contains_any(error, &WRONG_KIND_WORDS)
}

fn contains_any(text: &str, words: &[&str]) -> bool {
    let text = text.to_lowercase();
    words.iter().any(|word| text.contains(word))
}

/// Extracts the human-readable message from the body of any engine's error reply.
pub fn error_message(body: &[u8]) -> String {
    // Triton (TensorRT-LLM's server) writes even its refusals as server-sent events.
    match serde_json::from_slice(body.strip_prefix(b"data:").unwrap_or(body)) {
        Ok(json) => message_of(&json),
        Err(_) => excerpt(&String::from_utf8_lossy(body), MAX_MESSAGE),
    }
}

/// Digs the message out of a JSON error. Engines nest it under various names.
fn message_of(error: &Value) -> String {
    let nested = ["error", "message", "detail"]
        .iter()
        .find_map(|name| error.get(name));
    if let Some(nested) = nested {
        return message_of(nested);
    }
    match error {
        Value::String(text) => excerpt(text, MAX_MESSAGE),
        other => excerpt(&other.to_string(), MAX_MESSAGE),
    }
}

/// Finds the status that a JSON error stands for. A number is believed before a name.
fn status_in(error: &Value) -> Option<StatusCode> {
    let by_number = |name: &&str| {
        let number = match &error[name] {
            Value::String(digits) => digits.parse().ok()?,
            number => u16::try_from(number.as_u64()?).ok()?,
        };
        (400..600).contains(&number).then_some(number)
    };
    let by_name = |name: &&str| status_named(error[name].as_str()?);
    let number = ["code", "status_code", "http_status_code", "status"]
        .iter()
        .find_map(by_number)
        .or_else(|| ["code", "type", "error_type"].iter().find_map(by_name));
    match number {
        Some(number) => StatusCode::from_u16(number).ok(),
        None => status_in(error.get("error")?),
    }
}

/// Returns the status for an error's type or code in OpenAI's, Anthropic's or TGI's API.
fn status_named(name: &str) -> Option<u16> {
    match name {
        "invalid_request_error"
        | "invalid_prompt"
        | "context_length_exceeded"
        | "exceed_context_size_error"
        | "BadRequestError" => Some(400),
        "not_found_error" | "NotFoundError" => Some(404),
        "request_too_large" => Some(413),
        "validation" | "template_error" | "tool_error" => Some(422),
        "rate_limit_error" | "rate_limit_exceeded" | "overloaded" => Some(429),
        "overloaded_error" | "server_is_overloaded" => Some(503),
        _ => None,
    }
}
