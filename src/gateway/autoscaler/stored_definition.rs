//! A group's definition in the form in which the store (the database) keeps it, so that a gateway
//! can go back to it after the config has changed. A group is a kind of worker to start.
//!
//! The store must not give secrets away. So each text that may hold one is *withheld*: only its
//! digest is stored. It is restored from any text of the present config or environment that has the
//! same digest. A definition whose withheld text has changed since can therefore not be restored.
//!
//! For example, `env = { HF_TOKEN = "hf_…", MODE = "fast" }` is stored with `MODE` and without the
//! token. After a restart with `MODE = "slow"`, the token is found in the new config.

use std::{collections::HashMap, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::redactor::OutputRedactor;
use crate::{
    config::{Group, ProviderConfig},
    protocol::secret::Digest,
};

/// A value in `env` of this many bytes is withheld, unless it is plainly a model's id or a path.
/// Real credentials are long.
const WITHHELD_ENV_LENGTH: usize = 16;
/// A variable names a model or a path if its name is one of these, or ends in `_` and one of these.
const MODEL_AND_PATH_NAMES: [&str; 10] = [
    "MODEL",
    "MODEL_ID",
    "MODEL_NAME",
    "MODEL_PATH",
    "TOKENIZER",
    "DIR",
    "HOME",
    "CACHE",
    "LIBRARY_PATH",
    "PYTHONPATH",
];
/// The only key of the object that stands for a withheld text. No variable can have this name.
const WITHHELD: &str = "=withheld";

/// The names of the fields are stored, and must never change.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredDefinition {
    provider: ProviderConfig,
    /// The workers' template, with some of its texts withheld.
    template: Value,
    gpus: Vec<String>,
    gpus_per_worker: u32,
    price: f64,
    cold_price: f64,
    start_timeout: Duration,
    call_timeout: Duration,
    /// A hash of the whole definition, which shows whether it has been restored exactly.
    check: String,
}

impl StoredDefinition {
    /// `environment` has the gateway's variables, from which the config may have taken secrets.
    pub fn of(group: &Group, environment: &[(String, String)]) -> Self {
        let redactor =
            OutputRedactor::new(std::slice::from_ref(group), environment.iter().cloned());
        let is_long_env_value = |text: &str| {
            text.len() >= WITHHELD_ENV_LENGTH
                && group
                    .template
                    .env
                    .iter()
                    .any(|(name, value)| value == text && !is_model_or_path(name, value))
        };
        let mut template = json!(group.template);
        visit_leaves(&mut template, &mut |leaf| {
            if let Some(text) = leaf.as_str()
                && (redactor.holds_secret(text) || is_long_env_value(text) || has_password(text))
            {
                *leaf = json!({WITHHELD: Digest::of(text).hex()});
            }
        });
        Self {
            provider: group.provider.clone(),
            template,
            gpus: group.gpus.clone(),
            gpus_per_worker: group.gpus_per_worker,
            price: group.price,
            cold_price: group.cold_price,
            start_timeout: group.start_timeout,
            call_timeout: group.call_timeout,
            check: check_of(group),
        }
    }

    /// Returns the group with this definition, or `None` if a withheld text is in neither the
    /// `configured` group nor the `environment`.
    pub fn restore(&self, configured: &Group, environment: &[(String, String)]) -> Option<Group> {
        let mut texts: Vec<_> = environment.iter().map(|(_, value)| value.clone()).collect();
        visit_leaves(&mut json!(configured.template), &mut |leaf| {
            texts.extend(leaf.as_str().map(String::from));
        });
        let by_digest: HashMap<_, _> = texts
            .into_iter()
            .map(|text| (Digest::of(&text).hex(), text))
            .collect();

        let mut template = self.template.clone();
        visit_leaves(&mut template, &mut |leaf| {
            if let Some(text) = leaf[WITHHELD].as_str().and_then(|hex| by_digest.get(hex)) {
                *leaf = text.as_str().into();
            }
        });
        let group = Group {
            provider: self.provider.clone(),
            template: serde_json::from_value(template).ok()?,
            gpus: self.gpus.clone(),
            gpus_per_worker: self.gpus_per_worker,
            price: self.price,
            cold_price: self.cold_price,
            start_timeout: self.start_timeout,
            call_timeout: self.call_timeout,
            ..configured.clone()
        };
        (check_of(&group) == self.check).then_some(group)
    }
}

fn check_of(group: &Group) -> String {
    let gateway_url = None;
    let relay = false;
    group.revision(gateway_url, relay)
}

