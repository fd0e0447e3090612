//! Tracks line numbers for the CSV reader, whose own count is wrong after a blank line.

use std::{
    collections::VecDeque,
    io::{self, Read},
};

use super::split::{MAX_ROW_BYTES, row_too_large};

/// Wraps the input of a CSV reader, and notes where its lines end. It also fails a row that grows
/// past [`MAX_ROW_BYTES`], as a row with an unclosed quote would on its way to the end of the file.
pub struct LineCounter<R> {
    inner: R,
    /// The byte that ends a line.
    line_end: u8,
    bytes_read: u64,
    /// The byte offsets of the line ends that were read but are not yet in `lines_passed`. The CSV
    /// reader buffers its input, so it reads well ahead of the row that it returns.
    pending_line_ends: VecDeque<u64>,
    /// The number of lines above the last line of the latest row.
    lines_passed: u64,
    /// The byte offset at which the latest row ended.
    latest_row_end: u64,
}

impl<R> LineCounter<R> {
    pub fn new(inner: R, line_end: u8) -> Self {
        Self {
            inner,
            line_end,
            bytes_read: 0,
            pending_line_ends: VecDeque::new(),
            lines_passed: 0,
            latest_row_end: 0,
        }
    }

    /// Moves past `row`, which ends at byte offset `row_end`, and returns the line on which it
    /// starts, counting from 0. Call this for every row, in order.
    pub fn pass_row(&mut self, row: &csv::ByteRecord, row_end: u64) -> u64 {
        self.latest_row_end = row_end;
        // The row's last byte is its own line end, which is counted with the next row.
        while let Some(&offset) = self.pending_line_ends.front()
            && offset + 1 < row_end
        {
            self.pending_line_ends.pop_front();
            self.lines_passed += 1;
        }
        let line_ends_in_cells = memchr::memchr_iter(self.line_end, row.as_slice()).count();
        self.lines_passed.saturating_sub(line_ends_in_cells as u64)
    }
}

impl<R: Read> Read for LineCounter<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.bytes_read - self.latest_row_end > MAX_ROW_BYTES as u64 {
            // The large row starts on the line after the latest row, and messages count from 1.
            let line = self.lines_passed + 2;
            return Err(io::Error::other(row_too_large(line)));
        }
        let length = self.inner.read(buffer)?;
        let line_ends = memchr::memchr_iter(self.line_end, &buffer[..length]);
        self.pending_line_ends
            .extend(line_ends.map(|index| self.bytes_read + index as u64));
        self.bytes_read += length as u64;
        Ok(length)
    }
}
