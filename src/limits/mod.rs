//! The rules that keep one key, or too many requests, from taking the whole pool.
//!
//! Nothing here reads a clock or touches a socket: time is an argument.

pub mod queue;
mod quota;
mod retry_budget;

pub use self::{
    queue::Place,
    quota::{Excess, OpenRequestCounts, Quota},
    retry_budget::RetryBudget,
};
