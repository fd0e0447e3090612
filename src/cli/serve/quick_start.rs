//! `usher serve` without a config file: one endpoint, one API key, and instructions for using them.

use std::sync::Arc;

use super::args::Args;
use crate::{
    cli::examples::example_commands,
    config::{Config, EndpointConfig, KeyConfig},
    gateway::Server,
    protocol::{names::ModelNames, secret::Secret},
};

/// The endpoint and the secrets of a gateway that has no config file.
pub struct QuickStart {
    endpoint: Arc<str>,
    api_key: Secret,
    join_token: Secret,
}

impl QuickStart {
    /// Takes the secrets from the flags, and generates any that are missing.
    pub fn new(args: &Args) -> Self {
        let generate = |prefix| Secret::from_random(prefix, rand::random());
        Self {
            endpoint: args.endpoint.clone().unwrap_or_else(|| "default".into()),
            api_key: args.api_key.clone().unwrap_or_else(|| generate("usher-")),
            join_token: args.join_token.clone().unwrap_or_else(|| generate("join-")),
        }
    }

    /// Returns the config to run with, before the other flags are applied.
    pub fn config(&self, args: &Args) -> Config {
        let key = KeyConfig::unlimited("default".into(), self.api_key.digest());
        let mut endpoint = EndpointConfig {
            join_token: Some(self.join_token.digest()),
            ..EndpointConfig::new(self.endpoint.clone())
        };
        endpoint.limits.names = Arc::new(ModelNames {
            discovers: !args.workers.is_empty(),
            ..ModelNames::default()
        });
        Config {
            keys: vec![key],
            endpoints: vec![endpoint],
            ..Config::default()
        }
    }

    /// Returns the environment variables that give a successor the same secrets.
    pub fn secrets(&self) -> Vec<(&'static str, Secret)> {
        vec![
            ("USHER_API_KEY", self.api_key.clone()),
            ("USHER_JOIN_TOKEN", self.join_token.clone()),
        ]
    }

    /// Tells the user how to add a worker and send a request. A secret is printed only if it was
    /// generated, since the user has no other way to learn it.
    pub fn print_instructions(&self, args: &Args, server: &Server) {
        let url = server.url();
        let endpoint = &self.endpoint;
        print_line!("usher is serving endpoint \"{endpoint}\" at {url}\n");

        let key = match args.api_key {
            Some(_) => "$USHER_API_KEY",
            None => self.api_key.expose(),
        };
        if args.api_key.is_none() {
            print_line!("API key: {key}\n(new at each start; set USHER_API_KEY to keep one)\n");
        }
        if args.workers.is_empty() {
            let (token, advice) = match args.join_token {
                Some(_) => ("$USHER_JOIN_TOKEN", ""),
                None => (
                    self.join_token.expose(),
                    " (for a token that survives a restart, set USHER_JOIN_TOKEN here too)",
                ),
            };
            print_line!(
                "Add a worker{advice}:\n  \
                 USHER_JOIN_TOKEN={token} usher worker --gateway {url} --endpoint {endpoint} \
                 --engine http://127.0.0.1:8000\n"
            );
        }
        let examples = example_commands(&url, &server.admin_url(), endpoint, key);
        print_line!("{examples}");
    }
}
