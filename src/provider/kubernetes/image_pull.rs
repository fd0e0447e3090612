//! Decides when to give up on a pod whose image has failed to pull.
//!
//! The node tries again by itself, and keeps the layers that it already has. So after a broken
//! download or a registry's rate limit, waiting is quicker than starting another pod. An image that
//! does not exist, or that the node may not pull, fails its pod at once.

use std::collections::HashMap;

use crate::protocol::ids::LaunchId;

/// How long pulls may go on failing. The kubelet tries again after 10, 30, 70 and 150 s.
const RETRY_SECONDS: i64 = 180;
/// The reasons for which a container waits after a failed pull that the node will repeat.
const RETRIED_REASONS: [&str; 4] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ImageInspectError",
    "RegistryUnavailable",
];
/// The reasons that no further try can change.
const FINAL_REASONS: [&str; 3] = [
    "ErrImageNeverPull",
    "InvalidImageName",
    "SignatureValidationFailed",
];
/// The words in which registries and container runtimes refuse an image for good.
const FINAL_MESSAGES: [&str; 7] = [
    "not found",
    "manifest unknown",
    "name unknown",
    "unauthorized",
    "access denied",
    "403 forbidden",
    "no match for platform",
];

/// Whether a further try to pull an image can succeed.
#[derive(Debug, PartialEq, Eq)]
pub enum PullFailure {
    Temporary,
    Final,
}

impl PullFailure {
    /// Reads a waiting container's reason and message. `None` means that no pull has failed.
    pub fn of(reason: &str, message: &str) -> Option<Self> {
        if FINAL_REASONS.contains(&reason) {
            return Some(Self::Final);
        }
        if !RETRIED_REASONS.contains(&reason) {
            return None;
        }
        let message = message.to_ascii_lowercase();
        if FINAL_MESSAGES.iter().any(|words| message.contains(words)) {
            return Some(Self::Final);
        }
        Some(Self::Temporary)
    }
}

/// Since when each launch's pulls have been failing, in Unix seconds. A pod's status does not say,
/// and its age is no guide, since a large image may download for minutes before its first error. A
/// gateway that restarts only gives the pod more time.
#[derive(Default)]
pub struct PullRetries(HashMap<LaunchId, i64>);

impl PullRetries {
    /// Notes the launches whose pulls are failing now, and forgets all others.
    pub fn update<'a>(&mut self, failing: impl Iterator<Item = &'a LaunchId>, unix_seconds: i64) {
        let since = |id| self.0.get(id).copied().unwrap_or(unix_seconds);
        self.0 = failing.map(|id| (id.clone(), since(id))).collect();
    }

    pub fn has_run_out(&self, id: &LaunchId, unix_seconds: i64) -> bool {
        let since = self.0.get(id);
        since.is_some_and(|since| unix_seconds - since >= RETRY_SECONDS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refusal_of_the_image_is_final() {
        use PullFailure::{Final, Temporary};
        for (reason, message, expected) in [
            (
                "ErrImagePull",
                "failed to copy: unexpected EOF",
                Some(Temporary),
            ),
            ("ErrImagePull", "429 Too Many Requests", Some(Temporary)),
            (
                "ImagePullBackOff",
                "Back-off pulling image",
                Some(Temporary),
            ),
            ("ErrImagePull", "docker.io/vllm/x:1: not found", Some(Final)),
            (
                "ImagePullBackOff",
                "ErrImagePull: 401 Unauthorized",
                Some(Final),
            ),
            ("InvalidImageName", "", Some(Final)),
            ("CreateContainerConfigError", "secret not found", None),
        ] {
            assert_eq!(PullFailure::of(reason, message), expected, "{message}");
        }
    }

    #[test]
    fn the_time_for_retries_counts_from_the_first_of_an_unbroken_run_of_errors() {
        let id: LaunchId = "gpu-0a1b2c3d".parse().unwrap();
        let mut retries = PullRetries::default();
        retries.update([&id].into_iter(), 0);
        retries.update(std::iter::empty(), 10);
        for now in [1000, 1000 + RETRY_SECONDS - 1] {
            retries.update([&id].into_iter(), now);
            assert!(!retries.has_run_out(&id, now));
        }
        assert!(retries.has_run_out(&id, 1000 + RETRY_SECONDS));
    }
}
