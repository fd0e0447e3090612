//! The Docker provider: runs each worker as two containers on one network, the engine and its
//! sidecar. It calls the Docker Engine API over the daemon's Unix socket.
//!
//! A *launch* is one worker that the scaler has ordered, and its *group* is the kind of worker,
//! whose `template` in the config says how to run it.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    time::Duration,
};

use reqwest::{Client, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    LOG_TAIL_LINES, LaunchList, ListedState, MAX_OUTPUT_BYTES, Provider, ProviderError,
    ProviderFuture,
    launch_spec::{ANY_PORT, LaunchSpec},
};
use crate::{
    config::EngineSettings,
    http::{
        client::{CallError, fetch_json, read_limited, require_success, root_cause},
        server::free_port,
    },
    protocol::ids::LaunchId,
};

/// The start of every URL. Its host is never looked up, since requests go to a Unix socket.
const BASE_URL: &str = "http://docker";
/// The label that holds a container's launch id.
const LAUNCH_LABEL: &str = "usher.launch";
/// Where the gateway's own executable is mounted, for a sidecar that has no image of its own.
const USHER_MOUNT_PATH: &str = "/usher";
/// The timeout of every call but an image pull, which may take much longer.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(40);
/// How long a container gets between SIGTERM and SIGKILL. Any draining comes before the stop.
const STOP_GRACE_SECONDS: u32 = 10;
/// An engine on several GPUs needs more shared memory than Docker's default of 64 MiB. This is only
/// a limit, and reserves nothing.
const SHARED_MEMORY_BYTES: u64 = 16 << 30;
const LIST_INTERVAL: Duration = Duration::from_secs(2);

/// Starts workers on one Docker daemon.
pub struct DockerProvider {
    http: Client,
    /// The daemon's socket, for error messages.
    socket: PathBuf,
    /// This program's executable, which is mounted into sidecar containers.
    usher_binary: PathBuf,
}

/// One entry of Docker's list of containers.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Container {
    labels: HashMap<String, String>,
    state: String,
}

/// The names of a launch's two containers.
struct ContainerNames {
    engine: String,
    sidecar: String,
}

impl ContainerNames {
    fn of(id: &LaunchId) -> Self {
        Self {
            engine: format!("usher-{id}-engine"),
            sidecar: format!("usher-{id}-sidecar"),
        }
    }

    /// The engine starts first, since the sidecar may join its network.
    fn in_start_order(self) -> [String; 2] {
        [self.engine, self.sidecar]
    }

    fn in_stop_order(self) -> [String; 2] {
        [self.sidecar, self.engine]
    }
}

impl Provider for DockerProvider {
    fn start<'a>(&'a self, spec: &'a LaunchSpec) -> ProviderFuture<'a, ()> {
        Box::pin(async move {
            // If no daemon answers, nothing can have been created. Reporting that as a refusal
            // frees the launch's share of `max_price_per_hour` at once.
            self.send(self.http.get(format!("{BASE_URL}/_ping")))
                .await
                .map_err(|error| ProviderError::Refused(error.to_string()))?;
            let port = choose_engine_port(spec)?;
            let names = ContainerNames::of(&spec.id);
            self.create(&names.engine, engine_container(spec, port))
                .await?;
            let sidecar = sidecar_container(spec, port, &self.usher_binary);
            self.create(&names.sidecar, sidecar).await?;
            self.resume(&spec.id).await
        })
    }

    /// Stops both containers. They keep their files, such as a downloaded model.
    fn suspend<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, ()> {
        Box::pin(async move {
            for name in ContainerNames::of(id).in_stop_order() {
                let url = format!("{BASE_URL}/containers/{name}/stop?t={STOP_GRACE_SECONDS}");
                self.send_allowing_not_found(self.http.post(url)).await?;
            }
            Ok(())
        })
    }

    fn resume<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, ()> {
        Box::pin(async move {
            for name in ContainerNames::of(id).in_start_order() {
                let url = format!("{BASE_URL}/containers/{name}/start");
                self.send(self.http.post(url)).await?;
            }
            Ok(())
        })
    }

    fn stop<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, String> {
        Box::pin(async move {
            self.suspend(id).await?;
            let mut output = String::new();
            for name in ContainerNames::of(id).in_stop_order() {
                output += &self.log_tail(&name).await.unwrap_or_default();
                // `force` removes a container even if it runs, and `v` removes its anonymous
                // volumes.
                let url = format!("{BASE_URL}/containers/{name}?force=true&v=true");
                self.send_allowing_not_found(self.http.delete(url)).await?;
            }
            Ok(output)
        })
    }

