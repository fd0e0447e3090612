//! `usher serve`.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use anyhow::{Context, bail};
use tokio::{
    signal::unix::{SignalKind, signal},
    task::spawn_blocking,
};
use tokio_util::sync::CancellationToken;

use super::{
    check::{DEFAULT_CONFIG, read_config},
    parsers::discreet,
    tls::CertificateArgs,
};
use crate::{
    config::{BareWorker, Config, Database, Endpoint, EngineSettings, Key, Origin, values},
    gateway::Server,
    protocol::{base_url::BaseUrl, secret::Secret},
    provider,
    store::Store,
};

const NO_CONFIG: &str = "Without a config file";

#[derive(clap::Args)]
pub struct Args {
    /// The config file [default: usher.toml if it is there and no --worker is given]
    #[arg(long, env = "USHER_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The address for clients and workers [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDRESS", value_parser = values::address)]
    listen: Option<SocketAddr>,
    /// The address for the dashboard, /metrics, `usher status` and `usher keys` [default: 127.0.0.1:8081]
    #[arg(long, value_name = "ADDRESS", value_parser = values::address)]
    admin_listen: Option<SocketAddr>,
    /// What the admin address asks for; needed off loopback
    #[arg(long, env = "USHER_ADMIN_TOKEN", hide_env_values = true, value_name = "TOKEN", value_parser = discreet::<Secret>())]
    admin_token: Option<Secret>,
    /// Where keys, usage and launched workers are kept: a SQLite file, or postgres://… [default: usher.db]
    #[arg(long, env = "USHER_STATE", hide_env_values = true, value_name = "PATH|URL", value_parser = discreet::<Database>())]
    state: Option<Database>,
    /// Where workers reach this one of several gateways [default: --listen, if that is one address]
    #[arg(long, env = "USHER_ADVERTISE", value_name = "URL", value_parser = discreet::<BaseUrl>())]
    advertise: Option<BaseUrl>,
    /// Threads that serve requests [default: one for each two cores]
    #[arg(long, env = "USHER_THREADS", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    #[command(flatten)]
    certificate: CertificateArgs,
    /// Let web pages of this origin call the gateway, or * for all; may be repeated
    #[arg(long = "cors-origin", value_name = "ORIGIN")]
    cors_origins: Vec<Origin>,
    /// A running engine, to be reached through the gateway; may be repeated
    #[arg(long = "worker", value_name = "URL", value_parser = discreet::<BaseUrl>())]
    workers: Vec<BaseUrl>,
    /// The API key of those engines
    #[arg(long, env = "USHER_ENGINE_KEY", hide_env_values = true, value_name = "KEY", value_parser = discreet::<Secret>())]
    engine_key: Option<Secret>,
    /// The endpoint that those engines serve [default: the config's only one, or else "default"]
    #[arg(long, value_name = "NAME", value_parser = values::endpoint_name)]
    endpoint: Option<Arc<str>>,
    /// The key for clients [default: made up and printed]
    #[arg(long, env = "USHER_API_KEY", hide_env_values = true, value_name = "KEY", value_parser = discreet::<Secret>(), help_heading = NO_CONFIG)]
    api_key: Option<Secret>,
    /// The token for sidecars [default: made up and printed]
    #[arg(long, env = "USHER_JOIN_TOKEN", hide_env_values = true, value_name = "TOKEN", value_parser = discreet::<Secret>(), help_heading = NO_CONFIG)]
    join_token: Option<Secret>,
}

