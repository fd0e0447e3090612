//! Tests of the `ssh` provider against real servers on loopback. All of them are this machine, so a
//! test tells a worker's host by the home folder that it was started in.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use super::*;

/// Servers that a client's config names `box0`, `box1` and so on.
struct Boxes {
    servers: Vec<Sshd>,
    client_config: PathBuf,
}

impl Boxes {
    fn start(count: usize) -> Self {
        Self::of((0..count).map(|_| Sshd::start("")).collect(), "")
    }

    fn of(servers: Vec<Sshd>, more_client_config: &str) -> Self {
        let client_config = servers[0].path_of("ssh_config");
        let mut text = format!("{more_client_config}\n");
        for (index, server) in servers.iter().enumerate() {
            text += &server.client_config(&format!("box{index}"));
        }
        fs::write(&client_config, text).unwrap();
        Self {
            servers,
            client_config,
        }
    }

    /// Returns the TOML of a group whose engines each append their GPUs to `~/started`.
    fn group_toml(&self, hosts: &str, more_toml: &str) -> String {
        let script = "echo ${CUDA_VISIBLE_DEVICES:-none} >> ~/started; exec $0 engine --listen $1";
        self.group_running(
            &format!("'{script}', '{USHER}', '{{port}}'"),
            hosts,
            more_toml,
        )
    }

    fn group_running(&self, sh_arguments: &str, hosts: &str, more_toml: &str) -> String {
        format!(
            "provider = 'ssh'\nhosts = [{hosts}]\nssh_config = '{}'\ngateway_url = '{{gateway}}'\n\
             command = ['sh', '-c', {sh_arguments}]\n{more_toml}",
            self.client_config.display()
        )
        .replace("${", "$${")
    }

    /// Returns the GPUs of the engines that were started on one host, sorted.
    fn started(&self, host: usize) -> Vec<String> {
        let text = fs::read_to_string(self.servers[host].path_of("started")).unwrap_or_default();
        let mut lines: Vec<_> = text.lines().map(String::from).collect();
        lines.sort();
        lines
    }

    /// Returns the paths in `~/.usher/MACHINE/bin` on one host.
    fn copies(&self, host: usize) -> Vec<PathBuf> {
        let machines = fs::read_dir(self.servers[host].path_of(".usher"));
        let machines = machines.into_iter().flatten().flatten();
        let folders = machines.filter_map(|machine| fs::read_dir(machine.path().join("bin")).ok());
        let entries = folders.flatten().flatten();
        entries.map(|entry| entry.path()).collect()
    }
}

fn write_script(path: &std::path::Path, body: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    // A running executable can be replaced, but not written to.
    let draft = path.with_file_name("draft");
    fs::write(&draft, format!("#!/bin/sh\n{body}\n")).unwrap();
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o755)).unwrap();
    fs::rename(draft, path).unwrap();
}

async fn wait_for_host_error(pool: &ScaledPool, message: &str) {
    eventually(&format!("a host's error has {message:?}"), async || {
        let errors = pool.group_status("host_errors").await;
        errors.to_string().contains(message)
    })
    .await;
}

async fn assert_serves(pool: &ScaledPool) {
    let reply = pool.stream_request(3).send().await.unwrap();
    assert!(read_stream(reply).await.ended_cleanly);
}

#[tokio::test]
#[ignore = "needs sshd"]
async fn two_endpoints_share_the_gpus_of_each_host() {
    let boxes = Boxes::start(2);
    let group = boxes.group_toml("'box0', 'box1'", "gpus = [0, 1]");
    let name = ScaledPool::unique_group();
    let tables = format!(
        "{group}\n[[endpoints]]\nname = 'other'\nscaling.min_workers = 1\n\
         [[endpoints.groups]]\nname = '{name}-other'\n{group}"
    );
    let pool = ScaledPool::start_named(name, "min_workers = 3", &tables).await;
    eventually("every GPU has an engine", async || {
        boxes.started(0).len() + boxes.started(1).len() == 4
    })
    .await;
    pool.wait_for_launches(&["ready"; 3]).await;
    assert_eq!([boxes.started(0), boxes.started(1)], [["0", "1"]; 2]);
    assert_eq!([boxes.copies(0).len(), boxes.copies(1).len()], [1, 1]);
    assert!(
        pool.gateway
            .run_command("status")
            .await
            .contains("1 on box1")
    );
    assert_serves(&pool).await;
}

