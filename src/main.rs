//! The `usher` command.

fn main() -> std::process::ExitCode {
    usher::run(std::env::args_os())
}