pub async fn run(args: Args, stop: CancellationToken) -> anyhow::Result<ExitCode> {
    // First, since until then this signal would end the process.
    let mut hangups = signal(SignalKind::hangup())?;
    let args = Arc::new(args);
    let default_file =
        Some(Path::new(DEFAULT_CONFIG)).filter(|file| args.workers.is_empty() && file.exists());
    let file = args.config.as_deref().or(default_file);
    let (config, introduction) = match file {
        Some(path) => {
            if args.api_key.is_some() || args.join_token.is_some() {
                tracing::warn!(
                    "only the keys and join tokens in {} count, not --api-key or --join-token",
                    path.display()
                );
            }
            if args.endpoint.is_some() && args.workers.is_empty() {
                tracing::warn!(
                    "--endpoint is only for --worker; {} names the endpoints",
                    path.display()
                );
            }
            (args.read(path)?, None)
        }
        None => {
            let introduction = Introduction::new(&args);
            (args.apply(introduction.config())?, Some(introduction))
        }
    };
    config
        .warnings()
        .iter()
        .for_each(|warning| tracing::warn!("{warning}"));

    let store = Store::open(&config.state)
        .await
        .with_context(|| format!("cannot use {} as the --state", config.state))?;
    // Now, since the executable has no name any more once an upgrade has replaced it.
    let (usher, logs) = (
        std::env::current_exe()?,
        std::path::absolute(config.state.logs())?,
    );
    let server = Server::bind(
        config,
        store,
        Box::new(move |site| provider::at(site, usher.clone(), &logs)),
    )
    .await?;
    if let Some(introduction) = introduction {
        introduction.print(&args, &server);
    }
    let gateway = server.gateway();
    let reloading = async {
        while hangups.recv().await.is_some() {
            let Some(path) = file.map(Path::to_owned) else {
                tracing::warn!("there is no config file to reload");
                continue;
            };
            // A large file, or a mount that hangs, must not hold up the thread that serves.
            let args = args.clone();
            gateway.reload(
                spawn_blocking(move || args.read(&path))
                    .await
                    .unwrap_or_else(|error| Err(error.into())),
            );
        }
    };
    tokio::select! {
        () = server.run(stop) => {}
        () = reloading => {}
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn read(&self, path: &Path) -> anyhow::Result<Config> {
        self.apply(read_config(path, self.admin_token.as_ref())?)
    }

    /// Flags win over the file.
    fn apply(&self, mut config: Config) -> anyhow::Result<Config> {
        config.listen = self.listen.unwrap_or(config.listen);
        config.admin_listen = self.admin_listen.unwrap_or(config.admin_listen);
        config.admin_token = self
            .admin_token
            .as_ref()
            .map(Secret::digest)
            .or(config.admin_token);
        config.cors_origins.extend_from_slice(&self.cors_origins);
        config.state = self.state.clone().unwrap_or(config.state);
        config.advertise = self.advertise.clone().or(config.advertise);
        config.tls = self.certificate.files().or(config.tls);
        for url in &self.workers {
            config
                .worker_networks
                .check_url(url)
                .map_err(anyhow::Error::msg)?;
            let taken: Vec<_> = config
                .endpoints
                .iter()
                .flat_map(|e| &e.workers)
                .map(|w| w.id.clone())
                .collect();
            let mut named = config
                .endpoints
                .iter_mut()
                .filter(|e| self.endpoint.as_ref().is_none_or(|name| e.name == *name));
            let (Some(endpoint), None) = (named.next(), named.next()) else {
                bail!("--worker needs --endpoint with the name of one of the config's endpoints");
            };
            let engine = EngineSettings {
                key: self.engine_key.clone(),
                ..EngineSettings::at(url)
            };
            if endpoint
                .workers
                .iter()
                .all(|worker| worker.engine.url != engine.url)
            {
                let id = endpoint.next_worker_id();
                let id = if taken.contains(&id) {
                    id.with_suffix(rand::random())
                } else {
                    id
                };
                endpoint.workers.push(BareWorker {
                    id,
                    price: 0.0,
                    engine,
                });
            }
        }
        Ok(config)
    }
}

/// A gateway without a config file, and what its user needs to be told.
struct Introduction {
    endpoint: Arc<str>,
    api_key: Secret,
    join_token: Secret,
}

impl Introduction {
    fn new(args: &Args) -> Self {
        let given_or_new = |given: &Option<Secret>, prefix| {
            given
                .clone()
                .unwrap_or_else(|| Secret::from_random(prefix, rand::random()))
        };
        Self {
            endpoint: args.endpoint.clone().unwrap_or_else(|| "default".into()),
            api_key: given_or_new(&args.api_key, "usher-"),
            join_token: given_or_new(&args.join_token, "join-"),
        }
    }

    fn config(&self) -> Config {
        let key = Key::unlimited("default".into(), self.api_key.digest());
        let endpoint = Endpoint {
            join_token: Some(self.join_token.digest()),
            ..Endpoint::new(self.endpoint.clone())
        };
        Config {
            keys: vec![key],
            endpoints: vec![endpoint],
            ..Config::default()
        }
    }

    /// Shows a secret only if it was made here, since this is the one way to learn it.
    fn print(&self, args: &Args, server: &Server) {
        let (url, endpoint) = (server.url(), &self.endpoint);
        let key = if args.api_key.is_some() {
            "$USHER_API_KEY"
        } else {
            self.api_key.expose()
        };
        say!("usher is serving endpoint \"{endpoint}\" at {url}\n");
        if args.api_key.is_none() {
            say!("API key: {key}\n(new at each start; set USHER_API_KEY to keep one)\n");
        }
        if args.workers.is_empty() {
            let (token, advice) = match args.join_token {
                Some(_) => ("$USHER_JOIN_TOKEN", ""),
                None => (
                    self.join_token.expose(),
                    " (for a token that survives a restart, set USHER_JOIN_TOKEN here too)",
                ),
            };
            say!(
                "Add a worker{advice}:\n  USHER_JOIN_TOKEN={token} usher worker --gateway {url} --endpoint {endpoint} --engine http://127.0.0.1:8000\n"
            );
        }
        say!(
            "{}",
            things_to_try(&url, &server.admin_url(), endpoint, key)
        );
    }
}

/// Commands to paste. They need only curl and sed.
pub fn things_to_try(url: &BaseUrl, admin: &BaseUrl, endpoint: &str, key: &str) -> String {
    format!(
        r#"Point any OpenAI client at {url}/v1, with "{endpoint}" as the model:
  curl -sN {url}/v1/chat/completions -H "Authorization: Bearer {key}" \
    -d '{{"model": "{endpoint}", "messages": [{{"role": "user", "content": "Hi"}}], "max_tokens": 12}}'

Or get a ticket, so that tokens need not cross the gateway:
  curl -s {url}/route/ -H "Authorization: Bearer {key}" -d '{{"endpoint": "{endpoint}"}}'

Get one and spend it:
  ticket=$(curl -s {url}/route/ -H "Authorization: Bearer {key}" -d '{{"endpoint": "{endpoint}"}}')
  curl -sN "$(echo "$ticket" | sed 's/.*"url":"\([^"]*\)".*/\1/')/generate_stream" \
    -d '{{"auth_data": '"$ticket"', "payload": {{"inputs": "Once upon a time", "parameters": {{"max_new_tokens": 12}}}}}}'

Look at the pool, here or at {admin} in a browser, and measure it:
  usher status --admin {admin}
  USHER_API_KEY={key} usher load --gateway {url} --endpoint {endpoint}
  curl -s {admin}/metrics
"#
    )
}
