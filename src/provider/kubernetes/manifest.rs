//! Builds the pod and the Secret of one launch (a worker that the scaler has ordered).
//!
//! The pod starts as a copy of the Kubernetes PodTemplate that the launch's group (its kind of
//! worker) names, if any. The group's own config keys, in `group.template`, are laid over that. In
//! the PodTemplate, the container named `usher` is the sidecar. The engine is the container named
//! `engine`, or else the first of the others. Further containers are kept as they are.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use super::{
    ENGINE_CONTAINER_ANNOTATION, LAUNCH_LABEL, OWNER_TEMPLATE, SCHEDULE_TIMEOUT_ANNOTATION,
    SIDECAR_CONTAINER, TEMPLATE_ANNOTATION, TEMPLATE_DIGEST_ANNOTATION,
};
use crate::{
    config::EngineSettings,
    protocol::{control::POD_IP_VARIABLE, ids::LaunchId, secret::Digest},
    provider::{SHARED_MEMORY_BYTES, launch_spec::LaunchSpec},
};

/// The name of the engine's container, unless the template gives it another.
const ENGINE_CONTAINER: &str = "engine";
/// The resource by which a container asks for GPUs.
const GPU_RESOURCE: &str = "nvidia.com/gpu";
/// The name of the volume that usher adds for the engine's shared memory.
const SHARED_MEMORY_VOLUME: &str = "usher-shared-memory";
/// The conventional id of the `nonroot` user in distroless images.
const NON_ROOT_USER: u32 = 65532;

type JsonObject = serde_json::Map<String, Value>;

/// Returns the name of both the launch's pod and its Secret, in the form that Kubernetes allows.
pub fn object_name(id: &LaunchId) -> String {
    format!("usher-{id}")
        .to_ascii_lowercase()
        .replace(['_', '.'], "-")
}

/// Returns a digest of a PodTemplate that does not depend on the order of its keys.
pub fn template_digest(pod_template: &Value) -> String {
    let mut sorted = pod_template.clone();
    sorted.sort_all_objects();
    Digest::of(&sorted.to_string()).hex()
}

/// Returns the launch's pod, or says which image is missing. `pod_template` is null if the group
/// has none. `owner_uid` is the unique id of [`OWNER_TEMPLATE`], if the namespace has that.
pub fn pod(
    spec: &LaunchSpec,
    pod_template: Value,
    owner_uid: Option<&str>,
) -> Result<Value, String> {
    let mut containers = array_or_empty(&pod_template["spec"]["containers"]);
    let sidecar = remove_named(&mut containers, SIDECAR_CONTAINER).unwrap_or_else(default_sidecar);
    let mut engine = engine_container(spec, remove_engine(&mut containers));
    let sidecar = sidecar_container(spec, sidecar);
    require_image(&engine, "the engine", "image")?;
    require_image(&sidecar, "a container `usher`", "sidecar_image")?;

    let mut labels = object_or_empty(&pod_template["metadata"]["labels"]);
    labels.extend(launch_labels(&spec.id));
    let mut metadata = json!({
        "name": object_name(&spec.id),
        "labels": labels,
        "annotations": pod_annotations(spec, &pod_template, &engine),
    });
    if let Some(uid) = owner_uid {
        metadata["ownerReferences"] = json!([{
            "apiVersion": "v1",
            "kind": "PodTemplate",
            "name": OWNER_TEMPLATE,
            "uid": uid,
            "controller": true,
        }]);
    }

    let mut pod_spec = object_or_empty(&pod_template["spec"]);
    add_shared_memory(&mut pod_spec, &mut engine);
    let containers = [engine, sidecar].into_iter().chain(containers).collect();
    pod_spec.insert("containers".into(), containers);
    // A restart in place would hide a crash loop from the scaler, which can turn to another group.
    pod_spec.insert("restartPolicy".into(), "Never".into());
    // A worker has no need of the Kubernetes API.
    pod_spec
        .entry("automountServiceAccountToken")
        .or_insert(false.into());
    // Service links are variables named after Services, and may clash with an engine's own. For
    // example, a Service called `vllm` would set VLLM_PORT to a URL.
    pod_spec.entry("enableServiceLinks").or_insert(false.into());

    Ok(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod_spec}))
}

/// Returns the Secret that holds the group's `env` for the engine, and the sidecar's variables. It
/// is owned by the launch's pod, so that the cluster deletes it with the pod.
pub fn secret(spec: &LaunchSpec, pod: &ObjectMeta) -> Value {
    let data: JsonObject = engine_variables(spec)
        .into_iter()
        .chain(sidecar_variables(spec))
        .map(|variable| (variable.secret_key, variable.value.into()))
        .collect();
    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid});
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {
            "name": object_name(&spec.id),
            "labels": launch_labels(&spec.id),
            "ownerReferences": [owner],
        },
        "immutable": true,
        "stringData": data,
    })
}