/// The login shell is csh or fish if one is installed, and the host is behind a jump host.
#[tokio::test]
#[ignore = "needs sshd"]
async fn commands_and_variables_arrive_as_text_and_secrets_in_no_command_line() {
    let shells = ["tcsh", "fish", "sh"].into_iter();
    for shell in shells.filter(|shell| which::which(shell).is_ok()) {
        let server = Sshd::start("ForceCommand {home}/login");
        let login = format!(
            "printf Welcome; echo \"$SSH_ORIGINAL_COMMAND\" >> ~/commands\n\
             exec {shell} -c \"$SSH_ORIGINAL_COMMAND\""
        );
        write_script(&server.path_of("login"), &login);
        let boxes = Boxes::of(vec![server, Sshd::start("")], "Host box0\nProxyJump box1");

        let text = "it's \"a\"\n$(touch ~/ran) `touch ~/ran`; \\ ! * é";
        let script = r#"printf "%s|%s" "$2" "$TEXT" > ~/got; exec $0 engine --listen $1"#;
        let arguments = format!("'{script}', '{USHER}', '{{port}}', {}", json!(text));
        let env = format!("env = {{ TEXT = {}, 'a.b' = 'hunter2' }}", json!(text));
        let group = boxes.group_running(&arguments, "'box0'", &env);
        let pool = ScaledPool::start("min_workers = 1", &group).await;
        pool.wait_for_launches(&["ready"]).await;

        let read = |name| fs::read_to_string(boxes.servers[0].path_of(name)).unwrap();
        assert_eq!(read("got"), format!("{text}|{text}"), "{shell}");
        assert!(!boxes.servers[0].path_of("ran").exists());
        let read_proc = |file| -> String {
            let pids = pool.processes(&pool.group).into_iter();
            pids.filter_map(|pid| fs::read_to_string(format!("/proc/{pid}/{file}")).ok())
                .collect()
        };
        let environment = read_proc("environ");
        assert!(environment.contains("a.b=hunter2"));
        let (_, after_name) = environment.split_once("USHER_JOIN_TOKEN=").unwrap();
        let token = after_name.split('\0').next().unwrap();
        let visible = read("commands") + &read_proc("cmdline") + &pool.gateway.process.output();
        assert!(!visible.contains(token) && !visible.contains("hunter2"));
        assert!(visible.contains("--tunnel") && !visible.contains("--listen="));
    }
}

#[tokio::test]
#[ignore = "needs sshd"]
async fn an_unreachable_host_is_named_and_skipped_and_keeps_its_gpus() {
    let mut boxes = Boxes::start(3);
    boxes.servers[0].stop();
    let group = boxes.group_toml("'box0', 'box1', 'box2'", "gpus = [0]");
    let mut pool = ScaledPool::start("min_workers = 2", &group).await;
    pool.wait_for_launches(&["ready"; 2]).await;
    let status = pool.gateway.run_command("status").await;
    assert!(
        status.contains("ssh cannot reach box0: connect to host"),
        "{status}"
    );

    // A gateway with no memory has to stop both workers, and can reach only one.
    boxes.servers[1].stop();
    let holders = pool.scaling_status().await["gpu_holders"].take();
    let [stuck, stoppable] = [0, 1].map(|index| holders[index]["launch"].as_str().unwrap());
    pool.restart_with("min_workers = 2", "idle_after = '1s'")
        .await;
    eventually("only the unreachable worker is left", async || {
        let holders = pool.scaling_status().await["gpu_holders"].take();
        holders[1].is_null() && holders[0]["until"] == "its provider can stop it"
    })
    .await;
    assert!(pool.is_gone(stoppable) && !pool.is_gone(stuck));
    assert_eq!(pool.launch_fields("id").await, [stuck]);

    boxes.servers[1].listen();
    pool.wait_for_launches(&[]).await;
    assert!(pool.is_gone(stuck));
}

#[tokio::test]
#[ignore = "needs sshd"]
async fn the_next_group_is_used_if_no_host_can_be() {
    let boxes = Boxes::start(3);
    let uname = "case $1 in -n) echo pi;; *) echo Linux riscv64;; esac";
    write_script(&boxes.servers[0].path_of("bin/uname"), uname);
    fs::write(boxes.servers[1].path_of("known_hosts"), "").unwrap();
    fs::write(boxes.servers[2].path_of(".usher"), "a file in the way").unwrap();
    let name = ScaledPool::unique_group();
    let tables = format!(
        "{}\n[[endpoints.groups]]\nname = '{name}-local'\nprice = 1\nmax_workers = 1\n{}",
        boxes.group_toml("'box0', 'box1', 'box2'", ""),
        Provider::Process.group_toml("")
    );
    let pool = ScaledPool::start_named(name, "", &tables).await;
    assert_serves(&pool).await;
    wait_for_host_error(&pool, "usher cannot run on box0: it is Linux riscv64").await;
    wait_for_host_error(&pool, "box1: Host key verification failed; log in").await;
    wait_for_host_error(&pool, "cannot copy usher to ~/.usher on box2: mkdir").await;
    assert!(boxes.copies(0).is_empty());
}

