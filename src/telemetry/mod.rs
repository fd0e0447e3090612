//! What usher tells about itself: logs, metrics for Prometheus, and tables for the terminal.

pub mod logs;
pub mod metrics;
pub mod page;
mod scaling;
mod spool;
pub mod table;
mod text;
