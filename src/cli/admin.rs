//! A client of a running gateway's admin API, for `usher status`, `usher drain` and `usher keys`.

use std::time::Duration;

use anyhow::anyhow;
use bytes::Bytes;
use http::{Method, StatusCode};
use reqwest::RequestBuilder;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::secret_parser::secret_parser;
use crate::{
    http::client::{CallError, client, fetch_json, require_success},
    protocol::{base_url::BaseUrl, error::Cause, secret::Secret, usage::USAGE_PATH},
};

/// Longer than the gateway's timeout for an ordinary store call, so that the user gets that error.
const CALL_TIMEOUT: Duration = Duration::from_secs(20);
/// The gateway allows its store longer to sum the usage.
const USAGE_TIMEOUT: Duration = Duration::from_secs(90);

/// The flags that say where the admin API is, with the methods that call it.
#[derive(clap::Args)]
pub struct AdminClient {
    /// The gateway's admin address
    #[arg(
        long,
        global = true,
        visible_alias = "admin-listen",
        env = "USHER_ADMIN",
        default_value = "http://127.0.0.1:8081",
        value_name = "URL",
        value_parser = secret_parser::<BaseUrl>()
    )]
    admin: BaseUrl,
    /// The gateway's admin_token, if it has one
    #[arg(
        long,
        global = true,
        env = "USHER_ADMIN_TOKEN",
        hide_env_values = true,
        value_name = "TOKEN",
        value_parser = secret_parser::<Secret>()
    )]
    admin_token: Option<Secret>,
}

impl AdminClient {
    /// Sends a request without a body, and returns the parsed JSON reply.
    pub async fn call<T: DeserializeOwned>(&self, method: Method, path: &str) -> anyhow::Result<T> {
        let request = self.request(method, path)?;
        fetch_json(request)
            .await
            .map_err(|error| self.explain(error))
    }

    /// Sends a request with a JSON body, and returns the parsed JSON reply.
    pub async fn call_with_body<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &Value,
    ) -> anyhow::Result<T> {
        let request = self.request(method, path)?.json(body);
        fetch_json(request)
            .await
            .map_err(|error| self.explain(error))
    }

    /// Sends a GET request, and returns the reply's body unparsed.
    pub async fn download(&self, path: &str) -> anyhow::Result<Bytes> {
        let request = self.request(Method::GET, path)?;
        let body = async {
            let response = require_success(request.send().await?).await?;
            Ok(response.bytes().await?)
        };
        body.await.map_err(|error| self.explain(error))
    }

    fn request(&self, method: Method, path: &str) -> anyhow::Result<RequestBuilder> {
        let timeout = if path.starts_with(USAGE_PATH) {
            USAGE_TIMEOUT
        } else {
            CALL_TIMEOUT
        };
        let mut request = client()?
            .request(method, self.admin.join(path))
            .timeout(timeout);
        if let Some(token) = &self.admin_token {
            request = request.bearer_auth(token.expose());
        }
        Ok(request)
    }

    /// Turns a failed call into a message that tells the user what to do.
    fn explain(&self, error: CallError) -> anyhow::Error {
        let admin = &self.admin;
        match error {
            CallError::Refused {
                status: StatusCode::UNAUTHORIZED,
                ..
            } => anyhow!(
                "{admin} needs its admin token; set USHER_ADMIN_TOKEN to the gateway's admin_token"
            ),
            // An unknown route means that the address is not an admin address.
            CallError::Refused {
                code: Some(code),
                message,
                ..
            } if code != Cause::RouteNotFound.code() => anyhow!(message),
            other => anyhow!(
                "no gateway's admin address answers at {admin} ({other}); \
                 start `usher serve`, or set --admin"
            ),
        }
    }
}

/// Trims `text` and URL-encodes it, for use as a segment of a path or as a value in a query.
pub fn url_encode(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.trim().as_bytes()).collect()
}
