//! Recorded traffic, as a dataset file holds it: either a trace, which has the times and lengths of
//! requests but no text, or the text of prompts.

use std::time::Duration;

/// One prompt of a dataset that has text.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TextTurn {
    pub text: String,
    /// The tokens in `text`, counted by a tokenizer or estimated from its size.
    pub tokens: u32,
    /// The output limit, if the dataset gives one or has a reply to take it from.
    pub max_tokens: Option<u32>,
}

/// The times and lengths of recorded requests.
///
/// A Mooncake trace also shows which prompts share a prefix. It cuts each prompt into blocks of
/// [`Self::BLOCK_TOKENS`] tokens, and gives each block an id. Two prompts with the same id are
/// equal up to the end of that block.
#[derive(Debug, Default, PartialEq)]
pub struct Trace {
    pub rows: Vec<TraceRow>,
    /// The block ids of all rows in one list, which saves an allocation for each row.
    block_ids: Vec<u64>,
}

/// One request of a trace.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TraceRow {
    /// The request's arrival time, in microseconds.
    arrival_us: u64,
    /// The prompt's length in tokens.
    pub input: u32,
    /// The reply's length in tokens.
    pub output: u32,
    /// The row's blocks are `blocks_start..blocks_end` of [`Trace::block_ids`].
    blocks_start: u32,
    blocks_end: u32,
}

impl Trace {
    /// The size of a Mooncake trace's blocks.
    pub const BLOCK_TOKENS: u32 = 512;

    /// Appends a request. `input` and `output` are in tokens.
    pub fn push(&mut self, arrival: Duration, input: u32, output: u32, block_ids: &[u64]) {
        let blocks_start = self.block_ids.len() as u32;
        self.block_ids.extend(block_ids);
        self.rows.push(TraceRow {
            arrival_us: arrival.as_micros() as u64,
            input,
            output,
            blocks_start,
            blocks_end: self.block_ids.len() as u32,
        });
    }

    /// Sorts the rows by time, and shifts their times so that the first is zero.
    pub fn sort_and_start_at_zero(&mut self) {
        self.rows.sort_by_key(|row| row.arrival_us);
        let start_us = self.rows.first().map_or(0, |row| row.arrival_us);
        for row in &mut self.rows {
            row.arrival_us -= start_us;
        }
    }

    /// Returns the number of blocks in all rows together.
    pub fn block_count(&self) -> usize {
        self.block_ids.len()
    }

    /// Returns the id of each block of the row's prompt. It is empty if the trace has no blocks.
    pub fn blocks(&self, row: TraceRow) -> &[u64] {
        &self.block_ids[row.blocks_start as usize..row.blocks_end as usize]
    }
}

impl TraceRow {
    /// Returns the request's arrival time, from the start of the trace.
    pub fn at(self) -> Duration {
        Duration::from_micros(self.arrival_us)
    }
}
