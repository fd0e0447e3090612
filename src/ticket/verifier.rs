//! Checks the tickets that a worker receives, and remembers the spent ones until they expire, so
//! that none works twice.
//!
//! A ticket is a compact JSON Web Signature (JWS): a header, claims and a signature, joined by
//! dots. In the answer of `/route/`, and so in error messages, that whole text is named
//! `signature`.

use std::collections::{BTreeSet, HashMap};

use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};
use ed25519_dalek::{Signature, VerifyingKey};
use hashlink::LinkedHashSet;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, de::DeserializeOwned};

use super::Claims;
use crate::protocol::{ids::TicketId, jwks::KeySet};

/// The longest ticket that is parsed, in bytes. A real one is a few hundred.
const MAX_TICKET_LEN: usize = 4096;
/// The most spent tickets that are remembered. They take about 60 MB, and allow one worker 17,000
/// tickets a second at the default lifetime of 60 seconds.
const MAX_SPENT: usize = 1 << 20;

/// Why a ticket was turned down.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TicketError {
    /// The text is not a compact JWS with usher's header and claims.
    #[error("this is not a ticket; send the `signature` that /route/ returned, unchanged")]
    Malformed,
    /// The ticket's `kid` is not the id of a trusted key.
    #[error("the ticket was signed by a gateway that this worker has not joined")]
    UnknownKey,
    /// The ticket was altered or forged.
    #[error("the ticket's signature does not match; send it as /route/ returned it")]
    BadSignature,
    /// The ticket's `aud` names another worker.
    #[error(
        "the ticket is for another worker, or from before a restart; \
         use a new one at the `url` that it names"
    )]
    WrongWorker,
    /// The ticket's `exp` has been reached, or the gateway has revoked it.
    #[error(
        "the ticket has expired, or was left unused while its key was at a limit or near a budget; \
         ask /route/ for a new one"
    )]
    Expired,
    /// The ticket has been redeemed before.
    #[error("the ticket has been used; ask /route/ for a new one for each request")]
    Spent,
    /// So many unexpired tickets are spent that no more can be remembered.
    #[error(
        "this worker remembers its limit of {MAX_SPENT} spent tickets; \
         shorten the endpoint's ticket_ttl"
    )]
    TooManySpent,
}

/// Admits each valid ticket for one worker exactly once. Threads may share a verifier.
#[derive(Debug)]
pub struct TicketVerifier {
    /// The id of the worker, which a ticket's `aud` must match.
    audience: String,
    /// The trusted public keys, by id.
    keys: RwLock<HashMap<String, VerifyingKey>>,
    spent: Mutex<SpentTickets>,
}

/// The tickets that have been redeemed and have not expired yet.
#[derive(Debug, Default)]
struct SpentTickets {
    /// Each ticket's expiry and id. Ordering by expiry lets expired tickets be dropped from the
    /// front. The expiry is signed along with the id, so a replay cannot alter it to look new.
    tickets: BTreeSet<(u64, TicketId)>,
    /// The latest time seen, in Unix seconds. Going by an earlier time would revive tickets that
    /// have been dropped.
    latest_time: u64,
    /// The latest tickets that the gateway has revoked, oldest first.
    revoked: LinkedHashSet<TicketId>,
}

/// The fields of a ticket's JWS header that are checked: the algorithm and the key's id.
#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: String,
}

impl TicketVerifier {
    /// Makes a verifier for the worker whose id is `audience`, which trusts `keys`.
    pub fn new(audience: impl Into<String>, keys: &KeySet) -> Self {
        Self {
            audience: audience.into(),
            keys: RwLock::new(keys.ed25519_keys().collect()),
            spent: Mutex::default(),
        }
    }

    /// Trusts these keys from now on, in place of the earlier ones.
    pub fn trust(&self, keys: &KeySet) {
        *self.keys.write() = keys.ed25519_keys().collect();
    }

