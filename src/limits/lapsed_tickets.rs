//! Keeps a key from escaping its limits by collecting tickets and using them all at once.
//!
//! An unused ticket counts against its key for `ticket_hold`. It has then *lapsed*, but stays valid
//! for longer, because an honest client may be slow to upload. So a lapsed ticket is *revoked* once
//! its key needs its place for another request. The gateway's relay (`/w/WORKER/…`) checks that here.
//! A sidecar is told in the answers to its next reports.
//!
//! For example, a key with `max_concurrent = 2` lets the tickets A and B lapse. Its next request
//! revokes A. B can still be used, until a second request is open.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use crate::protocol::ids::{TicketId, WorkerId};

/// The time within which a live sidecar reports, and so hears of a revocation.
pub const REVOCATION_DELAY: Duration = Duration::from_millis(1200);
/// How long a revocation is repeated to a sidecar, in case an answer is lost.
const REPEAT_FOR: Duration = Duration::from_secs(3);
/// The most lapsed tickets of one key, and the most revoked ones of one worker, that are remembered.
const MAX_TICKETS: usize = 4096;

/// A ticket that has lapsed, and is still valid.
#[derive(Debug, Clone)]
pub struct LapsedTicket {
    pub ticket: TicketId,
    pub worker: WorkerId,
    /// Whether the ticket is spent at this gateway's relay, and not at a sidecar.
    pub is_relayed: bool,
    pub expires_at: Instant,
}

#[derive(Debug)]
struct Revocation {
    lapsed: LapsedTicket,
    /// When the sidecar was first told of it.
    announced_at: Option<Instant>,
}

/// The lapsed tickets of the keys that have `max_concurrent`, and all revoked tickets.
#[derive(Debug, Default)]
pub struct LapsedTickets {
    /// Each key's lapsed tickets, oldest first.
    by_key: HashMap<Arc<str>, VecDeque<LapsedTicket>>,
    /// Each worker's revoked tickets, oldest first.
    revoked: HashMap<WorkerId, VecDeque<Revocation>>,
    /// For each key, the sidecars that have yet to hear of a revocation, and when that is overdue.
    unannounced: HashMap<Arc<str>, Vec<(WorkerId, Instant)>>,
}

impl LapsedTickets {
    pub fn add(&mut self, key: &Arc<str>, lapsed: LapsedTicket, now: Instant) {
        self.by_key
            .entry(key.clone())
            .or_default()
            .push_back(lapsed);
        self.revoke_beyond(key, MAX_TICKETS, now);
    }

    /// Revokes a key's oldest lapsed tickets, until it has no more than `kept`.
    pub fn revoke_beyond(&mut self, key: &Arc<str>, kept: usize, now: Instant) {
        let Some(tickets) = self.by_key.get_mut(key) else {
            return;
        };
        let excess: Vec<_> = tickets
            .drain(..tickets.len().saturating_sub(kept))
            .collect();
        for lapsed in excess {
            if !lapsed.is_relayed {
                let unannounced = self.unannounced.entry(key.clone()).or_default();
                unannounced.push((lapsed.worker.clone(), now + REVOCATION_DELAY));
            }
            self.revoke(lapsed);
        }
    }

    pub fn revoke(&mut self, lapsed: LapsedTicket) {
        let revoked = self.revoked.entry(lapsed.worker.clone()).or_default();
        if revoked.len() == MAX_TICKETS {
            revoked.pop_front();
        }
        revoked.push_back(Revocation {
            lapsed,
            announced_at: None,
        });
    }

    /// Tells whether a sidecar may still accept one of the tickets that made room for `key`.
    pub fn is_revocation_pending(&self, key: &str, now: Instant) -> bool {
        let mut unannounced = self.unannounced.get(key).into_iter().flatten();
        unannounced.any(|(_, overdue_at)| now < *overdue_at)
    }

    pub fn is_revoked(&self, worker: &WorkerId, ticket: TicketId) -> bool {
        let mut revoked = self.revoked.get(worker).into_iter().flatten();
        revoked.any(|revocation| revocation.lapsed.ticket == ticket)
    }

    /// Returns the revoked tickets to send to a sidecar, and ends the keys' waits for it.
    pub fn announce_revocations(&mut self, worker: &WorkerId, now: Instant) -> Vec<TicketId> {
        let Some(revoked) = self.revoked.get_mut(worker) else {
            return Vec::new();
        };
        for unannounced in self.unannounced.values_mut() {
            unannounced.retain(|(other, _)| other != worker);
        }
        let mut tickets = Vec::new();
        for revocation in revoked.iter_mut().rev() {
            if now >= *revocation.announced_at.get_or_insert(now) + REPEAT_FOR {
                break;
            }
            tickets.push(revocation.lapsed.ticket);
        }
        tickets
    }

    /// Forgets the tickets that have expired. Call it every so often.
    pub fn forget_expired(&mut self, now: Instant) {
        self.by_key.retain(|_, tickets| {
            tickets.retain(|lapsed| now < lapsed.expires_at);
            !tickets.is_empty()
        });
        self.revoked.retain(|_, revoked| {
            revoked.retain(|revocation| now < revocation.lapsed.expires_at);
            !revoked.is_empty()
        });
        self.unannounced.retain(|_, unannounced| {
            unannounced.retain(|(_, overdue_at)| now < *overdue_at);
            !unannounced.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_tickets_make_room_and_are_pending_until_their_sidecar_is_told() {
        let now = Instant::now();
        let key = "app".into();
        let worker = WorkerId::sanitized("a");
        let mut tickets = LapsedTickets::default();
        for id in 1..=3 {
            let lapsed = LapsedTicket {
                ticket: TicketId(id),
                worker: worker.clone(),
                is_relayed: false,
                expires_at: now + Duration::from_secs(60),
            };
            tickets.add(&key, lapsed, now);
        }
        tickets.revoke_beyond(&key, 3, now);
        assert!(!tickets.is_revocation_pending(&key, now));
        tickets.revoke_beyond(&key, 1, now);
        assert!(tickets.is_revocation_pending(&key, now));
        // A sidecar that has been cut off is still told when it is back.
        let mut late = LapsedTickets::default();
        late.revoke(tickets.by_key[&key][0].clone());
        let told = late.announce_revocations(&worker, now + 5 * REPEAT_FOR);
        assert_eq!(told, [TicketId(3)]);
        assert_eq!(
            tickets.announce_revocations(&worker, now),
            [TicketId(2), TicketId(1)]
        );
        assert!(!tickets.is_revocation_pending(&key, now));
        assert_eq!(tickets.announce_revocations(&worker, now + REPEAT_FOR), []);
        assert!(
            tickets.is_revoked(&worker, TicketId(1)) && !tickets.is_revoked(&worker, TicketId(3))
        );

        tickets.forget_expired(now + Duration::from_secs(60));
        assert!(tickets.by_key.is_empty() && tickets.revoked.is_empty());
    }
}
