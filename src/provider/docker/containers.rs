//! Builds the requests that create a launch's two containers, the engine and its sidecar.
//!
//! A *launch* is one worker that the scaler has ordered, and its *group* is the kind of worker,
//! whose `template` in the config says how to run it.

use std::{collections::BTreeMap, path::Path};

use serde_json::{Value, json};

use crate::{
    protocol::ids::LaunchId,
    provider::{SHARED_MEMORY_BYTES, inner_ports::loopback_variables, launch_spec::LaunchSpec},
};

/// The label that holds a container's launch id.
pub const LAUNCH_LABEL: &str = "usher.launch";
/// The label that holds the port of an engine on the host's network.
pub const HOST_PORT_LABEL: &str = "usher.host-port";
/// Where the gateway's own executable is mounted, for a sidecar that has no image of its own.
const USHER_MOUNT_PATH: &str = "/usher";

/// The names of a launch's two containers.
pub struct ContainerNames {
    pub engine: String,
    pub sidecar: String,
}

impl ContainerNames {
    pub fn of(id: &LaunchId) -> Self {
        Self {
            engine: format!("usher-{id}-engine"),
            sidecar: format!("usher-{id}-sidecar"),
        }
    }

    /// The engine starts first, since the sidecar may join its network.
    pub fn in_start_order(self) -> [String; 2] {
        [self.engine, self.sidecar]
    }

    pub fn in_stop_order(self) -> [String; 2] {
        [self.sidecar, self.engine]
    }
}

/// Returns the body of the request that creates the engine's container.
pub fn engine_container(spec: &LaunchSpec, engine_port: u16) -> Value {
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
    if template.network.is_some() {
        return container(&spec.id, image, command, &template.env, host_config);
    }
    let mut env = template.env.clone();
    env.extend(loopback_variables(template));
    let mut engine = container(&spec.id, image, command, &env, host_config);
    engine["Labels"][HOST_PORT_LABEL] = engine_port.to_string().into();
    engine
}

/// Returns the body of the request that creates the sidecar's container. By default that runs the
/// gateway's own executable on the engine's image, so there is nothing to build or to upgrade.
pub fn sidecar_container(spec: &LaunchSpec, engine_port: u16, usher_binary: &Path) -> Value {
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
