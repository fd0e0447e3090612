//! The way to a running gateway, for the commands that operate one.

use std::time::Duration;

use anyhow::anyhow;
use bytes::Bytes;
use http::{Method, StatusCode};
use reqwest::RequestBuilder;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::parsers::discreet;
use crate::{
    http::client::{CallError, call, client, succeed},
    protocol::{base_url::BaseUrl, error::Cause, secret::Secret, usage::USAGE_PATH},
};

#[derive(clap::Args)]
pub struct Admin {
    /// The gateway's admin address
    #[arg(long, global = true, visible_alias = "admin-listen", env = "USHER_ADMIN", default_value = "http://127.0.0.1:8081", value_name = "URL", value_parser = discreet::<BaseUrl>())]
    admin: BaseUrl,
    /// Its admin_token, if it has one
    #[arg(long, global = true, env = "USHER_ADMIN_TOKEN", hide_env_values = true, value_name = "TOKEN", value_parser = discreet::<Secret>())]
    admin_token: Option<Secret>,
}

impl Admin {
    pub async fn call<T: DeserializeOwned>(&self, method: Method, path: &str) -> anyhow::Result<T> {
        self.send(method, path, None).await
    }

    pub async fn send<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> anyhow::Result<T> {
        let request = self.request(method, path)?;
        call(if let Some(body) = body {
            request.json(body)
        } else {
            request
        })
        .await
        .map_err(|error| self.explain(error))
    }

    pub async fn download(&self, path: &str) -> anyhow::Result<Bytes> {
        let request = self.request(Method::GET, path)?;
        async { Ok(succeed(request.send().await?).await?.bytes().await?) }
            .await
            .map_err(|error| self.explain(error))
    }

    fn request(&self, method: Method, path: &str) -> anyhow::Result<RequestBuilder> {
        // Only an export may take long. Any other call outlasts the gateway's own patience with its database.
        let timeout = Duration::from_secs(if path.starts_with(USAGE_PATH) { 90 } else { 20 });
        let request = client()?
            .request(method, self.admin.join(path))
            .timeout(timeout);
        Ok(if let Some(token) = &self.admin_token {
            request.bearer_auth(token.expose())
        } else {
            request
        })
    }

    fn explain(&self, error: CallError) -> anyhow::Error {
        let admin = &self.admin;
        match error {
            CallError::Refused {
                status: StatusCode::UNAUTHORIZED,
                ..
            } => {
                anyhow!(
                    "{admin} needs its admin token; set USHER_ADMIN_TOKEN to the gateway's admin_token"
                )
            }
            CallError::Refused {
                code: Some(code),
                message,
                ..
            } if code != Cause::RouteNotFound.code() => {
                anyhow!(message)
            }
            other => {
                anyhow!(
                    "no gateway's admin address answers at {admin} ({other}); start `usher serve`, or set --admin"
                )
            }
        }
    }
}

/// For one part of a path, or a value in a query.
pub fn escaped(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.trim().as_bytes()).collect()
}