    fn list(&self) -> ProviderFuture<'_, LaunchList> {
        Box::pin(async move {
            let filters = url_encode(&json!({"label": [LAUNCH_LABEL]}).to_string());
            let url = format!("{BASE_URL}/containers/json?all=true&filters={filters}");
            let containers: Vec<Container> =
                fetch_json(self.http.get(url).timeout(REQUEST_TIMEOUT))
                    .await
                    .map_err(|error| self.provider_error(error))?;

            let mut states_by_launch = HashMap::<LaunchId, Vec<&str>>::new();
            for Container { labels, state } in &containers {
                if let Some(id) = labels.get(LAUNCH_LABEL).and_then(|id| id.parse().ok()) {
                    states_by_launch.entry(id).or_default().push(state);
                }
            }
            Ok(states_by_launch
                .into_iter()
                .map(|(id, states)| (id, launch_state(&states)))
                .collect())
        })
    }

    fn list_interval(&self) -> Duration {
        LIST_INTERVAL
    }
}

impl DockerProvider {
    pub fn new(socket: &Path, usher_binary: PathBuf) -> anyhow::Result<Self> {
        let http = Client::builder()
            .no_proxy()
            // The socket has no TLS, so the system's root certificates are not needed.
            .tls_certs_only([])
            .unix_socket(socket)
            .build()?;
        Ok(Self {
            http,
            socket: socket.into(),
            usher_binary,
        })
    }

    /// Creates a container, and first pulls its image if the daemon does not have it.
    async fn create(&self, name: &str, container: Value) -> Result<(), ProviderError> {
        let request = || {
            self.http
                .post(format!("{BASE_URL}/containers/create?name={name}"))
                .json(&container)
        };
        let has_image = self.send_allowing_not_found(request()).await?;
        if !has_image {
            let image = container["Image"].as_str().unwrap_or_default();
            self.pull(image).await.map_err(|error| {
                ProviderError::OutcomeUnknown(format!(
                    "the image {image} is not here, and pulling it failed: {error}"
                ))
            })?;
            self.send(request()).await?;
        }
        Ok(())
    }

    async fn pull(&self, image: &str) -> Result<(), CallError> {
        // Without a tag, Docker would pull every tag. A colon before a slash is a registry's port.
        let has_tag = image
            .rsplit('/')
            .next()
            .is_some_and(|name| name.contains(':'));
        let default_tag = if has_tag { "" } else { "&tag=latest" };
        let image = url_encode(image);
        let url = format!("{BASE_URL}/images/create?fromImage={image}{default_tag}");
        // The response streams progress reports, and ends when the pull does.
        let mut progress = require_success(self.http.post(url).send().await?).await?;
        while progress.chunk().await?.is_some() {}
        Ok(())
    }

    /// Returns the last lines that a container printed.
    async fn log_tail(&self, name: &str) -> Result<String, CallError> {
        let url = format!(
            "{BASE_URL}/containers/{name}/logs?stdout=true&stderr=true&tail={LOG_TAIL_LINES}"
        );
        let response = self.http.get(url).timeout(REQUEST_TIMEOUT).send().await?;
        let frames = read_limited(require_success(response).await?, MAX_OUTPUT_BYTES).await?;
        Ok(decode_log_frames(&frames))
    }

    /// Sends a request whose response has no body of interest.
    async fn send(&self, request: RequestBuilder) -> Result<(), ProviderError> {
        send_and_check(request)
            .await
            .map_err(|error| self.provider_error(error))
    }

    /// Sends a request, and returns `false` if the container or image that it names does not exist.
    async fn send_allowing_not_found(
        &self,
        request: RequestBuilder,
    ) -> Result<bool, ProviderError> {
        match send_and_check(request).await {
            Ok(()) => Ok(true),
            Err(CallError::Refused {
                status: StatusCode::NOT_FOUND,
                ..
            }) => Ok(false),
            Err(error) => Err(self.provider_error(error)),
        }
    }

    /// Describes a failed call. Its outcome counts as unknown, since earlier calls for the same
    /// launch may have created something.
    fn provider_error(&self, error: CallError) -> ProviderError {
        ProviderError::OutcomeUnknown(match error {
            CallError::Refused { message, .. } => format!("Docker says: {message}"),
            other => format!(
                "no Docker answers at {} ({other}); start it, or set `socket`",
                self.socket.display()
            ),
        })
    }
}

