//! Generates a load test's conversations, one at a time and repeatably from a seed.
//!
//! A stage is a period of the test at one level of load. A trace is a recording of real requests'
//! times and lengths, without their text. Some traces also cut each prompt into blocks of 512
//! tokens with an id each, where equal ids mean equal text.

use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{
    Workload,
    lengths::{Lengths, MAX_LENGTH_TOKENS},
    prompts::Prompts,
    trace::{TextTurn, Trace, TraceRow},
};
use crate::dialect::TokenCount;

/// The output limit if neither the user nor the dataset gives one.
const DEFAULT_MAX_TOKENS: u32 = 64;

/// The requests that one client sends one after another.
pub struct Conversation {
    /// When the conversation arrived, since the start of its trace. `None` without a trace.
    pub trace_time: Option<Duration>,
    /// Never empty.
    pub turns: Vec<Turn>,
}

/// One request of a conversation.
pub struct Turn {
    /// The user's new message, without the turns before it.
    pub text: String,
    /// The estimated tokens in `text`. It is used if neither the engine nor a tokenizer counts
    /// them.
    pub tokens: u32,
    /// The output limit.
    pub max_tokens: u32,
}

/// A conversation that was passed over without generating its text.
pub struct SkippedConversation {
    /// When the conversation arrived, since the start of its trace. `None` without a trace.
    pub trace_time: Option<Duration>,
}

/// Generates the conversations of a [`Workload`].
pub struct ConversationSource<'a> {
    workload: &'a Workload,
    rng: Xoshiro256PlusPlus,
    /// Seeds the text that prompts have in common: shared prefixes, and the blocks of a trace.
    shared_text_seed: u64,
    /// The index of the next row of a dataset or trace.
    next_row: usize,
    /// Whether the source ends with the trace. Otherwise the trace starts over.
    ends_with_trace: bool,
}

impl<'a> ConversationSource<'a> {
    pub(super) fn new(workload: &'a Workload, seed: u64) -> Self {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let shared_text_seed = rng.random();
        Self {
            workload,
            rng,
            shared_text_seed,
            next_row: 0,
            ends_with_trace: false,
        }
    }

    /// Prepares for a new stage: a trace goes back to its first row, and other prompts carry on
    /// where they were. A stage that replays the trace's times (`is_replay`) ends with the trace,
    /// and any other stage repeats it as needed.
    pub fn begin_stage(&mut self, is_replay: bool) {
        if let Prompts::Trace { .. } = self.workload.prompts {
            self.restart_trace();
            self.ends_with_trace = is_replay;
        }
    }

    /// Draws the seed for a stage's arrival times.
    pub fn seed_for_arrivals(&mut self) -> u64 {
        self.rng.random()
    }

    /// Generates the next conversation. `None` at the end of a replayed trace.
    pub fn next(&mut self) -> Option<Conversation> {
        let workload = self.workload;
        let turns = match &workload.prompts {
            Prompts::Fixed(text) => self.fixed_turns(text),
            &Prompts::Synthetic {
                lengths,
                prefixes,
                prefix_tokens,
            } => self.synthetic_turns(lengths, prefixes, prefix_tokens),
            Prompts::Texts(rows) => self.dataset_turns(rows)?,
            Prompts::Trace { trace, scale } => {
                let row = self.next_trace_row(trace)?;
                return Some(Conversation {
                    trace_time: Some(row.at()),
                    turns: vec![self.trace_turn(trace, row, *scale)],
                });
            }
        };
        Some(Conversation {
            trace_time: None,
            turns,
        })
    }

    /// Returns the time of the next conversation without generating it, for counting requests that
    /// were never sent. Only a trace advances, and other prompts stay where they are. `None` at the
    /// end of a replayed trace.
    pub fn skip(&mut self) -> Option<SkippedConversation> {
        let trace_time = match &self.workload.prompts {
            Prompts::Trace { trace, .. } => Some(self.next_trace_row(trace)?.at()),
            _ => None,
        };
        Some(SkippedConversation { trace_time })
    }

    fn fixed_turns(&mut self, text: &str) -> Vec<Turn> {
        let tokens = TokenCount::estimate_from_bytes(text.len());
        let mut turns = Vec::with_capacity(self.workload.turns as usize);
        for _ in 0..self.workload.turns {
            turns.push(self.new_turn(text.to_owned(), tokens, None));
        }
        turns
    }

    fn synthetic_turns(
        &mut self,
        lengths: Lengths,
        prefixes: u32,
        prefix_tokens: u32,
    ) -> Vec<Turn> {
        let words = &self.workload.words;
        let mut turns = Vec::with_capacity(self.workload.turns as usize);
        for index in 0..self.workload.turns {
            let unique_tokens = lengths.draw(&mut self.rng);
            let mut text = String::new();
            let mut tokens = unique_tokens;
            if index == 0 && prefixes > 0 {
                let prefix_id = self.rng.random_range(0..prefixes);
                let mut prefix_rng = self.shared_text_rng(prefix_id.into());
                words.append(&mut text, prefix_tokens, &mut prefix_rng);
                tokens += prefix_tokens;
            }
            words.append(&mut text, unique_tokens, &mut self.rng);
            turns.push(self.new_turn(text, tokens, None));
        }
        turns
    }

