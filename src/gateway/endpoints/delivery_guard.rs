//! Follows one answer from a sidecar to the gateway, and has its request charged once it has ended.
//! `deliveries.rs` says why.

use std::sync::Arc;

use futures_util::StreamExt;
use http::StatusCode;

use super::{Endpoint, deliveries::DeliveryId};
use crate::{
    engine::{Reply, ReplyBody},
    protocol::{
        error::ApiError,
        ids::{TicketId, WorkerId},
    },
};

/// A guard for one answer that is on its way. Dropping it lets the request be charged.
pub struct Delivery {
    endpoint: Arc<Endpoint>,
    id: DeliveryId,
    is_broken: bool,
}

impl Delivery {
    pub fn begin(endpoint: &Arc<Endpoint>, worker: &WorkerId, ticket: TicketId) -> Self {
        let id = (worker.clone(), ticket);
        endpoint.deliveries.begin(id.clone());
        Self {
            endpoint: endpoint.clone(),
            id,
            is_broken: false,
        }
    }

    /// Makes the sidecar's answer own this guard, until the answer breaks or is dropped.
    pub fn follow(self, answer: Result<Reply, ApiError>) -> Result<Reply, ApiError> {
        let mut reply = match answer {
            Ok(reply) => reply,
            Err(error) => {
                self.break_off();
                return Err(error);
            }
        };
        // A request whose connection breaks may be sent again, and then finds its ticket spent. The
        // sidecar reports the first run as cancelled, though the client has only had this error.
        if reply.status == StatusCode::UNAUTHORIZED {
            self.break_off();
            return Ok(reply);
        }
        if let ReplyBody::Streamed(chunks) = reply.body {
            let mut delivery = Some(self);
            let watched = chunks.inspect(move |chunk| {
                if let Some(delivery) = delivery.take_if(|_| chunk.is_err()) {
                    delivery.break_off();
                }
            });
            reply.body = ReplyBody::Streamed(watched.boxed());
        }
        Ok(reply)
    }

    fn break_off(mut self) {
        self.is_broken = true;
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        let report = self.endpoint.deliveries.end(&self.id, self.is_broken);
        if let Some((request, worker)) = report.as_deref() {
            self.endpoint.charge(request, worker, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;
    use crate::{
        gateway::testing::{Components, config_with},
        protocol::control::{FinishedRequest, Measurement, Outcome},
    };

    /// Returns the tokens that are billed if a sidecar answers with `status`, and reports the request
    /// as cancelled after 5 tokens.
    fn billed_tokens(status: StatusCode, is_reported_first: bool) -> u64 {
        let gateway = Components::new(config_with(&["chat"]));
        let endpoint = gateway.endpoint();
        let worker = &gateway.add_ready_sidecar("a").spec;
        let finished = FinishedRequest {
            number: 1,
            ticket: TicketId(1),
            key: "app".into(),
            issuer: "gateway".into(),
            outcome: Outcome::Cancelled,
            measurement: Measurement {
                output_tokens: 5,
                ..Measurement::default()
            },
            error: None,
            response_id: None,
            asked: None,
            is_unsupported: false,
        };
        let delivery = Delivery::begin(&endpoint, &worker.id, finished.ticket);
        if is_reported_first {
            endpoint.charge(&finished, worker, None);
        }
        drop(delivery.follow(Ok(Reply {
            status,
            headers: Default::default(),
            body: ReplyBody::Complete(Bytes::new()),
            error_class: None,
        })));
        if !is_reported_first {
            endpoint.charge(&finished, worker, None);
        }
        let spend = gateway.api_keys.budgets.report();
        spend.keys.iter().map(|key| key.today.tokens).sum()
    }

    #[test]
    fn a_request_whose_resend_finds_its_ticket_spent_is_not_billed() {
        for is_reported_first in [false, true] {
            assert_eq!(billed_tokens(StatusCode::OK, is_reported_first), 5);
            assert_eq!(
                billed_tokens(StatusCode::UNAUTHORIZED, is_reported_first),
                0
            );
        }
    }
}
