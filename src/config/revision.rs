//! The revision of a group (a kind of worker that usher can start): the hash that says whether a
//! running worker still matches the config.
//!
//! The database has a launch record for each worker that usher started. The record holds the
//! revision that the worker was started with, and a worker whose revision differs from its group's
//! is replaced. The hashed JSON is therefore a stored format. If an upgrade changed one byte of it,
//! the new gateway would replace every running worker.
//!
//! For that reason the names and the order of the fields are written out here, and not derived from
//! the Rust types. The group, its provider and its template are destructured in full, so a new
//! field forces a decision about the hash. Hash a new field only when it differs from its default,
//! as with `tls`, so that existing configs keep their revisions.

use serde_json::{Value, json};

use super::{
    cloud::{CloudAccount, RentalSettings},
    group::{Group, Hooks, ProviderConfig, WorkerTemplate},
    kubernetes::{KubernetesTarget, PodSettings},
};
use crate::protocol::{base_url::BaseUrl, secret::Digest};

impl Group {
    /// Returns the SHA-256, in hex, of the provider, template, `gpus_per_worker` and arguments.
    ///
    /// `gateway_url` is the address that the workers are told to join. Pass `None` when gateways
    /// share a store: workers then find the other gateways by themselves, and a new leader (the
    /// gateway that scales) must not replace them. `relay` says whether clients reach the workers
    /// through the gateway.
    pub fn revision(&self, gateway_url: Option<&BaseUrl>, relay: bool) -> String {
        let Self {
            provider,
            template,
            gpus_per_worker,
            // A change to any of the rest is no reason to replace workers.
            name: _,
            price: _,
            cold_price: _,
            min_workers: _,
            max_workers: _,
            speed: _,
            max_model_len: _,
            start_time: _,
            resume_time: _,
            start_timeout: _,
            call_timeout: _,
            gpus: _,
        } = self;
        let definition = json!([
            provider_fields(provider),
            template_fields(template),
            gpus_per_worker,
            gateway_url,
            relay
        ]);
        Digest::of(&definition.to_string()).hex()
    }
}

fn provider_fields(provider: &ProviderConfig) -> Value {
    match provider {
        ProviderConfig::Process => json!({"provider": "process"}),
        ProviderConfig::Docker { socket } => json!({"provider": "docker", "socket": socket}),
        ProviderConfig::Kubernetes(KubernetesTarget {
            kubeconfig,
            context,
            namespace,
        }) => json!({
            "provider": "kubernetes",
            "kubeconfig": kubeconfig,
            "context": context,
            "namespace": namespace,
        }),
        ProviderConfig::Hook(Hooks {
            start,
            stop,
            list,
            suspend,
            resume,
        }) => json!({
            "provider": "hook",
            "start": start,
            "stop": stop,
            "list": list,
            "suspend": suspend,
            "resume": resume,
        }),
        // A worker is replaced if its own host leaves the list, and not for any other change to it.
        ProviderConfig::Ssh(_) => json!({"provider": "ssh"}),
        ProviderConfig::Vast(account) | ProviderConfig::Runpod(account) => {
            let CloudAccount {
                api_url,
                // A rotated key or another pace is no reason to replace workers.
                api_key: _,
                key_digest: _,
                call_gap: _,
                list_lag: _,
            } = account;
            json!({"provider": provider.name(), "api_url": api_url})
        }
    }
}

fn template_fields(template: &WorkerTemplate) -> Value {
    let WorkerTemplate {
        command,
        env,
        port,
        sidecar_port,
        slots,
        backend,
        model,
        engine_key,
        gateway_url,
        relay,
        tls,
        tunnel,
        image,
        sidecar_image,
        volumes,
        network,
        pod,
        rental,
    } = template;
    // serde_json's `preserve_order` feature keeps the keys in the order of insertion.
    let mut fields = json!({
        "command": command,
        "env": env,
        "port": port,
        "sidecar_port": sidecar_port,
        "slots": slots,
        "backend": backend,
        "model": model,
        "engine_key": engine_key,
        "gateway_url": gateway_url,
        "relay": relay,
    });
    if *tls {
        fields["tls"] = json!(true);
    }
    if *tunnel {
        fields["tunnel"] = json!(true);
    }
    fields["image"] = json!(image);
    fields["sidecar_image"] = json!(sidecar_image);
    fields["volumes"] = json!(volumes);
    fields["network"] = json!(network);
    if let Some(PodSettings {
        template,
        gpus,
        // A different timeout is no reason to replace workers.
        schedule_timeout: _,
    }) = pod
    {
        fields["pod"] = json!({"template": template, "gpus": gpus});
    }
    if let Some(RentalSettings {
        gpu,
        gpu_memory,
        disk,
        cuda,
        secure,
        // These matter only to workers that have yet to boot.
        glibc: _,
        arch: _,
        orphan_timeout: _,
    }) = rental
    {
        fields["rental"] = json!({
            "gpu": gpu,
            "gpu_memory": gpu_memory,
            "disk": disk,
            "cuda": cuda,
            "secure": secure,
        });
    }
    fields
}

