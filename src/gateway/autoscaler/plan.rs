//! Works out from the config how the workers of each of an endpoint's groups are to be started. A
//! group is a kind of worker, with its provider, its command or image, and its price.

use std::{net::SocketAddr, sync::Arc};

use crate::{
    config::{Config, Group, ProviderConfig, ScalingConfig},
    protocol::base_url::BaseUrl,
};

/// Where this gateway is, as far as its launched workers are concerned.
#[derive(Clone, PartialEq)]
pub struct GatewayAddress {
    /// The address that the public listener is bound to.
    pub listen: SocketAddr,
    /// The gateway's URL on its own machine, without TLS.
    pub local_url: BaseUrl,
    /// Whether the store (the database) is one that several gateways can share.
    pub is_store_shared: bool,
}

/// All the settings of one endpoint's controller, which starts and stops its workers. When the plan
/// changes, the controller is replaced.
#[derive(PartialEq)]
pub struct ControllerPlan {
    /// The name of the endpoint.
    pub endpoint: Arc<str>,
    pub settings: ScalingConfig,
    /// One entry for each group in `settings`, in the same order.
    pub groups: Vec<GroupPlan>,
    /// The number of this gateway's term as leader, or `None` if the store is not shared.
    pub epoch: Option<i64>,
    /// The providers of all endpoints' groups that rent at a cloud, with their keys.
    pub clouds: Vec<ProviderConfig>,
    urls: GatewayUrls,
}

/// The ways to this gateway, from which a group's plan is derived.
#[derive(PartialEq)]
struct GatewayUrls {
    address: GatewayAddress,
    public_url: Option<BaseUrl>,
    advertise: Option<BaseUrl>,
}

/// What is derived for one group.
#[derive(Clone, PartialEq)]
pub struct GroupPlan {
    /// The URL at which the group's workers join.
    pub gateway_url: BaseUrl,
    /// Whether clients reach the group's workers only through the gateway.
    pub relay: bool,
    /// A digest of the workers' definition. A worker that was launched with another is replaced.
    pub revision: String,
}

impl ControllerPlan {
    /// Makes the plan of an endpoint. An endpoint that has left the config gets a plan with no
    /// groups, so that its workers are stopped.
    pub fn new(
        config: &Config,
        endpoint: &str,
        address: &GatewayAddress,
        epoch: Option<i64>,
    ) -> Self {
        let configured = config
            .endpoints
            .iter()
            .find(|candidate| *candidate.name == *endpoint);
        let settings = configured
            .map(|endpoint| endpoint.scaling.with_fallbacks(&endpoint.fallbacks))
            .unwrap_or_default();
        let urls = GatewayUrls {
            address: address.clone(),
            public_url: config.public_url.clone(),
            advertise: config.advertise.clone(),
        };
        let endpoints = config.endpoints.iter();
        let clouds = endpoints
            .flat_map(|endpoint| &endpoint.scaling.groups)
            .filter(|group| group.provider.cloud_account().is_some())
            .map(|group| group.provider.clone());
        let groups = settings.groups.iter();
        Self {
            endpoint: endpoint.into(),
            groups: groups.map(|group| GroupPlan::new(group, &urls)).collect(),
            settings,
            epoch,
            clouds: clouds.collect(),
            urls,
        }
    }

    /// Makes the plan of a definition that is no longer in the config.
    pub fn for_group(&self, group: &Group) -> GroupPlan {
        GroupPlan::new(group, &self.urls)
    }
}

impl GroupPlan {
    fn new(group: &Group, urls: &GatewayUrls) -> Self {
        let address = &urls.address;
        let template = &group.template;
        // A hook, which is the user's own command, may start its workers on any machine, and so
        // do ssh and the clouds. So they get an address that is not local, if the config has one.
        let remote_url = match group.provider {
            ProviderConfig::Hook(_)
            | ProviderConfig::Ssh(_)
            | ProviderConfig::Vast(_)
            | ProviderConfig::Runpod(_) => urls.public_url.as_ref().or(urls.advertise.as_ref()),
            _ => None,
        };
        let gateway_url = template
            .gateway_url
            .as_ref()
            .or(remote_url)
            .unwrap_or(&address.local_url);

        // Clients on other machines can reach neither this machine's loopback address nor a
        // container's own network, so by default the gateway relays requests to workers there. A
        // worker that joins over loopback is on this machine, and is known by a loopback address.
        let joins_over_loopback = gateway_url.ip().is_some_and(|ip| ip.is_loopback());
        let has_remote_clients = !address.listen.ip().is_loopback() || urls.public_url.is_some();
        let needs_relay = (joins_over_loopback && has_remote_clients) || template.network.is_some();
        let relay = template.tunnel || template.relay.unwrap_or(needs_relay);

        // With a shared store a worker finds the other gateways by itself. A URL that comes from
        // this gateway is then left out of the revision, or each new leader would replace every
        // worker. A group's own `gateway_url` always counts, as part of its template.
        let url_in_revision = (!address.is_store_shared).then_some(gateway_url);
        Self {
            revision: group.revision(url_in_revision, relay),
            gateway_url: gateway_url.clone(),
            relay,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(listen: &str, is_store_shared: bool) -> GroupPlan {
        let listen: SocketAddr = listen.parse().unwrap();
        let address = GatewayAddress {
            listen,
            local_url: SocketAddr::from(([127, 0, 0, 1], listen.port())).into(),
            is_store_shared,
        };
        let group = Group::new("local".into(), ProviderConfig::Process, 1);
        let epoch = None;
        ControllerPlan::new(&Config::default(), "chat", &address, epoch).for_group(&group)
    }

    #[test]
    fn local_workers_are_relayed_only_if_clients_may_be_elsewhere() {
        assert!(!plan("127.0.0.1:8080", false).relay);
        assert!(plan("0.0.0.0:8080", false).relay);
    }

    #[test]
    fn another_address_changes_the_revision_only_for_a_lone_gateway() {
        let revision = |listen, is_store_shared| plan(listen, is_store_shared).revision;
        assert_ne!(
            revision("127.0.0.1:1", false),
            revision("127.0.0.1:2", false)
        );
        assert_eq!(revision("127.0.0.1:1", true), revision("127.0.0.1:2", true));
    }
}
