//! Checks a sidecar's report before its requests are billed.
//!
//! A gateway has to take a worker's word for what it has served. But a faulty worker must not be
//! able to overflow the totals that all endpoints share, so its figures are capped far above any
//! real ones.

use std::{collections::HashSet, time::Duration};

use crate::{
    dialect::public_api::listed_route,
    protocol::{
        control::{MAX_REPORT_AGE, MAX_REPORTED_REQUESTS, Report},
        models::MAX_MODEL_NAME,
    },
};

/// The most prompt tokens, and the most output tokens, that one request counts as. It takes 92
/// billion such requests to fill the store's 63 bits.
const MAX_TOKENS: u32 = 100_000_000;
/// The longest that one request counts as having run.
const MAX_RUN_TIME: Duration = Duration::from_secs(7 * 24 * 3600);
/// The most gateways whose orphaned requests one report may have. Each costs a billing mark and a
/// read of the store.
const MAX_ORPHAN_ISSUERS: usize = 16;

/// Cuts a report down to what a real sidecar can send.
pub fn limit(report: &mut Report) {
    report.finished.truncate(MAX_REPORTED_REQUESTS);
    report.orphaned.truncate(MAX_REPORTED_REQUESTS);
    let mut issuers = HashSet::new();
    report.orphaned.retain(|request| {
        if issuers.len() < MAX_ORPHAN_ISSUERS {
            issuers.insert(request.issuer.clone());
        }
        issuers.contains(&request.issuer)
    });
    for request in report.finished.iter_mut().chain(&mut report.orphaned) {
        request.asked.take_if(|asked| {
            let model_length = asked.model.as_deref().map_or(0, str::len);
            listed_route(&asked.route).is_none() || model_length > MAX_MODEL_NAME
        });
        let measurement = &mut request.measurement;
        measurement.prompt_tokens = measurement.prompt_tokens.min(MAX_TOKENS);
        measurement.output_tokens = measurement.output_tokens.min(MAX_TOKENS);
        measurement.units = measurement.units.min(MAX_TOKENS);
        measurement.cached_tokens = measurement
            .cached_tokens
            .map(|cached| cached.min(MAX_TOKENS));
        measurement.ran_us = measurement.ran_us.min(MAX_RUN_TIME.as_micros() as u64);
    }
}

/// Tells whether a report may be too old to bill, like one that has lain in the socket of a frozen
/// gateway. Its sidecar repeats whatever is still this gateway's to bill.
pub fn is_stale(report: &Report, now_ms: u64) -> bool {
    report.last_answer_ms.is_some_and(|answer_ms| {
        Duration::from_millis(now_ms.saturating_sub(answer_ms)) > MAX_REPORT_AGE
    })
}