/// The literals in these tests are what released gateways have stored. Never update one.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::parse;

    /// Every key that all providers accept.
    const COMMON_KEYS: &str = "
        price = 2
        cold_price = 0.1
        min_workers = 1
        max_workers = 1
        speed = 1.5
        start_time = '1m'
        resume_time = '5s'
        start_timeout = '10m'
        call_timeout = '2m'
        command = ['vllm', '{port}']
        env = { B = 'two', A = 1 }
        port = 8001
        sidecar_port = 9002
        slots = 8
        backend = 'vllm'
        model = 'llama'
        engine_key = 'key'
        gateway_url = 'gateway:8080'
        relay = false
        tls = true
    ";

    fn parse_group(keys: &str) -> Group {
        let file = format!("[[endpoints]]\nname = 'e'\n[[endpoints.groups]]\nname = 'g'\n{keys}");
        let config = parse(file.as_bytes(), &|_, _| None).unwrap();
        config.endpoints[0].scaling.groups[0].clone()
    }

    /// Checks the revision of a group with every key set, and the JSON that its launch records
    /// hold for the provider.
    fn assert_stored_forms(provider_keys: &str, revision: &str, provider_json: &str) {
        let group = parse_group(&format!("{COMMON_KEYS}{provider_keys}"));
        let gateway_url: BaseUrl = "127.0.0.1:8080".parse().unwrap();
        let relay = true;
        assert_eq!(group.revision(Some(&gateway_url), relay), revision);
        assert_eq!(
            serde_json::to_string(&group.provider).unwrap(),
            provider_json
        );
        let read_back: ProviderConfig = serde_json::from_str(provider_json).unwrap();
        assert_eq!(read_back, group.provider);
    }

    #[test]
    fn a_process_group_keeps_its_stored_forms() {
        assert_stored_forms(
            "provider = 'process'
             gpus = [0, 1]
             gpus_per_worker = 2",
            "bec8985b1b2c58d60693ccfa6f41d5d20fe6c2cfc9967ab1741dab4b0a5f7675",
            r#"{"provider":"process"}"#,
        );
    }

    #[test]
    fn a_docker_group_keeps_its_stored_forms() {
        assert_stored_forms(
            "provider = 'docker'
             gpus = [0, 1]
             gpus_per_worker = 2
             image = 'engine'
             sidecar_image = 'usher'
             volumes = ['/a:/b']
             network = 'gpus'
             socket = 'unix:///run/d.sock'",
            "893752d09a61d9f7d005c7b5af81d22d12f90911419ac3af90f0becbd6b780b0",
            r#"{"provider":"docker","socket":"/run/d.sock"}"#,
        );
    }

    #[test]
    fn a_hook_group_keeps_its_stored_forms() {
        assert_stored_forms(
            "provider = 'hook'
             image = 'engine'
             start = ['h', 'start']
             stop = ['h', 'stop']
             list = ['h', 'list']
             suspend = ['h', 'suspend']
             resume = ['h', 'resume']",
            "3f9d501b2da48cdf5904451fa286dc87e4516d7ef11bfd64db73177bb2d17353",
            concat!(
                r#"{"provider":"hook","start":["h","start"],"stop":["h","stop"],"#,
                r#""list":["h","list"],"suspend":["h","suspend"],"resume":["h","resume"]}"#
            ),
        );
    }

    #[test]
    fn a_kubernetes_group_keeps_its_stored_forms() {
        assert_stored_forms(
            "provider = 'kubernetes'
             gpus_per_worker = 2
             image = 'engine'
             sidecar_image = 'usher'
             template = 'vllm'
             schedule_timeout = '1m'
             kubeconfig = '/kube'
             context = 'prod'
             namespace = 'llm'",
            "9a9637d6eaf94183be66f66a363a3b1cfe7450e2734e67eb5159507f1653de4a",
            r#"{"provider":"kubernetes","kubeconfig":"/kube","context":"prod","namespace":"llm"}"#,
        );
    }

    #[test]
    fn a_group_with_only_the_required_keys_keeps_its_revision() {
        let group = parse_group("provider = 'process'\ncommand = ['vllm']\nmax_workers = 1");
        let gateway_url = None;
        let relay = false;
        assert_eq!(
            group.revision(gateway_url, relay),
            "7a475302a530428542a34e5c9dd572550320025dac7bbde21bf28a9931920593"
        );
    }
}
