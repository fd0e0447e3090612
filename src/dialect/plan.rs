//! Decides what to send to an engine for a client's request: the client's own body, with a few
//! fields changed, or a translation into another dialect (API).
//!
//! - A request for one of the engine's own routes is forwarded, and its reply passes through.
//! - Every worker also serves TGI's `/generate` and `/generate_stream`. A body sent there that is
//!   already in one of the engine's dialects is forwarded to that dialect's route.
//! - Any other body sent there must be TGI's or oobabooga's. It is translated into the engine's
//!   dialect, and the reply is translated into TGI's.
//! - Behind another vendor's sidecar, such as Vast's PyWorker, a route or body that usher does not
//!   know is forwarded untranslated. If no backend is named there, nothing is translated.
//! - A request that generates no text, and any request to an HTTP service, is measured in units.

use std::borrow::Cow;

use bytes::Bytes;
use http::{HeaderMap, Method};
use serde_json::Value;

use super::{
    Dialect, EMBEDDINGS_PATH, GenerationRequest,
    frame::TokenCount,
    identity::{AllowedRoutes, EngineIdentity},
    media,
    naming::Naming,
    ollama::{self, ModelInstance},
    ooba, prompt, public_api, reserved_fields, responses,
    sequences::prompt_count,
    tgi,
    unit_work::{self, Unit},
    unknown::UnknownDialect,
    unusual::is_unusual,
    usage_event::ask_for_usage,
};
use crate::{
    json::{Object, to_json},
    protocol::{
        backend::StreamText,
        error::{ApiError, Cause},
    },
    request::{RequestInfo, body::RequestBody},
};

/// A request that is ready to be sent to an engine, with what is needed to read its reply.
pub struct EngineRequest {
    pub method: Method,
    /// The route to call on the engine, with any query.
    pub path: Cow<'static, str>,
    /// The headers that go with a body that is not plain JSON.
    pub headers: HeaderMap,
    /// The body, in pieces so that the prompt is not copied.
    pub body: Vec<Bytes>,
    /// The size of a request that generates no text, in its route's unit. It is 0 for any other.
    pub units: u32,
    /// The dialect of the engine's reply.
    pub dialect: &'static dyn Dialect,
    /// Whether the engine is asked to stream.
    pub stream: bool,
    /// The length of the prompt in bytes, which is cut from the reply of an engine that repeats it.
    /// For any other engine it is unused, and may be 0.
    pub prompt_bytes: usize,
    /// The estimated length of the prompt in tokens.
    pub prompt_estimate: u32,
    /// The most output tokens that the body allows, if it sets a limit.
    pub output_limit: Option<u32>,
    /// Whether a stream may be silent while the engine generates, as during a tool call.
    pub may_hold_output: bool,
    /// The number of sequences that the engine generates. The limit applies to each.
    pub sequences: u32,
    pub has_several_prompts: bool,
    /// Whether the request's own content may make it slow, as a grammar or an image can.
    pub is_unusual: bool,
    /// Whether usher has asked for a usage event that the client did not, and must not get.
    pub hides_usage: bool,
    /// The model that the engine may first have to load, if it loads models on demand.
    pub model_to_load: Option<ModelInstance>,
    /// Whether the engine may store the response, for later calls that name its id.
    pub may_be_stored: bool,
    /// Whether the engine answers at once, and goes on generating afterwards.
    pub is_background: bool,
    /// Whether a bad option may make the stream fail at its start, as if by the engine's fault.
    pub may_hide_error: bool,
    /// How to translate the reply, or `None` if it passes through.
    pub translation: Option<Translation>,
}

/// What is needed to answer a client in TGI's dialect, whichever one the engine speaks.
pub struct Translation {
    /// Whether the client asked for a stream. The engine's mode may differ, either way.
    pub stream: bool,
    /// The text before the output in `generated_text`: the prompt, if the client asked for it.
    pub text_prefix: String,
    /// The request's limit on output tokens.
    pub max_tokens: u32,
}

/// The settings of the endpoint that a request is planned for.
#[derive(Clone, Copy)]
pub struct EndpointRules<'a> {
    pub name: &'a str,
    /// Whether to ask for a stream's token counts if the client has not.
    pub automatic_usage: bool,
}

/// Why a request cannot be sent to an engine.
pub enum PlanError {
    /// The worker does not serve the requested route.
    NoSuchRoute,
    /// The body is invalid, or asks for something that the engine's dialect cannot express.
    BadBody(ApiError),
}

impl<E: Into<ApiError>> From<E> for PlanError {
    fn from(error: E) -> Self {
        Self::BadBody(error.into())
    }
}

