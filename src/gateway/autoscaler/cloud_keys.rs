//! Finds the API key for a cloud account that was recorded earlier, with a launch (one ordered
//! worker) or with a group's last good definition. A group is a kind of worker in the config.
//!
//! The store (the database) has only the key's digest. Meanwhile the key may have been rotated, or
//! its group may have left the config. The first of these that exists is used:
//!
//! 1. A group of any endpoint that has the same key.
//! 2. The record's own group, if it is still at the same cloud. Its key has been rotated.
//! 3. The recorded key, if this process has had it in its config.
//! 4. An environment variable that holds the same key.
//! 5. Any other group at the same cloud, since most people have one account there.

use crate::{config::ProviderConfig, protocol::secret::Secret};

/// Returns `recorded` with the key to use for it. It comes back unchanged if it is not a cloud, or
/// if no key is found.
///
/// `own` is the present provider of the record's group, and `configured` has the providers of all
/// groups.
pub fn with_key(
    recorded: &ProviderConfig,
    own: Option<&ProviderConfig>,
    configured: &[ProviderConfig],
    environment: &[(String, String)],
) -> ProviderConfig {
    let Some(account) = recorded.cloud_account() else {
        return recorded.clone();
    };
    let is_same_cloud = |other: &&ProviderConfig| {
        let url = other.cloud_account().map(|other| &other.api_url);
        other.name() == recorded.name() && url == Some(&account.api_url)
    };
    let has_same_key = |other: &&ProviderConfig| {
        other.cloud_account().map(|other| &other.key_digest) == Some(&account.key_digest)
    };
    let at_same_cloud = || own.into_iter().chain(configured).filter(is_same_cloud);
    let present = at_same_cloud().find(has_same_key);
    if let Some(present) = present.or(own.filter(is_same_cloud)) {
        return present.clone();
    }

    let key = account.api_key.clone().or_else(|| {
        let mut values = environment.iter().flat_map(|(_, value)| value.parse());
        values.find(|value: &Secret| value.digest().hex() == account.key_digest)
    });
    if key.is_none()
        && let Some(other) = at_same_cloud().next()
    {
        return other.clone();
    }
    let mut found = recorded.clone();
    if let ProviderConfig::Vast(account) | ProviderConfig::Runpod(account) = &mut found {
        account.api_key = key;
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::CloudAccount;

    fn account(key: &str) -> CloudAccount {
        CloudAccount::new(
            "https://cloud.example".parse().unwrap(),
            key.parse().unwrap(),
        )
    }

    fn vast(key: &str) -> ProviderConfig {
        ProviderConfig::Vast(account(key))
    }

    fn stored(key: &str) -> ProviderConfig {
        let json = serde_json::to_string(&vast(key)).unwrap();
        assert!(!json.contains(key), "{json}");
        serde_json::from_str(&json).unwrap()
    }

    #[test]
    fn a_rotated_key_takes_over_unless_another_group_still_has_the_old_one() {
        let own = vast("new-key");
        assert_eq!(with_key(&stored("old-key"), Some(&own), &[], &[]), own);
        assert_eq!(with_key(&vast("old-key"), Some(&own), &[], &[]), own);
        let others = [vast("old-key")];
        let found = with_key(&stored("old-key"), Some(&own), &others, &[]);
        assert_eq!(found, others[0]);
    }

    #[test]
    fn a_removed_groups_key_comes_from_memory_or_the_environment_or_the_same_cloud() {
        let others = [ProviderConfig::Runpod(account("old-key")), vast("other")];
        let environment = [("ANY_NAME".into(), "old-key".into())];
        let old = vast("old-key");
        let recorded = stored("old-key");
        assert_eq!(with_key(&old, None, &others, &[]), old);
        assert_eq!(with_key(&recorded, None, &others, &environment), old);
        assert_eq!(with_key(&recorded, None, &others, &[]), others[1]);
        assert_eq!(with_key(&recorded, None, &others[..1], &[]), recorded);
    }
}