/// Gives the engine a `/dev/shm` of useful size, unless its template has provided for that.
fn add_shared_memory(pod_spec: &mut JsonObject, engine: &mut Value) {
    let mut mounts = array_or_empty(&engine["volumeMounts"]);
    let covers_shared_memory = |mount: &Value| {
        let path = mount["mountPath"].as_str().unwrap_or_default();
        matches!(path.trim_end_matches('/'), "/dev" | "/dev/shm")
    };
    if mounts.iter().any(covers_shared_memory) || pod_spec.get("hostIPC") == Some(&json!(true)) {
        return;
    }
    mounts.push(json!({"name": SHARED_MEMORY_VOLUME, "mountPath": "/dev/shm"}));
    engine["volumeMounts"] = mounts.into();
    let memory = json!({"medium": "Memory", "sizeLimit": SHARED_MEMORY_BYTES.to_string()});
    let mut volumes = child_array(pod_spec, "volumes");
    volumes.push(json!({"name": SHARED_MEMORY_VOLUME, "emptyDir": memory}));
    pod_spec.insert("volumes".into(), volumes.into());
}

/// Fails if a container has no image. The error names it as `role`, and suggests `config_key`.
fn require_image(container: &Value, role: &str, config_key: &str) -> Result<(), String> {
    if container["image"].is_null() {
        return Err(format!(
            "its template has no image for {role}; add one there, or set `{config_key}`"
        ));
    }
    Ok(())
}

/// Returns the template's annotations, with those by which usher later judges the pod.
fn pod_annotations(spec: &LaunchSpec, pod_template: &Value, engine: &Value) -> JsonObject {
    let pod_settings = spec.group.template.pod.clone().unwrap_or_default();
    let schedule_timeout = format!("{}s", pod_settings.schedule_timeout.as_secs());
    let mut annotations = object_or_empty(&pod_template["metadata"]["annotations"]);
    annotations.insert(ENGINE_CONTAINER_ANNOTATION.into(), engine["name"].clone());
    annotations.insert(SCHEDULE_TIMEOUT_ANNOTATION.into(), schedule_timeout.into());
    if let Some(name) = pod_settings.template {
        let digest = template_digest(pod_template);
        annotations.insert(TEMPLATE_ANNOTATION.into(), name.into());
        annotations.insert(TEMPLATE_DIGEST_ANNOTATION.into(), digest.into());
    }
    annotations
}

fn launch_labels(id: &LaunchId) -> JsonObject {
    object_or_empty(&json!({LAUNCH_LABEL: id, "app.kubernetes.io/managed-by": "usher"}))
}

/// An environment variable that a container gets from the launch's Secret.
struct SecretVariable {
    /// The variable's name in the container.
    name: String,
    /// The key under which the Secret holds the value.
    secret_key: String,
    value: String,
}

/// Returns the group's `env`. Its keys in the Secret are numbered, since not every name of a
/// variable is a valid key.
fn engine_variables(spec: &LaunchSpec) -> Vec<SecretVariable> {
    let env = spec.group.template.env.clone();
    env.into_iter()
        .enumerate()
        .map(|(index, (name, value))| SecretVariable {
            name,
            secret_key: format!("engine-{index}"),
            value,
        })
        .collect()
}

fn sidecar_variables(spec: &LaunchSpec) -> Vec<SecretVariable> {
    spec.sidecar_env()
        .into_iter()
        .map(|(name, value)| SecretVariable {
            secret_key: name.clone(),
            name,
            value,
        })
        .collect()
}

/// Returns the engine's port. A pod has its ports to itself, so none has to be found free.
fn engine_port(spec: &LaunchSpec) -> u16 {
    spec.group
        .template
        .port
        .unwrap_or(EngineSettings::DEFAULT_PORT)
}

/// Lays the group's image, command, GPUs and environment over the template's engine container.
fn engine_container(spec: &LaunchSpec, mut container: JsonObject) -> Value {
    let worker_template = &spec.group.template;
    if let Some(image) = worker_template.image.as_deref() {
        container.insert("image".into(), image.into());
    }
    if !worker_template.command.is_empty() {
        // As `args`, the command follows the container's entrypoint and does not replace it.
        container.insert("args".into(), spec.engine_command(engine_port(spec)).into());
    }
    if let Some(gpus) = worker_template.pod.as_ref().and_then(|pod| pod.gpus) {
        let mut resources = child_object(&container, "resources");
        // Kubernetes refuses a request for GPUs that differs from the limit.
        for kind in ["requests", "limits"] {
            let mut amounts = child_object(&resources, kind);
            amounts.insert(GPU_RESOURCE.into(), gpus.to_string().into());
            resources.insert(kind.into(), amounts.into());
        }
        container.insert("resources".into(), resources.into());
    }
    prepend_env(
        &mut container,
        secret_refs(&spec.id, engine_variables(spec)),
    );
    container.into()
}

