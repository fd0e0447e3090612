//! Workers as two containers, through the Docker Engine API: the engine, and its sidecar on the same network.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    time::Duration,
};

use reqwest::{Client, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answer, CallFailure, LaunchSpec, List, OUTPUT_BYTES, Presence, Provider};
use crate::{
    config::EngineSettings,
    http::{
        client::{CallError, call, read_start, root_cause, succeed},
        server::free_port,
    },
    protocol::ids::LaunchId,
};

const API: &str = "http://docker";
const LABEL: &str = "usher.launch";
/// Where the gateway's own executable is mounted, for a sidecar that has no image of its own.
const MOUNTED_USHER: &str = "/usher";
/// Only a pull takes longer.
const TIMEOUT: Duration = Duration::from_secs(40);
/// Engines on several GPUs talk through shared memory, of which Docker allows 64 MiB. This too is only a limit.
const SHARED_MEMORY: u64 = 16 << 30;

pub struct Docker {
    http: Client,
    socket: PathBuf,
    usher: PathBuf,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Container {
    labels: HashMap<String, String>,
    state: String,
}

impl Provider for Docker {
    fn start<'a>(&'a self, blueprint: &'a LaunchSpec) -> Answer<'a, ()> {
        Box::pin(async move {
            // Without a daemon nothing can have been made, so the group's place in the budget is free at once.
            self.send(self.http.get(format!("{API}/_ping")))
                .await
                .map_err(|why| CallFailure::Refused(why.to_string()))?;
            let port = match blueprint.engine_port() {
                0 if blueprint.group.recipe.network.is_some() => EngineSettings::USUAL_PORT,
                0 => free_port()
                    .map_err(|error| CallFailure::Refused(format!("no port is free: {error}")))?,
                port => port,
            };
            let [engine, sidecar] = names(&blueprint.id);
            self.create(&engine, engine_container(blueprint, port))
                .await?;
            self.create(&sidecar, sidecar_container(blueprint, port, &self.usher))
                .await?;
            self.resume(&blueprint.id).await
        })
    }

    /// The containers keep their files, such as a downloaded model.
    fn suspend<'a>(&'a self, id: &'a LaunchId) -> Answer<'a, ()> {
        Box::pin(async move {
            for name in names(id).iter().rev() {
                self.send_if_present(self.http.post(format!("{API}/containers/{name}/stop?t=10")))
                    .await?;
            }
            Ok(())
        })
    }

    fn resume<'a>(&'a self, id: &'a LaunchId) -> Answer<'a, ()> {
        Box::pin(async move {
            for name in names(id) {
                self.send(self.http.post(format!("{API}/containers/{name}/start")))
                    .await?;
            }
            Ok(())
        })
    }

    fn stop<'a>(&'a self, id: &'a LaunchId) -> Answer<'a, String> {
        Box::pin(async move {
            self.suspend(id).await?;
            let mut output = String::new();
            for name in names(id).iter().rev() {
                output += &self.last_lines(name).await.unwrap_or_default();
                self.send_if_present(
                    self.http
                        .delete(format!("{API}/containers/{name}?force=true&v=true")),
                )
                .await?;
            }
            Ok(output)
        })
    }

    fn list(&self) -> Answer<'_, List> {
        Box::pin(async move {
            let url = format!(
                "{API}/containers/json?all=true&filters={}",
                escaped(&json!({"label": [LABEL]}).to_string())
            );
            let containers: Vec<Container> = call(self.http.get(url).timeout(TIMEOUT))
                .await
                .map_err(|why| self.failure(why))?;
            let mut states = HashMap::<LaunchId, Vec<&str>>::new();
            for Container { labels, state } in &containers {
                if let Some(id) = labels.get(LABEL).and_then(|id| id.parse().ok()) {
                    states.entry(id).or_default().push(state);
                }
            }
            let presence = |states: &[&str]| match states {
                ["running", "running"] => Presence::Running,
                ["exited", "exited"] => Presence::Stopped,
                _ => Presence::Exited,
            };
            Ok(states
                .into_iter()
                .map(|(id, states)| (id, presence(&states)))
                .collect())
        })
    }

    fn list_interval(&self) -> Duration {
        Duration::from_secs(2)
    }
}

impl Docker {
    pub fn new(socket: &Path, usher: PathBuf) -> anyhow::Result<Self> {
        let http = Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .unix_socket(socket)
            .build()?;
        Ok(Self {
            http,
            socket: socket.into(),
            usher,
        })
    }

    async fn create(&self, name: &str, container: Value) -> Result<(), CallFailure> {
        let create = || {
            self.http
                .post(format!("{API}/containers/create?name={name}"))
                .json(&container)
        };
        if !self.send_if_present(create()).await? {
            self.pull(container["Image"].as_str().unwrap_or_default())
                .await?;
            self.send(create()).await?;
        }
        Ok(())
    }

