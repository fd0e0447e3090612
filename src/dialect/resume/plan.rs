//! Tests whether an engine can continue an answer, and writes the request that makes it do so.
//!
//! An engine that ignores the request to continue starts a second answer, with no error. Whether it
//! does depends on its version, its chat template and the request's options, so each continuation
//! is preceded by a few *test requests*. Each has the client's options, a prompt of one word and a
//! limit of one token. What they show is mostly the length of the prompt as the engine renders it:
//!
//! | the answer so far | prompt tokens | what that shows |
//! | --- | --- | --- |
//! | none | 9 | |
//! | "a" | 10 | The turn is left open. A closed turn and a new one would add more than 1. |
//! | "The capital" | 11 | The output so far has 2 tokens. Events are not tokens. |
//!
//! The end of the output cannot always be given to the engine as text. It is then left out of the
//! prompt, and the continuation has to write it again, which is not passed on. That is the
//! *overlap*. There are three causes:
//!
//! - Many templates trim white space from a message.
//! - Tokenizers split white space by what follows it. Two newlines may be two tokens before a word,
//!   but one at the end of a prompt, after which the model goes on differently.
//! - While a request has stop words, vLLM holds the last few characters back, so its stream breaks
//!   in the middle of a token.
//!
//! If the model samples other text in the overlap, the next continuation has an overlap only for
//! the first cause.

use bytes::Bytes;

use super::{
    Obstacle, RequestFacts, ResumableApi,
    events::{data_of, split_events},
    options::read_limit,
    seam::{CountShift, Overlap, Seam},
    transcript::{MAX_WORD_BYTES, Output, Transcript},
};
use crate::{dialect::FinishReason, json::Object, protocol::backend::Backend};

/// A text that is one token to every tokenizer.
const ONE_TOKEN: &str = "a";
/// A text after which a model goes on writing, and does not end its turn or its reasoning.
const UNFINISHED_TEXT: &str = "The numbers up to ten are 1, 2, 3,";
/// White space that adds several tokens to a text, unless the template trims it.
const PADDING: &str = " \n \t \n \t \n";

/// The engine on which a stream is to go on.
pub trait NextEngine: Sync {
    type Error: From<Obstacle>;

    /// Sends a test request to the route that the client called, and returns the whole stream.
    fn send_test(&self, body: Object) -> impl Future<Output = Result<Bytes, Self::Error>> + Send;

    /// Returns the error for a stream in which the engine says that it has failed.
    fn worker_failed(&self) -> Self::Error;
}

/// A request that continues a broken stream.
pub struct Continuation {
    pub body: Object,
    /// The most tokens that it will generate, if it has a limit.
    pub output_limit: Option<u32>,
    pub(super) seam: Seam,
}

impl Continuation {
    pub fn count_shift(&self) -> CountShift {
        self.seam.shift()
    }
}

/// Plans the continuation of one stream on one engine.
pub(super) struct Planner<'a, E> {
    pub api: &'static dyn ResumableApi,
    pub backend: Backend,
    /// The client's request.
    pub body: &'a Object,
    pub transcript: &'a Transcript,
    /// Whether an earlier continuation has failed to write its overlap.
    pub has_mismatched: bool,
    pub engine: &'a E,
}

/// What a test request has shown.
struct TestResult {
    prompt_tokens: u32,
    output: Output,
}

/// The part of the output so far that becomes a part of the continuation's prompt.
#[derive(Default)]
struct Replay {
    output: Output,
    /// The number of tokens that `output` adds to the prompt.
    tokens: u32,
    /// The rest of the output so far.
    overlap: String,
}

