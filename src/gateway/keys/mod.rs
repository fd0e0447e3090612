//! API keys with their limits, budgets and usage, and the keys that sign tickets.
//!
//! Requests read all of these from memory. [`KeyLoader`] copies the keys from the store (the
//! database) when they change, and [`UsageMeter`] is saved to the store every second.

mod api_keys;
mod billing_marks;
mod budgets;
mod loader;
mod quota_guard;
mod record;
mod signing;
mod usage;

pub use self::{
    api_keys::ApiKeys,
    billing_marks::MAX_MARKS,
    budgets::{BudgetHold, SpendReader},
    loader::KeyLoader,
    quota_guard::QuotaGuard,
    record::KeyRecord,
    signing::SigningKeys,
    usage::{UsageMeter, is_storable},
};
