//! Hands out GPUs, so that no two launches get the same one, and lets endpoints take turns on them.
//!
//! A *launch* is one worker that a scaler has ordered, and a *group* is a kind of worker. A *machine*
//! is the gateway's own or a host of the `ssh` provider. Groups of several endpoints may list the same
//! GPUs, so all scalers share one [`GpuLedger`]. At each step a scaler takes GPUs from it for its new
//! launches, and leaves a report: how firmly it holds its GPUs, and which others it wants.
//!
//! | file | job |
//! | --- | --- |
//! | `scope` | where a group's workers may go |
//! | `ledger` | who holds which GPUs, and where a new worker goes |
//! | `claims` | which idle workers give way to which waiting endpoint |
//! | `report` | what a scaler holds and wants |
//! | `step` | a scaler's step with the ledger |
//! | `status` | who holds what and until when, for operators |

mod claims;
mod ledger;
mod report;
mod scope;
mod status;
mod step;

pub use self::ledger::GpuLedger;
pub(super) use self::{scope::MachineOption, step::GpuSharing};
