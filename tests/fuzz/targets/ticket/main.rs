//! Fuzzes tickets (signed, single-use rights to run a request), and the JSON bodies that carry
//! them.
//!
//! - `verification`: a worker accepts only a ticket that its gateway signed, and only once.
//! - `body`: a request's body is read and edited as a full JSON parser would do it, and reaches the
//!   engine without its ticket.

#![no_main]

mod body;
mod fields;
mod verification;

use usher_fuzz::InputRng;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut rng = InputRng::new(input);
    body::check(input, &mut rng);
    verification::check(input, &mut rng);
});
