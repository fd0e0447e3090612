//! Keeps the rows of a dataset that a run can use, in bounded memory, and counts the rest.
//!
//! A file may hold far more prompts than a run needs. Each row gets a *rank*, and only the rows
//! with the lowest ranks are kept. A prompt's rank is its position, so the first prompts are kept
//! in order. A conversation's rank is random, so the kept conversations are a uniform sample of the
//! whole file, in random order (reservoir sampling).
//!
//! With room for two rows and the ranks 70, 20, 50, 90 and 10: the third row evicts 70, the fourth
//! is passed over because 90 is above 70, and the fifth evicts 50. The rows ranked 10 and 20
//! remain.
//!
//! Conversations must also pass the length filter of `vllm bench serve`.
//!
//! A trace (a recording of requests' times and lengths, without text) is never sampled, since its
//! rate would change. A trace that is too large is refused.

use std::{collections::BTreeMap, ops::RangeInclusive};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{
    Content, Dataset, DatasetError, DatasetFormat, ParsedRow, ReadOptions, Row, SkipReason,
};
use crate::{
    dialect::TokenCount,
    load::workload::{TextTurn, Trace},
};

/// The most memory that the kept prompts may take.
const MAX_TEXT_BYTES: usize = 64 << 20;
/// The memory that a kept turn is assumed to take beside its text.
const TURN_OVERHEAD_BYTES: usize = 160;
/// The limits of a trace. A block is a piece of a prompt that the trace names by an id. A row takes
/// 24 bytes and a block 8, so each limit is under 500 MB of memory.
const MAX_TRACE_ROWS: usize = 20_000_000;
const MAX_TRACE_BLOCKS: usize = 50_000_000;

/// The lengths within which `vllm bench serve` uses a ShareGPT conversation. The same filter
/// applies here, so that the two tools' results compare.
const VLLM_PROMPT_TOKENS: RangeInclusive<u32> = 4..=1024;
const VLLM_MIN_OUTPUT_TOKENS: u32 = 4;
const VLLM_MAX_TOTAL_TOKENS: u32 = 2048;

const OUTSIDE_FILTER_BY_TOKENIZER: SkipReason =
    "were drawn but are outside vLLM's filter (prompt 4 to 1,024, output from 4, sum to 2,048)";
const OUTSIDE_FILTER_BY_ESTIMATE: SkipReason = "are outside vLLM's filter (prompt 4 to 1,024, \
    output from 4, sum to 2,048) at four bytes a token";

/// Builds a [`Dataset`] from its rows.
pub struct Collector<'a> {
    options: ReadOptions<'a>,
    /// The format of the first row that parsed. Every later row must have the same.
    format: Option<DatasetFormat>,
    rows_seen: u64,
    /// For each reason to skip a row: the number of such rows, and the line of the first.
    skipped: BTreeMap<SkipReason, (u64, u64)>,
    /// The kept prompts or conversations, by rank.
    texts: BTreeMap<u64, Vec<TextTurn>>,
    /// The estimated memory of `texts`.
    text_bytes: usize,
    /// The lowest rank that was evicted for lack of room. No row of this rank or above is kept.
    rank_cutoff: u64,
    rng: Xoshiro256PlusPlus,
    trace: Trace,
}

impl<'a> Collector<'a> {
    pub fn new(options: ReadOptions<'a>) -> Self {
        Self {
            options,
            format: None,
            rows_seen: 0,
            skipped: BTreeMap::new(),
            texts: BTreeMap::new(),
            text_bytes: 0,
            rank_cutoff: u64::MAX,
            rng: Xoshiro256PlusPlus::seed_from_u64(options.seed),
            trace: Trace::default(),
        }
    }

    /// Counts the row at `line` as skipped.
    pub fn count_skipped(&mut self, line: u64, reason: SkipReason) {
        let (count, _first_line) = self.skipped.entry(reason).or_insert((0, line));
        *count += 1;
    }

    /// Keeps or skips the row that starts at `line`. Fails on a trace that is too large, and on a
    /// malformed row unless the options say to skip those.
    pub fn add(&mut self, line: u64, parsed: ParsedRow) -> Result<(), DatasetError> {
        self.rows_seen += 1;
        let row = match self.check_format(parsed) {
            Ok(row) => row,
            Err(_) if self.options.skip_bad_rows => {
                self.count_skipped(line, "are malformed");
                return Ok(());
            }
            Err(message) => return Err(DatasetError::BadRow(line, message)),
        };
        match row {
            Row::Conversation(messages) => self.add_conversation(line, &messages),
            Row::Prompt { text, max_tokens } => self.add_prompt(line, text, max_tokens),
            // In the BurstGPT trace, a row without output is a request that failed.
            Row::Traced {
                output_tokens: 0, ..
            } => self.count_skipped(line, "have no output"),
            Row::Traced {
                arrival,
                input_tokens,
                output_tokens,
                block_ids,
            } => {
                self.check_trace_size(line)?;
                self.trace
                    .push(arrival, input_tokens, output_tokens, &block_ids);
            }
        }
        Ok(())
    }

