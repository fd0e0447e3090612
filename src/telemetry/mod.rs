//! What usher reports about itself: logs, and metrics for Prometheus.

pub mod logs;
pub mod metrics;
pub mod spans;
