//! Keeps a worker's finished requests until every gateway has acknowledged them.
//!
//! Each finished request gets a serial number, and is repeated in every report to a gateway until
//! that gateway acknowledges the number. So a lost report loses nothing, unless over 8,192 finished
//! requests pile up. A sidecar keeps those that are still to be billed for longer, in
//! `sidecar::unbilled`.

use std::collections::VecDeque;

use super::{JournalEntry, RequestEnd};
use crate::protocol::control::{FinishedRequest, MAX_REPORTED_REQUESTS, Measurement};

/// Most finished requests that are kept. It bounds the memory while a gateway is away, at the cost
/// of dropping the oldest requests.
pub(super) const MAX_UNACKNOWLEDGED: usize = MAX_REPORTED_REQUESTS;

/// Identifies one gateway that reads the worker's finished requests.
#[derive(Debug, Clone, Copy)]
pub struct Subscriber(usize);

#[derive(Debug, Default)]
pub(super) struct FinishedLog {
    /// The finished requests that are still kept, oldest first.
    requests: VecDeque<FinishedRequest>,
    /// Serial number of the request that finished last. The first is 1.
    last_number: u64,
    /// The highest number that each subscriber has acknowledged, indexed by [`Subscriber`]. `None`
    /// marks an index that is free for the next subscriber.
    acknowledged: Vec<Option<u64>>,
}

impl FinishedLog {
    pub fn push(&mut self, entry: JournalEntry, end: RequestEnd, measurement: Measurement) {
        if self.requests.len() == MAX_UNACKNOWLEDGED {
            self.requests.pop_front();
        }
        self.last_number += 1;
        self.requests.push_back(FinishedRequest {
            number: self.last_number,
            ticket: entry.ticket,
            key: entry.key,
            issuer: entry.issuer,
            outcome: end.outcome,
            measurement,
            error: end.error,
            response_id: end.response_id,
            asked: entry.asked,
            is_unsupported: end.is_unsupported,
        });
    }

    pub fn subscribe(&mut self) -> Subscriber {
        if let Some(free) = self.acknowledged.iter().position(Option::is_none) {
            self.acknowledged[free] = Some(0);
            return Subscriber(free);
        }
        self.acknowledged.push(Some(0));
        Subscriber(self.acknowledged.len() - 1)
    }

    pub fn unsubscribe(&mut self, subscriber: Subscriber) {
        self.acknowledged[subscriber.0] = None;
    }

    /// Records a subscriber's acknowledgement, and drops the requests that every subscriber has
    /// acknowledged.
    pub fn acknowledge(&mut self, subscriber: Subscriber, number: u64) {
        // An acknowledgement can neither go back nor cover requests that have not finished.
        let number = number.min(self.last_number);
        let acknowledged = &mut self.acknowledged[subscriber.0];
        *acknowledged = Some(number.max(acknowledged.unwrap_or(0)));

        let lowest = self.acknowledged.iter().flatten().min();
        let acknowledged_by_all = lowest.copied().unwrap_or(0);
        while let Some(oldest) = self.requests.front()
            && oldest.number <= acknowledged_by_all
        {
            self.requests.pop_front();
        }
    }

    /// Returns the finished requests that a subscriber has not acknowledged, oldest first.
    pub fn unacknowledged(&self, subscriber: Subscriber) -> Vec<FinishedRequest> {
        let acknowledged = self.acknowledged[subscriber.0].unwrap_or(0);
        let first_new = self
            .requests
            .partition_point(|request| request.number <= acknowledged);
        self.requests.range(first_new..).cloned().collect()
    }
}
