//! usher's parsers, compiled from its own sources without the rest of it, and what the fuzz targets share.

#![forbid(unsafe_code)]

#[path = "../../src/dialect/mod.rs"]
pub mod dialect;

#[path = "../../src/net/carrier/http1.rs"]
pub mod http1;

#[path = "../../src/load"]
pub mod load {
    pub mod dataset;

    pub mod workload {
        mod lengths;
        mod trace;

        pub use self::{lengths::*, trace::*};
    }
}

#[path = "../../src/ticket/mod.rs"]
pub mod ticket;

#[path = "../../src/wire"]
pub mod wire {
    pub mod base_url;
    pub mod choice;
    pub mod error;
    mod excerpt;
    pub mod ids;
    pub mod object;
    pub mod prefix;
    pub mod route;
    mod syntax;

    pub use self::excerpt::excerpt;

    pub const AGENT: &str = "usher";
}

use std::sync::Arc;

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

/// A case's other choices. They follow from its bytes, so any sample file is a case as it stands, and a failure repeats.
pub struct Dice(Xoshiro256PlusPlus);

impl Dice {
    pub fn new(case: &[u8]) -> Self {
        Self(SeedableRng::seed_from_u64(xxhash_rust::xxh3::xxh3_64(case)))
    }

    pub fn below(&mut self, end: usize) -> usize {
        self.0.random_range(0..end)
    }

    pub fn flip(&mut self) -> bool {
        self.0.random()
    }

    pub fn pick<'a, T>(&mut self, options: &'a [T]) -> &'a T {
        &options[self.below(options.len())]
    }

    /// Cuts bytes into reads, none of them empty.
    pub fn reads<'a>(&mut self, mut bytes: &'a [u8]) -> Vec<&'a [u8]> {
        let longest = *self.pick(&[1, 4, 32, 512]);
        let next = || {
            bytes
                .split_off(..bytes.len().min(1 + self.below(longest)))
                .filter(|read| !read.is_empty())
        };
        std::iter::from_fn(next).collect()
    }
}

/// What goes to a log or a terminal is one short line, whatever it quotes.
#[track_caller]
pub fn assert_printable(message: &str) {
    assert!(
        (1..=500).contains(&message.chars().count()) && !message.contains(char::is_control),
        "{message:?}"
    );
}

/// [`ticket::Claims::worker_of`], which only its own crate can call.
pub fn worker_of(signature: &str) -> Option<(Arc<str>, Option<f64>)> {
    ticket::Claims::worker_of(signature)
}
