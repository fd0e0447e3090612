//! Tests of the whole scaler, against a simulated cloud and simulated traffic on a stepped clock.

mod evidence;
mod lifecycle;
mod machine;
mod property;
mod rollouts;
mod simulation;
mod sizing;
