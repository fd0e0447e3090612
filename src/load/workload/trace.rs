//! Times and lengths of real traffic, without its text.

use std::time::Duration;

#[derive(Debug, Default, PartialEq)]
pub struct Trace {
    pub rows: Vec<TraceRow>,
    blocks: Vec<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TraceRow {
    micros: u64,
    pub input: u32,
    pub output: u32,
    /// Where its blocks start and end in the trace's list.
    blocks: (u32, u32),
}

impl Trace {
    /// The size of a Mooncake trace's blocks.
    pub const BLOCK_TOKENS: u32 = 512;

    /// Puts the rows in the order of time, and starts them at zero.
    pub fn normalise(&mut self) {
        self.rows.sort_by_key(|row| row.micros);
        let start = self.rows.first().map_or(0, |row| row.micros);
        self.rows.iter_mut().for_each(|row| row.micros -= start);
    }

    pub fn block_count(&self) -> usize {
        self.blocks.len()
    }

    pub fn push(&mut self, at: Duration, input: u32, output: u32, blocks: &[u64]) {
        let start = self.blocks.len() as u32;
        self.blocks.extend(blocks);
        self.rows.push(TraceRow {
            micros: at.as_micros() as u64,
            input,
            output,
            blocks: (start, self.blocks.len() as u32),
        });
    }

    /// An id for each block of the prompt. Equal ids mean an equal prefix.
    pub fn blocks(&self, row: TraceRow) -> &[u64] {
        &self.blocks[row.blocks.0 as usize..row.blocks.1 as usize]
    }
}

impl TraceRow {
    pub fn at(self) -> Duration {
        Duration::from_micros(self.micros)
    }
}
