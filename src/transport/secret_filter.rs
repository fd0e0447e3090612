//! Masks a secret in a body that arrives in pieces, wherever those are cut.

use bytes::Bytes;
use memchr::memmem;

use crate::{protocol::secret::Secret, text::MASK};

pub(super) struct SecretFilter {
    secret: Secret,
    /// The end of the bytes so far, if that may be the start of the secret.
    held: Vec<u8>,
}

impl SecretFilter {
    pub fn new(secret: Secret) -> Self {
        Self {
            secret,
            held: Vec::new(),
        }
    }

    /// Takes the next piece, and returns the bytes that are safe to pass on.
    pub fn push(&mut self, piece: &[u8]) -> Bytes {
        let secret = self.secret.expose().as_bytes();
        self.held.extend_from_slice(piece);
        let mut safe = Vec::with_capacity(self.held.len());
        let mut position = 0;
        for start in memmem::find_iter(&self.held, secret) {
            safe.extend_from_slice(&self.held[position..start]);
            safe.extend_from_slice(MASK.as_bytes());
            position = start + secret.len();
        }
        let rest = &self.held[position..];
        let mut lengths = (1..secret.len()).rev();
        let unsure = lengths.find(|&length| rest.ends_with(&secret[..length]));
        let (sure, unsure) = rest.split_at(rest.len() - unsure.unwrap_or(0));
        safe.extend_from_slice(sure);
        self.held = unsure.to_vec();
        safe.into()
    }

    /// Returns what was held back, once the body has ended.
    pub fn finish(self) -> Bytes {
        self.held.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_secret_is_masked_wherever_the_body_is_cut() {
        let body = b"sk-sk-12345678 and sk-12345678, but not sk-123";
        for size in 1..body.len() {
            let mut filter = SecretFilter::new("sk-12345678".parse().unwrap());
            let mut passed: Vec<_> = body.chunks(size).map(|piece| filter.push(piece)).collect();
            passed.push(filter.finish());
            assert_eq!(passed.concat(), b"sk-[secret] and [secret], but not sk-123");
        }
    }
}