    async fn pull(&self, image: &str) -> Result<(), CallFailure> {
        // Without a tag, Docker would pull them all.
        let has_tag = image
            .rsplit('/')
            .next()
            .is_some_and(|name| name.contains(':'));
        let url = format!(
            "{API}/images/create?fromImage={}{}",
            escaped(image),
            if has_tag { "" } else { "&tag=latest" }
        );
        let pulled = async {
            let mut progress = succeed(self.http.post(url).send().await?).await?;
            while progress.chunk().await?.is_some() {}
            Ok(())
        };
        pulled.await.map_err(|why: CallError| {
            CallFailure::InDoubt(format!(
                "the image {image} is not here, and pulling it failed: {why}"
            ))
        })
    }

    async fn last_lines(&self, name: &str) -> Result<String, CallError> {
        let request = self.http.get(format!(
            "{API}/containers/{name}/logs?stdout=true&stderr=true&tail=20"
        ));
        let frames = read_start(
            succeed(request.timeout(TIMEOUT).send().await?).await?,
            OUTPUT_BYTES,
        )
        .await?;
        let (mut rest, mut text) = (&frames[..], Vec::new());
        // Each frame has its stream and its length in eight bytes.
        while let Some((&[_, _, _, _, a, b, c, d], after)) = rest.split_first_chunk() {
            let frame;
            (frame, rest) =
                after.split_at((u32::from_be_bytes([a, b, c, d]) as usize).min(after.len()));
            text.extend(frame);
        }
        Ok(String::from_utf8_lossy(&text).into())
    }

    async fn send(&self, request: RequestBuilder) -> Result<(), CallFailure> {
        self.exchange(request)
            .await
            .map_err(|why| self.failure(why))
    }

    /// Returns whether what the request names was there.
    async fn send_if_present(&self, request: RequestBuilder) -> Result<bool, CallFailure> {
        match self.exchange(request).await {
            Err(CallError::Refused {
                status: StatusCode::NOT_FOUND,
                ..
            }) => Ok(false),
            result => result.map(|()| true).map_err(|why| self.failure(why)),
        }
    }

    async fn exchange(&self, request: RequestBuilder) -> Result<(), CallError> {
        match request.timeout(TIMEOUT).send().await {
            // It was in that state already.
            Ok(response) if response.status() == StatusCode::NOT_MODIFIED => Ok(()),
            Ok(response) => succeed(response).await.map(drop),
            Err(error) => Err(CallError::Unreachable(root_cause(&error))),
        }
    }

    fn failure(&self, error: CallError) -> CallFailure {
        CallFailure::InDoubt(match error {
            CallError::Refused { message, .. } => format!("Docker says: {message}"),
            other => format!(
                "no Docker answers at {} ({other}); start it, or set `socket`",
                self.socket.display()
            ),
        })
    }
}

/// In the order in which they start.
fn names(id: &LaunchId) -> [String; 2] {
    ["engine", "sidecar"].map(|role| format!("usher-{id}-{role}"))
}

fn engine_container(blueprint: &LaunchSpec, port: u16) -> Value {
    let recipe = &blueprint.group.recipe;
    let with_port = |word: &String| word.replace("{port}", &port.to_string());
    let command: Vec<_> = recipe.command.iter().map(with_port).collect();
    let gpus = (!blueprint.gpus.is_empty())
        .then(|| json!([{"DeviceIDs": blueprint.gpus, "Capabilities": [["gpu"]]}]));
    let host = json!({
        "NetworkMode": recipe.network.as_deref().unwrap_or("host"),
        "Binds": recipe.volumes,
        "DeviceRequests": gpus,
        "ShmSize": SHARED_MEMORY,
    });
    container(
        &blueprint.id,
        recipe.image.as_deref(),
        Some(command).filter(|words| !words.is_empty()),
        &recipe.env,
        host,
    )
}

/// By default it runs the gateway's own executable on the engine's image, so there is nothing to build or to upgrade.
fn sidecar_container(blueprint: &LaunchSpec, port: u16, usher: &Path) -> Value {
    let (id, recipe) = (&blueprint.id, &blueprint.group.recipe);
    let [engine, _] = names(id);
    let network = if recipe.network.is_some() {
        format!("container:{engine}")
    } else {
        "host".into()
    };
    let image = recipe.sidecar_image.as_deref().or(recipe.image.as_deref());
    let arguments = Some(blueprint.sidecar_arguments(port));
    let mut sidecar = container(
        id,
        image,
        arguments,
        &blueprint.sidecar_env(),
        json!({"NetworkMode": network}),
    );
    sidecar["Healthcheck"] = json!({"Test": ["NONE"]});
    if recipe.sidecar_image.is_none() {
        let mount = json!({"Type": "bind", "Source": usher.to_string_lossy(), "Target": MOUNTED_USHER, "ReadOnly": true});
        (sidecar["Entrypoint"], sidecar["HostConfig"]["Mounts"]) =
            (json!([MOUNTED_USHER]), json!([mount]));
    }
    sidecar
}

fn container(
    id: &LaunchId,
    image: Option<&str>,
    command: Option<Vec<String>>,
    env: &BTreeMap<String, String>,
    mut host: Value,
) -> Value {
    host["LogConfig"] = json!({"Type": "json-file", "Config": {"max-size": "16m"}});
    let env: Vec<_> = env
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    json!({"Image": image, "Cmd": command, "Env": env, "Labels": {LABEL: id}, "HostConfig": host})
}

fn escaped(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.as_bytes()).collect()
}
