//! One request's charge on its key's limits.

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;

use crate::{limits::Quota, protocol::ids::TicketId, request::RequestInfo};

/// Counts one request as open for its key until the guard is dropped. Dropping it also refunds the
/// request's estimated tokens, unless [`Self::commit`] was called. After a call to `/route/` has
/// been answered, its ticket is counted by the pool instead.
pub struct QuotaGuard {
    /// The key's quota, or `None` if the key has no limits.
    quota: Option<Arc<Mutex<Quota>>>,
    is_proxied: bool,
    /// The request's ticket, for as long as dropping the guard refunds the estimated tokens.
    refundable: Option<TicketId>,
}

impl QuotaGuard {
    /// Takes over a request that `quota` has just admitted.
    pub(super) fn new(quota: Option<Arc<Mutex<Quota>>>, request: &RequestInfo) -> Self {
        Self {
            quota,
            is_proxied: request.is_proxied(),
            refundable: Some(request.ticket),
        }
    }

    /// Charges the estimated tokens again, under the request's new ticket. The old ticket's are
    /// given back when its worker reports the refusal. Call [`Self::commit`] again too.
    pub fn renew(&mut self, request: &RequestInfo) {
        if let Some(quota) = &self.quota {
            let mut quota = quota.lock();
            let tokens = quota.estimate(request);
            quota.charge_estimate(request.ticket, tokens, Instant::now());
        }
        self.refundable = Some(request.ticket);
    }

    /// Keeps the estimated tokens charged when the guard is dropped.
    ///
    /// Call this once the request has a worker.
    pub fn commit(&mut self) {
        self.refundable = None;
    }

    /// Takes the request off `requests_per_minute`, for a caller who has been told to ask again.
    pub fn refund_request(&self) {
        if let Some(quota) = &self.quota {
            quota.lock().refund_request(Instant::now());
        }
    }
}

impl Drop for QuotaGuard {
    fn drop(&mut self) {
        let Some(quota) = &self.quota else { return };
        let mut quota = quota.lock();
        quota.release(self.is_proxied);
        if let Some(ticket) = self.refundable {
            quota.correct_token_charge(ticket, 0, Instant::now());
        }
    }
}
