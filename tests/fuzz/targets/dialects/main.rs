//! Fuzzes the code that knows each engine's API (its *dialect*). Each input is read in five ways:
//!
//! - `answers`: as a stream that usher only watches, and as an engine's answer about itself,
//!   which includes its list of `models`.
//! - `replies`: as a reply in each dialect. The result does not depend on how the bytes arrive, a
//!   truncated reply does not pass for a whole one, and a translation keeps the text and counts.
//! - `requests`: as a client's request. The estimate of the prompt is bounded by the body's size,
//!   and a request survives being written out and parsed again.
//! - `resume`: as a stream that breaks off, and as its continuation.
//! - [`check_gauges`]: as an engine's page of Prometheus metrics, whose lines are independent.

#![no_main]

mod answers;
mod models;
mod replies;
mod requests;
mod resume;

use usher_fuzz::{
    InputRng, assert_printable,
    dialect::{Gauges, error_message},
};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut rng = InputRng::new(input);
    answers::check(input);
    resume::check(input);
    replies::check_in_every_dialect(input, &mut rng);
    assert_printable(&format!("it said: {}", error_message(input)));
    if let Ok(text) = str::from_utf8(input) {
        requests::check(text);
        check_gauges(text);
        replies::check_cumulative_stream(text, &mut rng);
    }
});

/// Adds a known line before or after a page of metrics. Checks that no line of the page can hide
/// the next line, and that the added line changes only its own gauge.
fn check_gauges(page: &str) {
    // The line with 0 adds nothing, but makes sure that the page has a gauge that usher knows.
    let baseline = Gauges::parse(&format!("tgi_queue_size 0\n{page}")).unwrap();
    assert!(baseline.progress.is_none_or(|count| count >= 0.0));
    if let Some(page_alone) = Gauges::parse(page) {
        assert_eq!(page_alone, baseline);
    }

    let mut extended = Gauges::parse(&format!("{page}\ntgi_queue_size 2\n")).unwrap();
    assert!(extended.waiting >= baseline.waiting.saturating_add(2));
    extended.waiting = baseline.waiting;
    assert_eq!(extended, baseline, "a line changed another gauge");
}
