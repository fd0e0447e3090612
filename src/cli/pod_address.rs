//! Lets the same Kubernetes manifests work whether pods have IPv4 or IPv6 addresses.
//!
//! A manifest is written before its pod has an address. So it can neither choose between `0.0.0.0`
//! and `[::]`, nor put brackets around an IPv6 address in `http://$(USHER_POD_IP):8080`.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    str::FromStr,
};

use clap::builder::TypedValueParser;

use super::secret_parser::secret_parser;
use crate::protocol::{base_url::BaseUrl, control::POD_IP_VARIABLE};

/// Returns the parser of `--advertise`, which also takes an IPv6 address and port without brackets.
pub fn advertised_url_parser() -> impl TypedValueParser<Value = BaseUrl> {
    secret_parser::<AdvertisedUrl>().map(|advertised| advertised.0)
}

/// Returns the address to listen on in place of `address`. In a pod with an IPv6 address, `0.0.0.0`
/// becomes `[::]`, which on Linux takes both kinds of connection.
pub fn listen_address(address: SocketAddr) -> SocketAddr {
    let pod_ip = std::env::var(POD_IP_VARIABLE).unwrap_or_default();
    listen_address_in_pod(address, &pod_ip)
}

fn listen_address_in_pod(address: SocketAddr, pod_ip: &str) -> SocketAddr {
    if address.ip() == Ipv4Addr::UNSPECIFIED && pod_ip.parse::<Ipv6Addr>().is_ok() {
        return (Ipv6Addr::UNSPECIFIED, address.port()).into();
    }
    address
}

#[derive(Clone)]
struct AdvertisedUrl(BaseUrl);

impl FromStr for AdvertisedUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let url = with_brackets(text).unwrap_or_else(|| text.into());
        url.parse().map(Self)
    }
}

/// Returns `SCHEME://[IP]:PORT` if `url` is that without the brackets.
fn with_brackets(url: &str) -> Option<String> {
    let (scheme, authority) = url.split_once("://")?;
    let (ip, port) = authority.rsplit_once(':')?;
    let ip: Ipv6Addr = ip.parse().ok()?;
    Some(format!("{scheme}://[{ip}]:{port}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pods_address_of_either_kind_can_be_put_into_a_url() {
        for (written, meant) in [
            ("http://10.0.0.5:9001", "http://10.0.0.5:9001"),
            ("https://fd00::5:9001", "https://[fd00::5]:9001"),
            ("http://fd00:::9001", "http://[fd00::]:9001"),
            ("http://[fd00::5]:9001", "http://[fd00::5]:9001"),
        ] {
            assert_eq!(written.parse::<AdvertisedUrl>().unwrap().0.as_str(), meant);
        }
    }

    #[test]
    fn only_every_ipv4_interface_in_an_ipv6_pod_is_changed() {
        for (address, pod_ip, expected) in [
            ("0.0.0.0:80", "fd00::5", "[::]:80"),
            ("0.0.0.0:80", "10.0.0.5", "0.0.0.0:80"),
            ("0.0.0.0:80", "", "0.0.0.0:80"),
            ("127.0.0.1:80", "fd00::5", "127.0.0.1:80"),
        ] {
            let address = listen_address_in_pod(address.parse().unwrap(), pod_ip);
            assert_eq!(address.to_string(), expected);
        }
    }
}
