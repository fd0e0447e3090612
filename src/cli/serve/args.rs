//! The flags of `usher serve`, and how they override the config file.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::bail;

use crate::{
    cli::{
        config_file::{DEFAULT_CONFIG_PATH, read_config},
        pod_address::{advertised_url_parser, listen_address},
        secret_parser::secret_parser,
        tls::CertificateArgs,
    },
    config::{BareWorker, Config, CorsOrigin, Database, EngineSettings, values},
    protocol::{base_url::BaseUrl, secret::Secret},
    provider::withhold_variables,
};

/// A heading in `--help`.
const NO_CONFIG: &str = "Without a config file";

#[derive(clap::Args)]
pub struct Args {
    /// The config file. --worker and --cors-origin add to it, and the flags for addresses, the
    /// admin token, the state and TLS override it [default: usher.toml if it is there and no
    /// --worker is given]
    #[arg(long, env = "USHER_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The address for clients and workers [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDRESS", value_parser = values::address)]
    listen: Option<SocketAddr>,
    /// The address for the dashboard, /metrics, `usher status` and `usher keys` [default:
    /// 127.0.0.1:8081]
    #[arg(long, value_name = "ADDRESS", value_parser = values::address)]
    admin_listen: Option<SocketAddr>,
    /// The token that the admin address requires; needed unless that address is on loopback
    #[arg(
        long,
        env = "USHER_ADMIN_TOKEN",
        hide_env_values = true,
        value_name = "TOKEN",
        value_parser = secret_parser::<Secret>()
    )]
    admin_token: Option<Secret>,
    /// Where keys, usage and the record of workers that usher started are kept: a SQLite file, or
    /// postgres://… [default: usher.db]
    #[arg(
        long,
        env = "USHER_STATE",
        hide_env_values = true,
        value_name = "PATH|URL",
        value_parser = secret_parser::<Database>()
    )]
    state: Option<Database>,
    /// The URL at which workers reach this gateway, when there are several gateways. If given, it
    /// is also the default of the config's public_url, which clients use [default: --listen, unless
    /// that is 0.0.0.0 or ::]
    #[arg(
        long,
        env = "USHER_ADVERTISE",
        value_name = "URL",
        value_parser = advertised_url_parser()
    )]
    advertise: Option<BaseUrl>,
    /// Threads that serve requests [default: one for each two cores]
    #[arg(
        long,
        env = "USHER_THREADS",
        value_name = "N",
        value_parser = clap::value_parser!(u16).range(1..=1024)
    )]
    pub threads: Option<u16>,
    #[command(flatten)]
    certificate: CertificateArgs,
    /// Let web pages of this origin call the gateway, or * for all; may be repeated
    #[arg(long = "cors-origin", value_name = "ORIGIN")]
    cors_origins: Vec<CorsOrigin>,
    /// The URL of a running engine without a sidecar, which clients reach through the gateway; may
    /// be repeated
    #[arg(long = "worker", value_name = "URL", value_parser = secret_parser::<BaseUrl>())]
    pub workers: Vec<BaseUrl>,
    /// The API key of the --worker engines
    #[arg(
        long,
        env = "USHER_ENGINE_KEY",
        hide_env_values = true,
        value_name = "KEY",
        value_parser = secret_parser::<Secret>()
    )]
    engine_key: Option<Secret>,
    /// The endpoint that the --worker engines serve [default: the config's only one, or "default"
    /// without a config file]
    #[arg(long, value_name = "NAME", value_parser = values::endpoint_name)]
    pub endpoint: Option<Arc<str>>,
    /// The API key for clients [default: generated and printed]
    #[arg(
        long,
        env = "USHER_API_KEY",
        hide_env_values = true,
        value_name = "KEY",
        value_parser = secret_parser::<Secret>(),
        help_heading = NO_CONFIG
    )]
    pub api_key: Option<Secret>,
    /// The token with which sidecars join [default: generated and printed]
    #[arg(
        long,
        env = "USHER_JOIN_TOKEN",
        hide_env_values = true,
        value_name = "TOKEN",
        value_parser = secret_parser::<Secret>(),
        help_heading = NO_CONFIG
    )]
    pub join_token: Option<Secret>,
}

