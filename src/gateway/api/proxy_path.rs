//! Reads the endpoint and the route out of the path of a request to the proxy.

use crate::dialect::{
    public_api::proxy_routes,
    responses::{RESPONSES_PATH, id_in_path},
};

/// TGI's clients name no model, so every route is also served under this prefix and an endpoint's
/// name.
pub const BY_NAME_PREFIX: &str = "/models/";

/// What a request's path says.
#[derive(Debug, PartialEq)]
pub struct ProxyPath<'a> {
    /// The endpoint that the path names, if it is under [`BY_NAME_PREFIX`].
    pub endpoint: Option<&'a str>,
    /// The route, or `None` for the root, where the body's `stream` field chooses between TGI's two
    /// routes.
    pub route: Option<&'a str>,
}

impl<'a> ProxyPath<'a> {
    pub fn of(path: &'a str) -> Self {
        let Some(rest) = path.strip_prefix(BY_NAME_PREFIX) else {
            return Self {
                endpoint: None,
                route: (path != "/").then_some(path),
            };
        };
        // An endpoint's name may contain slashes, so the route is matched at the path's end.
        let rest = rest.trim_end_matches('/');
        let stored_response = || {
            let route = &rest[rest.rfind(RESPONSES_PATH)?..];
            id_in_path(route).map(|_| route)
        };
        let route = proxy_routes()
            .find(|route| rest.ends_with(route))
            .or_else(stored_response);
        Self {
            endpoint: rest.strip_suffix(route.unwrap_or_default()),
            route,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::ProxyPath;

    #[test]
    fn a_path_names_an_endpoint_a_route_or_both() {
        for (path, endpoint, route) in [
            ("/", None, None),
            ("/v1/completions", None, Some("/v1/completions")),
            ("/models/org/llm/", Some("org/llm"), None),
            (
                "/models/org/llm/generate",
                Some("org/llm"),
                Some("/generate"),
            ),
            (
                "/models/llm/api/generate",
                Some("llm"),
                Some("/api/generate"),
            ),
            (
                "/models/llm/v1/responses/r_1",
                Some("llm"),
                Some("/v1/responses/r_1"),
            ),
        ] {
            assert_eq!(ProxyPath::of(path), ProxyPath { endpoint, route });
        }
    }
}
