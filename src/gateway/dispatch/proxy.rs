//! Runs a proxied request on one worker after another, until one answers or the client is at fault.
//!
//! `placement` gets each attempt its slot, and `retry` decides what follows one that has brought no
//! output. A stream that breaks off after its first output is left to `resume`.

use std::{sync::Arc, time::Instant};

use futures_util::{StreamExt, stream};

use super::{
    Dispatcher,
    attempt::{Admitted, Attempt, AttemptResult, ProxyRequest},
    placement::PlacedSlot,
    resume::mentions_error,
    retry::{AttemptFailure, Next, Retries, Tried},
    tracker::Tracker,
};
use crate::{
    dialect::{auxiliary::is_auxiliary, unit_work::Unit},
    engine::{BodyFormat, Reply, ReplyBody},
    gateway::endpoints::Endpoint,
    protocol::{error::ApiError, ids::TicketId},
};

impl Dispatcher {
    /// Gets a proxied request its answer. If the attempts run out, or no other worker has a slot in
    /// time, that is the last worker's error as it came.
    pub async fn proxy(
        self: &Arc<Self>,
        endpoint: &Arc<Endpoint>,
        request: ProxyRequest,
    ) -> Result<Reply, ApiError> {
        let tracker = Tracker::new(endpoint, &request.slot, &request.caller);
        let mut is_counted_at_end = false;
        let answer = if request.body.json().is_some() && is_auxiliary(&request.slot.info.route) {
            // The future is boxed so that other requests' futures stay small.
            Box::pin(self.call_auxiliary(tracker, request)).await
        } else {
            self.make_attempts(endpoint, tracker, request, &mut is_counted_at_end)
                .await
        };
        if !is_counted_at_end {
            let refusal = answer.as_ref().err().map(|error| error.cause);
            endpoint.counters.outcomes.proxied.record(refusal);
        }
        answer
    }

    /// Runs a request that needs a slot. Sets `is_counted_at_end` if the answer is a stream, whose
    /// outcome is not known yet.
    async fn make_attempts(
        self: &Arc<Self>,
        endpoint: &Arc<Endpoint>,
        tracker: Tracker,
        mut request: ProxyRequest,
        is_counted_at_end: &mut bool,
    ) -> Result<Reply, ApiError> {
        self.check_needs(endpoint, &tracker, &mut request.slot)?;
        let charge = self
            .admit(&tracker, &request.slot, Some(&request.body))
            .await?;
        let mut admitted = Admitted { charge, tracker };
        let mut choices = self.pool_choices(endpoint, &request.slot);
        let mut placement = self
            .place(
                &mut admitted.tracker,
                &mut choices,
                &request.slot,
                Some(&request.body),
                Some(&mut request.caller),
            )
            .await?;
        admitted.charge.commit();
        let key = &request.slot.info.key;
        endpoint
            .retry_budget
            .lock()
            .record_request(key, Instant::now());
        if let Some(sender) = request.on_assigned.take() {
            let _ = sender.send(());
        }

        let mut retries = Retries::new(&request.slot);
        // What the client gets if the request finds no further slot.
        let mut last_answer = None;
        loop {
            request.address_to(&placement);
            let tried = Tried {
                endpoint: &placement.endpoint,
                worker: &placement.assignment.worker.id,
            };
            let attempt = Attempt::new(tried.worker, request.slot.info.ticket, admitted);
            let result = attempt
                .run(&request, &self.registry, &self.tickets, &self.caps)
                .await;
            let slot = &mut request.slot;
            // The rarer futures are boxed so that other requests' futures stay small.
            let (answer, next) = match result {
                AttemptResult::Answered(reply) => {
                    return Ok(self.follow(reply, attempt, request, placement, is_counted_at_end));
                }
                AttemptResult::Rejected(mut answer) => {
                    let next = Box::pin(retries.after_rejection(tried, slot, &mut answer)).await;
                    if next == Next::Answer {
                        return Ok(self.follow(
                            answer?,
                            attempt,
                            request,
                            placement,
                            is_counted_at_end,
                        ));
                    }
                    admitted = attempt.into_admitted();
                    (answer, next)
                }
                AttemptResult::WorkerFailed { answer, class } => {
                    admitted = attempt.into_admitted();
                    let decided = retries.after_failure(
                        tried,
                        slot,
                        &mut choices,
                        AttemptFailure::of(&answer, class),
                    );
                    let next = Box::pin(decided).await;
                    (answer, next)
                }
            };

            let answer = answer.map(|reply| with_origin(reply, &placement));
            match next {
                Next::Answer => return answer,
                Next::OtherWorker | Next::AnyWorker => last_answer = Some(answer),
                Next::StartOver => {}
            }
            if next != Next::OtherWorker {
                // A sidecar accepts each ticket only once.
                slot.info.ticket = TicketId(rand::random());
                admitted.charge.renew(&slot.info);
            }
            let placed = self.place(
                &mut admitted.tracker,
                &mut choices,
                slot,
                Some(&request.body),
                Some(&mut request.caller),
            );
            placement = match placed.await {
                Ok(next) => next,
                Err(refusal) => return last_answer.unwrap_or(Err(refusal)),
            };
            endpoint.counters.record_retry();
            admitted.charge.commit();
        }
    }

    /// Makes a streamed reply own its attempt, and has it resumed if it breaks off. For a complete
    /// reply the attempt ends here. Sets `is_counted_at_end` if the reply is a stream of events.
    fn follow(
        self: &Arc<Self>,
        reply: Reply,
        mut attempt: Attempt,
        request: ProxyRequest,
        placement: PlacedSlot,
        is_counted_at_end: &mut bool,
    ) -> Reply {
        let reply = with_origin(reply, &placement);
        let has_events = BodyFormat::of(&reply.headers) != BodyFormat::Other;
        if has_events {
            *is_counted_at_end = true;
            attempt.count_at_end();
        }
        let generates_text =
            request.body.json().is_some() && Unit::of_route(&request.slot.info.route).is_none();
        let is_resumable = reply.status.is_success()
            && has_events
            && generates_text
            && attempt.endpoint().settings().resume;
        let chunks = match reply.body {
            ReplyBody::Streamed(chunks) => chunks,
            // A stream that failed soon may have arrived in one piece.
            ReplyBody::Complete(bytes) if is_resumable && mentions_error(&bytes) => {
                stream::iter([Ok(bytes)]).boxed()
            }
            ReplyBody::Complete(_) => return reply,
        };
        let chunks = match placement.assignment.engine.filter(|_| is_resumable) {
            Some(engine) => self.make_resumable(chunks, attempt, request, engine),
            None => attempt.last_until_end_of(chunks),
        };
        Reply {
            body: ReplyBody::Streamed(chunks),
            ..reply
        }
    }
}

fn with_origin(mut reply: Reply, placement: &PlacedSlot) -> Reply {
    placement.add_origin_headers(&mut reply.headers);
    reply
}