impl Args {
    /// Returns the config file to use, or `None` if the flags alone configure the gateway.
    pub fn config_path(&self) -> Option<&Path> {
        if let Some(path) = &self.config {
            return Some(path);
        }
        let default = Path::new(DEFAULT_CONFIG_PATH);
        (self.workers.is_empty() && default.exists()).then_some(default)
    }

    /// Warns of the flags that have no effect because there is a config file at `path`.
    pub fn warn_of_ignored_flags(&self, path: &Path) {
        if self.api_key.is_some() || self.join_token.is_some() {
            tracing::warn!(
                "only the keys and join tokens in {} count, not --api-key or --join-token",
                path.display()
            );
        }
        if self.endpoint.is_some() && self.workers.is_empty() {
            tracing::warn!(
                "--endpoint is only for --worker; {} names the endpoints",
                path.display()
            );
        }
    }

    /// Reads the config file at `path`, and applies the flags to it. From then on, the programs that
    /// the gateway starts do not inherit the variables from which the file took its secrets.
    pub fn load_config(&self, path: &Path) -> anyhow::Result<Config> {
        let mut config = self.apply_to(read_config(path, self.admin_token.as_ref())?)?;
        // PostgreSQL's client reads this variable if the URL has no password.
        if matches!(config.database, Database::Postgres(_)) {
            config.secret_variables.insert("PGPASSWORD".into());
        }
        withhold_variables(&config.secret_variables);
        Ok(config)
    }

    /// Returns `config` with the flags applied. A flag replaces the config's value, but `--worker`
    /// and `--cors-origin` add to it.
    pub fn apply_to(&self, mut config: Config) -> anyhow::Result<Config> {
        config.listen = listen_address(self.listen.unwrap_or(config.listen));
        config.admin_listen = listen_address(self.admin_listen.unwrap_or(config.admin_listen));
        config.admin_token = self
            .admin_token
            .as_ref()
            .map(Secret::digest)
            .or(config.admin_token);
        config.cors_origins.extend_from_slice(&self.cors_origins);
        config.database = self.state.clone().unwrap_or(config.database);
        config.advertise = self.advertise.clone().or(config.advertise);
        config.tls = self.certificate.files().or(config.tls);
        for url in &self.workers {
            self.add_bare_engine(&mut config, url)?;
        }
        Ok(config)
    }

    /// Adds the engine of one `--worker` flag to its endpoint as a bare engine (one with no
    /// sidecar), unless the endpoint already has it.
    fn add_bare_engine(&self, config: &mut Config, url: &BaseUrl) -> anyhow::Result<()> {
        config
            .worker_networks
            .check_url(url)
            .map_err(anyhow::Error::msg)?;
        let ids_in_use: Vec<_> = config
            .endpoints
            .iter()
            .flat_map(|endpoint| &endpoint.workers)
            .map(|worker| worker.id.clone())
            .collect();
        let mut candidates: Vec<_> = config
            .endpoints
            .iter_mut()
            .filter(|endpoint| {
                self.endpoint
                    .as_ref()
                    .is_none_or(|name| endpoint.name == *name)
            })
            .collect();
        let [endpoint] = &mut candidates[..] else {
            bail!("--worker needs --endpoint with the name of one of the config's endpoints");
        };

        let engine = EngineSettings {
            key: self.engine_key.clone(),
            ..EngineSettings::new(url)
        };
        if endpoint
            .workers
            .iter()
            .any(|worker| worker.engine.url == engine.url)
        {
            return Ok(());
        }
        let mut id = endpoint.next_worker_id();
        if ids_in_use.contains(&id) {
            id = id.with_suffix(rand::random());
        }
        endpoint.workers.push(BareWorker {
            id,
            price: 0.0,
            engine,
        });
        Ok(())
    }
}
