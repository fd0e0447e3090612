//! Describes the container that a rented machine runs: a stock image, whose entry point is replaced
//! by the script in `boot.sh`.

use super::api::{CloudApi, RentedContainer};
use crate::{config::RentalSettings, protocol::base_url::BaseUrl, provider::LaunchSpec};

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
    let binary_url = spec.gateway.join("/workers/binary");
    let (id_variable, key_variable) = api.own_id_and_key_variables();
    let own_url = api_url.join(&api.machine_path(ID_PLACEHOLDER));
    let (before_id, after_id) = own_url.rsplit_once(ID_PLACEHOLDER).unwrap_or_default();

    let mut lines = vec![
        format!("set -- {arguments}"),
        format!("usher_url={}", shlex::try_quote(&binary_url)?),
        format!("usher_patience={}", rental.orphan_timeout.as_secs()),
        format!("usher_id=${id_variable}"),
        format!("usher_key=${key_variable}"),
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