/// Lays the sidecar's image, arguments and environment over the template's sidecar container.
fn sidecar_container(spec: &LaunchSpec, mut container: JsonObject) -> Value {
    let worker_template = &spec.group.template;
    let port = worker_template.sidecar_port;
    if let Some(image) = worker_template.sidecar_image.as_deref() {
        container.insert("image".into(), image.into());
    }

    // The sidecar advertises its pod's address, since the one from which the gateway sees it call
    // may be that of a node or of a service mesh's proxy. Kubernetes replaces `$(NAME)` with that
    // variable's value. If that is an IPv6 address, the sidecar adapts both flags by itself.
    let scheme = if worker_template.tls { "https" } else { "http" };
    let pod_arguments = vec![
        format!("--listen=0.0.0.0:{port}"),
        format!("--advertise={scheme}://$({POD_IP_VARIABLE}):{port}"),
    ];
    let template_arguments = child_array(&container, "args")
        .iter()
        .filter_map(Value::as_str)
        .map(String::from)
        .collect();
    let mut arguments = spec.sidecar_arguments(engine_port(spec));
    // Each call removes the flags that it sets again, so the PodTemplate's override usher's.
    append_overriding_flags(&mut arguments, pod_arguments);
    append_overriding_flags(&mut arguments, template_arguments);
    container.insert("args".into(), arguments.into());
    container
        .entry("ports")
        .or_insert(json!([{"name": SIDECAR_CONTAINER, "containerPort": port}]));

    let mut env = secret_refs(&spec.id, sidecar_variables(spec));
    env.push(json!({
        "name": POD_IP_VARIABLE,
        "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}},
    }));
    prepend_env(&mut container, env);
    container.into()
}

/// Returns the sidecar container for a template that has none. It meets the `restricted` Pod
/// Security Standard.
fn default_sidecar() -> JsonObject {
    object_or_empty(&json!({
        "name": SIDECAR_CONTAINER,
        "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}},
        "securityContext": {
            "runAsNonRoot": true,
            "runAsUser": NON_ROOT_USER,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }))
}

/// Appends `overrides` to `arguments`, and removes each earlier `--flag=value` that they set again.
fn append_overriding_flags(arguments: &mut Vec<String>, overrides: Vec<String>) {
    fn flag_name(argument: &str) -> &str {
        argument.split_once('=').map_or(argument, |(name, _)| name)
    }
    arguments.retain(|old| {
        let is_overridden = overrides.iter().any(|new| flag_name(new) == flag_name(old));
        !(old.starts_with("--") && is_overridden)
    });
    arguments.extend(overrides);
}

/// Returns the `env` entries that take these variables from the launch's Secret.
fn secret_refs(id: &LaunchId, variables: Vec<SecretVariable>) -> Vec<Value> {
    variables
        .into_iter()
        .map(|variable| {
            let source = json!({"name": object_name(id), "key": variable.secret_key});
            json!({"name": variable.name, "valueFrom": {"secretKeyRef": source}})
        })
        .collect()
}

/// Puts `env` before a container's own variables, so that those can refer to it. An entry of `env`
/// replaces the container's own variable of the same name.
fn prepend_env(container: &mut JsonObject, mut env: Vec<Value>) {
    let mut template_env = child_array(container, "env");
    template_env.retain(|old| env.iter().all(|new| new["name"] != old["name"]));
    env.extend(template_env);
    container.insert("env".into(), env.into());
}

/// Removes and returns the container named `engine`, or else the first, or else makes a new one.
fn remove_engine(containers: &mut Vec<Value>) -> JsonObject {
    if let Some(engine) = remove_named(containers, ENGINE_CONTAINER) {
        return engine;
    }
    if containers.is_empty() {
        return object_or_empty(&json!({"name": ENGINE_CONTAINER}));
    }
    object_or_empty(&containers.remove(0))
}

/// Removes and returns the container of this name, if there is one.
fn remove_named(containers: &mut Vec<Value>, name: &str) -> Option<JsonObject> {
    let index = containers
        .iter()
        .position(|container| container["name"] == name)?;
    Some(object_or_empty(&containers.remove(index)))
}

fn object_or_empty(value: &Value) -> JsonObject {
    value.as_object().cloned().unwrap_or_default()
}

fn array_or_empty(value: &Value) -> Vec<Value> {
    value.as_array().cloned().unwrap_or_default()
}

/// Returns a copy of the object under `key`, or an empty one.
fn child_object(parent: &JsonObject, key: &str) -> JsonObject {
    parent.get(key).map(object_or_empty).unwrap_or_default()
}

/// Returns a copy of the array under `key`, or an empty one.
fn child_array(parent: &JsonObject, key: &str) -> Vec<Value> {
    parent.get(key).map(array_or_empty).unwrap_or_default()
}
