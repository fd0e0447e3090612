//! Gathers log lines for a thread that writes them, so that a line costs its author no allocation, system call or wait.

use std::{
    io::{self, Write},
    sync::Arc,
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex, MutexGuard};

/// Lines beyond this are dropped: a log reader that stalls must not stall routing.
const MAX_BYTES: usize = 2 << 20;
/// After each write, so that lines gather.
const REST: Duration = Duration::from_millis(10);
const LAST_LINES: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Spool {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    lines: Vec<u8>,
    is_writing: bool,
}

impl Spool {
    /// Its thread lasts as long as the process.
    pub fn to(mut output: impl Write + Send + 'static) -> io::Result<Arc<Self>> {
        let (spool, mut batch) = (Arc::<Self>::default(), Vec::new());
        let own = spool.clone();
        thread::Builder::new().name("log".into()).spawn(move || {
            loop {
                let mut state = own.state.lock();
                own.changed
                    .wait_while(&mut state, |state| state.lines.is_empty());
                std::mem::swap(&mut state.lines, &mut batch);
                state.is_writing = true;
                let _ = MutexGuard::unlocked(&mut state, || output.write_all(&batch));
                state.is_writing = false;
                drop(state);
                own.changed.notify_all();
                batch.clear();
                thread::sleep(REST);
            }
        })?;
        Ok(spool)
    }

    pub fn add(&self, line: &[u8]) {
        let mut state = self.state.lock();
        if state.lines.len() < MAX_BYTES {
            state.lines.extend_from_slice(line);
            self.changed.notify_all();
        }
    }

    /// Waits until all is written, but not for a reader that has stalled.
    pub fn drain(&self) {
        let is_behind = |state: &mut State| state.is_writing || !state.lines.is_empty();
        self.changed
            .wait_while_for(&mut self.state.lock(), is_behind, LAST_LINES);
    }
}

/// Each write is one whole line.
impl Write for &Spool {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.add(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn a_reader_that_stalls_loses_whole_lines_and_holds_up_nobody() {
        let (reader, writer) = io::pipe().unwrap();
        let (spool, line) = (Spool::to(writer).unwrap(), "x".repeat(999) + "\n");
        (0..10_000).for_each(|_| spool.add(line.as_bytes()));
        assert!(spool.state.lock().lines.len() < MAX_BYTES + line.len());
        assert!(
            BufReader::new(reader)
                .lines()
                .take(2000)
                .all(|read| read.unwrap().len() == 999)
        );
    }
}
