//! The `usher` executable. It sets up the memory allocator, and leaves the rest to [`usher::run`].

use std::{process::ExitCode, thread, time::Duration};

/// A request makes many small allocations, and the system's allocator is slower at them.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// How often freed memory is returned to the system. A shorter interval would return it sooner, and
/// wake an idle process more often.
const COLLECT_INTERVAL: Duration = Duration::from_secs(1);

fn main() -> ExitCode {
    // If the thread cannot start, usher still works and only holds more memory.
    let _ = thread::Builder::new()
        .name("usher-memory".into())
        .spawn(return_freed_memory);
    usher::run(std::env::args_os())
}

/// Keeps returning freed memory to the system. Left alone, mimalloc would return what a burst of
/// requests has freed only when the next burst comes.
fn return_freed_memory() {
    loop {
        thread::sleep(COLLECT_INTERVAL);
        mimalloc::collect(false);
    }
}
