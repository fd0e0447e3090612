//! What usher tells about itself: logs, and metrics for Prometheus.

pub mod logs;
pub mod metrics;
mod scaling;
mod spool;
mod text;