impl<E: NextEngine> Planner<'_, E> {
    pub async fn plan(&self) -> Result<Continuation, E::Error> {
        let transcript = self.transcript;
        let request = self.api.read_request(self.body, self.backend)?;
        let splicer = self.api.splicer(self.body, transcript)?;
        let replay = self.find_replay(&request).await?;
        let earlier_output = replay.tokens.max(replay.output.events);
        let tokens_left = request
            .output_limit
            .map(|limit| limit.saturating_sub(earlier_output));

        let mut body = self.body.clone();
        let is_output_complete = transcript.finish.is_some() || tokens_left == Some(0);
        let (output_limit, shift, overlap) = if is_output_complete {
            // One token for the client's own prompt yields the closing events and that prompt's
            // count. The token is dropped, but the engine counts it.
            let output_tokens = self.count_complete_output(&request, &replay, earlier_output);
            let shift = CountShift {
                replayed: 0,
                earlier_output: output_tokens.saturating_sub(1),
            };
            (Some(1), shift, Overlap::Everything)
        } else {
            if !replay.output.is_empty() {
                self.api.append_output(&mut body, &replay.output)?;
            }
            let shift = CountShift {
                replayed: replay.tokens,
                earlier_output,
            };
            let overlap = if transcript.output.text.is_empty() {
                Overlap::Reasoning(replay.overlap)
            } else {
                Overlap::Text(replay.overlap)
            };
            (tokens_left, shift, overlap)
        };
        if let Some(limit) = output_limit {
            self.api.set_output_limit(&mut body, limit);
        }
        if let Some(least) = read_limit(&body, "min_tokens")? {
            let least_left = least.saturating_sub(earlier_output);
            body.set(
                "min_tokens",
                least_left.min(output_limit.unwrap_or(u32::MAX)),
            );
        }
        Ok(Continuation {
            body,
            output_limit,
            seam: Seam::new(self.api.dialect(), splicer, shift, overlap),
        })
    }

    /// Returns the output tokens of an answer to which nothing is to be added.
    fn count_complete_output(
        &self,
        request: &RequestFacts,
        replay: &Replay,
        earlier_output: u32,
    ) -> u32 {
        let overlap_events = self.transcript.output.events - replay.output.events;
        let written = earlier_output.saturating_add(overlap_events);
        let limit = request.output_limit;
        match self.transcript.finish {
            // Engines count the token that ends the text.
            Some(FinishReason::EndOfText) => {
                written.saturating_add(1).min(limit.unwrap_or(u32::MAX))
            }
            Some(FinishReason::StopWord) => written,
            Some(FinishReason::Length) => limit.unwrap_or(written),
            None => limit.map_or(written, |limit| limit.min(written)),
        }
    }

    /// Finds how much of the output the engine can be given, and how many tokens that is.
    async fn find_replay(&self, request: &RequestFacts) -> Result<Replay, E::Error> {
        let output = &self.transcript.output;
        if output.is_empty() {
            return Ok(Replay::default());
        }
        let preceding_text = request.preceding_text.as_str();
        let unanswered = self.test("", &Output::default()).await?;
        if !output.reasoning.is_empty() {
            self.check_continues_reasoning().await?;
        } else if request.has_template {
            self.check_continues_text(&unanswered).await?;
        }
        let tokens_before = if preceding_text.is_empty() {
            unanswered.prompt_tokens
        } else {
            self.count(preceding_text, &Output::default()).await?
        };

        if request.has_template && self.trims_start(preceding_text).await? {
            return Err(Obstacle::Engine.into());
        }

        let mut replay = Replay::default();
        (replay.output, replay.overlap) = self
            .split_before_uncertain_tokens(request)
            .unwrap_or_else(|| (output.clone(), String::new()));
        let mut tokens_after = self.count(preceding_text, &replay.output).await?;
        if request.has_template
            && self
                .trims_end(preceding_text, &replay.output, tokens_after)
                .await?
        {
            (replay.output, replay.overlap) = self.transcript.split_off_blank_end();
            // An answer that is cut back to nothing would leave the reasoning unfinished.
            if replay.output.is_in_reasoning() && !output.is_in_reasoning() {
                return Err(Obstacle::Reasoning.into());
            }
            tokens_after = self.count(preceding_text, &replay.output).await?;
        }
        replay.tokens = tokens_after.saturating_sub(tokens_before);
        Ok(replay)
    }

    /// Splits off an end of the output that the engine may read as other tokens than the model wrote.
    fn split_before_uncertain_tokens(&self, request: &RequestFacts) -> Option<(Output, String)> {
        let transcript = self.transcript;
        if self.has_mismatched || transcript.finish.is_some() {
            return None;
        }
        if self.backend == Backend::Vllm && request.has_stop_words {
            return transcript.split_off_last_word();
        }
        let (kept, rest) = transcript.split_off_blank_end();
        let is_in_same_part = kept.is_in_reasoning() == transcript.output.is_in_reasoning();
        (is_in_same_part && rest.len() <= MAX_WORD_BYTES).then_some((kept, rest))
    }

    /// Fails unless the engine goes on with an answer's text where it ends.
    async fn check_continues_text(&self, unanswered: &TestResult) -> Result<(), E::Error> {
        let continued = self.test("", &Output::of_text(ONE_TOKEN)).await?;
        let adds_only_the_text = continued
            .prompt_tokens
            .checked_sub(unanswered.prompt_tokens)
            == Some(1);
        let starts_over = !continued.output.reasoning.is_empty()
            || (!continued.output.is_empty() && continued.output == unanswered.output);
        if adds_only_the_text && !starts_over {
            Ok(())
        } else {
            Err(Obstacle::Engine.into())
        }
    }

    /// Fails unless the engine puts a message's reasoning into the prompt, and then goes on with
    /// the part of the message that is open.
    async fn check_continues_reasoning(&self) -> Result<(), E::Error> {
        let is_in_reasoning = self.transcript.output.is_in_reasoning();
        let text = if is_in_reasoning { "" } else { UNFINISHED_TEXT };
        let with_reasoning = |reasoning: &str| Output {
            reasoning: reasoning.into(),
            ..Output::of_text(text)
        };
        let tokens_if_short = self.count("", &with_reasoning(ONE_TOKEN)).await?;
        let long = self.test("", &with_reasoning(UNFINISHED_TEXT)).await?;
        let goes_on =
            !long.output.is_empty() && long.output.reasoning.is_empty() != is_in_reasoning;
        if long.prompt_tokens > tokens_if_short && goes_on {
            Ok(())
        } else {
            Err(Obstacle::Reasoning.into())
        }
    }

    /// Tells whether the template drops white space with which the answer starts, so that the model
    /// would go on from another text than it wrote.
    async fn trims_start(&self, preceding_text: &str) -> Result<bool, E::Error> {
        let output = &self.transcript.output;
        // After reasoning, a template writes that white space itself.
        if !preceding_text.is_empty()
            || !output.reasoning.is_empty()
            || !output.text.starts_with(char::is_whitespace)
        {
            return Ok(false);
        }
        let padding_first = self.count(PADDING, output).await?;
        let padding_inside = self.count(&[ONE_TOKEN, PADDING].concat(), output).await?;
        Ok(padding_inside.saturating_sub(padding_first) > 1)
    }

    /// Tells whether the template drops white space with which `output` ends. `tokens` is its
    /// count.
    async fn trims_end(
        &self,
        preceding_text: &str,
        output: &Output,
        tokens: u32,
    ) -> Result<bool, E::Error> {
        if !output.open_part().ends_with(char::is_whitespace) {
            return Ok(false);
        }
        let mut padded = output.clone();
        padded.open_part_mut().push_str(PADDING);
        Ok(self.count(preceding_text, &padded).await? <= tokens)
    }

    async fn count(&self, preceding_text: &str, output: &Output) -> Result<u32, E::Error> {
        Ok(self.test(preceding_text, output).await?.prompt_tokens)
    }

    /// Runs a test request that goes on from `preceding_text` and `output`.
    async fn test(&self, preceding_text: &str, output: &Output) -> Result<TestResult, E::Error> {
        let mut body = self.body.clone();
        body.remove("min_tokens");
        body.remove("stop");
        self.api.make_test_request(&mut body);
        let mut output = output.clone();
        output.text.insert_str(0, preceding_text);
        if !output.is_empty() {
            self.api.append_output(&mut body, &output)?;
        }
        let stream = self.engine.send_test(body).await?;

        let mut prompt_tokens = None;
        let mut output = Output::default();
        for data in split_events(&stream).filter_map(data_of) {
            let frame = match self.api.dialect().decode(&data) {
                Ok(frame) => frame,
                Err(error) if error.is_workers_fault() => return Err(self.engine.worker_failed()),
                Err(_) => return Err(Obstacle::Engine.into()),
            };
            prompt_tokens = frame.usage.prompt.or(prompt_tokens);
            output.text += &frame.text;
            output.reasoning += &frame.other_text;
        }
        Ok(TestResult {
            prompt_tokens: prompt_tokens.ok_or(Obstacle::Engine)?,
            output,
        })
    }
}

/// Fails if the output has reasoning that no engine of this backend could take up.
pub(super) fn check_reasoning(
    request: &RequestFacts,
    output: &Output,
    backend: Backend,
) -> Result<(), Obstacle> {
    // Only llama.cpp can be asked to go on reasoning. A second answer would start with reasoning
    // too, so no test request could tell that from a continuation.
    let cannot_go_on = output.is_in_reasoning() && backend != Backend::LlamaCpp;
    let is_after_text = !output.reasoning.is_empty() && !request.preceding_text.is_empty();
    // A template writes its own line breaks after the reasoning, of which the client may have only
    // some.
    let is_among_line_breaks =
        !output.reasoning.is_empty() && !output.text.is_empty() && output.text.trim().is_empty();
    if cannot_go_on || is_after_text || is_among_line_breaks {
        return Err(Obstacle::Reasoning);
    }
    Ok(())
}

/// Returns enough of a prompt's end to show how its last token joins with the output's first.
pub fn end_of_prompt(prompt: &str) -> String {
    const BYTES: usize = 256;
    prompt[prompt.floor_char_boundary(prompt.len().saturating_sub(BYTES))..].into()
}
