//! Decides which connections a listener at its limit closes to make room for new ones.
//!
//! Only a connection that waits for its client can be closed: one that is idle, or is *stalled* in
//! the middle of a request's body or of a reply that the client does not read. The order is:
//!
//! 1. Connections that have never shown a valid key, ticket or token, oldest first.
//! 2. Those of whichever principal has the most waiting, the longest wait first.
//!
//! Every connection starts without a key. If new ones went first, two clients that come together
//! would close each other, while one key's idle connections stayed. So for [`GRACE`], all new
//! connections together count as one more principal in step 2.
//!
//! Addresses play no part, since many clients may share one.

use std::{cmp::Reverse, time::Duration};

use foldhash::HashMap;

use super::principal::Principal;

/// The time that a distant client needs for a TLS handshake and its first request.
const GRACE: Duration = Duration::from_millis(250);
/// A connection is never closed before this age, since its first request may have yet to be read.
pub(super) const MIN_AGE: Duration = Duration::from_millis(10);
/// Every upload and reply has short pauses. A known principal's connection counts as stalled only
/// after this long, unless that principal [crowds](crowds) the listener.
const MIN_STALL: Duration = Duration::from_secs(1);

/// A connection that waits for its client.
#[derive(Debug, Clone)]
pub(super) struct Waiting {
    pub principal: Principal,
    pub reason: WaitReason,
    /// The time since the connection was accepted.
    pub age: Duration,
    /// The time since this wait began.
    pub waited: Duration,
}

/// What a connection waits for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum WaitReason {
    FirstRequest,
    NextRequest,
    /// More of a request's body, or room for more of a reply.
    Stalled,
}

/// Tells whether `count` connections are a large part of all the `open` ones.
pub(super) fn crowds(count: usize, open: usize) -> bool {
    4 * count > open
}

/// Returns the positions in `waiting` of the connections that may be closed, the first to go first.
/// `open` is the number of all connections.
pub(super) fn closing_order(waiting: &[Waiting], open: usize) -> Vec<usize> {
    let mut order = Vec::new();
    let mut by_principal = HashMap::<&Principal, Vec<usize>>::default();
    for (position, connection) in waiting.iter().enumerate() {
        let has_grace = connection.age < GRACE && connection.reason != WaitReason::NextRequest;
        if connection.principal == Principal::Unknown && !has_grace {
            order.push(position);
        } else {
            by_principal
                .entry(&connection.principal)
                .or_default()
                .push(position);
        }
    }
    order.sort_unstable_by_key(|&position| Reverse(waiting[position].age));

    // Each connection is ranked by how many its principal has left when its turn comes. For example,
    // those of a principal with three are ranked 3, 2 and 1, so two go before another's only one.
    let mut ranked = Vec::new();
    for (principal, mut positions) in by_principal {
        let is_unknown = *principal == Principal::Unknown;
        let is_crowding = crowds(positions.len(), open);
        let time_of = |position: usize| match &waiting[position] {
            connection if is_unknown => connection.age,
            connection => connection.waited,
        };
        positions.sort_unstable_by_key(|&position| time_of(position));
        for (count, position) in (1_usize..).zip(positions) {
            let time = time_of(position);
            let may_close = match waiting[position].reason {
                _ if is_unknown => time >= MIN_AGE,
                WaitReason::Stalled => time >= MIN_STALL || is_crowding,
                WaitReason::FirstRequest | WaitReason::NextRequest => true,
            };
            if may_close {
                ranked.push((count, is_unknown, time, position));
            }
        }
    }
    ranked.sort_unstable();
    order.extend(ranked.into_iter().rev().map(|(.., position)| position));
    order
}

#[cfg(test)]
mod tests {
    use super::{WaitReason::*, *};

    /// Returns the order for connections that are each given as a key's name or "" for none, a
    /// reason, and the milliseconds for which they have waited since they were accepted.
    fn order_of(connections: &[(&str, WaitReason, u64)], open: usize) -> Vec<usize> {
        let waiting = connections.iter().map(|&(key, reason, ms)| Waiting {
            principal: match key {
                "" => Principal::Unknown,
                name => Principal::Key(name.into()),
            },
            reason,
            age: Duration::from_millis(ms),
            waited: Duration::from_millis(ms),
        });
        closing_order(&waiting.collect::<Vec<_>>(), open)
    }

    #[test]
    fn connections_with_no_key_go_first_and_then_those_of_the_key_with_the_most() {
        let connections = [
            ("quiet", NextRequest, 60_000),
            ("busy", NextRequest, 100),
            ("busy", Stalled, 3_000),
            ("busy", NextRequest, 200),
            ("", NextRequest, 20),
            ("", Stalled, 900),
            ("", FirstRequest, 500),
        ];
        assert_eq!(order_of(&connections, 100), [5, 6, 4, 2, 3, 0, 1]);
    }

    #[test]
    fn a_new_connection_outlasts_a_key_with_more_and_is_spared_at_first() {
        let connections = [
            ("", FirstRequest, 1),
            ("", FirstRequest, 50),
            ("busy", NextRequest, 30),
            ("busy", NextRequest, 20),
            ("busy", NextRequest, 10),
        ];
        assert_eq!(order_of(&connections, 100), [2, 1, 3, 4]);
    }

    #[test]
    fn a_short_pause_is_a_stall_only_if_its_key_crowds_the_listener() {
        let connections = [("app", Stalled, 5), ("app", Stalled, 7)];
        assert_eq!(order_of(&connections, 100), [0_usize; 0]);
        assert_eq!(order_of(&connections, 4), [1, 0]);
    }
}
