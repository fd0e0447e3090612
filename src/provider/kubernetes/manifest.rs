//! A launch's pod and Secret, made from its group's keys and its template.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Map, Value, json};

use super::{ENGINE_NAME, LAUNCH_LABEL, SCHEDULE_TIMEOUT, SIDECAR, TEMPLATE, TEMPLATE_DIGEST};
use crate::{
    config::EngineSettings,
    protocol::{ids::LaunchId, secret::Digest},
    provider::LaunchSpec,
};

const ENGINE: &str = "engine";
const GPU: &str = "nvidia.com/gpu";
const POD_IP: &str = "USHER_POD_IP";

/// Of both the pod and its Secret.
pub fn name(id: &LaunchId) -> String {
    format!("usher-{id}")
        .to_ascii_lowercase()
        .replace(['_', '.'], "-")
}

pub fn digest(template: &Value) -> String {
    let mut template = template.clone();
    template.sort_all_objects();
    Digest::of(&template.to_string()).hex()
}

/// `template` is null if the group has none.
pub fn pod(blueprint: &LaunchSpec, template: Value) -> Result<Value, String> {
    let recipe = blueprint.group.recipe.pod.clone().unwrap_or_default();
    let mut spec = fields(&template["spec"]);
    let mut others = items(&template["spec"]["containers"]);
    let sidecar = take(&mut others, |it| it["name"] == SIDECAR).unwrap_or_else(default_sidecar);
    let engine =
        take(&mut others, |it| it["name"] == ENGINE).or_else(|| take(&mut others, |_| true));
    let engine = engine_container(
        blueprint,
        engine.unwrap_or_else(|| fields(&json!({"name": ENGINE}))),
    );
    let sidecar = sidecar_container(blueprint, sidecar);
    for (container, role, key) in [
        (&engine, "the engine", "image"),
        (&sidecar, "a container `usher`", "sidecar_image"),
    ] {
        if container["image"].is_null() {
            return Err(format!(
                "its template has no image for {role}; add one there, or set `{key}`"
            ));
        }
    }

    let mut annotations = fields(&template["metadata"]["annotations"]);
    annotations.insert(ENGINE_NAME.into(), engine["name"].clone());
    annotations.insert(
        SCHEDULE_TIMEOUT.into(),
        format!("{}s", recipe.schedule_timeout.as_secs()).into(),
    );
    if let Some(name) = recipe.template {
        annotations.extend(fields(
            &json!({TEMPLATE: name, TEMPLATE_DIGEST: digest(&template)}),
        ));
    }
    let mut labels = fields(&template["metadata"]["labels"]);
    labels.extend(own_labels(&blueprint.id));

    spec.insert(
        "containers".into(),
        [engine, sidecar].into_iter().chain(others).collect(),
    );
    // A restart in place would hide a crash loop from the scaler, which can turn to another group.
    spec.insert("restartPolicy".into(), "Never".into());
    // A worker has no business with the API, and a Service called `vllm` would set VLLM_PORT to a URL.
    for key in ["automountServiceAccountToken", "enableServiceLinks"] {
        spec.entry(key).or_insert(false.into());
    }
    let metadata =
        json!({"name": name(&blueprint.id), "labels": labels, "annotations": annotations});
    Ok(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
}

pub fn secret(blueprint: &LaunchSpec, pod: &ObjectMeta) -> Value {
    let variables = engine_variables(blueprint)
        .into_iter()
        .chain(sidecar_variables(blueprint));
    let data: Map<_, _> = variables
        .map(|Variable { key, value, .. }| (key, value.into()))
        .collect();
    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid});
    let metadata = json!({"name": name(&blueprint.id), "labels": own_labels(&blueprint.id), "ownerReferences": [owner]});
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": true, "stringData": data})
}

/// One that a container gets from the launch's Secret.
struct Variable {
    name: String,
    key: String,
    value: String,
}

/// Keys are numbered, since a Secret allows fewer names than an environment does.
fn engine_variables(blueprint: &LaunchSpec) -> Vec<Variable> {
    let env = blueprint.group.recipe.env.clone().into_iter().enumerate();
    env.map(|(index, (name, value))| Variable {
        name,
        key: format!("engine-{index}"),
        value,
    })
    .collect()
}

fn sidecar_variables(blueprint: &LaunchSpec) -> Vec<Variable> {
    blueprint
        .sidecar_env()
        .into_iter()
        .map(|(name, value)| Variable {
            key: name.clone(),
            name,
            value,
        })
        .collect()
}

