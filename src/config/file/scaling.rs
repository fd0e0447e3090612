//! Checks `[endpoints.scaling]` and the endpoint's groups (the kinds of worker that usher can
//! start), whose bounds must agree.

use std::collections::{BTreeMap, HashSet};

use toml::Spanned;

use super::groups::GroupTable;
use crate::config::{scaling::ScalingConfig, source::Problem};

/// The most groups of one endpoint. The scaler's search for the cheapest mix grows with them.
const MAX_GROUPS: usize = 32;

/// An `[endpoints.scaling]` table, as written in the file. It is a map and not a struct because
/// `usher plan` sets the same keys by name.
pub type ScalingTable = Spanned<BTreeMap<Spanned<String>, toml::Value>>;

/// Returns `defaults` with the keys of `table` applied and with the groups added.
pub fn check(
    defaults: ScalingConfig,
    table: Option<&ScalingTable>,
    group_tables: &[GroupTable],
) -> Result<ScalingConfig, Problem> {
    let mut scaling = defaults;
    if let Some(table) = table {
        for (key, value) in table.get_ref() {
            let text = match value {
                toml::Value::String(text) => text.clone(),
                other => other.to_string(),
            };
            scaling
                .set(key.get_ref(), &text)
                .map_err(|why| Problem::at(key.span(), why))?;
        }
    }

    let mut names = HashSet::new();
    for group_table in group_tables {
        let group = group_table.check(&scaling)?;
        let name = &group_table.name;
        name.check_unique(
            &mut names,
            group.name.clone(),
            "another group of this endpoint has this name",
        )?;
        if names.len() > MAX_GROUPS {
            return Err(name.problem(format!("an endpoint has at most {MAX_GROUPS} groups")));
        }
        scaling.groups.push(group);
    }

    // An error about the bounds points at the scaling table, or else at the first group.
    if let Some(table) = table {
        scaling
            .check()
            .map_err(|why| Problem::at(table.span(), why))?;
    } else if let Some(first) = group_tables.first() {
        scaling.check().map_err(|why| first.name.problem(why))?;
    }
    Ok(scaling)
}
