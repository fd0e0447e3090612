//! The addresses at which a gateway will call a worker.
//!
//! A sidecar names its own URL. Without this check, a join token would be enough to aim the gateway
//! at a cloud's metadata service, which hands out the machine's credentials (server-side request
//! forgery).

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use ipnet::IpNet;

use crate::protocol::base_url::BaseUrl;

/// The ranges that the gateway does not call. Only a listed network that lies wholly inside such a
/// range overrides it, so listing `0.0.0.0/0` does not.
const BLOCKED: [IpNet; 9] = [
    // The link-local ranges, where most clouds have their metadata service.
    v4([169, 254, 0, 0], 16),
    v6([0xfe80, 0, 0, 0, 0, 0, 0, 0], 10),
    // Metadata services elsewhere: Alibaba's, Azure's host agent, and AWS's over IPv6.
    v4([100, 100, 100, 200], 32),
    v4([168, 63, 129, 16], 32),
    v6([0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254], 128),
    // Addresses that name no single machine: unspecified, multicast and broadcast.
    v4([0, 0, 0, 0], 8),
    v4([224, 0, 0, 0], 3),
    v6([0; 8], 128),
    v6([0xff00, 0, 0, 0, 0, 0, 0, 0], 8),
];
/// The IPv6 prefix whose last 32 bits are an IPv4 address that a NAT64 router forwards to.
const NAT64: IpNet = v6([0x64, 0xff9b, 0, 0, 0, 0, 0, 0], 96);

const fn v4(octets: [u8; 4], prefix: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::from_octets(octets)), prefix)
}

const fn v6(segments: [u16; 8], prefix: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::from_segments(segments)), prefix)
}

/// The networks of `worker_networks`. The default, which has no list, allows every address outside
/// [`BLOCKED`].
#[derive(Debug, Clone, Default, PartialEq)]
pub struct AllowList(Option<Arc<[IpNet]>>);

impl AllowList {
    /// Allows these networks and nothing else.
    pub fn only(networks: impl IntoIterator<Item = IpNet>) -> Self {
        Self(Some(networks.into_iter().collect()))
    }

    /// Parses a network in CIDR notation, or a single address.
    pub fn parse_network(text: &str) -> Result<IpNet, String> {
        let text = text.trim();
        text.parse()
            .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
            .map_err(|_| "not a network; write it like 10.0.0.0/8".into())
    }

    /// Checks a URL whose host is an IP address. A host name passes, because its addresses are
    /// checked each time that it is resolved.
    pub fn check_url(&self, url: &BaseUrl) -> Result<(), String> {
        url.ip().map_or(Ok(()), |ip| self.check(ip))
    }

    /// Checks that the gateway may call `ip`. An error says why not, and how to allow it.
    pub fn check(&self, ip: IpAddr) -> Result<(), String> {
        let ip = unwrap_ipv4(ip);
        let networks = self.0.as_deref().unwrap_or_default();
        let mut matching = networks.iter().filter(|network| network.contains(&ip));
        if let Some(blocked) = BLOCKED.iter().find(|blocked| blocked.contains(&ip)) {
            if !matching.any(|network| blocked.contains(network)) {
                return Err(format!(
                    "{ip} is a link-local, metadata or wildcard address, \
                     which the gateway does not call; \
                     use the worker's own address, or list this one in worker_networks"
                ));
            }
        } else if self.0.is_some() && matching.next().is_none() {
            return Err(format!(
                "{ip} is outside the gateway's worker_networks; \
                 use an address inside them, or add it"
            ));
        }
        Ok(())
    }
}

/// Returns the IPv4 address inside an IPv4-mapped or NAT64 address, and any other address as it is.
fn unwrap_ipv4(ip: IpAddr) -> IpAddr {
    match ip.to_canonical() {
        IpAddr::V6(wrapper) if NAT64.contains(&ip) => {
            Ipv4Addr::from_bits(wrapper.to_bits() as u32).into()
        }
        ip => ip,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(networks: &[&str], ip: &str) -> bool {
        let listed = AllowList::only(
            networks
                .iter()
                .map(|text| AllowList::parse_network(text).unwrap()),
        );
        let list = if networks.is_empty() {
            AllowList::default()
        } else {
            listed
        };
        list.check(ip.parse().unwrap()).is_ok()
    }

    #[test]
    fn by_default_only_metadata_and_wildcard_addresses_are_blocked() {
        for ip in [
            "127.0.0.1",
            "10.1.2.3",
            "100.100.1.1",
            "203.0.113.9",
            "::1",
            "fd00::1",
            "::ffff:10.0.0.1",
        ] {
            assert!(allows(&[], ip), "{ip}");
        }
        let metadata = [
            "169.254.169.254",
            "::ffff:169.254.169.254",
            "64:ff9b::a9fe:a9fe",
            "fd00:ec2::254",
        ];
        for ip in metadata.into_iter().chain([
            "fe80::1",
            "100.100.100.200",
            "0.0.0.0",
            "::",
            "255.255.255.255",
        ]) {
            assert!(!allows(&[], ip), "{ip}");
        }
    }

    #[test]
    fn a_list_blocks_everything_outside_it() {
        assert!(allows(&["10.0.0.0/8", "192.0.2.7"], "192.0.2.7"));
        assert!(!allows(&["10.0.0.0/8"], "127.0.0.1"));
    }

    #[test]
    fn a_link_local_address_is_allowed_only_by_a_network_inside_that_range() {
        assert!(!allows(&["0.0.0.0/0"], "169.254.169.254"));
        assert!(allows(&["169.254.7.0/24"], "169.254.7.1"));
        assert!(!allows(&["169.254.7.0/24", "0.0.0.0/0"], "169.254.169.254"));
    }
}
