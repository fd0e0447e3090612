//! Warnings about a config that is valid but probably not what its author meant.

use super::{
    Config,
    database::Database,
    endpoint::EndpointConfig,
    group::Group,
    split::{Share, Split},
};
use crate::protocol::base_url::BaseUrl;

impl Config {
    /// Returns a sentence for each setting that is allowed but is probably a mistake.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.shares_store() {
            self.warn_about_advertise(&mut warnings);
        }
        for endpoint in &self.endpoints {
            let name = &endpoint.name;
            if !can_get_workers(endpoint) && endpoint.split.total() < Share::ALL {
                warnings.push(format!(
                    "endpoint `{name}` can get no workers; \
                     add a join_token, [[endpoints.workers]] or [[endpoints.groups]]"
                ));
            }
            for group in &endpoint.scaling.groups {
                self.warn_about_group(endpoint, group, &mut warnings);
            }
            if !self.keys.iter().any(|key| key.may_use(name)) && !self.is_split_target(name) {
                warnings.push(format!(
                    "no key in the config may use endpoint `{name}`; \
                     add one under [[keys]], or with `usher keys create`"
                ));
            }
        }
        warnings
    }

    fn is_split_target(&self, name: &str) -> bool {
        let splits = self.endpoints.iter().map(|endpoint| &endpoint.split);
        splits
            .flat_map(Split::endpoints)
            .any(|target| **target == *name)
    }

    /// Tells whether other gateways may use the same store.
    fn shares_store(&self) -> bool {
        matches!(self.database, Database::Postgres(_))
    }

    /// Warns if workers that learn of this gateway from another gateway could not reach it.
    fn warn_about_advertise(&self, warnings: &mut Vec<String>) {
        if self.advertise.is_none() && self.listen.ip().is_unspecified() {
            warnings.push(
                "`advertise` is not set, \
                 so only the workers that name this gateway themselves report to it"
                    .into(),
            );
        }
        if self.tls.is_some() && !self.advertise.as_ref().is_some_and(BaseUrl::is_tls) {
            warnings.push(
                "workers check this gateway's certificate, \
                 so set `advertise` to https:// and a name that it has"
                    .into(),
            );
        }
    }

    /// Warns about a group (a kind of worker that usher can start) that the budget cannot limit,
    /// or whose workers run on the gateway's machine in a way that may not work. Of gateways that
    /// share a store, only one, the leader, starts workers.
    fn warn_about_group(
        &self,
        endpoint: &EndpointConfig,
        group: &Group,
        warnings: &mut Vec<String>,
    ) {
        let name = &group.name;
        if group.price == 0.0 && endpoint.scaling.max_price_per_hour.is_finite() {
            warnings.push(format!(
                "group `{name}` has no price, so max_price_per_hour does not limit it"
            ));
        }
        if !group.provider.is_local() {
            return;
        }
        if self.shares_store() {
            warnings.push(format!(
                "group `{name}` runs on the leader's machine, \
                 so all gateways have to be on that one"
            ));
        }
        let template = &group.template;
        let command_takes_port = template.command.iter().any(|word| word.contains("{port}"));
        if template.port.is_none() && !command_takes_port {
            warnings.push(format!(
                "group `{name}` has no {{port}} in its command and no `port`, \
                 so its engine has to listen on 8000"
            ));
        }
    }
}

/// Tells whether the endpoint has any source of workers.
fn can_get_workers(endpoint: &EndpointConfig) -> bool {
    endpoint.join_token.is_some()
        || !endpoint.workers.is_empty()
        || !endpoint.discover.is_empty()
        || !endpoint.scaling.groups.is_empty()
        || endpoint.vast.is_some()
}
