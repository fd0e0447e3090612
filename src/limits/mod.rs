//! The rules that keep one API key, or a flood of requests, from taking all of the workers: the
//! fair queue, each key's quota and its limit on calls that take no slot, the budgets of keys and
//! teams, the retry budget, each key's share of the memory and of the indexes, and the index of who
//! owns a stored response.
//!
//! Nothing here reads a clock or touches a socket. The time is always an argument.

mod auxiliary_calls;
mod budgets;
mod calendar;
mod fair_index;
mod fair_memory;
mod fallback_cap;
mod index_shares;
mod lapsed_tickets;
pub mod queue;
mod quota;
mod response_index;
mod retry_budget;
mod token_bucket;

pub use self::{
    auxiliary_calls::{AuxiliaryCalls, OpenCall},
    budgets::{BudgetBook, BudgetExceeded, BudgetScope, PeriodSpend, SpendElsewhere},
    calendar::Day,
    fair_index::FairIndex,
    fair_memory::{FairMemory, MemoryClaim, ShareExceeded},
    fallback_cap::{FallbackCap, FallbackSpend, NANODOLLARS_PER_DOLLAR},
    index_shares::{KeyUse, fair_cuts},
    lapsed_tickets::{LapsedTicket, LapsedTickets, REVOCATION_DELAY},
    queue::QueueHandle,
    quota::{LimitExceeded, OpenRequestCounts, Quota, QuotaUse, RateStatus},
    response_index::{IndexedResponse, ResponseIndex},
    retry_budget::RetryBudget,
};
