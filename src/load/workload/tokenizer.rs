//! Counts tokens with a Hugging Face tokenizer (`--tokenizer`).
//!
//! The counts pick the words of made-up prompts and size a dataset's conversations. They also
//! replace the tester's estimates where an engine reports no count.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, anyhow, ensure};

use super::{download::download_tokenizer, lengths::CountTokens};
use crate::{
    dialect::GenerationRequest,
    load::sample::{CountSource, MeasuredTokens, RequestSample, SampleOutcome},
};

/// The size limit of a `tokenizer.json`. The largest in use are a third of this.
const MAX_FILE_BYTES: usize = 128 << 20;
/// The byte order mark that some editors put at the start of a file, and that JSON does not allow.
const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

#[derive(Clone)]
pub struct Tokenizer {
    /// The path or model name that the user gave.
    pub name: Arc<str>,
    inner: Arc<tokenizers::Tokenizer>,
}

/// Whether to count the tokens, such as a start token, that a tokenizer adds around a text.
#[derive(PartialEq)]
enum SpecialTokens {
    Included,
    Excluded,
}

impl Tokenizer {
    /// Loads a tokenizer. `name` is a `tokenizer.json`, a folder that has one, or the name of a
    /// model on Hugging Face.
    pub async fn load(name: &str) -> anyhow::Result<Self> {
        let path = locate(name).await?;
        let cannot_read = || format!("cannot read {}", path.display());
        let size = path.metadata().with_context(cannot_read)?.len();
        ensure!(
            size <= MAX_FILE_BYTES as u64,
            "{} is larger than the limit of 128 MiB; is it a tokenizer.json?",
            path.display()
        );
        let file = std::fs::read(&path).with_context(cannot_read)?;
        let json = file.strip_prefix(UTF8_BOM).unwrap_or(&file);

        let not_a_tokenizer = |error| {
            let path = path.display();
            anyhow!("{path} is not a Hugging Face tokenizer.json: {error}")
        };
        let mut inner = tokenizers::Tokenizer::from_bytes(json).map_err(not_a_tokenizer)?;
        // With padding or truncation, a count would be the file's setting and not the text's
        // length.
        inner
            .with_padding(None)
            .with_truncation(None)
            .map_err(not_a_tokenizer)?;
        Ok(Self {
            name: name.into(),
            inner: Arc::new(inner),
        })
    }

    /// Counts the tokens of `text` alone, with no start token. `None` if it cannot be tokenized.
    pub fn count(&self, text: &str) -> Option<u32> {
        self.count_with(text, SpecialTokens::Excluded)
    }

    /// Replaces the estimated token counts of a finished request with the tokenizer's, unless the
    /// request failed. The counting runs on a blocking thread, so that it does not delay the timing
    /// of other replies.
    pub(in crate::load) async fn replace_estimates(
        &self,
        request: GenerationRequest,
        sample: &mut RequestSample,
    ) {
        let input_is_estimate = sample.input.source == CountSource::Estimate;
        let output_is_estimate = sample.output.source == CountSource::Estimate;
        let has_failed = matches!(sample.outcome, SampleOutcome::Failed(_));
        if has_failed || !(input_is_estimate || output_is_estimate) {
            return;
        }

        let tokenizer = self.clone();
        let request_to_count = input_is_estimate.then_some(request);
        let reply_to_count = if output_is_estimate {
            sample.text.clone()
        } else {
            None
        };
        let counting = tokio::task::spawn_blocking(move || {
            let input = request_to_count.and_then(|request| tokenizer.count_prompt(&request));
            let output = reply_to_count.and_then(|reply| tokenizer.count(&reply));
            (input, output)
        });
        let (input, output) = counting.await.unwrap_or_default();

        let source = CountSource::Tokenizer;
        if let Some(tokens) = input {
            sample.input = MeasuredTokens { tokens, source };
        }
        if let Some(tokens) = output {
            sample.output = MeasuredTokens { tokens, source };
        }
    }

    /// Counts the request's history and prompt together.
    fn count_prompt(&self, request: &GenerationRequest) -> Option<u32> {
        let mut text = String::new();
        for (prompt, reply) in &request.history {
            text.push_str(prompt);
            text.push_str(reply);
        }
        text.push_str(&request.prompt);
        // An engine puts its start token before a prompt, though not before its reply.
        self.count_with(&text, SpecialTokens::Included)
    }

    fn count_with(&self, text: &str, special_tokens: SpecialTokens) -> Option<u32> {
        let add_special_tokens = special_tokens == SpecialTokens::Included;
        let encoding = self.inner.encode_fast(text, add_special_tokens).ok()?;
        encoding.len().try_into().ok()
    }
}

impl CountTokens for Tokenizer {
    fn count(&self, text: &str) -> Option<u32> {
        self.count_with(text, SpecialTokens::Excluded)
    }
}

/// Returns the path of the `tokenizer.json` that `name` stands for, and downloads it if need be.
async fn locate(name: &str) -> anyhow::Result<PathBuf> {
    let path = Path::new(name);
    if path.is_dir() {
        Ok(path.join("tokenizer.json"))
    } else if path.exists() || name.ends_with(".json") {
        Ok(path.into())
    } else {
        download_tokenizer(name, MAX_FILE_BYTES).await
    }
}
