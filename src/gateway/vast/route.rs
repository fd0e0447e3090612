//! `/route/` for the SDK, which raises on any refusal. It is told to wait instead, and comes back under the same index.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde_json::json;

use super::{VastKeys, indexes::Turn};
use crate::{
    config::Key,
    gateway::{Gateway, endpoint::Endpoint, route::Question},
    json::Object,
    protocol::{
        error::{ApiError, Cause},
        route::Ticket,
        secret::Digest,
    },
};

/// The older SDK polls up to 15 s apart.
const LONGEST_POLL: Duration = Duration::from_secs(16);

/// What only the SDK sends.
pub struct Caller {
    index: u64,
    memory: Duration,
}

impl Caller {
    pub fn read(body: &Object) -> Result<Option<Self>, ApiError> {
        let Some(seconds) = body.get::<f64>("replay_timeout", "a number of seconds")? else {
            return Ok(None);
        };
        let memory = Duration::try_from_secs_f64(seconds.max(0.0))
            .unwrap_or(Duration::MAX)
            .max(LONGEST_POLL);
        Ok(Some(Self {
            index: body.get("request_idx", "a whole number")?.unwrap_or(0),
            memory,
        }))
    }
}

impl Gateway {
    /// The key that a route key for this endpoint stands for.
    pub(in crate::gateway) fn key_behind(
        &self,
        route_key: &str,
        endpoint: &str,
    ) -> Option<Arc<Key>> {
        let key = self.accounts.named(&VastKeys::claimed_by(route_key)?)?;
        Digest::of(
            &self
                .vast
                .keys
                .route_key(&key, &self.directory().by_model.get(endpoint)?.name),
        )
        .matches(Some(route_key))
        .then_some(key)
    }

    /// Returns the refusal behind a "wait" too, for the metrics.
    pub(in crate::gateway) async fn answer_sdk(
        &self,
        question: &Question<'_>,
        caller: &Caller,
    ) -> Result<(Response, Option<Cause>), ApiError> {
        let (endpoint, mut demand) = (question.endpoint, question.demand());
        let turn = self.vast.indexes.lock().ask(
            caller.index,
            &demand.info.key,
            &endpoint.name,
            caller.memory,
            Instant::now(),
        );
        let Turn {
            index,
            pause,
            waited_as,
            old_ticket,
            mut tried,
        } = turn;
        if let Some((worker, ticket)) = old_ticket {
            endpoint.with_pool(|pool, _| pool.release(&worker, ticket));
            self.stock_worker(&endpoint.name, &worker)
                .inspect(|stock| stock.withdraw(index));
        }
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
        // Any other worker with a free slot is better, and the latest to fail it is the worst.
        while endpoint.read_pool(|pool, _| !tried.is_empty() && !pool.has_free_worker_but(&tried)) {
            tried.pop();
        }
        demand.tried = tried;
        waited_as.inspect(|&ticket| endpoint.expect_back(ticket, Duration::ZERO));

        match self.assign(question, &mut demand, true).await {
            Ok(assignment) => {
                let worker = &assignment.worker.id;
                self.vast
                    .indexes
                    .lock()
                    .answered(index, demand.info.ticket, Some(worker.clone()));
                let ticket = Ticket {
                    request_idx: index,
                    ..self.issue(question, &demand, &assignment)
                };
                let ticket = match self
                    .stock_worker(&endpoint.name, worker)
                    .filter(|stock| stock.takes_direct_tickets())
                {
                    Some(stock) => stock.direct_ticket(ticket, &demand, &self.id).await?,
                    None => ticket,
                };
                Ok((Json(ticket).into_response(), None))
            }
            Err(refusal)
                if matches!(
                    refusal.cause,
                    Cause::Starting | Cause::NoWorkers | Cause::NoRoom
                ) =>
            {
                self.vast
                    .indexes
                    .lock()
                    .answered(index, demand.info.ticket, None);
                endpoint.expect_back(demand.info.ticket, LONGEST_POLL);
                Ok((wait(endpoint, index, &refusal), Some(refusal.cause)))
            }
            // A stock worker tells of a request's end up to a second late, which must not cost its caller an exception.
            Err(refusal)
                if refusal.cause == Cause::OverLimit
                    && refusal.retry_after < Some(Duration::from_secs(1)) =>
            {
                Ok((wait(endpoint, index, &refusal), Some(refusal.cause)))
            }
            Err(refusal) => Err(refusal),
        }
    }
}

/// It must have no `url`, not even a null one.
fn wait(endpoint: &Arc<Endpoint>, index: u64, refusal: &ApiError) -> Response {
    Json(json!({"endpoint": endpoint.name, "request_idx": index, "status": refusal.message}))
        .into_response()
}
