//! Turns the prompt flags of `usher load` into a [`Workload`]: one fixed text, a dataset, or
//! made-up prompts. A dataset holds prompts, or a trace: a recording of requests' times and
//! lengths, without text.

use std::path::Path;

use anyhow::{Context, ensure};

use super::args::{Args, PromptArgs};
use crate::{
    cli::dataset_file::read_dataset,
    load::{
        dataset::{Content, CountTokens, ReadOptions},
        workload::{Lengths, Prompts, Tokenizer, Words, Workload},
    },
    text::excerpt,
};

/// The most prompts that are kept from a dataset when the number of requests is not known
/// beforehand. With more rows, the prompts would start repeating later, but take more memory.
const MAX_ROWS_WHEN_OPEN_ENDED: usize = 50_000;
/// How many characters of `--prompt` its description quotes.
const MAX_QUOTED_CHARS: usize = 300;

impl Args {
    /// Loads the tokenizer that `--tokenizer` names, if the flag was given.
    pub(super) async fn load_tokenizer(&self) -> anyhow::Result<Option<Tokenizer>> {
        let Some(name) = &self.prompts.tokenizer else {
            return Ok(None);
        };
        let tokenizer = Tokenizer::load(name)
            .await
            .with_context(|| format!("cannot use {name} as the --tokenizer"))?;
        Ok(Some(tokenizer))
    }

    /// Returns the workload, and a description of its prompts for the user.
    pub(super) fn workload(
        &self,
        tokenizer: Option<&Tokenizer>,
        seed: u64,
    ) -> anyhow::Result<(Workload, String)> {
        let args = &self.prompts;
        let (prompts, description) = if let Some(text) = &args.prompt {
            let description = format!(
                "the same text each time: {}",
                excerpt(text, MAX_QUOTED_CHARS)
            );
            (Prompts::Fixed(text.clone()), description)
        } else if let Some(path) = &args.dataset {
            self.dataset_prompts(path, tokenizer, seed)?
        } else {
            args.made_up_prompts()
        };
        let has_trace_flags = self.timing.speed.is_some() || args.scale_prompts.is_some();
        ensure!(
            !has_trace_flags || matches!(prompts, Prompts::Trace { .. }),
            "--speed and --scale-prompts need a trace, and {description}"
        );
        let workload = Workload {
            prompts,
            max_tokens: args.max_tokens,
            turns: args.turns,
            words: tokenizer.map(Words::fitted_to).unwrap_or_default(),
        };
        Ok((workload, description))
    }

    /// Returns the prompts in the `--dataset` file, and their description.
    fn dataset_prompts(
        &self,
        path: &Path,
        tokenizer: Option<&Tokenizer>,
        seed: u64,
    ) -> anyhow::Result<(Prompts, String)> {
        let args = &self.prompts;
        let rows_wanted = self
            .total_requests()
            .map_or(MAX_ROWS_WHEN_OPEN_ENDED, |requests| requests as usize);
        let options = ReadOptions {
            rows: rows_wanted,
            turns: args.turns,
            fixed_output: args.max_tokens.is_some(),
            skip_bad_rows: args.skip_bad_rows,
            tokenizer: tokenizer.map(|tokenizer| tokenizer as &dyn CountTokens),
            seed,
        };
        let (content, mut description) = read_dataset(path, options)?;
        let prompts = match content {
            Content::Texts(rows) => {
                if rows.len() < rows_wanted
                    && rows_wanted != MAX_ROWS_WHEN_OPEN_ENDED
                    && args.turns == 1
                {
                    description +=
                        "\n  the run needs more, so they repeat, and may hit the engine's cache";
                }
                Prompts::Texts(rows)
            }
            Content::Trace(trace) => Prompts::Trace {
                trace,
                scale: args.scale_prompts.unwrap_or(1.0),
            },
        };
        Ok((prompts, description))
    }

    /// Returns the number of requests in the whole test, warm-ups included, or `None` if that
    /// number is not known beforehand.
    fn total_requests(&self) -> Option<u64> {
        if self.timing.find_max {
            return None;
        }
        let mut total = 0u64;
        for spec in self.timing.stage_specs() {
            total = total
                .saturating_add(spec.requests?)
                .saturating_add(self.timing.warmup);
        }
        Some(total)
    }
}

impl PromptArgs {
    /// Returns generated prompts of the requested lengths, and their description.
    fn made_up_prompts(&self) -> (Prompts, String) {
        let length = match self.input_tokens {
            Lengths::Fixed(tokens) => tokens.to_string(),
            distribution => format!("{distribution:?}"),
        };
        let mut description = format!("made up, of {length} tokens");
        if self.prefixes > 0 {
            description += &format!(
                ", after one of {} prefixes of {}",
                self.prefixes, self.prefix_tokens
            );
        }
        let prompts = Prompts::Synthetic {
            lengths: self.input_tokens,
            prefixes: self.prefixes,
            prefix_tokens: self.prefix_tokens,
        };
        (prompts, description)
    }
}