async fn send_and_check(request: RequestBuilder) -> Result<(), CallError> {
    match request.timeout(REQUEST_TIMEOUT).send().await {
        // The container was already in the state that the request asked for.
        Ok(response) if response.status() == StatusCode::NOT_MODIFIED => Ok(()),
        Ok(response) => require_success(response).await.map(drop),
        Err(error) => Err(CallError::Unreachable(root_cause(&error))),
    }
}

/// Returns the port for the engine. Only on the host's network must it differ from other workers'.
fn choose_engine_port(spec: &LaunchSpec) -> Result<u16, ProviderError> {
    match spec.engine_port() {
        ANY_PORT if spec.group.template.network.is_some() => Ok(EngineSettings::DEFAULT_PORT),
        ANY_PORT => {
            free_port().map_err(|error| ProviderError::Refused(format!("no port is free: {error}")))
        }
        port => Ok(port),
    }
}

/// Returns a launch's state from those of its containers. Anything but a pair that both run or have
/// both exited counts as ended, since half a pair cannot serve or be resumed.
fn launch_state(container_states: &[&str]) -> ListedState {
    match container_states {
        ["running", "running"] => ListedState::Running,
        ["exited", "exited"] => ListedState::Suspended,
        _ => ListedState::Exited,
    }
}

/// Returns the text in Docker's multiplexed log format. Each frame has an eight-byte header, which
/// names the stream and ends with the payload's length. The last frame may have been cut short.
fn decode_log_frames(mut frames: &[u8]) -> String {
    let mut text = Vec::new();
    while let Some((header, after_header)) = frames.split_first_chunk::<8>() {
        let [_stream, _, _, _, length @ ..] = *header;
        let length = (u32::from_be_bytes(length) as usize).min(after_header.len());
        let (payload, rest) = after_header.split_at(length);
        text.extend(payload);
        frames = rest;
    }
    String::from_utf8_lossy(&text).into()
}

/// Returns the body of the request that creates the engine's container.
fn engine_container(spec: &LaunchSpec, engine_port: u16) -> Value {
    let template = &spec.group.template;
    let gpus = if spec.gpus.is_empty() {
        Value::Null
    } else {
        json!([{"DeviceIDs": spec.gpus, "Capabilities": [["gpu"]]}])
    };
    let host_config = json!({
        "NetworkMode": template.network.as_deref().unwrap_or("host"),
        "Binds": template.volumes,
        "DeviceRequests": gpus,
        "ShmSize": SHARED_MEMORY_BYTES,
    });
    // The command becomes Docker's `Cmd`, so it follows the image's entrypoint, if there is one.
    // With no command, the image's own runs.
    let command = Some(spec.engine_command(engine_port)).filter(|command| !command.is_empty());
    let image = template.image.as_deref();
    container(&spec.id, image, command, &template.env, host_config)
}

/// Returns the body of the request that creates the sidecar's container. By default that runs the
/// gateway's own executable on the engine's image, so there is nothing to build or to upgrade.
fn sidecar_container(spec: &LaunchSpec, engine_port: u16, usher_binary: &Path) -> Value {
    let template = &spec.group.template;
    let network = if template.network.is_some() {
        format!("container:{}", ContainerNames::of(&spec.id).engine)
    } else {
        "host".into()
    };
    let image = template.sidecar_image.as_ref().or(template.image.as_ref());
    let mut sidecar = container(
        &spec.id,
        image.map(String::as_str),
        Some(spec.sidecar_arguments(engine_port)),
        &spec.sidecar_env(),
        json!({"NetworkMode": network}),
    );
    // An image's own health check is not meant for a sidecar.
    sidecar["Healthcheck"] = json!({"Test": ["NONE"]});
    if template.sidecar_image.is_none() {
        sidecar["Entrypoint"] = json!([USHER_MOUNT_PATH]);
        sidecar["HostConfig"]["Mounts"] = json!([{
            "Type": "bind",
            "Source": usher_binary.to_string_lossy(),
            "Target": USHER_MOUNT_PATH,
            "ReadOnly": true,
        }]);
    }
    sidecar
}

/// Returns the settings that both containers have, with the launch's label and a bounded log.
fn container(
    id: &LaunchId,
    image: Option<&str>,
    command: Option<Vec<String>>,
    env: &BTreeMap<String, String>,
    mut host_config: Value,
) -> Value {
    host_config["LogConfig"] = json!({"Type": "json-file", "Config": {"max-size": "16m"}});
    let env: Vec<_> = env
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    json!({
        "Image": image,
        "Cmd": command,
        "Env": env,
        "Labels": {LAUNCH_LABEL: id},
        "HostConfig": host_config,
    })
}

fn url_encode(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.as_bytes()).collect()
}
