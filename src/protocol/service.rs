//! An HTTP service (`backend = "http"`): any server that is no inference engine, of which clients may
//! call only the listed routes.
//!
//! A service may decode and normalize a path in ways that usher cannot know. So a path is compared
//! as it was sent and passed on unchanged, and the part that a `*` stands for must mean the same
//! under any such treatment. For example, `GET /files/*` opens `/files/2027/a%20b.png`, but not
//! `/files/../admin`, `/files/%2e%2e/admin`, `/files/..;/admin` or `/files//admin`.

use std::{fmt, str::FromStr};

use http::Method;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::error::{ApiError, Cause};
use crate::text::excerpt;

/// The value of `backend` that makes an endpoint an HTTP service.
pub const HTTP_BACKEND: &str = "http";
/// The cost of a request to a service whose client states none.
pub const DEFAULT_SERVICE_COST: u32 = 1;
const METHODS: [&str; 5] = ["GET", "POST", "PUT", "PATCH", "DELETE"];
const WILDCARD: &str = "*";
/// How much of a client's path an error quotes, in characters.
const MAX_QUOTED_PATH: usize = 100;

/// What workers need to know about the service that they stand in front of.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Service {
    pub routes: Vec<ServiceRoute>,
    /// The routes whose requests may be sent again although they may have had an effect. That is
    /// always allowed for GET.
    pub retry_routes: Vec<ServiceRoute>,
    /// The path that has to answer GET with a 2xx. Without one, any answer at `/` below 500 will do.
    pub health_path: Option<String>,
}

/// A method and a path. A `*` stands for one segment of the path, and a final one for all the rest.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ServiceRoute {
    method: String,
    path: String,
}

impl Service {
    /// Refuses a request that is not for one of the listed routes.
    pub fn check(&self, method: &Method, path: &str) -> Result<(), ApiError> {
        check_listed(&self.routes, method, path)
    }

    /// Tells whether each route of `other` is listed here too, in the same words.
    pub fn lists_all_of(&self, other: &Self) -> bool {
        other.routes.iter().all(|route| self.routes.contains(route))
    }

    /// Tells whether a request may be sent again after it has reached the service.
    pub fn may_repeat(&self, method: &Method, path: &str) -> bool {
        let mut retry_routes = self.retry_routes.iter();
        method == Method::GET || retry_routes.any(|route| route.matches(method, path))
    }

    pub fn describe_routes(&self) -> String {
        describe(&self.routes)
    }
}

/// Refuses a request that is not for one of `routes`.
pub fn check_listed(routes: &[ServiceRoute], method: &Method, path: &str) -> Result<(), ApiError> {
    if routes.iter().any(|route| route.matches(method, path)) {
        return Ok(());
    }
    let cause = if routes.iter().any(|route| route.matches_path(path)) {
        Cause::MethodNotAllowed
    } else {
        Cause::RouteNotFound
    };
    let asked = excerpt(&format!("{method} {path}"), MAX_QUOTED_PATH);
    Err(cause.because(format!(
        "there is no route {asked}; this service has {}",
        describe(routes)
    )))
}

fn describe(routes: &[ServiceRoute]) -> String {
    let routes: Vec<_> = routes.iter().map(ToString::to_string).collect();
    routes.join(", ")
}

impl ServiceRoute {
    fn matches(&self, method: &Method, path: &str) -> bool {
        self.method == method.as_str() && self.matches_path(path)
    }

    fn matches_path(&self, path: &str) -> bool {
        let mut segments = path.split('/');
        let all_match = self.path.split('/').all(|expected| match segments.next() {
            Some(segment) if expected == WILDCARD => is_plain_segment(segment),
            Some(segment) => segment == expected,
            None => false,
        });
        let takes_rest = self.path.ends_with(WILDCARD);
        all_match && segments.all(|extra| takes_rest && is_plain_segment(extra))
    }
}

/// Tells whether a segment of a path names one file or resource, however a server reads it.
fn is_plain_segment(segment: &str) -> bool {
    let Ok(decoded) = percent_decode_str(segment).decode_utf8() else {
        return false;
    };
    // A `%` that is left would become something else in a server that decodes twice. Java's servers
    // cut a segment at `;`, and Windows drops the dots and spaces that end a name.
    let is_special = |char: char| char.is_control() || "/\\%?#;".contains(char);
    !decoded.contains(is_special) && !decoded.trim_matches(['.', ' ']).is_empty()
}

