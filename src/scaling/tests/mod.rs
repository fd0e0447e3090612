//! Tests of the whole scaler, against a simulated cloud and simulated traffic on a stepped clock.

mod context;
mod evidence;
mod fallbacks;
mod hosts;
mod lifecycle;
mod machine;
mod property;
mod rollouts;
mod shared_gpus;
mod simulation;
mod sizing;
