//! Short forms for adding a metric family to a registry.
//!
//! A family is a metric's name, help text and label names. Each set of label values is one series.

use prometheus::{
    CounterVec, GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry, Result,
    core::Collector, proto::MetricFamily,
};

/// The upper bounds of every histogram's buckets, in seconds. They span the time to answer
/// `/route/` and the time of a long reply.
const BUCKETS: [f64; 19] = [
    0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 3.0, 5.0, 10.0,
    30.0, 60.0, 120.0, 300.0,
];

/// A set of metric families. Adding one fails if its definition is invalid or its name taken.
#[derive(Default)]
pub(super) struct Families(Registry);

impl Families {
    pub fn counter(&self, name: &str, help: &str, labels: &[&str]) -> Result<IntCounterVec> {
        self.register(IntCounterVec::new(Opts::new(name, help), labels)?)
    }

    pub fn float_counter(&self, name: &str, help: &str, labels: &[&str]) -> Result<CounterVec> {
        self.register(CounterVec::new(Opts::new(name, help), labels)?)
    }

    pub fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> Result<GaugeVec> {
        self.register(GaugeVec::new(Opts::new(name, help), labels)?)
    }

    pub fn histogram(&self, name: &str, help: &str, labels: &[&str]) -> Result<HistogramVec> {
        let options = HistogramOpts::new(name, help).buckets(BUCKETS.into());
        self.register(HistogramVec::new(options, labels)?)
    }

    /// Returns the current values of every family that has a series.
    pub fn gather(&self) -> Vec<MetricFamily> {
        self.0.gather()
    }

    fn register<F: Collector + Clone + 'static>(&self, family: F) -> Result<F> {
        self.0.register(Box::new(family.clone()))?;
        Ok(family)
    }
}

/// The label values of a family that has no labels.
pub(super) const NO_LABELS: &[&str] = &[];
