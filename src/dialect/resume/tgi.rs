//! How to resume a stream of `/generate_stream`, which a worker translates from its engine's
//! completions.

use serde_json::Value;

use super::{
    CountShift, Obstacle, RequestFacts, ResumableApi, Splicer, TEST_PROMPT,
    plan::end_of_prompt,
    seam::{replace, update_count},
    transcript::{Output, Transcript},
};
use crate::{
    dialect::{
        Dialect, Frame,
        tgi::{self, serve::parse_request},
    },
    json::Object,
    protocol::backend::Backend,
};

pub struct TgiApi;

impl ResumableApi for TgiApi {
    fn dialect(&self) -> &'static dyn Dialect {
        &tgi::Tgi::STANDARD
    }

    fn read_request(&self, body: &Object, _: Backend) -> Result<RequestFacts, Obstacle> {
        let is_streamed = true;
        let (request, _) = parse_request(body, is_streamed).map_err(|_| Obstacle::Option)?;
        if request.options.best_of.is_some() {
            return Err(Obstacle::SeveralChoices);
        }
        Ok(RequestFacts {
            output_limit: Some(request.max_tokens),
            has_template: false,
            preceding_text: end_of_prompt(&request.prompt),
            has_stop_words: !request.options.stop.is_empty(),
        })
    }

    fn make_test_request(&self, body: &mut Object) {
        body.set("inputs", TEST_PROMPT);
        body.remove("parameters");
        self.set_output_limit(body, 1);
    }

    fn append_output(&self, body: &mut Object, output: &Output) -> Result<(), Obstacle> {
        let prompt: String = body.peek("inputs").ok_or(Obstacle::Option)?;
        body.set("inputs", prompt + &output.text);
        Ok(())
    }

    fn set_output_limit(&self, body: &mut Object, limit: u32) {
        let mut parameters: serde_json::Map<_, _> = body.peek("parameters").unwrap_or_default();
        parameters.insert("max_new_tokens".into(), limit.into());
        body.set("parameters", parameters);
    }

    fn splicer(
        &self,
        body: &Object,
        transcript: &Transcript,
    ) -> Result<Box<dyn Splicer>, Obstacle> {
        let is_streamed = true;
        let (request, returns_prompt) =
            parse_request(body, is_streamed).map_err(|_| Obstacle::Option)?;
        let mut generated_text = transcript.output.text.clone();
        if returns_prompt {
            generated_text.insert_str(0, &request.prompt);
        }
        Ok(Box::new(TokenSplicer {
            generated_text,
            events: transcript.events,
        }))
    }
}

/// Rewrites the events of TGI's stream.
struct TokenSplicer {
    /// All the text so far, which the last event repeats.
    generated_text: String,
    /// The number of events that the client has got.
    events: u32,
}

impl Splicer for TokenSplicer {
    fn splice(&mut self, mut event: Value, frame: &Frame, shift: CountShift) -> Vec<Value> {
        if frame.text.is_empty() && !frame.is_last {
            return Vec::new();
        }
        self.events = self.events.saturating_add(1);
        self.generated_text.push_str(&frame.text);
        replace(&mut event, "/index", self.events);
        replace(&mut event, "/token/text", frame.text.as_str());
        replace(&mut event, "/token/special", frame.text.is_empty());
        if frame.is_last {
            let text = std::mem::take(&mut self.generated_text);
            replace(&mut event, "/generated_text", text);
            update_count(&mut event, "/details/generated_tokens", |count| {
                shift.output(count)
            });
            let prompt = update_count(&mut event, "/details/input_length", |count| {
                shift.prompt(count)
            });
            update_count(&mut event, "/details/cached_tokens", |cached| {
                cached.min(prompt.unwrap_or(cached))
            });
        }
        vec![event]
    }
}
