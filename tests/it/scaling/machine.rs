//! Tests of what workers on the gateway's machine share with it and with each other: its
//! environment, its ports and its network.

use super::*;

/// Returns the TOML of a `process` group whose engine is this shell script.
fn script_group(script: &str) -> String {
    format!("provider = 'process'\ncommand = ['sh', '-c', \"{script}\"]")
}

#[tokio::test]
async fn engines_and_hooks_inherit_only_the_secrets_that_they_name() {
    let script = script_group(": $NAMED; env > engine.tmp; mv engine.tmp engine.env");
    let config = format!(
        "listen = '{}'\n\
         admin_listen = '{}'\n\
         keys = [{{name = 'a', secret = '${{APP}}'}}, {{name = 'b', secret = '${{NAMED}}'}}]\n\
         [[endpoints]]\n\
         name = 'llm'\n\
         join_token = '${{JOIN}}'\n\
         [[endpoints.groups]]\n\
         name = 'secrets{}'\n\
         min_workers = 1\n\
         max_workers = 1\n\
         port = {}\n\
         engine_key = '${{VLLM_API_KEY}}'\n\
         {script}\n\
         [[endpoints.groups]]\n\
         name = 'cloud'\n\
         provider = 'hook'\n\
         max_workers = 1\n\
         start = ['false']\n\
         stop = ['true']\n\
         list = ['sh', '-c', 'env > hook.tmp; mv hook.tmp hook.env; echo []']",
        unique_address(),
        unique_address(),
        std::process::id(),
        unique_address().port(),
    );
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("usher.toml"), config).unwrap();
    let names = ["APP", "JOIN", "NAMED", "HF_TOKEN", "VLLM_API_KEY"];
    let _gateway = tokio::process::Command::new(USHER)
        .arg("serve")
        .current_dir(&folder)
        .env_clear()
        .envs(std::env::var("PATH").map(|path| ("PATH", path)))
        .envs(names.map(|name| (name, format!("value-of-{name}"))))
        .stderr(std::process::Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();

    for (file, expected) in [("engine.env", &names[2..]), ("hook.env", &names[3..])] {
        let path = folder.path().join(file);
        eventually(&format!("{file} is written"), async || path.exists()).await;
        let env = std::fs::read_to_string(path).unwrap();
        let mut inherited = names.to_vec();
        inherited.retain(|name| env.contains(&format!("value-of-{name}")));
        assert_eq!(inherited, expected, "{file}");
    }
}

/// The engine never binds its port, like one that is still loading.
#[tokio::test]
async fn a_second_worker_does_not_share_the_port_of_the_first_ones_engine() {
    let group = format!(
        "{}\nmax_workers = 1\nport = {}",
        script_group("exec sleep 600"),
        unique_address().port()
    );
    let first = ScaledPool::start("min_workers = 1", &group).await;
    first.gateway.process.wait_for_output("joined").await;
    let second = ScaledPool::start("min_workers = 1", &group).await;
    second
        .wait_for_failure("last_output", "belongs to another worker's engine")
        .await;
}

#[tokio::test]
async fn the_cause_of_a_crash_is_found_far_above_the_last_lines() {
    let script = "echo ValueError: no room; seq 3000; echo RuntimeError: see above; exit 1";
    let group = format!(
        "{}\nmax_workers = 1",
        script_group(&format!(": {{port}}; {script}"))
    );
    let pool = ScaledPool::start("min_workers = 1", &group).await;
    pool.wait_for_failure("last_output", "ValueError: no room")
        .await;
}

#[tokio::test]
#[ignore = "needs Docker and USHER_TEST_IMAGE"]
async fn docker_engines_on_the_hosts_network_have_their_own_ports_and_keep_inner_ones_on_loopback()
{
    let group = format!("{}\nmax_workers = 2", Provider::Docker.group_toml(""));
    let pool = ScaledPool::start("min_workers = 2", &group).await;
    pool.wait_for_launches(&["ready"; 2]).await;
    let mut ports = std::collections::HashSet::new();
    for id in pool.launch_fields("id").await {
        let inspect = ["inspect", &format!("usher-{id}-engine")];
        let output = Command::new("docker").args(inspect).output().unwrap();
        let containers: Value = serde_json::from_slice(&output.stdout).unwrap();
        let config = &containers[0]["Config"];
        assert!(config["Env"].to_string().contains("GLOO_SOCKET_IFNAME=lo"));
        assert!(ports.insert(config["Labels"]["usher.host-port"].to_string()));
    }
}
