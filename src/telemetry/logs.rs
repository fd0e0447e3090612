//! Structured logs on standard error.

use std::{
    io::{self, IsTerminal},
    sync::Arc,
};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use super::{spool::Spool, text::Text};

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Logs usher's events at `level`, and its libraries' only if they are warnings. Dropping the guard flushes.
pub fn init(level: LevelFilter, format: Format) -> io::Result<Guard> {
    let spool = Spool::to(io::stderr())?;
    let filter = Targets::new()
        .with_default(level.min(LevelFilter::WARN))
        .with_target("usher", level);
    // It would repeat, at each attempt, what usher says once.
    let filter = filter.with_target("rustls_platform_verifier", LevelFilter::OFF);
    let registry = tracing_subscriber::registry().with(filter);
    // Fails only if a program that embeds usher has a subscriber already, and then that one should win.
    let _ = match format {
        Format::Text => registry
            .with(Text {
                spool: spool.clone(),
                in_colour: io::stderr().is_terminal(),
            })
            .try_init(),
        Format::Json => {
            let lines = tracing_subscriber::fmt::layer()
                .with_writer(spool.clone())
                .with_target(false);
            registry.with(lines.json().flatten_event(true)).try_init()
        }
    };
    Ok(Guard(spool))
}

pub struct Guard(Arc<Spool>);

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.drain();
    }
}