/// Checks a path that the config names, such as `health_path`.
pub fn parse_path(text: &str) -> Result<String, String> {
    let Some(relative) = text.strip_prefix('/') else {
        return Err("a path starts with `/`".into());
    };
    let is_valid = |segment: &str| {
        segment.bytes().all(|byte| byte.is_ascii_graphic()) && is_plain_segment(segment)
    };
    if !relative.split_terminator('/').all(is_valid) {
        return Err(
            "a path has no query, no `..` and no `//`, and writes other characters as in a URL, \
             like %20"
                .into(),
        );
    }
    Ok(text.into())
}

impl FromStr for ServiceRoute {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let words: Vec<_> = text.split_whitespace().collect();
        let [method, path] = words[..] else {
            return Err(r#"a route is a method and a path, like "POST /render""#.into());
        };
        let method = method.to_uppercase();
        if !METHODS.contains(&method.as_str()) {
            return Err(format!("the method is one of {}", METHODS.join(", ")));
        }
        let is_misplaced = |segment: &str| {
            segment.contains(['{', '}']) || (segment.contains(WILDCARD) && segment != WILDCARD)
        };
        if path.split('/').any(is_misplaced) {
            return Err(
                "write a variable part of a path as a `*` between slashes, like /jobs/*/status or \
                 /files/*"
                    .into(),
            );
        }
        let path = parse_path(path)?;
        Ok(Self { method, path })
    }
}

impl fmt::Display for ServiceRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.method, self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn service() -> Service {
        let parse = |routes: &[&str]| routes.iter().map(|route| route.parse().unwrap()).collect();
        Service {
            routes: parse(&["post /render", "GET /files/*", "PUT /jobs/*/state", "GET /"]),
            retry_routes: parse(&["PUT /jobs/*/state"]),
            health_path: None,
        }
    }

    #[test]
    fn listed_routes_pass() {
        for (method, path) in [
            (Method::POST, "/render"),
            (Method::GET, "/"),
            (Method::GET, "/files/a.png"),
            (Method::GET, "/files/2027/a%20b%C3%A9..png"),
            (Method::PUT, "/jobs/7/state"),
        ] {
            assert_eq!(service().check(&method, path), Ok(()), "{path}");
        }
        let error = service().check(&Method::DELETE, "/render").unwrap_err();
        assert_eq!(error.cause, Cause::MethodNotAllowed);
    }

    #[test]
    fn no_path_leads_out_of_a_route() {
        let after_files = [
            "",
            "/",
            "x/a",
            "/..",
            "/../admin",
            "/a/../../admin",
            "/./a",
            "//admin",
            "/a/",
            "/%2e%2e/admin",
            "/.%2E/admin",
            "/..%2fadmin",
            "/%252e%252e/admin",
            "/..%5cadmin",
            "/..\\admin",
            "/..;/admin",
            "/..%20/admin",
            "/%c0%ae%c0%ae/admin",
            "/a%00",
            "/a%0d%0aHost:x",
            "/a%3fb",
            "/%",
        ];
        for rest in after_files {
            let error = service().check(&Method::GET, &format!("/files{rest}"));
            assert_eq!(error.unwrap_err().cause, Cause::RouteNotFound, "{rest}");
        }
        for path in ["/render/", "/Render", "/%72ender", "//render", "/render;x"] {
            assert!(service().check(&Method::POST, path).is_err(), "{path}");
        }
        assert!(service().check(&Method::PUT, "/jobs/a/b/state").is_err());
    }

    #[test]
    fn only_gets_and_retry_routes_are_repeated() {
        assert!(service().may_repeat(&Method::GET, "/files/a"));
        assert!(service().may_repeat(&Method::PUT, "/jobs/7/state"));
        assert!(!service().may_repeat(&Method::POST, "/render"));
    }

    #[test]
    fn a_bad_route_is_explained() {
        for (route, advice) in [
            ("/render", "a method and a path"),
            ("HEAD /render", "one of GET"),
            ("GET render", "starts with"),
            ("GET /files/*.png", "between slashes"),
            ("GET /jobs/{id}", "between slashes"),
            ("GET /a/../b", "no `..`"),
            ("GET /view?name=a", "no query"),
        ] {
            let error = route.parse::<ServiceRoute>().unwrap_err();
            assert!(error.contains(advice), "{route}: {error}");
        }
    }
}
