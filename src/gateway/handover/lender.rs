//! Answers the rounds of a predecessor that is still draining: lends it slots, passes on the
//! sidecars' reports, and takes its idle connections and its additions to the books.

use std::{io, os::fd::OwnedFd, time::Instant};

use super::{
    books,
    link::ProcessLink,
    listeners::Listeners,
    messages::{Holdings, Port, Round, RoundReply},
};
use crate::{gateway::Gateway, ticket::TicketError};

/// Answers rounds until the process exits, or until this gateway hands over in turn.
pub async fn answer_rounds(
    gateway: &Gateway,
    listeners: &Listeners,
    mut link: ProcessLink,
    process: u64,
) {
    let _: io::Result<()> = async {
        let mut feed = gateway.sidecars.subscribe();
        // The first reply makes up for any reports that the process missed while it had no link.
        let mut missed_reports = gateway.sidecars.export();
        loop {
            let (mut round, connections): (Round, Vec<OwnedFd>) =
                link.receive_with_sockets().await?;
            let ports = std::mem::take(&mut round.connections);
            let reply = answer(gateway, process, round);
            // The connections are served even if the round is not answered.
            for (port, connection) in ports.into_iter().zip(connections) {
                let listener = match port {
                    Port::Public => &listeners.public,
                    Port::Admin => &listeners.admin,
                };
                listener.adopt_connection(connection).await;
            }
            let Some(mut reply) = reply else {
                return Ok(());
            };
            reply.reports = std::mem::take(&mut missed_reports);
            reply.reports.extend(feed.take());
            link.send(&reply).await?;
        }
    }
    .await;

    let mut borrowers = gateway.handover.borrowers.lock();
    if gateway.handover.has_closed_books() {
        borrowers.disconnect(process, Instant::now());
    } else {
        borrowers.remove(process);
        borrowers.apply(gateway);
    }
}

/// Forgets the draining processes that were to call and have not.
pub fn expire_borrowers(gateway: &Gateway) {
    let mut borrowers = gateway.handover.borrowers.lock();
    if !gateway.handover.has_closed_books() && borrowers.expire(Instant::now()) {
        borrowers.apply(gateway);
    }
}

/// Applies a round. Returns `None` if the books have gone to a successor, which has to answer it.
fn answer(gateway: &Gateway, process: u64, round: Round) -> Option<RoundReply> {
    let mut borrowers = gateway.handover.borrowers.lock();
    if gateway.handover.has_closed_books() {
        return None;
    }
    let holds = Holdings {
        loans: round.loans,
        queued: round.queued,
        in_progress: books::in_progress_of(&round.records),
    };
    let mut reply = RoundReply {
        granted: borrowers.renew(process, holds, gateway),
        ..RoundReply::default()
    };
    books::add_records(gateway, round.records);
    for report in round.reports {
        gateway.sidecars.apply_relayed(report);
    }
    if !round.tickets.is_empty() {
        let workers = books::workers_by_name(gateway);
        let now = gateway.signing_keys.now_seconds();
        for (name, ticket @ (_, id)) in round.tickets {
            let result = workers
                .get(&name)
                .map(|worker| worker.spend_relay_ticket(ticket, now));
            if result == Some(Err(TicketError::Spent)) {
                reply.spent_tickets.push(id);
            }
        }
    }
    Some(reply)
}