/// A pod has its ports to itself.
fn engine_port(blueprint: &LaunchSpec) -> u16 {
    blueprint
        .group
        .recipe
        .port
        .unwrap_or(EngineSettings::USUAL_PORT)
}

fn engine_container(blueprint: &LaunchSpec, mut container: Map<String, Value>) -> Value {
    let (recipe, port) = (&blueprint.group.recipe, engine_port(blueprint).to_string());
    container.extend(
        recipe
            .image
            .as_deref()
            .map(|image| ("image".into(), image.into())),
    );
    if !recipe.command.is_empty() {
        container.insert(
            "args".into(),
            recipe
                .command
                .iter()
                .map(|word| word.replace("{port}", &port))
                .collect(),
        );
    }
    if let Some(gpus) = recipe.pod.as_ref().and_then(|pod| pod.gpus) {
        let mut resources = container.get("resources").map(fields).unwrap_or_default();
        // Kubernetes refuses a request for GPUs that differs from the limit.
        for kind in ["requests", "limits"] {
            let mut amounts = resources.get(kind).map(fields).unwrap_or_default();
            amounts.insert(GPU.into(), gpus.to_string().into());
            resources.insert(kind.into(), amounts.into());
        }
        container.insert("resources".into(), resources.into());
    }
    with_env(
        container,
        references(&blueprint.id, engine_variables(blueprint)),
    )
}

fn sidecar_container(blueprint: &LaunchSpec, mut container: Map<String, Value>) -> Value {
    let (recipe, port) = (&blueprint.group.recipe, blueprint.group.recipe.sidecar_port);
    container.extend(
        recipe
            .sidecar_image
            .as_deref()
            .map(|image| ("image".into(), image.into())),
    );
    // The address that the gateway sees may be that of a node or of a mesh's proxy.
    let scheme = if recipe.tls { "https" } else { "http" };
    let own = [
        format!("--listen=0.0.0.0:{port}"),
        format!("--advertise={scheme}://$({POD_IP}):{port}"),
    ];
    let given = container.get("args").map(items).unwrap_or_default();
    let given = given
        .iter()
        .filter_map(Value::as_str)
        .map(String::from)
        .collect();
    let arguments = overlay(
        overlay(
            blueprint.sidecar_arguments(engine_port(blueprint)),
            own.into(),
        ),
        given,
    );
    container.insert("args".into(), arguments.into());
    container
        .entry("ports")
        .or_insert(json!([{"name": SIDECAR, "containerPort": port}]));

    let mut env = references(&blueprint.id, sidecar_variables(blueprint));
    env.push(json!({"name": POD_IP, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}));
    with_env(container, env)
}

/// It meets the `restricted` Pod Security Standard.
fn default_sidecar() -> Map<String, Value> {
    fields(&json!({
        "name": SIDECAR,
        "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}},
        "securityContext": {
            "runAsNonRoot": true,
            "runAsUser": 65532,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }))
}

/// Appends arguments. Each `--flag=value` gives way to a later flag of its name.
fn overlay(mut arguments: Vec<String>, later: Vec<String>) -> Vec<String> {
    arguments.retain(|word| {
        !word.starts_with("--")
            || later
                .iter()
                .all(|new| new.split('=').next() != word.split('=').next())
    });
    arguments.extend(later);
    arguments
}

fn references(id: &LaunchId, variables: Vec<Variable>) -> Vec<Value> {
    let reference = |it: Variable| json!({"name": it.name, "valueFrom": {"secretKeyRef": {"name": name(id), "key": it.key}}});
    variables.into_iter().map(reference).collect()
}

/// These come first, so that the template's variables can refer to them, and replace those of the same name.
fn with_env(mut container: Map<String, Value>, mut env: Vec<Value>) -> Value {
    let mut given = container.get("env").map(items).unwrap_or_default();
    given.retain(|old| env.iter().all(|new| new["name"] != old["name"]));
    env.extend(given);
    container.insert("env".into(), env.into());
    container.into()
}

fn own_labels(id: &LaunchId) -> Map<String, Value> {
    fields(&json!({LAUNCH_LABEL: id, "app.kubernetes.io/managed-by": "usher"}))
}

fn take(containers: &mut Vec<Value>, which: impl Fn(&Value) -> bool) -> Option<Map<String, Value>> {
    containers
        .iter()
        .position(which)
        .map(|index| fields(&containers.remove(index)))
}

fn fields(value: &Value) -> Map<String, Value> {
    value.as_object().cloned().unwrap_or_default()
}

fn items(value: &Value) -> Vec<Value> {
    value.as_array().cloned().unwrap_or_default()
}
