//! Hides known secrets in text that another program wrote, before usher shows or logs it.

/// The text that stands in place of a secret.
pub const MASK: &str = "[secret]";

/// Replaces each whole, literal copy of one of `secrets` with [`MASK`].
pub fn mask_secrets(mut text: String, secrets: &[String]) -> String {
    for secret in secrets {
        text = text.replace(secret, MASK);
    }
    text
}
