//! Checks the `[[endpoints.fallbacks]]` tables, which can be done only once all endpoints are known.

use std::{collections::HashSet, str::FromStr, sync::Arc};

use serde::Deserialize;

use super::{
    links::check_link,
    prices::read_token_prices,
    scalar::{Scalar, read},
};
use crate::{
    config::{
        allow_list::AllowList,
        endpoint::EndpointConfig,
        fallback::{Fallback, FallbackTarget, HostedApi},
        source::Problem,
        values,
    },
    protocol::{base_url::BaseUrl, secret::Secret},
};

/// An `[[endpoints.fallbacks]]` table, as written in the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[endpoints.fallbacks]] table")]
pub(super) struct FallbackTable {
    name: Option<Scalar>,
    endpoint: Option<Scalar>,
    url: Option<Scalar>,
    engine_key: Option<Scalar>,
    model: Option<Scalar>,
    input_price: Option<Scalar>,
    output_price: Option<Scalar>,
    after: Option<Scalar>,
    dollars_per_day: Option<Scalar>,
}

/// Gives the endpoint at `index` its fallbacks. Call this for one endpoint after another, so that a
/// loop is found at the table that closes it. `endpoint_name` is where an empty table is reported.
pub(super) fn apply(
    tables: &[FallbackTable],
    endpoint_name: &Scalar,
    index: usize,
    endpoints: &mut [EndpointConfig],
) -> Result<(), Problem> {
    let mut names = HashSet::new();
    for table in tables {
        let endpoint = &endpoints[index];
        let (position, target) = match (&table.endpoint, &table.url) {
            (Some(target), None) => {
                table.check_has_no_hosted_keys()?;
                check_link(endpoint, target.text(), endpoints)
                    .map_err(|why| target.problem(format!("endpoint: {why}")))?;
                (target, FallbackTarget::Endpoint(target.text().into()))
            }
            (None, Some(url)) => (url, FallbackTarget::Hosted(table.check_api(url, endpoint)?)),
            (Some(_), Some(url)) => {
                return Err(url.problem("a fallback has either `url` or `endpoint`; remove one"));
            }
            (None, None) => {
                return Err(endpoint_name.problem(
                    "one of this endpoint's fallbacks leads nowhere; give it a `url` or an \
                     `endpoint`",
                ));
            }
        };
        let name = match read!(table.name, values::endpoint_name) {
            Some(name) => name,
            None => default_name(&target, &names),
        };
        table.name.as_ref().unwrap_or(position).check_unique(
            &mut names,
            name.clone(),
            "this endpoint has that fallback already; remove one, or give each a `name`",
        )?;
        let after = read!(table.after, values::duration);
        let after = after.unwrap_or(endpoint.scheduling.latency_target);
        endpoints[index].fallbacks.push(Fallback {
            name,
            target,
            after,
        });
    }
    Ok(())
}

/// Names a fallback after its endpoint, or after its model. A second API with the same model gets
/// its position as a suffix.
fn default_name(target: &FallbackTarget, earlier_names: &HashSet<Arc<str>>) -> Arc<str> {
    match target {
        FallbackTarget::Endpoint(name) => name.clone(),
        FallbackTarget::Hosted(api) if earlier_names.contains(&api.model) => {
            format!("{}-{}", api.model, earlier_names.len() + 1).into()
        }
        FallbackTarget::Hosted(api) => api.model.clone(),
    }
}

impl FallbackTable {
    fn check_api(&self, url: &Scalar, endpoint: &EndpointConfig) -> Result<HostedApi, Problem> {
        if endpoint.limits.service.is_some() {
            return Err(url.problem(
                "a hosted API cannot stand in for an HTTP service; use `endpoint` to name another \
                 service",
            ));
        }
        let prices = read_token_prices(&self.input_price, &self.output_price)?;
        if let (Some(cap), None) = (&self.dollars_per_day, prices) {
            return Err(cap.problem(
                "dollars_per_day needs the API's prices; set input_price and output_price, in \
                 dollars per million tokens",
            ));
        }
        let api = HostedApi {
            url: url.read("url", BaseUrl::from_str)?,
            key: read!(self.engine_key, Secret::from_str),
            model: read!(self.model, values::endpoint_name).unwrap_or(endpoint.name.clone()),
            prices: prices.unwrap_or_default(),
            has_prices: prices.is_some(),
            dollars_per_day: read!(self.dollars_per_day, values::dollar_budget),
        };
        // `worker_networks` is about workers, so only the addresses that are never called count.
        AllowList::default()
            .check_url(&api.url)
            .map_err(|why| url.problem(why))?;
        Ok(api)
    }

    fn check_has_no_hosted_keys(&self) -> Result<(), Problem> {
        let hosted_keys = [
            ("engine_key", &self.engine_key),
            ("model", &self.model),
            ("input_price", &self.input_price),
            ("output_price", &self.output_price),
            ("dollars_per_day", &self.dollars_per_day),
        ];
        for (key, value) in hosted_keys {
            if let Some(value) = value {
                return Err(value.problem(format!(
                    "{key} is for a fallback with a `url`; remove it, since the other endpoint's \
                     own settings apply"
                )));
            }
        }
        Ok(())
    }
}
