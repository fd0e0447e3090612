//! Checks the keys of an `[[endpoints.groups]]` table whose workers are rented at a cloud.
//!
//! A rented host belongs to a stranger, and is reached over the internet. So these checks also see
//! to it that the host never gets the account's key, and that no secret travels without TLS.

use std::{str::FromStr, time::Duration};

use super::GroupTable;
use crate::{
    config::{
        Config,
        cloud::{Architecture, CloudAccount, MajorMinor, RentalSettings},
        file::scalar::read,
        group::{Group, ProviderConfig},
        source::Problem,
        values,
    },
    protocol::{base_url::BaseUrl, secret::Secret},
    text::choose,
};

/// A worker reports once a second, so a shorter `orphan_timeout` would end healthy workers.
const MIN_ORPHAN_TIMEOUT: Duration = Duration::from_secs(3);
/// With a longer `call_gap`, a start could not finish within the default `call_timeout`.
const MAX_CALL_GAP: Duration = Duration::from_secs(60);

impl GroupTable {
    pub(super) fn check_vast(&self) -> Result<ProviderConfig, Problem> {
        let account = self.check_account("https://console.vast.ai", "/api/v0")?;
        Ok(ProviderConfig::Vast(account))
    }

    pub(super) fn check_runpod(&self) -> Result<ProviderConfig, Problem> {
        let account = self.check_account("https://api.runpod.io", "/v2")?;
        Ok(ProviderConfig::Runpod(account))
    }