    /// Checks a ticket, marks it as spent, and returns its claims. `ticket` is the whole text of
    /// the `signature` field that `/route/` returned. `now` is in Unix seconds by the gateway's
    /// clock.
    pub fn redeem(&self, ticket: &str, now: u64) -> Result<Claims, TicketError> {
        let claims = self.verify(ticket)?;
        self.spend((claims.exp, claims.jti), now)?;
        Ok(claims)
    }

    /// Returns a ticket's claims if a trusted key signed them for this worker. The ticket may still
    /// be expired or spent.
    pub(crate) fn verify(&self, ticket: &str) -> Result<Claims, TicketError> {
        let claims = self.authenticate(ticket)?;
        if *claims.aud != self.audience {
            return Err(TicketError::WrongWorker);
        }
        Ok(claims)
    }

    /// Tells whether a verified ticket is neither expired nor spent.
    pub(crate) fn is_unspent(&self, claims: &Claims, now: u64) -> bool {
        now < claims.exp
            && !self
                .spent
                .lock()
                .tickets
                .contains(&(claims.exp, claims.jti))
    }

    /// Makes these tickets count as expired.
    pub(crate) fn revoke(&self, tickets: &[TicketId]) {
        /// The most revoked tickets that are remembered.
        const MAX_REVOKED: usize = 16_384;
        for ticket in tickets {
            let revoked = &mut self.spent.lock().revoked;
            revoked.insert(*ticket);
            if revoked.len() > MAX_REVOKED {
                revoked.pop_front();
            }
        }
    }

    /// Lists the expiry and the id of each spent ticket, for a verifier that replaces this one.
    pub(crate) fn spent_tickets(&self) -> Vec<(u64, TicketId)> {
        self.spent.lock().tickets.iter().copied().collect()
    }

    /// Marks a ticket that has been verified as spent, by its expiry and its id.
    pub(crate) fn spend(&self, ticket: (u64, TicketId), now: u64) -> Result<(), TicketError> {
        self.spent.lock().spend(ticket, now)
    }

    /// Returns a ticket's claims if a trusted key signed them.
    fn authenticate(&self, ticket: &str) -> Result<Claims, TicketError> {
        if ticket.len() > MAX_TICKET_LEN {
            return Err(TicketError::Malformed);
        }
        let (signed, signature) = ticket.rsplit_once('.').ok_or(TicketError::Malformed)?;
        let (header, claims) = signed.split_once('.').ok_or(TicketError::Malformed)?;
        let header: Header = decode_part(header)?;
        if header.alg != "EdDSA" {
            return Err(TicketError::Malformed);
        }
        let key = self
            .keys
            .read()
            .get(&header.kid)
            .copied()
            .ok_or(TicketError::UnknownKey)?;
        let signature = URL_SAFE_NO_PAD
            .decode(signature)
            .ok()
            .and_then(|bytes| Signature::from_slice(&bytes).ok())
            .ok_or(TicketError::BadSignature)?;
        key.verify_strict(signed.as_bytes(), &signature)
            .map_err(|_| TicketError::BadSignature)?;
        decode_part(claims)
    }
}

impl SpentTickets {
    /// Drops the tickets that have expired, and adds this one unless it is expired or already
    /// spent.
    fn spend(&mut self, (expiry, id): (u64, TicketId), now: u64) -> Result<(), TicketError> {
        self.latest_time = self.latest_time.max(now);
        while self
            .tickets
            .first()
            .is_some_and(|&(exp, _)| exp <= self.latest_time)
        {
            self.tickets.pop_first();
        }
        if expiry <= self.latest_time || self.revoked.contains(&id) {
            Err(TicketError::Expired)
        } else if self.tickets.len() >= MAX_SPENT {
            Err(TicketError::TooManySpent)
        } else if self.tickets.insert((expiry, id)) {
            Ok(())
        } else {
            Err(TicketError::Spent)
        }
    }
}

