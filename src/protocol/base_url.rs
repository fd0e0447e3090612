//! A server's base URL, to which routes such as `/health` are appended.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use url::{Host, Url};

use super::ids::WorkerId;

/// The longest URL, in bytes. A worker names its own URL, which tickets and logs then repeat.
const MAX_LEN: usize = 512;
/// The start of the URL of a worker behind a tunnel. No name under `.invalid` ever resolves.
const TUNNEL_PREFIX: &str = "http://tunnel.invalid/";

/// An `http` or `https` URL with no trailing slash, query or password, so it is safe to extend and
/// to log.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct BaseUrl(Arc<str>);

impl BaseUrl {
    /// Makes the URL that stands for a worker behind a tunnel, which has no address.
    pub fn of_tunnel(worker: &WorkerId) -> Self {
        Self(format!("{TUNNEL_PREFIX}{worker}").into())
    }

    pub fn is_tunnel(&self) -> bool {
        self.0.starts_with(TUNNEL_PREFIX)
    }

    /// Returns the URL for people to read, which for a worker behind a tunnel is just `tunnel`.
    pub fn or_tunnel(&self) -> &str {
        if self.is_tunnel() { "tunnel" } else { &self.0 }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the full URL of `route`, which starts with `/`.
    pub fn join(&self, route: &str) -> String {
        format!("{self}{route}")
    }

    /// Returns the host with any port, and the path: `("gpu1:8000", "/llm")`.
    pub fn authority_and_path(&self) -> (&str, &str) {
        let scheme = if self.is_tls() { "https://" } else { "http://" };
        let rest = &self.0[scheme.len()..];
        rest.split_at(rest.find('/').unwrap_or(rest.len()))
    }

    /// Returns this URL without a final `/v1`. OpenAI clients are configured with that suffix, and
    /// people paste the same URL where usher asks for an engine's root.
    pub fn engine_root(&self) -> Self {
        let root = self
            .0
            .strip_suffix("/v1")
            // In `http://v1`, the `v1` is the host.
            .filter(|root| !root.ends_with('/'))
            .unwrap_or(&self.0);
        Self(root.into())
    }

    /// Returns the host if it is an IP address, and `None` if it is a name.
    pub fn ip(&self) -> Option<IpAddr> {
        match Url::parse(&self.0).ok()?.host()? {
            Host::Ipv4(ip) => Some(ip.into()),
            Host::Ipv6(ip) => Some(ip.into()),
            Host::Domain(_) => None,
        }
    }

    /// Returns the host as a certificate names it, without the brackets of an IPv6 address.
    pub fn host(&self) -> Option<String> {
        let url = Url::parse(&self.0).ok()?;
        Some(url.host_str()?.trim_matches(['[', ']']).into())
    }

    /// Returns this URL with the scheme `https` if `tls` is set, and otherwise unchanged.
    pub fn with_tls_if(&self, tls: bool) -> Self {
        match self.0.strip_prefix("http://") {
            Some(rest) if tls => Self(format!("https://{rest}").into()),
            _ => self.clone(),
        }
    }

    pub fn is_tls(&self) -> bool {
        self.0.starts_with("https://")
    }

    pub fn with_port(&self, port: u16) -> Option<Self> {
        let mut url = Url::parse(&self.0).ok()?;
        url.set_port(Some(port)).ok()?;
        url.as_str().parse().ok()
    }

    /// Returns the port, which is 80 or 443 if the URL names none.
    pub fn port(&self) -> Option<u16> {
        Url::parse(&self.0).ok()?.port_or_known_default()
    }
}

impl From<SocketAddr> for BaseUrl {
    fn from(address: SocketAddr) -> Self {
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        Self(format!("http://{address}").into())
    }
}

/// Also accepts a host with no scheme (taken as `http`), a bare port (on loopback), and a `ws://`
/// or `wss://` URL (turned into `http://` or `https://`).
impl FromStr for BaseUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // A WebSocket starts as an HTTP request to the same URL.
        let text = text
            .trim()
            .replacen("ws://", "http://", 1)
            .replacen("wss://", "https://", 1);
        // A bare number is a port on loopback, as for --listen. Read as a host, 8000 would be the
        // address 0.0.31.64.
        let text = if text.parse::<u16>().is_ok() {
            format!("127.0.0.1:{text}")
        } else {
            text
        };
        let url = if text.contains("://") {
            Url::parse(&text)
        } else {
            Url::parse(&format!("http://{text}"))
        };
        let url = url
            .map_err(|error| format!("not a URL ({error}); write it like http://10.0.0.5:8000"))?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err("the URL must start with http:// or https://".into());
        }
        if !url.username().is_empty() || url.password().is_some() {
            return Err(
                "the URL must not hold a user or password; keys have settings of their own".into(),
            );
        }
        if url.query().is_some() || url.fragment().is_some() {
            return Err("the URL must not hold `?` or `#`, since routes are appended to it".into());
        }
        if url.as_str().len() > MAX_LEN {
            return Err(format!("the URL is longer than {MAX_LEN} characters"));
        }
        Ok(Self(url.as_str().trim_end_matches('/').into()))
    }
}

impl TryFrom<String> for BaseUrl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(text: &str) -> BaseUrl {
        text.parse().unwrap()
    }

    #[test]
    fn urls_are_read_as_people_type_them() {
        assert_eq!(url(" gpu1:8000/ ").as_str(), "http://gpu1:8000");
        assert_eq!(url("8000").as_str(), "http://127.0.0.1:8000");
        assert_eq!(
            url("HTTPS://GPU1/llm/").join("/health"),
            "https://gpu1/llm/health"
        );
        assert_eq!(
            url("http://gpu1:8000/v1/").engine_root().as_str(),
            "http://gpu1:8000"
        );
        assert_eq!(url("http://v1").engine_root().as_str(), "http://v1");
    }

    #[test]
    fn an_address_is_recognised_however_it_is_spelled() {
        for text in [
            "http://127.0.0.1",
            "http://2130706433",
            "http://0x7f.1",
            "http://0177.0.0.1",
        ] {
            assert_eq!(url(text).ip(), Some([127, 0, 0, 1].into()), "{text}");
        }
    }

    #[test]
    fn a_password_is_refused_without_being_repeated() {
        assert!(
            !"http://me:hunter2@gpu1"
                .parse::<BaseUrl>()
                .unwrap_err()
                .contains("hunter2")
        );
    }
}
