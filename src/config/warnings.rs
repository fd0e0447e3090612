//! Warnings about a config that is valid but probably not what its author meant.

use super::{
    Config, KeyConfig,
    database::Database,
    endpoint::EndpointConfig,
    fallback::Fallback,
    group::{Group, ProviderConfig},
    split::Share,
};
use crate::protocol::{base_url::BaseUrl, budget::Budgets, usage::TokenPrices};

/// The variable that says in which order CUDA numbers a machine's GPUs.
pub const CUDA_DEVICE_ORDER: &str = "CUDA_DEVICE_ORDER";

impl Config {
    /// Returns a sentence for each setting that is allowed but is probably a mistake.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.shares_store() {
            self.warn_about_advertise(&mut warnings);
        }
        for endpoint in &self.endpoints {
            let name = &endpoint.name;
            let is_served_elsewhere =
                endpoint.split.total() >= Share::ALL || !endpoint.fallbacks.is_empty();
            if !can_get_workers(endpoint) && !is_served_elsewhere {
                warnings.push(format!(
                    "endpoint `{name}` can get no workers; \
                     add a join_token, [[endpoints.workers]] or [[endpoints.groups]]"
                ));
            }
            for group in &endpoint.scaling.groups {
                self.warn_about_group(endpoint, group, &mut warnings);
            }
            let fallbacks = endpoint.fallbacks.iter();
            warnings.extend(fallbacks.filter_map(|fallback| spend_warning(name, fallback)));
            if !self.keys.iter().any(|key| key.may_use(name)) && !self.is_link_target(name) {
                warnings.push(format!(
                    "no key in the config may use endpoint `{name}`; \
                     add one under [[keys]], or with `usher keys create`"
                ));
            }
            if is_free_by_omission(endpoint)
                && let Some(owner) = self.dollar_budget_on(name)
            {
                warnings.push(format!(
                    "endpoint `{name}` has neither token prices nor priced workers, so using it \
                     never reaches the dollar budget of {owner}; \
                     set input_price and output_price, or give its workers a price"
                ));
            }
        }
        warnings
    }

    /// Names the first key or team that has a budget in dollars and may use the endpoint.
    fn dollar_budget_on(&self, endpoint: &str) -> Option<String> {
        let is_link_target = self.is_link_target(endpoint);
        let may_use = |key: &KeyConfig| is_link_target || key.may_use(endpoint);
        for key in &self.keys {
            if counts_dollars(&key.settings.budgets) && may_use(key) {
                return Some(format!("key `{}`", key.name));
            }
        }
        for team in &self.teams {
            let is_member = |key: &&KeyConfig| key.settings.team.as_ref() == Some(&team.name);
            let mut members = self.keys.iter().filter(is_member).peekable();
            // A team with no key in the file has its keys in the store, where any may use it.
            if counts_dollars(&team.budgets) && (members.peek().is_none() || members.any(may_use)) {
                return Some(format!("team `{}`", team.name));
            }
        }
        None
    }

    /// Tells whether a split or a fallback leads to the endpoint, so that other endpoints' keys reach it.
    fn is_link_target(&self, name: &str) -> bool {
        self.endpoints
            .iter()
            .flat_map(EndpointConfig::linked_endpoints)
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
        warnings.extend(port_warning(group));
        if !self.has_cuda_device_order {
            warnings.extend(gpu_order_warning(group));
        }
    }
}

/// Warns of a local group whose engines are not told their port.
fn port_warning(group: &Group) -> Option<String> {
    let template = &group.template;
    if template.port.is_some() || template.command.iter().any(|word| word.contains("{port}")) {
        return None;
    }
    let mut warning = format!(
        "group `{}` has no {{port}} in its command and no `port`, \
         so its engine has to listen on 8000",
        group.name
    );
    if group.max_workers > 1 && template.network.is_none() {
        warning += ", and only one of its workers can run; add {port}, or set max_workers = 1";
    }
    Some(warning)
}

