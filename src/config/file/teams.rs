//! Checks the `[[teams]]` tables, and the budgets that teams and API keys both have.

use std::collections::HashSet;

use serde::Deserialize;

use super::scalar::{Scalar, read};
use crate::{
    config::{TeamConfig, source::Problem, values},
    protocol::budget::Budgets,
};

/// A `[[teams]]` table, as written in the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[teams]] table")]
pub struct TeamTable {
    name: Scalar,
    dollars_per_day: Option<Scalar>,
    dollars_per_month: Option<Scalar>,
    tokens_per_day: Option<Scalar>,
    tokens_per_month: Option<Scalar>,
}

/// Parses the four budgets of a table. The tables cannot share a struct for them, because
/// `#[serde(flatten)]` loses the values' positions and lets unknown keys pass.
macro_rules! read_budgets {
    ($table:ident) => {
        Budgets {
            dollars_per_day: read!($table.dollars_per_day, values::dollar_budget),
            dollars_per_month: read!($table.dollars_per_month, values::dollar_budget),
            tokens_per_day: read!($table.tokens_per_day, values::token_budget),
            tokens_per_month: read!($table.tokens_per_month, values::token_budget),
        }
    };
}

pub(super) use read_budgets;

/// Parses the tables, and checks that no two teams share a name.
pub fn check(tables: &[TeamTable]) -> Result<Vec<TeamConfig>, Problem> {
    let mut teams = Vec::new();
    let mut names = HashSet::new();
    for table in tables {
        let name = table.name.read("name", values::team_name)?;
        table
            .name
            .check_unique(&mut names, name.clone(), "another team has this name")?;
        let budgets = read_budgets!(table);
        teams.push(TeamConfig { name, budgets });
    }
    Ok(teams)
}
