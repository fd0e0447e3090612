//! Who may use the admin address.
//!
//! Any web page can make a browser call a loopback address, or send a password that the browser remembers. So the
//! `Host` and the `Origin` are checked as well as the token.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use base64::{Engine as _, engine::general_purpose::STANDARD};
use http::{
    HeaderMap, HeaderValue,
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

pub async fn admit(State(gateway): State<Arc<Gateway>>, request: Request, next: Next) -> Response {
    let verdict = check(&gateway.endpoints.snapshot().config, request.headers());
    let mut response = match verdict {
        Ok(()) => next.run(request).await,
        Err(error) if error.cause == Cause::InvalidKey => {
            ([(WWW_AUTHENTICATE, r#"Basic realm="usher""#)], error).into_response()
        }
        Err(error) => error.into_response(),
    };
    response
        .headers_mut()
        .insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
        .headers_mut()
        .insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

fn check(config: &Config, headers: &HeaderMap) -> Result<(), ApiError> {
    let text = |name| {
        headers
            .get(name)
            .map(|value| value.to_str().unwrap_or_default())
    };
    let is_listed = |url: &BaseUrl| {
        url.host()
            .is_some_and(|host| config.admin_hosts.contains(&host))
    };
    let is_local = |url: &BaseUrl| {
        url.ip().is_some_and(|ip| ip.is_loopback()) || url.host().as_deref() == Some("localhost")
    };
    let is_own_host = |host: &str| {
        host.parse()
            .is_ok_and(|url| is_local(&url) || is_listed(&url))
    };
    if config.admin_listen.ip().is_loopback() && !text(HOST).is_none_or(is_own_host) {
        let message = "the admin address is on loopback, so call it as 127.0.0.1 or localhost, or add this name to admin_hosts";
        return Err(Cause::ForeignOrigin.because(message));
    }
    let is_own_page = |origin: &str| {
        origin.split_once("://").is_some_and(|(_, host)| {
            Some(host) == text(HOST) || origin.parse().is_ok_and(|url| is_listed(&url))
        })
    };
    if !text(ORIGIN).is_none_or(is_own_page) {
        return Err(
            Cause::ForeignOrigin.because("pages of other origins may not call the admin address")
        );
    }
    if config.admin_token.is_some_and(|token| {
        !token.matches(bearer(headers)) && !token.matches(password(headers).as_deref())
    }) {
        let message = "the admin address needs the admin_token, as a Bearer token or as the password of any user name";
        return Err(Cause::InvalidKey.because(message));
    }
    Ok(())
}

/// As a browser sends it.
fn password(headers: &HeaderMap) -> Option<String> {
    let (scheme, encoded) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let decoded = String::from_utf8(STANDARD.decode(encoded.trim()).ok()?).ok()?;
    decoded
        .split_once(':')
        .filter(|_| scheme.eq_ignore_ascii_case("basic"))
        .map(|(_, password)| password.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::secret::Digest;

    fn status(config: &Config, headers: &[(&'static str, &str)]) -> u16 {
        let headers = headers
            .iter()
            .map(|(name, value)| (http::HeaderName::from_static(name), value.parse().unwrap()));
        check(config, &headers.collect())
            .map_or_else(|error| error.cause.status().as_u16(), |()| 200)
    }

    #[test]
    fn on_loopback_only_its_own_names_and_pages_get_in() {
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
            assert_eq!(
                status(
                    &config,
                    &[("host", host), ("origin", &format!("http://{host}"))]
                ),
                200,
                "{host}"
            );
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
            assert_eq!(
                status(&config, &[("host", "127.0.0.1:8081"), ("origin", origin)]),
                403,
                "{origin}"
            );
        }
    }

    #[test]
    fn off_loopback_the_token_is_needed_and_is_of_no_use_to_a_foreign_page() {
        let config = Config {
            admin_listen: ([0; 4], 8081).into(),
            admin_token: Some(Digest::of("a:b")),
            ..Config::default()
        };
        let (host, basic) = (
            ("host", "gw:8081"),
            (
                "authorization",
                &*format!("Basic {}", STANDARD.encode("me:a:b")),
            ),
        );
        let cases: [&[_]; 4] = [
            &[host],
            &[host, ("authorization", "Bearer a:b")],
            &[host, basic],
            &[host, basic, ("origin", "http://evil.example")],
        ];
        assert_eq!(
            cases.map(|headers| status(&config, headers)),
            [401, 200, 200, 403]
        );
    }
}
