//! A request's body, in each of the three forms that usher passes on.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, header::CONTENT_TYPE, request::Parts};

use super::form::Form;
use crate::{json::Object, protocol::error::ApiError};

/// The headers of a client that reach an HTTP service. The list leaves out its key and cookies, and
/// the headers by which some servers let a client replace the method or the path.
const SERVICE_HEADERS: [&str; 11] = [
    "accept",
    "accept-language",
    "content-disposition",
    "content-encoding",
    "content-type",
    "idempotency-key",
    "if-match",
    "if-modified-since",
    "if-none-match",
    "if-range",
    "range",
];

/// A request's body. Cloning it copies no text or file.
#[derive(Debug, Clone)]
pub enum RequestBody {
    Json(Object),
    /// A multipart form, as for audio or an image to edit.
    Form(Box<Form>),
    /// A body for an HTTP service, which usher does not read.
    Raw(Box<RawBody>),
}

/// What passes from a client to an HTTP service, beside the method and the path.
#[derive(Debug, Clone)]
pub struct RawBody {
    pub query: Option<String>,
    pub headers: HeaderMap,
    pub bytes: Bytes,
}

/// How the bytes of a body are to be read, which follows from the request's head.
pub enum BodyType {
    Json,
    /// A multipart form with this `Content-Type`.
    Form(HeaderValue),
    /// The body is for an HTTP service. The value lacks only the bytes.
    Raw(Box<RawBody>),
}

impl BodyType {
    /// Returns the type of a body for an engine's route. Only if that route `takes_forms` does the
    /// `Content-Type` count, since clients send JSON under all kinds of type.
    pub fn for_engine(head: &Parts, takes_forms: bool) -> Self {
        match head.headers.get(CONTENT_TYPE) {
            Some(content_type) if takes_forms && Form::is_named_by(content_type) => {
                Self::Form(content_type.clone())
            }
            _ => Self::Json,
        }
    }

    pub fn for_service(head: &Parts) -> Self {
        let headers = head
            .headers
            .iter()
            .filter(|(name, _)| SERVICE_HEADERS.contains(&name.as_str()))
            .map(|(name, value)| (name.clone(), value.clone()));
        Self::Raw(Box::new(RawBody {
            query: head.uri.query().map(String::from),
            headers: headers.collect(),
            bytes: Bytes::new(),
        }))
    }

    pub fn parse(self, bytes: Bytes) -> Result<RequestBody, ApiError> {
        Ok(match self {
            Self::Json => RequestBody::Json(Object::parse(bytes)?),
            Self::Form(content_type) => RequestBody::Form(Form::parse(content_type, bytes)?.into()),
            Self::Raw(mut raw) => {
                raw.bytes = bytes;
                RequestBody::Raw(raw)
            }
        })
    }
}

impl RequestBody {
    pub fn json(&self) -> Option<&Object> {
        match self {
            Self::Json(object) => Some(object),
            Self::Form(_) | Self::Raw(_) => None,
        }
    }

    /// Lists the names of a JSON body's top-level fields.
    pub fn field_names(&self) -> impl Iterator<Item = &str> {
        self.json().into_iter().flat_map(Object::names)
    }

    /// Returns the `model` field, if there is one.
    pub fn model(&self) -> Result<Option<Box<str>>, ApiError> {
        Ok(match self {
            Self::Json(object) => object.get("model", "a string")?,
            Self::Form(form) => form.model().map(Into::into),
            Self::Raw(_) => None,
        })
    }

    /// Sets the `model` field, except in a body that is not read.
    pub fn set_model(&mut self, name: &str) {
        match self {
            Self::Json(object) => object.set("model", name),
            Self::Form(form) => form.set_model(name),
            Self::Raw(_) => {}
        }
    }

    /// Returns `path` with the query that goes with this body, if it has one.
    pub fn with_query(&self, path: &str) -> Option<String> {
        match self {
            Self::Raw(raw) => Some(format!("{path}?{}", raw.query.as_ref()?)),
            Self::Json(_) | Self::Form(_) => None,
        }
    }

    /// Returns the pieces to send with `method`, and adds the headers that describe them.
    pub fn into_pieces(self, method: &Method, headers: &mut HeaderMap) -> Vec<Bytes> {
        match self {
            Self::Json(object) if method == Method::POST => object.into_pieces(),
            // The object only stands in for the body that a GET or a DELETE does not have.
            Self::Json(_) => Vec::new(),
            Self::Form(form) => {
                headers.insert(CONTENT_TYPE, form.content_type().clone());
                form.into_pieces()
            }
            Self::Raw(raw) => {
                headers.extend(raw.headers);
                // Without this header the transport would call the body JSON.
                headers
                    .entry(CONTENT_TYPE)
                    .or_insert(HeaderValue::from_static(""));
                vec![raw.bytes]
            }
        }
    }
}
