//! Checks how a client's request is measured, and how it is translated from one engine's API (its
//! dialect) to another's.

use serde_json::Value;
use usher_fuzz::{
    InputRng, assert_printable,
    dialect::{
        GenerationRequest, Generator, TokenCount, ooba,
        output_bound::output_bound,
        output_limit::likely_limit,
        prompt,
        tgi::{self, Tgi},
        unit_work::Unit,
    },
    json::Object,
    protocol::{backend::Backend, error::ApiError},
    request::{body::RequestBody, prefix::BlockHash},
};

/// A length of base64 just over the 4,096 bytes that usher counts at most for one piece of media,
/// such as an image. Base64 is media only after a marker, such as `;base64,` or `"data":"`, which
/// the input has to supply.
const MEDIA_BYTES: usize = 4100;

/// Tries `text` as the JSON body of a request.
pub fn check(text: &str) {
    // The fuzzer seldom makes a run of base64 this long, so the first two `~` each stand for one.
    let media = "QUJD".repeat(MEDIA_BYTES / "QUJD".len());
    let json = text.replacen('~', &media, 2);
    let body_bytes = json.len();
    let Ok(mut body) = Object::parse(json.into()) else {
        return;
    };

    let measures = RequestMeasures::of(&body);
    assert!(measures.prompt_tokens <= TokenCount::estimate_from_bytes(body_bytes));
    for route in ["/v1/chat/completions", "/api/chat", "/generate"] {
        let bound = output_bound(route, &body);
        assert!(bound.is_none() || bound >= measures.output_limit);
    }
    let prefix_tokens: u32 = measures.prefix.iter().map(|block| block.tokens).sum();
    assert!(
        prefix_tokens <= measures.prompt_tokens,
        "the prefix is longer than the prompt"
    );
    // Each document and each character takes at least a byte of the body.
    for unit in [Unit::Document, Unit::Character] {
        let count = unit.count_in(&RequestBody::Json(body.clone()));
        assert!((1..=body_bytes).contains(&(count as usize)), "{unit:?}");
    }
    body.set("user", "another");
    assert_eq!(
        RequestMeasures::of(&body),
        measures,
        "a field outside the prompt changed the measures"
    );

    check_translation(&body, parse_tgi_request, &Tgi::EXTENDED);
    check_translation(&body, parse_ooba_request, Backend::Ooba.generator());
}

/// What usher works out from a request's body in order to route the request.
#[derive(Debug, PartialEq)]
struct RequestMeasures {
    /// The estimated length of the prompt.
    prompt_tokens: u32,
    /// The most output tokens that the request allows, if it sets a limit.
    output_limit: Option<u32>,
    /// Hashes of the prompt's start, by which routing finds a worker that has it cached.
    prefix: Vec<BlockHash>,
}

impl RequestMeasures {
    fn of(body: &Object) -> Self {
        Self {
            prompt_tokens: prompt::estimate_tokens(body),
            output_limit: likely_limit(body),
            prefix: prompt::prefix(body).blocks().to_vec(),
        }
    }
}

/// Parses the body of a request for a stream, in TGI's dialect.
fn parse_tgi_request(body: &Object) -> Result<GenerationRequest, ApiError> {
    let (request, _return_full_text) = tgi::serve::parse_request(body, true)?;
    Ok(request)
}

/// Parses the body of a request for a stream, in oobabooga's dialect.
fn parse_ooba_request(body: &Object) -> Result<GenerationRequest, ApiError> {
    ooba::parse_request(body, true)
}

/// Parses `body` with `parse`, which reads `source_dialect`. Checks that the request can be written
/// out again, both in that dialect and in a random backend's.
fn check_translation(
    body: &Object,
    parse: fn(&Object) -> Result<GenerationRequest, ApiError>,
    source_dialect: &dyn Generator,
) {
    let request = match parse(body) {
        Ok(request) => request,
        Err(error) => {
            assert_printable(&error.message);
            return;
        }
    };
    assert!(request.max_tokens > 0);

    let reparsed = parse(&encode(source_dialect, &request)).unwrap();
    assert_eq!(reparsed.prompt, request.prompt);
    assert_eq!(reparsed.max_tokens, request.max_tokens);
    assert_eq!(reparsed.options.seed, request.options.seed);
    assert_eq!(reparsed.options.stop, request.options.stop);
    assert_eq!(reparsed.options.ignore_eos, request.options.ignore_eos);
    assert_eq!(reparsed.options.best_of, request.options.best_of);

    let backend = *InputRng::new(request.prompt.as_bytes()).pick(&Backend::ALL);
    let engine_dialect = backend.generator();
    let translated = encode(engine_dialect, &request);
    assert_eq!(
        engine_dialect.output_limit(&translated),
        Some(request.max_tokens),
        "{backend}"
    );
    // A body that the engine's dialect recognizes goes to the engine untranslated. oobabooga's
    // dialect recognizes none, because clients that send its bodies to `/generate` expect a reply
    // in TGI's dialect.
    assert!(
        engine_dialect.recognizes_body(&translated) || backend == Backend::Ooba,
        "{backend} does not recognize a body in its own dialect"
    );
}

/// Returns the body of `request` in `dialect`.
fn encode(dialect: &dyn Generator, request: &GenerationRequest) -> Object {
    let json = Value::from(dialect.encode(request, Some("model"))).to_string();
    Object::parse(json.into()).unwrap()
}