    /// Returns the turns of the dataset's next conversation, and starts over after the last. `None`
    /// if the dataset is empty.
    fn dataset_turns(&mut self, rows: &[Vec<TextTurn>]) -> Option<Vec<Turn>> {
        let row = rows.get(self.next_row.checked_rem(rows.len())?)?;
        self.next_row += 1;
        let mut turns = Vec::with_capacity(row.len());
        for turn in row {
            turns.push(self.new_turn(turn.text.clone(), turn.tokens, turn.max_tokens));
        }
        Some(turns)
    }

    /// Goes back to the trace's first row, with new text for its blocks, so that the engine has
    /// nothing of the previous pass in its prefix cache.
    fn restart_trace(&mut self) {
        self.next_row = 0;
        self.shared_text_seed = self.rng.random();
    }

    fn next_trace_row(&mut self, trace: &Trace) -> Option<TraceRow> {
        if self.next_row == trace.rows.len() && !self.ends_with_trace {
            self.restart_trace();
        }
        let row = trace.rows.get(self.next_row).copied();
        self.next_row += 1;
        row
    }

    /// Generates the prompt of a trace's row. Blocks with the same id get the same text, and the
    /// rest of the prompt is unique.
    fn trace_turn(&mut self, trace: &Trace, row: TraceRow, scale: f64) -> Turn {
        let scaled = |tokens: u32| {
            let scaled = (f64::from(tokens) * scale).round();
            scaled.clamp(1.0, MAX_LENGTH_TOKENS.into()) as u32
        };
        let words = &self.workload.words;
        let tokens = scaled(row.input);
        let mut text = String::new();
        let mut tokens_left = tokens;
        for &block_id in trace.blocks(row) {
            let block_tokens = tokens_left.min(scaled(Trace::BLOCK_TOKENS));
            words.append(&mut text, block_tokens, &mut self.shared_text_rng(block_id));
            tokens_left -= block_tokens;
        }
        words.append(&mut text, tokens_left, &mut self.rng);
        self.new_turn(text, tokens, Some(row.output))
    }

    /// Returns a random generator that yields the same words for the same prefix or block id.
    fn shared_text_rng(&self, id: u64) -> Xoshiro256PlusPlus {
        Xoshiro256PlusPlus::seed_from_u64(self.shared_text_seed ^ id)
    }

    /// Returns a turn whose output limit is the user's, or else `dataset_limit`, or else the
    /// default.
    fn new_turn(&mut self, text: String, tokens: u32, dataset_limit: Option<u32>) -> Turn {
        let max_tokens = match self.workload.max_tokens {
            Some(lengths) => lengths.draw(&mut self.rng),
            None => dataset_limit.unwrap_or(DEFAULT_MAX_TOKENS),
        };
        Turn {
            text,
            tokens,
            max_tokens,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    /// Returns the words of the first prompt of each of the next `count` conversations.
    fn next_prompts(source: &mut ConversationSource, count: usize) -> Vec<Vec<String>> {
        std::iter::from_fn(|| source.next())
            .take(count)
            .map(|conversation| {
                let text = &conversation.turns[0].text;
                text.split(' ').map(String::from).collect()
            })
            .collect()
    }

    #[test]
    fn synthetic_prompts_share_exactly_the_prefixes_asked_for() {
        let synthetic = Prompts::Synthetic {
            lengths: Lengths::Fixed(10),
            prefixes: 3,
            prefix_tokens: 20,
        };
        let workload = Workload::new(synthetic, None);
        let prompts = next_prompts(&mut workload.source(1, 0), 100);
        let distinct_starts = |words: usize| {
            let starts: HashSet<_> = prompts.iter().map(|prompt| &prompt[..words]).collect();
            starts.len()
        };
        assert_eq!(prompts[0].len(), 30);
        assert_eq!(distinct_starts(20), 3);
        assert_eq!(distinct_starts(30), 100);

        // The same seed repeats the prompts, unless the second argument (`run_index`) differs.
        assert_eq!(next_prompts(&mut workload.source(1, 0), 100), prompts);
        assert_ne!(next_prompts(&mut workload.source(1, 1), 1)[0], prompts[0]);
    }

    #[test]
    fn equal_blocks_are_equal_text_within_a_stage_at_any_scale() {
        let mut trace = Trace::default();
        trace.push(Duration::ZERO, 1200, 5, &[0, 1, 2]);
        trace.push(Duration::ZERO, 1100, 5, &[0, 1, 3]);
        // At this scale a block is 64 words, so the two shared blocks are 128.
        let scale = 0.125;
        let workload = Workload::new(Prompts::Trace { trace, scale }, None);
        let mut source = workload.source(1, 0);

        let is_replay = true;
        source.begin_stage(is_replay);
        let prompts = next_prompts(&mut source, 3);
        assert_eq!(prompts.iter().map(Vec::len).collect::<Vec<_>>(), [150, 138]);
        assert_eq!(prompts[0][..128], prompts[1][..128]);
        assert_ne!(prompts[0][128..138], prompts[1][128..]);

        source.begin_stage(is_replay);
        assert_ne!(next_prompts(&mut source, 1)[0][..8], prompts[0][..8]);
    }
}
