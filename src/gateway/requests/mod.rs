//! What happens to each request, and what that says about its endpoint, its workers and its key.
//!
//! A request has a [`RequestRecord`] from its arrival. Two sources fill it in: the gateway sees its
//! decisions, refusals and broken connections, and a worker's report has its outcome and its tokens.
//! An endpoint's [`OpenRequests`] joins the two, and closes the record when nothing more can come.
//! A closed record is logged in one line, counted in the endpoint's [`Trouble`], and kept in the
//! gateway's [`RequestLog`].

mod broken;
mod by_key;
mod counts;
mod health;
mod in_progress;
mod log;
mod open;
mod record;
#[cfg(test)]
mod tests;
mod trouble;
mod window;

pub use self::{
    broken::Breakage,
    by_key::OutcomesByKey,
    in_progress::{RequestInProgress, TicketLife},
    log::{MAX_ERRORS, MAX_SUCCESSES, RequestLog},
    open::{AttemptEnd, OpenRequests},
    record::RequestRecord,
    trouble::Trouble,
};