impl EngineRequest {
    /// Works out the request to send to `engine` for a client's request to `endpoint`.
    pub fn plan(
        engine: &EngineIdentity,
        endpoint: EndpointRules,
        info: &RequestInfo,
        body: RequestBody,
    ) -> Result<Self, PlanError> {
        let planner = Planner {
            engine,
            endpoint,
            info,
        };
        if let Some(object) = body.json() {
            reserved_fields::check(&info.route, object)?;
        }
        match (body, Unit::of_route(&info.route)) {
            (body @ RequestBody::Raw(_), _) if engine.is_service() => {
                Ok(planner.plan_service(body))
            }
            (body, Some(unit)) if engine.routes == AllowedRoutes::Listed => {
                planner.plan_unit_work(unit, body)
            }
            (RequestBody::Json(object), _) if !engine.is_service() => planner.plan_json(object),
            _ => Err(PlanError::NoSuchRoute),
        }
    }

    /// Makes a POST of `body` that is not streamed, and of which nothing else is known.
    pub fn new(path: Cow<'static, str>, dialect: &'static dyn Dialect, body: Vec<Bytes>) -> Self {
        Self {
            method: Method::POST,
            path,
            headers: HeaderMap::new(),
            body,
            units: 0,
            dialect,
            stream: false,
            prompt_bytes: 0,
            prompt_estimate: 0,
            output_limit: None,
            may_hold_output: false,
            sequences: 1,
            has_several_prompts: false,
            is_unusual: false,
            hides_usage: false,
            model_to_load: None,
            may_be_stored: false,
            is_background: false,
            may_hide_error: false,
            translation: None,
        }
    }
}

/// The route and body of the smallest request that shows that an engine works.
pub struct TrialRequest {
    pub path: &'static str,
    pub body: &'static str,
}

impl TrialRequest {
    /// Asks for one token. It is translated if need be, unless the backend is only a guess.
    pub const GENERATION: Self = Self {
        path: tgi::STREAM_PATH,
        body: r#"{"inputs": "Hi", "parameters": {"max_new_tokens": 1}}"#,
    };
    /// Asks for one embedding, for an engine that may be unable to generate text.
    pub const EMBEDDING: Self = Self {
        path: EMBEDDINGS_PATH,
        body: r#"{"input": "Hi"}"#,
    };
}

/// What a translated reply has before the output in `generated_text`.
enum TextPrefix {
    None,
    /// The client asked for `return_full_text`.
    Prompt,
}

/// The facts that every step of planning one request needs.
struct Planner<'a> {
    engine: &'a EngineIdentity,
    endpoint: EndpointRules<'a>,
    info: &'a RequestInfo,
}