#[tokio::test]
#[ignore = "needs sshd"]
async fn a_copy_that_cannot_run_is_explained_and_an_older_one_stops_the_workers() {
    let loader = "echo \"$0: /lib/libc.so.6: version GLIBC_2.99 not found\" >&2; exit 1";
    let cause = "/lib/libc.so.6: version GLIBC_2.99 not found; run";
    tokio::join!(
        stop_a_worker_while_the_copy_is(loader, cause),
        stop_a_worker_while_the_copy_is("kill -KILL $$", "")
    );
}

async fn stop_a_worker_while_the_copy_is(script: &str, cause: &str) {
    let boxes = Boxes::start(1);
    let pool = ScaledPool::start("min_workers = 1", &boxes.group_toml("'box0'", "")).await;
    pool.wait_for_launches(&["ready"]).await;
    let copy = boxes.copies(0).remove(0);
    fs::hard_link(&copy, copy.with_file_name("usher-older")).unwrap();
    write_script(&copy, script);

    let id = pool.launch_fields("id").await.remove(0);
    pool.gateway.run_command(&format!("drain {id}")).await;
    let sentence = format!("usher cannot run on box0: {cause}");
    pool.wait_for_failure("last_failure", &sentence).await;
    assert!(pool.is_gone(&id));
}

#[tokio::test]
#[ignore = "needs sshd"]
async fn editing_hosts_replaces_only_the_workers_of_removed_hosts() {
    let boxes = Boxes::start(3);
    let group = boxes.group_toml("'box0', 'box1'", "");
    let pool = ScaledPool::start("min_workers = 2", &group).await;
    pool.wait_for_launches(&["ready"; 2]).await;
    let before = pool.launch_fields("id").await;

    let edited = "['box2', 'box0']\nssh_options = ['ConnectTimeout=20']";
    pool.gateway.reload_with("['box0', 'box1']", edited);
    eventually("the new host has a worker", async || {
        boxes.started(2).len() == 1
    })
    .await;
    pool.wait_for_launches(&["ready"; 2]).await;
    assert_eq!(pool.launch_fields("id").await[0], before[0]);
    assert!(pool.is_gone(&before[1]) && boxes.started(0).len() == 1);
}

#[tokio::test]
#[ignore = "needs sshd"]
async fn an_upgrade_replaces_no_worker_and_the_old_copy_is_deleted_later() {
    let boxes = Boxes::start(1);
    let group = boxes.group_toml("'box0'", "");
    let mut pool = ScaledPool::start("min_workers = 1", &group).await;
    pool.wait_for_launches(&["ready"]).await;
    let ids = pool.launch_fields("id").await;
    let old_copy = boxes.copies(0).remove(0);

    // Bytes after its end make another version of an executable.
    let mut append = Command::new("sh");
    append.args(["-c", r#"cp "$0" "$1" && echo >> "$1""#, USHER]);
    append.arg(pool.path_of(EXECUTABLE_FILE));
    assert!(append.status().unwrap().success());
    pool.gateway.restart().await;
    eventually("the old copy has given way to the new", async || {
        let _ = fs::File::open(&old_copy).and_then(|old| old.set_modified(std::time::UNIX_EPOCH));
        boxes.copies(0).len() == 1 && !old_copy.exists()
    })
    .await;
    assert_serves(&pool).await;
    assert_eq!(pool.launch_fields("id").await, ids);
}

#[tokio::test]
#[ignore = "needs sshd"]
async fn an_engine_whose_sidecar_was_killed_is_stopped_before_its_gpu_is_reused() {
    let boxes = Boxes::start(1);
    let group = boxes.group_toml("'box0'", "gpus = [3]\nrelay = false");
    let pool = ScaledPool::start("min_workers = 1", &group).await;
    pool.wait_for_launches(&["ready"]).await;
    let first = pool.launch_fields("id").await.remove(0);
    let command_line = |pid: Pid| fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap();
    let mut own = pool.processes(&first);
    own.retain(|&pid| command_line(pid).contains("/bin/usher-"));
    assert!(
        own.iter()
            .any(|&pid| command_line(pid).contains("--listen="))
    );
    // Both are frozen first, so that neither can stop the engine when the other dies.
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        own.iter().for_each(|&pid| kill(pid, signal).unwrap());
    }
    eventually("a second engine has started", async || {
        boxes.started(0) == ["3", "3"]
    })
    .await;
    assert!(pool.is_gone(&first));
    pool.wait_for_launches(&["ready"]).await;
}

#[tokio::test]
#[ignore = "needs sshd"]
async fn a_missing_program_and_a_gateway_on_loopback_are_explained() {
    let boxes = Boxes::start(1);
    let group = boxes.group_toml("'box0'", "");
    let missing = group.replace("['sh'", "['no-such-engine'");
    let local = group.replace("gateway_url = '{gateway}'", "");
    for (group, sentence) in [
        (missing, "on box0, cannot run `no-such-engine`"),
        (local, "set the group's gateway_url"),
    ] {
        let pool = ScaledPool::start("min_workers = 1", &group).await;
        pool.wait_for_failure("last_failure", sentence).await;
    }
}