/// Tells whether both the name and the value of a variable show that it is a model's id or a path.
/// The value must be made of short words, so that a token or a hash inside it is still withheld.
fn is_model_or_path(name: &str, value: &str) -> bool {
    let name = format!("_{}", name.to_ascii_uppercase());
    let mut known_names = MODEL_AND_PATH_NAMES.iter();
    let has_known_name =
        name == "_PATH" || known_names.any(|known| name.ends_with(&format!("_{known}")));
    let is_word = |part: &str| {
        let digits = part.bytes().filter(u8::is_ascii_digit).count();
        let looks_random = part.len() >= WITHHELD_ENV_LENGTH || (part.len() >= 8 && digits > 2);
        part.bytes().all(|byte| byte.is_ascii_alphanumeric()) && !looks_random
    };
    has_known_name && !value.contains("://") && value.split(['/', '-', '_', '.', ':']).all(is_word)
}

/// Tells whether a text has a URL with a user's name or password in it.
fn has_password(text: &str) -> bool {
    text.split_once("://")
        .is_some_and(|(_, rest)| rest.contains('@'))
}

/// Calls `visit` with each single value in a JSON tree. A withheld text counts as one.
fn visit_leaves(value: &mut Value, visit: &mut impl FnMut(&mut Value)) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| visit_leaves(item, visit)),
        Value::Object(fields) if !fields.contains_key(WITHHELD) => {
            for field in fields.values_mut() {
                visit_leaves(field, visit);
            }
        }
        leaf => visit(leaf),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::parse;

    fn group(keys: &str) -> Group {
        let file = format!("[[endpoints]]\nname = 'e'\n[[endpoints.groups]]\nname = 'g'\n{keys}");
        let config = parse(file.as_bytes(), &|_, _| None).unwrap();
        config.endpoints[0].scaling.groups[0].clone()
    }

    const OLD: &str = "
        provider = 'kubernetes'
        max_workers = 2
        image = 'engine:1'
        sidecar_image = 'usher'
        gateway_url = 'gateway:8080'
        backend = 'vllm'
        command = ['vllm', '--api-key', 'hunter1', '--db=redis://me:hunter2@db', '--x=hunter3']
        engine_key = 'hunter4'
        env = { HF_TOKEN = 'hunter5', PLAIN = 'hunter6-and-long-enough', MODE = 'fast' }
    ";

    #[test]
    fn a_definition_is_stored_without_its_secrets_and_restored_with_the_present_ones() {
        let environment = [("CLOUD_SECRET".into(), "hunter3".into())];
        let stored = StoredDefinition::of(&group(OLD), &environment);
        let json = serde_json::to_string(&stored).unwrap();
        assert!(!json.contains("hunter"), "{json}");

        let stored: StoredDefinition = serde_json::from_str(&json).unwrap();
        let new = group(&OLD.replace("engine:1", "engine:2").replace("fast", "slow"));
        assert_eq!(stored.restore(&new, &environment), Some(group(OLD)));
    }

    #[test]
    fn a_model_or_a_path_is_stored_unless_it_may_hold_a_secret() {
        for (name, value, is_stored) in [
            ("MODEL", "meta-llama/Llama-3.0-8B", true),
            (
                "served_model_name",
                "mistralai/Mixtral-8x7B-Instruct-v0.1",
                true,
            ),
            ("HF_HOME", "/var/cache/huggingface", true),
            ("PATH", "/usr/local/bin:/usr/bin", true),
            ("MODEL", "https://host/model?sig=abc", false),
            ("MODEL", "hf_AbCdEfGhIjKlMnOpQrStUv", false),
            (
                "MODEL_PATH",
                "/m/550e8400-e29b-41d4-a716-446655440000",
                false,
            ),
            ("MODEL_AUTH", "correct-horse-battery", false),
            ("SECRET_MODEL", "correct-horse-battery", false),
            ("WEBHOOK_PATH", "/correct/horse/battery", false),
        ] {
            let with = |value| group(&OLD.replace("MODE = 'fast'", &format!("{name} = '{value}'")));
            let stored = StoredDefinition::of(&with(value), &[]);
            assert_eq!(
                json!(stored).to_string().contains(value),
                is_stored,
                "{name}={value}"
            );
            assert_eq!(stored.restore(&with("other"), &[]).is_some(), is_stored);
        }
    }

    #[test]
    fn a_definition_whose_secret_has_changed_is_restored_only_if_the_environment_has_it() {
        let stored = StoredDefinition::of(&group(OLD), &[]);
        let new = group(&OLD.replace("hunter5", "rotated"));
        assert_eq!(stored.restore(&new, &[]), None);
        let environment = [("OLD_TOKEN".into(), "hunter5".into())];
        assert_eq!(stored.restore(&new, &environment), Some(group(OLD)));
    }
}