impl Planner<'_> {
    fn model(&self) -> Option<&str> {
        self.engine.model_or(self.endpoint.name)
    }

    fn naming(&self) -> Naming<'_> {
        Naming {
            engine: self.engine,
            endpoint: self.endpoint.name,
        }
    }

    /// Plans a request to an HTTP service, whose size is the cost that its client has stated.
    fn plan_service(&self, body: RequestBody) -> EngineRequest {
        let info = self.info;
        let path = body
            .with_query(&info.route)
            .map_or_else(|| info.route.clone(), Cow::from);
        let mut headers = HeaderMap::new();
        let pieces = body.into_pieces(&info.method, &mut headers);
        EngineRequest {
            method: info.method.clone(),
            headers,
            units: info.cost.max(1),
            ..EngineRequest::new(path, &UnknownDialect, pieces)
        }
    }

    /// Plans a request to a model route that generates no text.
    fn plan_unit_work(
        &self,
        unit: Unit,
        mut body: RequestBody,
    ) -> Result<EngineRequest, PlanError> {
        let backend = self.engine.backend;
        let route =
            public_api::listed_route(&self.info.route).filter(|_| backend.is_openai_style());
        let path = unit_work::engine_path(backend, route.ok_or(PlanError::NoSuchRoute)?);
        if let RequestBody::Json(object) = &mut body {
            self.adapt(object)?;
            reserved_fields::drop_priority(backend, object);
        }
        if let RequestBody::Form(form) = &body
            && self.engine.quirks.is_hosted
        {
            reserved_fields::refuse_price_options(form)?;
        }
        let model = self.naming().model_for(self.info.model.as_deref());
        if let Some(model) = model {
            body.set_model(&self.naming().spell(path, model)?);
        }
        let units = unit.count_in(&body);
        let mut headers = HeaderMap::new();
        let pieces = body.into_pieces(&Method::POST, &mut headers);
        let has_prompt = unit.has_prompt_tokens();
        Ok(EngineRequest {
            headers,
            units,
            prompt_estimate: if has_prompt {
                self.info.prompt_tokens
            } else {
                0
            },
            model_to_load: self.model_to_load(model),
            ..EngineRequest::new(path.into(), unit.dialect(), pieces)
        })
    }

    /// Plans a request that is measured in tokens.
    fn plan_json(&self, mut body: Object) -> Result<EngineRequest, PlanError> {
        self.adapt(&mut body)?;
        let is_understood = self.understands(&body);
        // On a route of an unknown API, a field of that name may mean something else.
        if is_understood || self.info.route.starts_with("/v1/") {
            reserved_fields::drop_priority(self.engine.backend, &mut body);
        }
        if !is_understood {
            return Ok(self.forward_unknown(body)?);
        }
        // Engines disagree on what `1` or `"true"` means, and a reply that is read in the wrong
        // mode would go uncounted.
        body.get::<bool>("stream", "true or false")?;
        if self.is_generate_route() {
            Ok(self.plan_generate(body)?)
        } else {
            self.plan_engine_route(body)
        }
    }

    /// Makes the edits that this kind of engine needs on every route.
    fn adapt(&self, body: &mut Object) -> Result<(), ApiError> {
        if self.engine.quirks.is_hosted {
            reserved_fields::drop_price_options(body);
        }
        if self.engine.quirks.is_ollama {
            ollama::adapt_body(body)?;
        }
        Ok(())
    }

    /// Returns the model as the engine may have to load it first, if it loads models on demand.
    fn model_to_load(&self, model: Option<&str>) -> Option<ModelInstance> {
        let model = model.filter(|_| self.engine.quirks.loads_on_demand);
        model.map(ModelInstance::named)
    }

    /// Tells whether the client called `/generate` or `/generate_stream`.
    fn is_generate_route(&self) -> bool {
        self.is_generate_stream_route() || self.info.route == tgi::PLAIN_PATH
    }

    fn is_generate_stream_route(&self) -> bool {
        self.info.route == tgi::STREAM_PATH
    }

    /// Tells whether the backend's dialects decide what becomes of this request. They always do,
    /// unless the engine is behind another vendor's sidecar and may have routes of its own.
    fn understands(&self, body: &Object) -> bool {
        match self.engine.routes {
            AllowedRoutes::Listed | AllowedRoutes::Service => true,
            AllowedRoutes::Any if self.is_generate_route() => {
                body.has("inputs") || body.has("prompt")
            }
            AllowedRoutes::AnyWithGuessedBackend if self.is_generate_route() => false,
            AllowedRoutes::Any | AllowedRoutes::AnyWithGuessedBackend => {
                let mut routes = self.engine.backend.routes(self.model());
                routes.any(|(path, _)| path == self.info.route)
            }
        }
    }

    /// Plans a request whose dialect is unknown, for the route that the client called.
    fn forward_unknown(&self, body: Object) -> Result<EngineRequest, ApiError> {
        let mut request =
            self.forward(self.info.route.to_string().into(), &UnknownDialect, body)?;
        request.stream |= self.is_generate_stream_route();
        Ok(request)
    }

    /// Plans a request for one of the engine's own routes.
    fn plan_engine_route(&self, body: Object) -> Result<EngineRequest, PlanError> {
        let backend = self.engine.backend;
        // Where the model is part of the path, a client may put the endpoint's name in its place.
        let aliases = backend.routes(Some(self.endpoint.name));
        for ((path, dialect), (alias, _)) in backend.routes(self.model()).zip(aliases) {
            if path == self.info.route || alias == self.info.route {
                return Ok(self.forward(path, dialect, body)?);
            }
        }
        Err(PlanError::NoSuchRoute)
    }

    /// Plans a request for `/generate` or `/generate_stream`, by the fields that its body has.
    fn plan_generate(&self, mut body: Object) -> Result<EngineRequest, ApiError> {
        let stream = self.is_generate_stream_route();
        let generators = self.engine.backend.generators();
        if let Some(&dialect) = generators
            .iter()
            .find(|dialect| dialect.recognizes_body(&body))
        {
            if stream {
                dialect.ask_for_stream(&mut body);
            }
            return self.forward(dialect.path(stream, self.model()), dialect, body);
        }
        let (request, returns_prompt) = if let Some(inputs) = body.raw("inputs") {
            // The engine would read the file as text, far more of it than the gateway has counted.
            if !media::long_pieces("inputs", inputs).is_empty() {
                return Err(tgi::serve::untranslatable("an image"));
            }
            tgi::serve::parse_request(&body, stream)?
        } else if body.has("prompt") {
            (ooba::parse_request(&body, stream)?, false)
        } else {
            let example = r#"{"inputs": "…", "parameters": {"max_new_tokens": 64}}"#;
            return Err(
                Cause::InvalidRequest.because(format!("the body has no prompt; send {example}"))
            );
        };
        let text_prefix = if returns_prompt {
            TextPrefix::Prompt
        } else {
            TextPrefix::None
        };
        self.translate(request, text_prefix)
    }

    /// Plans to send the client's own body, with the engine's name for the model.
    fn forward(
        &self,
        path: Cow<'static, str>,
        dialect: &'static dyn Dialect,
        mut body: Object,
    ) -> Result<EngineRequest, ApiError> {
        let asked = self.info.model.as_deref();
        self.naming().select(&path, asked, &mut body)?;
        let quirks = self.engine.quirks;
        let may_ask_for_usage =
            self.endpoint.automatic_usage && quirks.gives_usage && !quirks.counts_unasked;
        // The engine is left to refuse `stream_options` that are not an object.
        let hides_usage = may_ask_for_usage && ask_for_usage(&path, &mut body).unwrap_or(false);
        let stream = if dialect.streams_by_path() {
            // Every streaming POST route of such a dialect ends this way.
            path.ends_with("_stream")
        } else {
            body.peek("stream").unwrap_or(dialect.streams_by_default())
        };
        let dialect = dialect.variant_for(&body).unwrap_or(dialect);
        let prompt_bytes = if dialect.echoes_prompt() {
            body.peek::<String>("prompt")
                .map_or(0, |prompt| prompt.len())
        } else {
            0
        };
        Ok(EngineRequest {
            stream,
            prompt_bytes,
            prompt_estimate: self.info.prompt_tokens,
            output_limit: dialect.output_limit(&body),
            may_hold_output: prompt::may_hold_output(&body),
            sequences: prompt::sequences(&body),
            has_several_prompts: prompt_count(&body) > 1,
            is_unusual: is_unusual(&body),
            hides_usage,
            model_to_load: quirks
                .loads_on_demand
                .then(|| ModelInstance::of(&path, &body)),
            may_be_stored: responses::may_be_stored(&path, &body),
            is_background: responses::is_background(&path, &body)?,
            may_hide_error: stream
                && path == responses::RESPONSES_PATH
                && quirks.checks_options_late,
            ..EngineRequest::new(path, dialect, body.into_pieces())
        })
    }

    /// Plans to send the request in the engine's own dialect, and to translate the reply.
    fn translate(
        &self,
        mut request: GenerationRequest,
        text_prefix: TextPrefix,
    ) -> Result<EngineRequest, ApiError> {
        let dialect = self.engine.backend.generator();
        let client_streams = request.stream;
        // Where it costs nothing, the engine streams even if the client did not ask for that. That
        // shows when the first token comes, and the engine notices a closed connection sooner. A
        // search among candidates (`best_of`) is never streamed, since its winner is known only at
        // the end.
        let streaming_is_free = dialect.stream_text() == StreamText::Delta
            && dialect.has_end_marker()
            && !dialect.streams_over_websocket();
        let stream = (client_streams || streaming_is_free)
            && dialect.can_stream()
            && request.options.best_of.is_none();
        if let Some(feature) = dialect.missing_feature(&request.options, stream) {
            return Err(tgi::serve::untranslatable(feature));
        }
        request.stream = stream;
        let path = dialect.path(stream, self.model());
        let encoded = Value::from(dialect.encode(&request, self.model()));
        let mut body = Object::parse(to_json(&encoded).into())?;
        let asked = self.info.model.as_deref();
        self.naming().select(&path, asked, &mut body)?;
        let sequences = request.options.best_of.unwrap_or(1).max(1);
        Ok(EngineRequest {
            stream,
            prompt_bytes: request.prompt.len(),
            prompt_estimate: TokenCount::estimate_from_bytes(request.prompt.len()),
            output_limit: Some(request.max_tokens),
            sequences,
            is_unusual: sequences > 1,
            model_to_load: self.model_to_load(self.naming().model_for(asked)),
            translation: Some(Translation {
                stream: client_streams,
                text_prefix: match text_prefix {
                    TextPrefix::Prompt => request.prompt,
                    TextPrefix::None => String::new(),
                },
                max_tokens: request.max_tokens,
            }),
            ..EngineRequest::new(path, dialect, body.into_pieces())
        })
    }
}
