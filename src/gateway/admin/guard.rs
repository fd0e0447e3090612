//! Decides who may use the admin address.
//!
//! The admin token alone is not enough, because any web page can make a browser call this address:
//!
//! - A page on another site can send a request, and the browser adds a password that it remembers
//!   (cross-site request forgery). So a request's `Origin` must be the admin address's own.
//! - A site can point its own name at 127.0.0.1, and so reach a loopback address that has no token
//!   (DNS rebinding). So on loopback, a request's `Host` must be a local name.
//!
//! A name in the config's `admin_hosts` passes both checks.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use base64::{Engine as _, engine::general_purpose::STANDARD};
use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{
        AUTHORIZATION, CACHE_CONTROL, HOST, ORIGIN, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS,
    },
};

use crate::{
    config::Config,
    gateway::Gateway,
    http::request::bearer,
    protocol::{
        base_url::BaseUrl,
        error::{ApiError, Cause},
    },
};

/// Runs a request's handler if the request passes the checks. It is the middleware around every
/// admin route, and also tells browsers not to cache an answer or guess at its type.
pub async fn authorize(
    State(gateway): State<Arc<Gateway>>,
    request: Request,
    next: Next,
) -> Response {
    let checked = check(&gateway.endpoints.snapshot().config, request.headers());
    let mut response = match checked {
        Ok(()) => next.run(request).await,
        // This header makes a browser ask its user for a password.
        Err(error) if error.cause == Cause::InvalidKey => {
            ([(WWW_AUTHENTICATE, r#"Basic realm="usher""#)], error).into_response()
        }
        Err(error) => error.into_response(),
    };
    let headers = response.headers_mut();
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// Checks a request's `Host`, `Origin` and token. A missing `Host` or `Origin` passes, because a
/// web page cannot make a browser leave either out of a request that could do harm.
fn check(config: &Config, headers: &HeaderMap) -> Result<(), ApiError> {
    let host = header_text(headers, HOST);
    if config.admin_listen.ip().is_loopback()
        && let Some(host) = host
        && !is_own_host(config, host)
    {
        return Err(Cause::ForeignOrigin.because(
            "the admin address is on loopback, so call it as 127.0.0.1 or localhost, or add this \
             name to admin_hosts",
        ));
    }
    if let Some(origin) = header_text(headers, ORIGIN)
        && !is_own_origin(config, origin, host)
    {
        let message = "pages of other origins may not call the admin address";
        return Err(Cause::ForeignOrigin.because(message));
    }
    if let Some(token) = config.admin_token
        && !token.matches(bearer(headers))
        && !token.matches(basic_password(headers).as_deref())
    {
        return Err(Cause::InvalidKey.because(
            "the admin address needs the admin_token, as a Bearer token or as the password of any \
             user name",
        ));
    }
    Ok(())
}

/// Returns a header's value. A value that is not text reads as empty, and so fails its check.
fn header_text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    let value = headers.get(name)?;
    Some(value.to_str().unwrap_or_default())
}

/// Tells whether a `Host` header names this machine's loopback address or one of `admin_hosts`.
fn is_own_host(config: &Config, host: &str) -> bool {
    let Ok(url) = host.parse::<BaseUrl>() else {
        return false;
    };
    url.ip().is_some_and(|ip| ip.is_loopback())
        || url.host().as_deref() == Some("localhost")
        || is_in_admin_hosts(config, &url)
}

/// Tells whether an `Origin` header names the request's own `host` or one of `admin_hosts`.
fn is_own_origin(config: &Config, origin: &str, host: Option<&str>) -> bool {
    let Some((_scheme, origin_host)) = origin.split_once("://") else {
        return false;
    };
    Some(origin_host) == host
        || origin
            .parse()
            .is_ok_and(|url| is_in_admin_hosts(config, &url))
}

fn is_in_admin_hosts(config: &Config, url: &BaseUrl) -> bool {
    url.host()
        .is_some_and(|host| config.admin_hosts.contains(&host))
}

/// Returns the password of HTTP Basic authentication, which is how a browser sends the token.
fn basic_password(headers: &HeaderMap) -> Option<String> {
    let (scheme, encoded) = header_text(headers, AUTHORIZATION)?.split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("basic") {
        return None;
    }
    let credentials = String::from_utf8(STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (_user, password) = credentials.split_once(':')?;
    Some(password.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::secret::Digest;

    /// Returns the status of the guard's refusal, or 200 if the guard lets the request through.
    fn status(config: &Config, headers: &[(&'static str, &str)]) -> u16 {
        let headers = headers
            .iter()
            .map(|(name, value)| (HeaderName::from_static(name), value.parse().unwrap()));
        match check(config, &headers.collect()) {
            Ok(()) => 200,
            Err(error) => error.cause.status().as_u16(),
        }
    }

    #[test]
    fn on_loopback_only_its_own_hosts_and_origins_pass() {
        let config = Config {
            admin_hosts: vec!["ops.example".into()],
            ..Config::default()
        };
        for host in [
            "127.0.0.1:8081",
            "LocalHost:9999",
            "[::1]:8081",
            "ops.example",
        ] {
            let origin = format!("http://{host}");
            let headers = [("host", host), ("origin", &origin)];
            assert_eq!(status(&config, &headers), 200, "{host}");
        }
        for host in [
            "evil.example:8081",
            "127.0.0.1.evil.example",
            "localhost@evil.example",
            "0.0.0.0:8081",
            "",
        ] {
            assert_eq!(status(&config, &[("host", host)]), 403, "{host}");
        }
        for origin in ["null", "http://evil.example", "http://127.0.0.1:3000"] {
            let headers = [("host", "127.0.0.1:8081"), ("origin", origin)];
            assert_eq!(status(&config, &headers), 403, "{origin}");
        }
    }

    #[test]
    fn off_loopback_the_token_is_needed_and_is_of_no_use_to_a_foreign_page() {
        let config = Config {
            admin_listen: ([0; 4], 8081).into(),
            admin_token: Some(Digest::of("a:b")),
            ..Config::default()
        };
        let credentials = format!("Basic {}", STANDARD.encode("me:a:b"));
        let host = ("host", "gw:8081");
        let basic = ("authorization", credentials.as_str());
        let bearer = ("authorization", "Bearer a:b");
        let foreign_origin = ("origin", "http://evil.example");

        assert_eq!(status(&config, &[host]), 401);
        assert_eq!(status(&config, &[host, bearer]), 200);
        assert_eq!(status(&config, &[host, basic]), 200);
        assert_eq!(status(&config, &[host, basic, foreign_origin]), 403);
    }
}
