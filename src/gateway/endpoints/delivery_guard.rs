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
