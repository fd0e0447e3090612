//! Tests of the whole scaler, against a simulated cloud and simulated traffic on a stepped clock.

mod lifecycle;
mod property;
mod simulation;
mod sizing;