/// Warns of processes whose `gpus` are numbers in CUDA's own order, which puts the fastest card
/// first. usher does not set the order itself, since that would move existing workers to other cards.
/// Docker numbers GPUs as `nvidia-smi` does.
fn gpu_order_warning(group: &Group) -> Option<String> {
    let template = &group.template;
    let mut texts = template.env.keys().chain(&template.command);
    let sets_order = texts.any(|text| text.contains(CUDA_DEVICE_ORDER));
    let has_numbers = group.gpus.iter().any(|gpu| gpu.parse::<u32>().is_ok());
    (group.provider == ProviderConfig::Process && has_numbers && !sets_order).then(|| {
        format!(
            "group `{}` lists gpus by number, and on a machine with different cards CUDA numbers \
             them otherwise than nvidia-smi; put {CUDA_DEVICE_ORDER} = \"PCI_BUS_ID\" in its env, \
             or list UUIDs",
            group.name
        )
    })
}

/// Warns of a hosted API whose spend is not recorded, or has no bound. Prices that are written as 0
/// say that it is free.
fn spend_warning(endpoint: &str, fallback: &Fallback) -> Option<String> {
    let api = fallback.hosted()?;
    let subject = format!("fallback `{}` of endpoint `{endpoint}`", fallback.name);
    if !api.has_prices {
        return Some(format!(
            "{subject} has no prices, so its spend is neither recorded nor capped; \
             set input_price, output_price and dollars_per_day, or both prices to 0 if it is free"
        ));
    }
    let is_free = api.prices == TokenPrices::default();
    (!is_free && api.dollars_per_day.is_none())
        .then(|| format!("{subject} has no cap on its spend; set dollars_per_day"))
}

/// Tells whether the endpoint has any source of workers.
fn can_get_workers(endpoint: &EndpointConfig) -> bool {
    endpoint.join_token.is_some()
        || !endpoint.workers.is_empty()
        || !endpoint.discover.is_empty()
        || !endpoint.scaling.groups.is_empty()
        || endpoint.vast.is_some()
}

/// Tells whether the endpoint's usage is certain to cost nothing, although the file does not say
/// so. A sidecar that joins by itself and a discovered pod may each bring a price of their own.
fn is_free_by_omission(endpoint: &EndpointConfig) -> bool {
    if endpoint.token_prices.is_some()
        || endpoint.join_token.is_some()
        || !endpoint.discover.is_empty()
        || !can_get_workers(endpoint)
    {
        return false;
    }
    let mut prices: Vec<f64> = endpoint.workers.iter().map(|worker| worker.price).collect();
    prices.extend(endpoint.scaling.groups.iter().map(|group| group.price));
    if let Some(vast) = &endpoint.vast {
        prices.push(vast.price);
        prices.extend(vast.prices.values());
    }
    prices.iter().all(|price| *price == 0.0)
}

fn counts_dollars(budgets: &Budgets) -> bool {
    budgets.dollars_per_day.is_some() || budgets.dollars_per_month.is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::parse;

    /// Returns the warnings about a group with these keys, where only the variable `set` is set.
    fn group_warnings(keys: &str, set: &str) -> String {
        let file = format!("[[endpoints]]\nname = 'e'\n[[endpoints.groups]]\nname = 'g'\n{keys}");
        let env = |name: &str, _| (name == set).then(|| "PCI_BUS_ID".into());
        parse(file.as_bytes(), &env).unwrap().warnings().join("\n")
    }

    #[test]
    fn numbered_gpus_of_processes_need_an_order() {
        let process = "provider = 'process'\ncommand = ['vllm', '{port}']";
        let order = "env = { CUDA_DEVICE_ORDER = 'PCI_BUS_ID' }";
        for (keys, set, warns) in [
            (format!("{process}\ngpus = [0]"), "", true),
            (format!("{process}\ngpus = [0]"), CUDA_DEVICE_ORDER, false),
            (format!("{process}\ngpus = [0]\n{order}"), "", false),
            (format!("{process}\ngpus = ['GPU-8932f937']"), "", false),
            (
                "provider = 'docker'\nimage = 'i'\ngpus = [0]".into(),
                "",
                false,
            ),
        ] {
            let warnings = group_warnings(&keys, set);
            assert_eq!(warnings.contains(CUDA_DEVICE_ORDER), warns, "{keys}");
        }
    }

    #[test]
    fn several_workers_on_one_machine_need_ports_of_their_own() {
        for (keys, warns) in [
            ("command = ['vllm']\nmax_workers = 2", true),
            ("command = ['vllm']\nmax_workers = 1", false),
            ("command = ['vllm', '{port}']\nmax_workers = 2", false),
        ] {
            let warnings = group_warnings(&format!("provider = 'process'\n{keys}"), "");
            assert_eq!(
                warnings.contains("only one of its workers"),
                warns,
                "{keys}"
            );
        }
    }
}
