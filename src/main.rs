//! The `usher` command.

/// A request makes many small allocations, and the system's allocator is slower at them.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    usher::run(std::env::args_os())
}
