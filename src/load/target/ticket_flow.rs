//! Sends a load-test request through the ticket flow: gets a ticket from the gateway, and then
//! calls the worker that the ticket names.

use std::{sync::Arc, time::Duration};

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::time::{Instant, sleep};

use super::{
    encode::RequestEncoder,
    options::{RequestOptions, TicketForm},
};
use crate::{
    dialect::{GenerationRequest, Generator},
    http::{
        client::{CallError, client_with},
        request::authorization,
        route_client::{RouteClient, RouteError},
    },
    load::{failure::Failure, sample::RequestSample},
    protocol::{base_url::BaseUrl, error::Cause, route::Ticket, secret::Secret},
    ticket::Claims,
    transport::{Connector, Upstream},
};

/// The shortest wait before asking again for a ticket while the endpoint's workers are starting.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);

/// A client of one endpoint of a gateway, and of that endpoint's workers.
pub struct TicketFlow {
    gateway: RouteClient,
    endpoint: Arc<str>,
    workers: Connector,
    /// The API in which the workers' sidecars are called.
    pub dialect: &'static dyn Generator,
}

impl TicketFlow {
    /// Sets up the clients. The workers' client trusts the gateway's certificate authority, if the
    /// gateway has one.
    pub async fn connect(
        url: &BaseUrl,
        endpoint: Arc<str>,
        api_key: &Secret,
        options: &RequestOptions,
    ) -> anyhow::Result<Self> {
        let gateway = RouteClient::new(url.as_str(), api_key.expose())?;
        let authority = gateway.authority().await;
        let workers = Connector::new(client_with(&options.headers, authority.as_deref())?);
        Ok(Self {
            gateway,
            endpoint,
            workers,
            dialect: super::sidecar_dialect(options.backend),
        })
    }

    /// Gets a ticket and sends `request` to its worker. Returns the reply once a successful status
    /// has arrived, with its body unread. Records in `sample` when the ticket came, and its worker
    /// and price.
    pub async fn send(
        &self,
        encoder: &RequestEncoder,
        request: &GenerationRequest,
        model: Option<&str>,
        sample: &mut RequestSample,
    ) -> Result<Upstream, Failure> {
        let options = &encoder.options;
        let ticket = self.get_ticket(request.max_tokens).await?;
        sample.routed_at = Some(Instant::now());
        // `signature` holds the whole JWT. If its claims cannot be read, the URL names the worker.
        let (worker, price) = Claims::peek_worker(&ticket.signature)
            .unwrap_or_else(|| (ticket.url.as_str().into(), None));
        sample.worker = Some(worker);
        sample.price = price;

        if !options.ticket_delay.is_zero() {
            let fraction = SmallRng::seed_from_u64(sample.number).random();
            sleep(options.ticket_delay.mul_f64(fraction)).await;
        }

        // The HTTP client does not add the user's `--header`s to an inference request by itself. A
        // ticket in the header replaces the user's `Authorization`.
        let mut headers = options.headers.clone();
        if options.ticket_form == TicketForm::Header && options.static_token.is_none() {
            headers.extend(authorization(&ticket.signature));
        }
        let path = self.dialect.path(request.stream, model);
        let body = encoder.body(self.dialect, request, model, Some(&ticket));
        let call = async {
            let worker_url = ticket.url.parse().map_err(CallError::Unreachable)?;
            let reply = self.workers.post(&worker_url, &path, headers, body).await?;
            reply.require_success().await
        };
        call.await
            .map_err(|error| Failure::from_call(&ticket.url, error))
    }

    /// Asks the gateway for a ticket for `cost` tokens of work (the request's output limit), and
    /// keeps asking while the endpoint's workers are starting. That wait is part of the request's
    /// latency, and `--timeout` limits it.
    async fn get_ticket(&self, cost: u32) -> Result<Ticket, RouteError> {
        loop {
            match self.gateway.route(&self.endpoint, cost).await {
                Err(RouteError::Refused {
                    code, retry_after, ..
                }) if code == Cause::Starting.code() => {
                    sleep(retry_after.unwrap_or_default().max(MIN_RETRY_DELAY)).await;
                }
                answer => return answer,
            }
        }
    }
}
