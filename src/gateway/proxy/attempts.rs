//! Runs a request on one worker after another, until one gives its first output.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{body::Body, response::Response};
use http::StatusCode;
use http_body_util::BodyExt;

use super::Job;
use crate::{
    engine::AuthorizedRequest,
    gateway::{Gateway, endpoint::Endpoint, members::Link},
    http::TRY_ELSEWHERE,
    protocol::{
        error::{ApiError, Cause},
        ids::{TicketId, WorkerId},
    },
    routing::WorkerSpec,
    ticket::Claims,
};

/// A retry may wait this long for a slot, even if the failed attempt used up the request's time.
const RETRY_WAIT: Duration = Duration::from_secs(5);

/// A request's entry in the ledger. Dropping it frees that, if the worker's reports have not taken it over.
struct Booked {
    endpoint: Arc<Endpoint>,
    worker: WorkerId,
    ticket: TicketId,
}

impl Gateway {
    /// If every attempt fails, the client gets the last failure as it came.
    pub(super) async fn run(
        &self,
        endpoint: &Arc<Endpoint>,
        mut job: Job<'_>,
    ) -> Result<Response, ApiError> {
        let mut pass = self.admit(&job.demand).await?;
        let mut worker = endpoint
            .acquire(&job.demand, job.caller.request_id())
            .await?
            .worker;
        let patience = job.demand.deadline - job.demand.arrived;
        pass.spend();
        endpoint.retry_budget.lock().note_request(Instant::now());
        loop {
            let (request_id, ticket) = (job.caller.request_id(), job.demand.info.ticket);
            tracing::info!(request_id, endpoint = &*endpoint.name, key = &*job.demand.info.key, worker = %worker.id, %ticket, "proxied");
            let booked = Booked {
                endpoint: endpoint.clone(),
                worker: worker.id.clone(),
                ticket,
            };
            let mut answer = self.attempt(endpoint, &worker, &job).await;
            let Some(failure) = failure_of(&mut answer) else {
                return answer.map(|reply| reply.map(|body| holding(body, (booked, pass))));
            };
            drop(booked);
            endpoint.note_failure(ticket, failure);
            job.demand.tried.push(worker.id);
            if !endpoint.may_retry(&job.demand.tried) {
                return answer;
            }
            job.demand.deadline = job
                .demand
                .deadline
                .max(Instant::now() + RETRY_WAIT.min(patience));
            let Ok(next) = endpoint.acquire(&job.demand, request_id).await else {
                return answer;
            };
            worker = next.worker;
        }
    }

    async fn attempt(
        &self,
        endpoint: &Endpoint,
        worker: &WorkerSpec,
        job: &Job<'_>,
    ) -> Result<Response, ApiError> {
        let gone = || Cause::WorkerFailed.because("the worker has just left the pool");
        let member = self.members.get(worker.id.as_str()).ok_or_else(gone)?;

        match &member.link {
            // The relay is in this process, so it needs no signature.
            Link::Bare(relay) => {
                let entrant = AuthorizedRequest {
                    info: job.demand.info.clone(),
                    body: Ok(job.body.clone()),
                };
                relay.forward(entrant, job.caller.clone()).await
            }
            Link::Sidecar { .. } => {
                let claims = Claims {
                    proxied: true,
                    ..self.claims(endpoint, &job.demand, worker)
                };
                self.hand_to_sidecar(&member, claims, job.body.clone(), job.path, &job.caller)
                    .await
            }
        }
    }
}

impl Endpoint {
    fn may_retry(&self, tried: &[WorkerId]) -> bool {
        let wants_to = tried.len() <= self.settings().retries as usize
            && self.read_pool(|pool, _| pool.has_ready_worker_but(tried));
        let may = wants_to && self.retry_budget.lock().spend(Instant::now());
        if wants_to {
            self.counters.retry(may);
        }
        may
    }
}

/// What went wrong, if another worker might do better.
fn failure_of(answer: &mut Result<Response, ApiError>) -> Option<String> {
    let is_the_workers = |status: StatusCode| matches!(status.as_u16(), 429 | 500 | 502..);
    match answer {
        Ok(reply) => match (reply.headers_mut().remove(TRY_ELSEWHERE.0), reply.status()) {
            (Some(_), StatusCode::OK) => {
                Some("the engine sent an error in place of its first output".into())
            }
            (mark, status) => (mark.is_some() || is_the_workers(status))
                .then(|| format!("the worker answered {status}")),
        },
        Err(error) => is_the_workers(error.cause.status()).then(|| error.message.clone()),
    }
}

/// A body that keeps `guards` until it is over or dropped.
fn holding(body: Body, guards: impl Send + 'static) -> Body {
    Body::new(body.map_err(move |error| {
        let _held = &guards;
        error
    }))
}

impl Drop for Booked {
    fn drop(&mut self) {
        self.endpoint
            .with_pool(|pool, _| pool.release(&self.worker, self.ticket));
    }
}
