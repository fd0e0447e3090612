//! The part of `usher status` that warns of budgets which are used up, or nearly so.

use crate::{
    protocol::budget::{BudgetKind, BudgetStatus, SpendReport, WARNING_SHARE},
    report::table::{format_number, table},
};

/// How many budgets are listed. A gateway may have thousands of keys.
const MAX_BUDGETS: usize = 20;
/// A leading `>` aligns a column to the right.
const HEADINGS: [&str; 7] = [
    "of", "budget", ">used", ">limit", ">share", "state", "resets",
];

/// Returns a table of the budgets that have reached the warning share, or `None` if none has. Teams
/// come before keys, and then the fullest budget comes first.
pub fn render_budgets(report: &SpendReport) -> Option<String> {
    let mut rows = Vec::new();
    for (kind, spenders) in [("team", &report.teams), ("key", &report.keys)] {
        let mut budgets: Vec<_> = spenders
            .iter()
            .flat_map(|spender| spender.budgets.iter().map(|budget| (&spender.name, budget)))
            .filter(|(_, budget)| used_share(budget) >= WARNING_SHARE)
            .collect();
        budgets.sort_by(|(_, a), (_, b)| used_share(b).total_cmp(&used_share(a)));
        for (name, budget) in budgets {
            rows.push(budget_row(format!("{kind} {name}"), budget));
        }
    }
    if rows.is_empty() {
        return None;
    }
    let left_out = rows.len().saturating_sub(MAX_BUDGETS);
    rows.truncate(MAX_BUDGETS);
    let mut text = format!(
        "Budgets at {:.0}% or more:\n{}",
        WARNING_SHARE * 100.0,
        table(HEADINGS, rows)
    );
    if left_out > 0 {
        text += &format!("\nThe dashboard lists {left_out} more.");
    }
    Some(text)
}

fn used_share(budget: &BudgetStatus) -> f64 {
    budget.used / budget.limit
}

fn budget_row(owner: String, budget: &BudgetStatus) -> [String; 7] {
    let amount = |value: f64| match budget.budget {
        BudgetKind::DollarsPerDay | BudgetKind::DollarsPerMonth => {
            format!("${}", format_number(value))
        }
        BudgetKind::TokensPerDay | BudgetKind::TokensPerMonth => format!("{value:.0}"),
    };
    let state = if budget.remaining > 0.0 {
        "nearly used"
    } else {
        "USED UP"
    };
    // Rounding down keeps a budget with something left from showing as 100%.
    let percent = (budget.used * 100.0 / budget.limit).floor();
    [
        owner,
        budget.budget.name().into(),
        amount(budget.used),
        amount(budget.limit),
        format!("{percent}%"),
        state.into(),
        budget.resets_at.to_string(),
    ]
}