/// Decodes the header or the claims of a ticket from base64 and JSON.
pub(super) fn decode_part<T: DeserializeOwned>(part: &str) -> Result<T, TicketError> {
    let json = URL_SAFE_NO_PAD
        .decode(part)
        .map_err(|_| TicketError::Malformed)?;
    serde_json::from_slice(&json).map_err(|_| TicketError::Malformed)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{testing::seeded, ticket::Signer};

    fn claims(id: u128, exp: u64) -> Claims {
        Claims {
            aud: "w1".into(),
            iss: "gateway".into(),
            sub: "app".into(),
            jti: TicketId(id),
            iat: 100,
            exp,
            endpoint: "llama".into(),
            split_from: None,
            model: None,
            only_model: false,
            only_routes: None,
            fallback: None,
            cost: 256,
            price: None,
            proxied: false,
        }
    }

    fn signer_and_verifier() -> (Signer, TicketVerifier) {
        let signer = Signer::new(&[7; 32]);
        let verifier = TicketVerifier::new("w1", &signer.key_set());
        (signer, verifier)
    }

    #[test]
    fn a_ticket_is_good_once_until_it_expires() {
        let (signer, verifier) = signer_and_verifier();
        let ticket = signer.sign(&claims(1, 160));
        assert_eq!(verifier.redeem(&ticket, 159), Ok(claims(1, 160)));
        assert_eq!(verifier.redeem(&ticket, 159), Err(TicketError::Spent));
        assert_eq!(
            verifier.redeem(&signer.sign(&claims(2, 160)), 160),
            Err(TicketError::Expired)
        );
    }

    #[test]
    fn turning_the_clock_back_does_not_revive_a_forgotten_ticket() {
        let (signer, verifier) = signer_and_verifier();
        let ticket = signer.sign(&claims(1, 160));
        verifier.redeem(&ticket, 100).unwrap();
        verifier.redeem(&signer.sign(&claims(2, 300)), 200).unwrap();
        assert_eq!(verifier.spent.lock().tickets.len(), 1);
        assert_eq!(verifier.redeem(&ticket, 100), Err(TicketError::Expired));
    }

    #[test]
    fn other_workers_and_other_gateways_are_told_apart() {
        let (signer, verifier) = signer_and_verifier();
        let elsewhere = signer.sign(&Claims {
            aud: "w2".into(),
            ..claims(1, 160)
        });
        assert_eq!(
            verifier.redeem(&elsewhere, 100),
            Err(TicketError::WrongWorker)
        );

        let stranger = Signer::new(&[8; 32]);
        assert_eq!(
            verifier.redeem(&stranger.sign(&claims(1, 160)), 100),
            Err(TicketError::UnknownKey)
        );
        verifier.trust(&stranger.key_set());
        assert!(
            verifier
                .redeem(&stranger.sign(&claims(1, 160)), 100)
                .is_ok()
        );
        assert_eq!(
            verifier.redeem(&signer.sign(&claims(2, 160)), 100),
            Err(TicketError::UnknownKey)
        );
    }

    #[test]
    fn an_unsigned_token_is_not_a_ticket() {
        let (signer, verifier) = signer_and_verifier();
        let ticket = signer.sign(&claims(1, 160));
        let header = format!(
            r#"{{"alg":"none","kid":"{}"}}"#,
            signer.key_set().ed25519_keys().next().unwrap().0
        );
        let unsigned = format!(
            "{}.{}.",
            URL_SAFE_NO_PAD.encode(header),
            ticket.split('.').nth(1).unwrap()
        );
        assert_eq!(verifier.redeem(&unsigned, 100), Err(TicketError::Malformed));
    }

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn any_change_voids_a_ticket_without_spending_it(
            at: prop::sample::Index,
            patch in "[ -~é]{0,2}",
        ) {
            let (signer, verifier) = signer_and_verifier();
            let ticket = signer.sign(&claims(1, 160));
            let mut altered = ticket.clone();
            let at = at.index(ticket.len());
            altered.replace_range(at..=at, &patch);
            prop_assume!(altered != ticket);
            prop_assert!(verifier.redeem(&altered, 100).is_err());
            prop_assert!(verifier.redeem(&ticket, 100).is_ok());
        }
    }
}
