//! Describes the container that a rented machine runs: a stock image, whose entry point is replaced
//! by the script in `boot.sh`.

use super::api::{CloudApi, RentedContainer};
use crate::{
    config::RentalSettings,
    protocol::{base_url::BaseUrl, control::BINARY_PATH},
    provider::LaunchSpec,
};

const SCRIPT: &str = include_str!("boot.sh");
/// Stands for the machine's id in its URL, until the script fills that in.
const ID_PLACEHOLDER: &str = "{id}";

/// Returns the container for a launch (the order for one worker), or why the cloud cannot run it.
pub(super) fn container(
    spec: &LaunchSpec,
    rental: &RentalSettings,
    api: &dyn CloudApi,
    api_url: &BaseUrl,
) -> Result<RentedContainer, String> {
    let container = RentedContainer {
        launch: spec.id.clone(),
        image: spec.group.template.image.clone().unwrap_or_default(),
        script: script(spec, rental, api, api_url)
            .map_err(|_| "its command holds a NUL character; remove that")?,
        env: spec.supervisor_env(),
    };
    api.check_size(&container)?;
    Ok(container)
}

fn script(
    spec: &LaunchSpec,
    rental: &RentalSettings,
    api: &dyn CloudApi,
    api_url: &BaseUrl,
) -> Result<String, shlex::QuoteError> {
    let arguments = spec.supervisor_arguments();
    let arguments = shlex::try_join(arguments.iter().map(String::as_str))?;
    let binary_url = spec.gateway.join(BINARY_PATH);
    let own_url = api_url.join(&api.machine_path(ID_PLACEHOLDER));
    let (before_id, after_id) = own_url.rsplit_once(ID_PLACEHOLDER).unwrap_or_default();

    let mut lines = vec![
        format!("set -- {arguments}"),
        format!("usher_url={}", shlex::try_quote(&binary_url)?),
        format!("usher_patience={}", rental.orphan_timeout.as_secs()),
        format!("usher_id=${}", api.profile().id_variable),
        format!("usher_key=${}", api.profile().key_variable),
        format!(
            "usher_own_url={}${{usher_id}}{}",
            shlex::try_quote(before_id)?,
            shlex::try_quote(after_id)?
        ),
    ];
    // Vast limits the script's length.
    let code = SCRIPT.lines().map(str::trim);
    let code = code.filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.extend(code.map(String::from));
    Ok(lines.join("\n"))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::{
        config::parse,
        protocol::ids::LaunchId,
        provider::cloud::{runpod::RunpodApi, vast::VastApi},
    };

    const KEY: &str = "the-key-of-the-account";
    const TOKEN: &str = "the-token-of-the-launch";

    fn container_for(api: &dyn CloudApi, command: &[&str]) -> Result<RentedContainer, String> {
        let file = format!(
            "public_url = 'https://gateway.example'
             [[endpoints]]\nname = 'e'\n[[endpoints.groups]]\nname = 'g'
             provider = 'vast'\napi_key = '{KEY}'\ngpu = 'L4'\nimage = 'i'\ncommand = ['c']
             price = 1\nmax_workers = 1"
        );
        let config = parse(file.as_bytes(), &|_, _| None).unwrap();
        let mut group = config.endpoints[0].scaling.groups[0].clone();
        group.template.command = command.iter().map(|&word| word.into()).collect();
        let spec = LaunchSpec {
            id: LaunchId::new("g", 1, 1),
            endpoint: "e".into(),
            group,
            gateway: config.public_url.unwrap(),
            other_gateways: vec!["10.0.0.2:8080".parse().unwrap()],
            launch_token: TOKEN.parse().unwrap(),
            gpus: Vec::new(),
            relay: true,
            benchmark: false,
            withdrawn: Default::default(),
        };
        let api_url = "https://cloud.example".parse().unwrap();
        container(&spec, &RentalSettings::default(), api, &api_url)
    }

    #[test]
    fn every_word_of_a_command_reaches_the_sidecar_as_text() {
        let command = [
            "a b",
            "'\"\\",
            "$(echo no) `echo no` $HOME",
            "\n# x\n  y",
            "",
            "*;é!",
        ];
        let script = container_for(&VastApi, &command).unwrap().script;
        // Only the script's settings are run, and not the part that makes calls.
        let (settings, _) = script.split_once("usher_dir=").unwrap();
        let printing = format!(r#"{settings} printf '%s\0' "$usher_own_url" "$@""#);
        let mut shell = Command::new("sh");
        let output = shell.args(["-c", &printing]).env("CONTAINER_ID", "7");
        let output = String::from_utf8(output.output().unwrap().stdout).unwrap();
        let words: Vec<_> = output.split_terminator('\0').collect();
        assert_eq!(words[0], "https://cloud.example/api/v0/instances/7/");
        let ending = [
            "--tunnel",
            "--exit-without-gateway=900s",
            "--https-only",
            "--",
        ];
        assert!(
            words.ends_with(&[&ending[..], &command].concat()),
            "{words:?}"
        );
    }

    #[test]
    fn the_host_gets_the_token_in_its_environment_and_no_other_secret_or_address() {
        let container = container_for(&RunpodApi, &["vllm"]).unwrap();
        assert_eq!(container.env["USHER_JOIN_TOKEN"], TOKEN);
        assert!(container.env.values().all(|value| !value.contains(KEY)));
        for text in [KEY, TOKEN, "10.0.0.2", "--listen", "--relay"] {
            assert!(!container.script.contains(text), "{text}");
        }
    }

    #[test]
    fn vast_leaves_the_room_for_a_command_that_the_manual_names() {
        assert_eq!(container_for(&VastApi, &[&"a".repeat(1400)]).err(), None);
        let why = container_for(&VastApi, &[&"a".repeat(4000)]).err().unwrap();
        assert!(why.contains("too long for Vast"));
        let why = container_for(&RunpodApi, &["\0"]).err().unwrap();
        assert!(why.contains("NUL"));
    }
}
