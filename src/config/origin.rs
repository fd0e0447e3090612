//! A web page's origin, for CORS.

use std::str::FromStr;

use http::HeaderValue;
use url::Url;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Origin {
    Any,
    /// As a browser writes it: in lower case, with no default port and no slash at the end.
    Exactly(HeaderValue),
}

impl FromStr for Origin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim() == "*" {
            return Ok(Self::Any);
        }
        let url = Url::parse(text)
            .ok()
            .filter(|url| url.path() == "/" && !text.contains('*'));
        let origin = url.map(|url| url.origin()).filter(url::Origin::is_tuple);
        let header = origin.and_then(|origin| origin.ascii_serialization().parse().ok());
        header
            .map(Self::Exactly)
            .ok_or("not an origin; write it like https://app.example.com, or * for all")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_is_spelled_as_browsers_send_it() {
        assert_eq!(
            "HTTPS://App.test:443/".parse(),
            Ok(Origin::Exactly(HeaderValue::from_static(
                "https://app.test"
            )))
        );
        for text in [
            "app.test",
            "localhost:3000",
            "https://app.test/page",
            "https://*.app.test",
            "null",
            "",
        ] {
            assert!(text.parse::<Origin>().is_err(), "{text}");
        }
    }
}
