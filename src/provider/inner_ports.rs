//! Keeps an engine's inner ports off the network.
//!
//! Whatever `--host` says, vLLM and SGLang open further ports on the machine's own address, through
//! which their processes talk to each other. Those ports check no credentials, and anyone can reach
//! them if the engine is on the host's network. A few variables move them to loopback.

use crate::config::WorkerTemplate;

/// The engines' own sockets, and those of PyTorch's libraries for CPUs and for GPUs.
const LOOPBACK_VARIABLES: [(&str, &str); 4] = [
    ("VLLM_HOST_IP", "127.0.0.1"),
    ("SGLANG_HOST_IP", "127.0.0.1"),
    ("GLOO_SOCKET_IFNAME", "lo"),
    ("NCCL_SOCKET_IFNAME", "lo"),
];
/// Parts of the flags and variables with which an engine works together with other machines.
const MULTI_MACHINE_MARKS: [&str; 12] = [
    "host-ip",
    "socket-ifname",
    "--nnodes",
    "--node-rank",
    "--master-addr",
    "--dist-init-addr",
    "--data-parallel-address",
    "--config",
    "-transfer-config",
    "--kv-events-config",
    "--disaggregation",
    "ray-address",
];

/// Returns the variables that keep the engine's inner ports on loopback. There are none if its
/// command or `env` makes any choice of its own, or shows that other machines may need those ports.
pub fn loopback_variables(template: &WorkerTemplate) -> impl Iterator<Item = (String, String)> {
    let mut texts = template.command.iter().chain(template.env.keys());
    let is_on_one_machine = !texts.any(|text| may_involve_other_machines(text));
    LOOPBACK_VARIABLES
        .into_iter()
        .filter(move |_| is_on_one_machine)
        .map(|(name, value)| (name.into(), value.into()))
}

/// Returns [`loopback_variables`] for a local process, which also inherits the variables named in
/// `inherited`. A command that names neither engine gets none: it may be a script that does anything.
pub fn loopback_variables_of_process(
    template: &WorkerTemplate,
    mut inherited: impl Iterator<Item = String>,
) -> impl Iterator<Item = (String, String)> {
    let names_engine = |word: &String| word.contains("vllm") || word.contains("sglang");
    let applies = template.command.iter().any(names_engine)
        && !inherited.any(|name| may_involve_other_machines(&name));
    loopback_variables(template).filter(move |_| applies)
}

fn may_involve_other_machines(text: &str) -> bool {
    // Flags may be written with either separator.
    let text = text.to_ascii_lowercase().replace('_', "-");
    MULTI_MACHINE_MARKS.iter().any(|mark| text.contains(mark))
        || text.split([' ', '=']).any(|word| word == "ray")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn template(command: &str) -> WorkerTemplate {
        WorkerTemplate {
            command: command.split(' ').map(String::from).collect(),
            ..WorkerTemplate::default()
        }
    }

    #[test]
    fn an_engine_is_kept_on_loopback_unless_it_may_need_other_machines() {
        assert_eq!(loopback_variables(&template("qwen -tp 2")).count(), 4);
        for command in [
            "qwen --nnodes=2",
            "qwen --kv_transfer_config {}",
            "qwen --distributed-executor-backend ray",
        ] {
            assert_eq!(loopback_variables(&template(command)).count(), 0);
        }
        let mut chosen = template("qwen");
        chosen.env.insert("VLLM_HOST_IP".into(), "10.0.0.5".into());
        assert_eq!(loopback_variables(&chosen).count(), 0);
    }

    #[test]
    fn a_process_is_left_alone_if_its_engine_is_unknown_or_it_inherits_a_choice() {
        for (command, inherited, count) in [
            ("/opt/bin/vllm serve", "HOME", 4),
            ("/opt/bin/vllm serve", "NCCL_SOCKET_IFNAME", 0),
            ("./start.sh", "HOME", 0),
        ] {
            let template = template(command);
            let variables =
                loopback_variables_of_process(&template, [inherited.into()].into_iter());
            assert_eq!(variables.count(), count, "{command} {inherited}");
        }
    }
}
