//! The `usher` command.

/// A request makes about a hundred small allocations, and an open stream keeps a dozen. The system's allocator is
/// slower at the first, and wastes more around the second.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    usher::run(std::env::args_os())
}
