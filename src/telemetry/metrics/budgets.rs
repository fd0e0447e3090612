//! The metric that shows how much of each budget has been used.

use prometheus::Result;

use super::families::Families;
use crate::{limits::BudgetScope, protocol::budget::SpendReport};

/// The most budgets that get a series. Those that are nearest to their limits come first.
const MAX_SERIES: usize = 1000;

pub(super) fn add(families: &Families, report: &SpendReport) -> Result<()> {
    let used = families.gauge(
        "usher_budget_used_ratio",
        "The share of a key's or a team's budget that all gateways have billed in its period.",
        &["scope", "name", "budget"],
    )?;
    let mut series = Vec::new();
    for (scope, owners) in [
        (BudgetScope::Team, &report.teams),
        (BudgetScope::Key, &report.keys),
    ] {
        for owner in owners {
            for status in &owner.budgets {
                let labels = [scope.name(), &*owner.name, status.budget.name()];
                series.push((status.used / status.limit, labels));
            }
        }
    }
    series.sort_by(|(a, _), (b, _)| b.total_cmp(a));
    for (ratio, labels) in series.into_iter().take(MAX_SERIES) {
        used.with_label_values(&labels).set(ratio);
    }
    Ok(())
}
