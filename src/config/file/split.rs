//! Reads and checks the endpoints' `split` keys, which can be done only once all endpoints are known.

use std::{collections::BTreeMap, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};

use super::{links::check_link, scalar::Scalar};
use crate::config::{
    endpoint::EndpointConfig,
    source::Problem,
    split::{Share, SplitTarget},
};

/// A `split` as written in the file: the share of each target.
#[derive(Default)]
pub(super) struct SplitTable(BTreeMap<String, Scalar>);

impl<'de> Deserialize<'de> for SplitTable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

/// The table is read by hand so that a value of another type gets an example of the right one.
impl<'de> Visitor<'de> for SplitTable {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a percentage for each endpoint, like { chat-v2 = 10 }")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((target, share)) = entries.next_entry()? {
            self.0.insert(target, share);
        }
        Ok(self)
    }
}

/// Gives the endpoint at `index` its split. Call this for one endpoint after another, so that a
/// loop is found at the entry that closes it.
pub(super) fn apply(
    table: &SplitTable,
    index: usize,
    endpoints: &mut [EndpointConfig],
) -> Result<(), Problem> {
    let mut entries: Vec<_> = table.0.iter().collect();
    entries.sort_by_key(|(_, share)| share.offset());
    for (target, share) in entries {
        let problem = |why: String| share.problem(format!("split: {why}"));
        check_link(&endpoints[index], target, endpoints).map_err(problem)?;
        let split = &mut endpoints[index].split;
        split.0.push(SplitTarget {
            endpoint: target.as_str().into(),
            share: share.read("split", str::parse)?,
        });
        let total = split.total();
        if total > Share::ALL {
            return Err(problem(format!(
                "the shares add up to {total}; lower them to 100 or less in all"
            )));
        }
    }
    Ok(())
}
