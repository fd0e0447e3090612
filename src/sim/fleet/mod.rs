//! A fleet of simulated engines behind a router, in virtual time.
//!
//! `simulation` is the event loop, and takes any [`Router`]. [`Scheduler`] is the router made of
//! usher's own routing code, and [`PoolSetup::replay`] adds usher's scaler to it. Nothing here
//! waits or does I/O, so a day of traffic plays as fast as it can be computed, and the same input
//! always gives the same figures. `usher plan`, `benches/routing` and `benches/scaling` are built
//! on this module.

mod daily_cycle;
mod fallbacks;
mod replay;
mod request;
mod scheduler;
mod setup;
mod simulation;
mod totals;

pub(crate) use self::totals::TimeSlice;
pub use self::{
    daily_cycle::DailyCycle,
    replay::SizingRule,
    request::{Request, TOKEN_BYTES},
    scheduler::{CacheReporting, Scheduler},
    setup::PoolSetup,
    simulation::{Dispatch, Router, Served, play},
    totals::{ReplayTotals, RequestTiming},
};
pub use super::model::{BLOCK_TOKENS, Hardware, TokenEvent};
