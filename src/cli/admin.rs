//! The way to a running gateway, for the commands that operate one.

use std::time::Duration;

use anyhow::anyhow;
use http::{Method, StatusCode};
use serde::de::DeserializeOwned;

use super::parsers::discreet;
use crate::{
    net::client::{CallError, call, client},
    wire::{base_url::BaseUrl, error::Cause, secret::Secret},
};

#[derive(clap::Args)]
pub struct Admin {
    /// The gateway's admin address
    #[arg(long, visible_alias = "admin-listen", env = "USHER_ADMIN", default_value = "http://127.0.0.1:8081", value_name = "URL", value_parser = discreet::<BaseUrl>())]
    admin: BaseUrl,
    /// Its admin_token, if it has one
    #[arg(long, env = "USHER_ADMIN_TOKEN", hide_env_values = true, value_name = "TOKEN", value_parser = discreet::<Secret>())]
    admin_token: Option<Secret>,
}

impl Admin {
    pub async fn call<T: DeserializeOwned>(&self, method: Method, path: &str) -> anyhow::Result<T> {
        let Self { admin, admin_token } = self;
        let mut request = client()?.request(method, admin.join(path)).timeout(Duration::from_secs(10));
        if let Some(token) = admin_token {
            request = request.bearer_auth(token.expose());
        }
        call(request).await.map_err(|error| match error {
            CallError::Refused { status: StatusCode::UNAUTHORIZED, .. } => {
                anyhow!("{admin} needs its admin token; set USHER_ADMIN_TOKEN to the gateway's admin_token")
            }
            CallError::Refused { code: Some(code), message, .. } if code == Cause::NotFound.code() => anyhow!(message),
            other => {
                anyhow!("no gateway's admin address answers at {admin} ({other}); start `usher serve`, or set --admin")
            }
        })
    }
}