    /// Parses the account's keys. `api_url` may be written with or without `version_path`.
    fn check_account(
        &self,
        default_url: &str,
        version_path: &str,
    ) -> Result<CloudAccount, Problem> {
        let provider = self.provider.text();
        let Some(api_key) = read!(self.api_key, Secret::from_str) else {
            let example = format!(r#""${{{}_API_KEY}}""#, provider.to_uppercase());
            return Err(self.missing_key(provider, "api_key", &example));
        };
        let written = self.api_url.as_ref().map_or(default_url, |url| url.text());
        let root = written.trim_end_matches('/').trim_end_matches(version_path);
        let api_url = BaseUrl::from_str(root)
            .map_err(|why| self.problem_at(&self.api_url, format!("api_url: {why}")))?;
        if !api_url.is_tls() && !is_loopback(&api_url) {
            let message = "api_url: plain HTTP would give api_key away; use an https:// URL";
            return Err(self.problem_at(&self.api_url, message));
        }

        let mut account = CloudAccount::new(api_url, api_key);
        account.call_gap = read!(self.call_gap, values::duration);
        if account.call_gap > Some(MAX_CALL_GAP) {
            let message = format!("call_gap: starts would time out; use {MAX_CALL_GAP:?} or less");
            return Err(self.problem_at(&self.call_gap, message));
        }
        read!(self.list_lag, values::duration => account.list_lag);
        Ok(account)
    }

    /// Adds the kind of machine to the group's worker template, if its provider is a cloud.
    pub(super) fn add_rental_settings(&self, group: &mut Group) -> Result<(), Problem> {
        let Some(account) = group.provider.cloud_account() else {
            return Ok(());
        };
        self.require_rental_keys(group)?;
        self.refuse_port_keys()?;
        self.check_what_the_host_gets(account)?;

        let mut rental = RentalSettings {
            gpu_memory: read!(self.gpu_memory, gigabytes),
            cuda: read!(self.cuda, MajorMinor::from_str),
            secure: self.secure.unwrap_or(false),
            ..RentalSettings::default()
        };
        read!(self.gpu, String::from_str => rental.gpu);
        read!(self.disk, gigabytes => rental.disk);
        read!(self.glibc, MajorMinor::from_str => rental.glibc);
        read!(self.arch, architecture => rental.arch);
        read!(self.orphan_timeout, orphan_timeout => rental.orphan_timeout);
        group.template.rental = Some(rental);
        group.template.tunnel = true;
        Ok(())
    }

    /// Checks that the workers of `group`, if they are rented, can reach the gateway over TLS.
    pub fn check_gateway_url(&self, group: &Group, config: &Config) -> Result<(), Problem> {
        let Some(account) = group.provider.cloud_account() else {
            return Ok(());
        };
        let own_url = group.template.gateway_url.as_ref();
        let url = own_url
            .or(config.public_url.as_ref())
            .or(config.advertise.as_ref());
        let why = match url {
            Some(url) if !is_loopback(url) && url.is_tls() => return Ok(()),
            Some(url) if !is_loopback(url) => {
                format!("a rented worker's token would reach {url} without TLS")
            }
            // A cloud on loopback is a mock, whose machines run on this one.
            _ if is_loopback(&account.api_url) => return Ok(()),
            _ => "rented workers have to reach the gateway over the internet".into(),
        };
        let message = format!("{why}; set gateway_url or public_url to an https:// URL");
        Err(self.problem_at(&self.gateway_url, message))
    }

    fn require_rental_keys(&self, group: &Group) -> Result<(), Problem> {
        let has_gpu = self.gpu.as_ref().is_some_and(|gpu| !gpu.text().is_empty());
        let template = &group.template;
        for (key, is_set, example) in [
            ("gpu", has_gpu, r#""RTX 4090""#),
            (
                "image",
                template.image.as_deref().is_some_and(is_image_name),
                r#""vllm/vllm-openai""#,
            ),
            (
                "command",
                !template.command.is_empty(),
                r#"["vllm", "serve", "Qwen/Qwen3-8B", "--port", "{port}"]"#,
            ),
            ("price", group.price > 0.0, "0.50, the most to pay an hour"),
        ] {
            if !is_set {
                return Err(self.missing_key(self.provider.text(), key, example));
            }
        }
        Ok(())
    }

    fn refuse_port_keys(&self) -> Result<(), Problem> {
        for (key, is_set) in [
            ("sidecar_port", self.sidecar_port.is_some()),
            ("relay", self.relay.is_some()),
            ("tls", self.tls),
        ] {
            if is_set {
                return Err(self.provider.problem(format!(
                    "a rented worker has a tunnel and listens on no port; remove `{key}`"
                )));
            }
        }
        Ok(())
    }

    fn check_what_the_host_gets(&self, account: &CloudAccount) -> Result<(), Problem> {
        for (name, value) in &self.env {
            // Vast would take a name such as `-p 80:80` for an option of `docker run`.
            let is_plain = name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
                && !name.starts_with(|first: char| first.is_ascii_digit());
            if !is_plain {
                return Err(value.problem(
                    "env: at a cloud, a name has only letters, digits and `_`, and no digit first",
                ));
            }
        }
        let Some(key) = account.api_key.as_ref().map(Secret::expose) else {
            return Ok(());
        };
        let sent = self.env.values().chain(self.command.iter().flatten());
        // A test's key of a few letters is found in many harmless words.
        let holds_key = |text: &str| text == key || (key.len() >= 16 && text.contains(key));
        match sent
            .chain(&self.engine_key)
            .find(|value| holds_key(value.text()))
        {
            Some(value) => Err(value.problem(
                "this holds api_key, which the owner of a rented host could read; remove it",
            )),
            None => Ok(()),
        }
    }
}

fn is_loopback(url: &BaseUrl) -> bool {
    url.ip().is_some_and(|ip| ip.is_loopback()) || url.host().as_deref() == Some("localhost")
}

/// Parses a whole number of gigabytes, such as `80` or `80GB`.
fn gigabytes(text: &str) -> Result<u32, &'static str> {
    values::positive_count(text.trim_end_matches("GB").trim_end())
        .map_err(|_| "write a whole number of gigabytes, like 80")
}

fn architecture(text: &str) -> Result<Architecture, String> {
    choose("architecture", text, &Architecture::ALL, Architecture::name)
}

fn orphan_timeout(text: &str) -> Result<Duration, String> {
    values::duration_at_least(text, MIN_ORPHAN_TIMEOUT)
}

fn is_image_name(text: &str) -> bool {
    !text.is_empty() && !text.contains(char::is_whitespace)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::parse;

    const GROUP: &str = "
        provider = 'runpod'
        api_key = 'the-key-of-the-account'
        gateway_url = 'https://gateway.example'
        gpu = 'L4'
        image = 'engine'
        command = ['vllm']
        price = 1
        max_workers = 1
    ";

    fn group(keys: &str) -> Result<Group, String> {
        let file = format!("[[endpoints]]\nname = 'e'\n[[endpoints.groups]]\nname = 'g'\n{keys}");
        let config = parse(file.as_bytes(), &|_, _| None).map_err(|error| error.to_string())?;
        Ok(config.endpoints[0].scaling.groups[0].clone())
    }

    #[test]
    fn a_mistake_is_refused_with_its_fix_and_without_the_key() {
        let key = "api_key = 'the-key-of-the-account'";
        let url = "https://gateway.example";
        for (old, new, fix) in [
            (key, "", "${RUNPOD_API_KEY}"),
            ("price = 1", "", "the most to pay"),
            ("image = 'engine'", "image = ''", "needs `image`"),
            ("gpu = 'L4'", "gpu = ''", "needs `gpu`"),
            (url, "http://gateway.example", "without TLS"),
            (url, "http://127.0.0.1:8080", "over the internet"),
            ("'vllm'", "'--k=the-key-of-the-account'", "holds api_key"),
            ("#", "api_url = 'http://cloud.example'", "use an https://"),
            ("#", "env = { '-p 80:80' = 1 }", "only letters"),
            ("#", "tls = true", "remove `tls`"),
            ("#", "cuda = 'new'", "like \"12.8\""),
        ] {
            let why = group(&format!("{GROUP}#").replace(old, new)).unwrap_err();
            assert!(why.contains(fix), "{why}");
            assert!(!why.contains("the-key-of"), "{why}");
        }
    }

    /// The literals are what released gateways have stored. Never update one.
    #[test]
    fn only_a_change_to_the_machine_changes_the_revision() {
        let revision = |keys: &str| group(keys).unwrap().revision(None, true);
        let stored = "c5e2865c148945c84bc774183ff290ab9452d0bb9c7d542855fd3607ebae8fa7";
        assert_eq!(revision(GROUP), stored);
        assert_eq!(revision(&GROUP.replace("the-key", "a-new-key")), stored);
        let same = "api_url = 'https://api.runpod.io/v2/'\nglibc = '2.39'\norphan_timeout = '1h'";
        assert_eq!(revision(&format!("{GROUP}{same}")), stored);
        assert_ne!(revision(&format!("{GROUP}disk = '80GB'")), stored);

        let provider = serde_json::json!(group(GROUP).unwrap().provider);
        let expected = serde_json::json!({
            "provider": "runpod",
            "api_url": "https://api.runpod.io",
            "key_digest": Secret::from_str("the-key-of-the-account").unwrap().digest().hex(),
            "call_gap": null,
            "list_lag": {"secs": 60, "nanos": 0},
        });
        assert_eq!(provider, expected);
    }
}
