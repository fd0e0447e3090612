//! The user's choices of where a load test sends its requests, and in what form.

use std::{sync::Arc, time::Duration};

use http::HeaderMap;
use serde_json::Value;

use crate::protocol::{
    backend::{Backend, StreamText},
    base_url::BaseUrl,
    secret::Secret,
};

/// Where the requests go.
#[derive(Clone)]
pub enum Destination {
    /// Each request gets a ticket from this gateway, and then goes to the ticket's worker.
    Gateway {
        url: BaseUrl,
        endpoint: Arc<str>,
        api_key: Secret,
    },
    /// The requests go straight to these engines, round robin.
    Engines {
        urls: Vec<BaseUrl>,
        /// The key that the user gave for these engines.
        api_key: Option<Secret>,
        /// The value of `OPENAI_API_KEY`. Without an `api_key`, OpenAI-style engines get this key,
        /// and so does any engine while its kind is being detected.
        openai_key: Option<Secret>,
    },
}

/// How requests are written and replies are read.
#[derive(Clone, Default)]
pub struct RequestOptions {
    /// The kind of engine whose API to use. `None` detects it, or uses a sidecar's default API.
    pub backend: Option<Backend>,
    /// The model to ask for. `None` uses the engine's own model, or the endpoint's name.
    pub model: Option<String>,
    /// Whether each streamed frame holds only new text or all text so far. `None` assumes what is
    /// usual for the backend.
    pub stream_text: Option<StreamText>,
    /// The engine's WebSocket server, for a backend that streams from a second port.
    pub stream_url: Option<BaseUrl>,
    /// A JSON merge patch (RFC 7396) that is applied to each request body.
    pub extra_body: Option<Value>,
    /// Extra headers for each request to an engine or a worker, but not for the gateway's
    /// `/route/`. They replace usher's own headers of the same name, except an `Authorization`
    /// header that carries a ticket.
    pub headers: HeaderMap,
    pub ticket_form: TicketForm,
    /// The longest random wait between getting a ticket and using it.
    pub ticket_delay: Duration,
    /// A fixed token that a sidecar accepts in place of a ticket. It goes into the body's `token`
    /// field. With it, the URLs of [`Destination::Engines`] are taken to be sidecars.
    pub static_token: Option<Secret>,
    /// Whether to print each request body and each read of a reply.
    pub show_frames: bool,
}

/// Where in a request its ticket goes.
// The variants have plain comments because clap would add doc comments to `--help`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum TicketForm {
    // The ticket's `signature` field, which is the whole signed JWT, is the bearer token of the
    // `Authorization` header.
    #[default]
    Header,
    // The ticket's fields are merged into the body.
    Flat,
    // The body is `{"auth_data": ticket, "payload": request}`.
    Envelope,
}