    /// Returns the dataset, or an error if no row was kept.
    pub fn finish(mut self) -> Result<Dataset, DatasetError> {
        let has_rows = !self.texts.is_empty() || !self.trace.rows.is_empty();
        let format = match self.format {
            Some(format) if has_rows => format,
            _ => return Err(self.no_usable_row()),
        };
        let content = if self.texts.is_empty() {
            self.trace.sort_and_start_at_zero();
            Content::Trace(self.trace)
        } else {
            Content::Texts(self.texts.into_values().collect())
        };
        Ok(Dataset {
            format,
            content,
            rows: self.rows_seen,
            skipped: self.skipped,
        })
    }

    fn no_usable_row(&self) -> DatasetError {
        let reasons: String = self
            .skipped
            .iter()
            .map(|(reason, (count, _))| format!("; {count} {reason}"))
            .collect();
        DatasetError::Unusable(format!("it has no row that can be used{reasons}"))
    }

    /// Returns the row if it parsed and has the file's format, which the first such row sets.
    fn check_format(&mut self, parsed: ParsedRow) -> Result<Row, String> {
        let (format, row) = parsed?;
        let file_format = *self.format.get_or_insert(format);
        if format != file_format {
            return Err("it is of another kind than the rows before it".into());
        }
        Ok(row)
    }

    fn check_trace_size(&self, line: u64) -> Result<(), DatasetError> {
        if self.trace.rows.len() == MAX_TRACE_ROWS || self.trace.block_count() > MAX_TRACE_BLOCKS {
            return Err(DatasetError::Unusable(format!(
                "line {line}: the trace is past the limit of 20 million rows or 50 million \
                 blocks; cut it with `head`"
            )));
        }
        Ok(())
    }

    fn add_prompt(&mut self, line: u64, text: String, max_tokens: Option<u32>) {
        if text.trim().is_empty() {
            self.count_skipped(line, "have an empty prompt");
        } else if max_tokens == Some(0) && !self.options.fixed_output {
            self.count_skipped(line, "have no output");
        } else {
            let turn = TextTurn {
                tokens: TokenCount::estimate_from_bytes(text.len()),
                text,
                max_tokens,
            };
            self.keep_if_room(self.rows_seen, vec![turn]);
        }
    }

    /// Keeps a conversation if its first turn passes the length filter and there is room. The
    /// messages are paired up into turns as `vllm bench serve` does: the first of a pair is the
    /// prompt, whoever wrote it, and the length of the second is the output limit.
    fn add_conversation(&mut self, line: u64, messages: &[String]) {
        let (pairs, _unanswered) = messages.as_chunks();
        if pairs.is_empty() {
            self.count_skipped(line, "have fewer than two turns");
            return;
        }
        let rank = self.rng.random();
        // Tokenizing takes a hundred times longer than reading, so it is spent only on rows that
        // would be kept.
        let has_tokenizer = self.options.tokenizer.is_some();
        if has_tokenizer && rank >= self.rank_cutoff {
            return;
        }

        // The iterator is lazy, so later turns are tokenized only if the first passes the filter.
        let mut turns = pairs
            .iter()
            .take(self.options.turns as usize)
            .map(|[prompt, reply]| self.new_turn(prompt, reply))
            .peekable();
        let passes = turns
            .peek()
            .is_some_and(|first| self.passes_vllm_filter(first));
        if passes {
            let turns = turns.collect();
            self.keep_if_room(rank, turns);
        } else if has_tokenizer {
            self.count_skipped(line, OUTSIDE_FILTER_BY_TOKENIZER);
        } else {
            self.count_skipped(line, OUTSIDE_FILTER_BY_ESTIMATE);
        }
    }

    fn new_turn(&self, prompt: &str, reply: &str) -> TextTurn {
        TextTurn {
            text: prompt.to_owned(),
            tokens: self.count_tokens(prompt),
            max_tokens: Some(self.count_tokens(reply).max(1)),
        }
    }

    /// Counts with the tokenizer if there is one, and otherwise estimates from the text's size.
    fn count_tokens(&self, text: &str) -> u32 {
        let tokenizer = self.options.tokenizer;
        let counted = tokenizer.and_then(|tokenizer| tokenizer.count(text));
        counted.unwrap_or(TokenCount::estimate_from_bytes(text.len()))
    }

    fn passes_vllm_filter(&self, turn: &TextTurn) -> bool {
        if !VLLM_PROMPT_TOKENS.contains(&turn.tokens) {
            return false;
        }
        match turn.max_tokens {
            Some(output) if !self.options.fixed_output => {
                output >= VLLM_MIN_OUTPUT_TOKENS && turn.tokens + output <= VLLM_MAX_TOTAL_TOKENS
            }
            _ => true,
        }
    }

    /// Adds a row, and then evicts the rows of the highest ranks until the rest fit the limits.
    fn keep_if_room(&mut self, rank: u64, turns: Vec<TextTurn>) {
        if rank >= self.rank_cutoff {
            return;
        }
        self.text_bytes += memory_bytes(&turns);
        self.texts.insert(rank, turns);
        while (self.texts.len() > self.options.rows || self.text_bytes > MAX_TEXT_BYTES)
            && let Some((evicted_rank, evicted)) = self.texts.pop_last()
        {
            self.text_bytes -= memory_bytes(&evicted);
            self.rank_cutoff = evicted_rank;
        }
    }
}

/// Estimates the memory that keeping `turns` takes.
fn memory_bytes(turns: &[TextTurn]) -> usize {
    turns
        .iter()
        .map(|turn| turn.text.len() + TURN_OVERHEAD_BYTES)
        .sum()
}
