//! Fuzzes the readers of text about a worker's machine. An input's first line is tried as an ssh host
//! and as `CUDA_VISIBLE_DEVICES`, and the rest as the output of `nvidia-smi` and as an engine's log.
//!
//! - A host that is accepted cannot pass for an option or a shell command, and survives being printed
//!   and parsed again.
//! - The selected GPUs are among the listed ones, and their names are printable.
//! - The errors that are picked from a log are few, and none is picked twice.

#![no_main]

use usher_fuzz::{gpu_listing, protocol::gpu::MAX_GPUS, root_cause::earlier_errors, ssh::SshHost};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let text = String::from_utf8_lossy(input);
    let (first_line, rest) = text.split_once('\n').unwrap_or((&text, ""));
    check_host(first_line);
    check_gpus(rest, first_line);
    check_log(rest);
});

fn check_host(text: &str) {
    let Ok(host) = text.parse::<SshHost>() else {
        return;
    };
    for word in host.user.iter().chain([&host.name]) {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.@:".contains(c);
        assert!(!word.starts_with('-') && word.chars().all(is_plain));
    }
    assert_eq!(host.to_string().parse(), Ok(host));
}

fn check_gpus(output: &str, visible: &str) {
    let listed = gpu_listing::parse(output, None);
    for gpu in gpu_listing::parse(output, Some(visible)) {
        assert!(listed.len() == MAX_GPUS || listed.contains(&gpu));
        assert!(!gpu.name.is_empty() && !gpu.name.contains(char::is_control));
    }
}

fn check_log(log: &str) {
    let lines: Vec<_> = log.lines().collect();
    let errors = earlier_errors(&lines, &[]);
    assert!(errors.len() <= 5);
    assert_eq!(earlier_errors(&errors, &[]), errors);
    assert!(earlier_errors(&lines, &lines).is_empty());
}
