//! The `usher` command.

use std::{process::ExitCode, thread, time::Duration};

/// A request makes many small allocations, and the system's allocator is slower at them.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    // Without the thread, usher only keeps more memory.
    let _ = thread::Builder::new()
        .name("usher-memory".into())
        .spawn(return_freed_memory);
    usher::run(std::env::args_os())
}

/// By itself, the allocator returns what a burst has freed only when the next one comes.
fn return_freed_memory() {
    loop {
        thread::sleep(Duration::from_secs(1));
        mimalloc::collect(false);
    }
}
