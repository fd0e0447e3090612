//! The rules that keep one API key, or a flood of requests, from taking all of the workers: the
//! fair queue, each key's quota, and the retry budget.
//!
//! Nothing here reads a clock or touches a socket. The time is always an argument.

pub mod queue;
mod quota;
mod retry_budget;
mod token_bucket;

pub use self::{
    queue::QueueHandle,
    quota::{LimitExceeded, OpenRequestCounts, Quota},
    retry_budget::RetryBudget,
};
