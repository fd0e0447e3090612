//! The origins of the web pages that may call usher from a browser (CORS).

use std::str::FromStr;

use http::HeaderValue;
use url::Url;

/// One entry of `cors_origins`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CorsOrigin {
    /// Every origin, which is written `*`.
    Any,
    /// One origin, as a browser sends it: in lower case, with no default port and no final slash.
    Exactly(HeaderValue),
}

impl FromStr for CorsOrigin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim() == "*" {
            return Ok(Self::Any);
        }
        exact_origin(text)
            .map(Self::Exactly)
            .ok_or("not an origin; write it like https://app.example.com, or * for all")
    }
}

/// Returns the `Origin` header for a URL, or `None` if it has a path, a `*` or no web origin.
fn exact_origin(text: &str) -> Option<HeaderValue> {
    let url = Url::parse(text).ok()?;
    let origin = url.origin();
    if url.path() != "/" || text.contains('*') || !origin.is_tuple() {
        return None;
    }
    origin.ascii_serialization().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_is_spelled_as_browsers_send_it() {
        assert_eq!(
            "HTTPS://App.test:443/".parse(),
            Ok(CorsOrigin::Exactly(HeaderValue::from_static(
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
            assert!(text.parse::<CorsOrigin>().is_err(), "{text}");
        }
    }
}
