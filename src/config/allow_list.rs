//! The addresses at which a gateway will call a worker.
//!
//! A sidecar names its own URL. Without this check, a join token would be enough to aim the gateway at a cloud's
//! metadata service, which hands out the machine's credentials.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use ipnet::IpNet;

use crate::protocol::base_url::BaseUrl;

/// Closed unless a listed network lies wholly inside one of them, so `0.0.0.0/0` does not open them.
const CLOSED: [IpNet; 9] = [
    v4([169, 254, 0, 0], 16),
    v6([0xfe80, 0, 0, 0, 0, 0, 0, 0], 10),
    // Metadata services outside the link-local ranges: Alibaba's, Azure's host agent, and AWS's over IPv6.
    v4([100, 100, 100, 200], 32),
    v4([168, 63, 129, 16], 32),
    v6([0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254], 128),
    // No one machine: unspecified, multicast and broadcast.
    v4([0, 0, 0, 0], 8),
    v4([224, 0, 0, 0], 3),
    v6([0; 8], 128),
    v6([0xff00, 0, 0, 0, 0, 0, 0, 0], 8),
];
const NAT64: IpNet = v6([0x64, 0xff9b, 0, 0, 0, 0, 0, 0], 96);

const fn v4(octets: [u8; 4], prefix: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::from_octets(octets)), prefix)
}

const fn v6(segments: [u16; 8], prefix: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::from_segments(segments)), prefix)
}

/// The default allows every address that is not closed.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct AllowList(Option<Arc<[IpNet]>>);

impl AllowList {
    pub fn only(networks: impl IntoIterator<Item = IpNet>) -> Self {
        Self(Some(networks.into_iter().collect()))
    }

    pub fn network(text: &str) -> Result<IpNet, String> {
        let network = text
            .trim()
            .parse()
            .or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from));
        network.map_err(|_| "not a network; write it like 10.0.0.0/8".into())
    }

    /// A URL with a name passes, since a name is checked each time that it is resolved.
    pub fn check_url(&self, url: &BaseUrl) -> Result<(), String> {
        url.ip().map_or(Ok(()), |ip| self.check(ip))
    }

    pub fn check(&self, ip: IpAddr) -> Result<(), String> {
        let ip = match ip.to_canonical() {
            IpAddr::V6(wrapper) if NAT64.contains(&ip) => {
                Ipv4Addr::from_bits(wrapper.to_bits() as u32).into()
            }
            ip => ip,
        };
        let mut listed = self
            .0
            .iter()
            .flat_map(|networks| networks.iter())
            .filter(|network| network.contains(&ip));
        match CLOSED.iter().find(|closed| closed.contains(&ip)) {
            Some(closed) if !listed.any(|network| closed.contains(network)) => Err(format!(
                "{ip} is a link-local, metadata or wildcard address, which the gateway does not call; \
                 use the worker's own address, or list this one in worker_networks"
            )),
            None if self.0.is_some() && listed.next().is_none() => Err(format!(
                "{ip} is outside the gateway's worker_networks; use an address inside them, or add it"
            )),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(networks: &[&str], ip: &str) -> bool {
        let listed = AllowList::only(
            networks
                .iter()
                .map(|text| AllowList::network(text).unwrap()),
        );
        let list = if networks.is_empty() {
            AllowList::default()
        } else {
            listed
        };
        list.check(ip.parse().unwrap()).is_ok()
    }

    #[test]
    fn by_default_only_metadata_and_non_addresses_are_closed() {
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
    fn a_list_closes_everything_else() {
        assert!(allows(&["10.0.0.0/8", "192.0.2.7"], "192.0.2.7"));
        assert!(!allows(&["10.0.0.0/8"], "127.0.0.1"));
    }

    #[test]
    fn link_local_opens_only_by_name() {
        assert!(!allows(&["0.0.0.0/0"], "169.254.169.254"));
        assert!(allows(&["169.254.7.0/24"], "169.254.7.1"));
        assert!(!allows(&["169.254.7.0/24", "0.0.0.0/0"], "169.254.169.254"));
    }
}
