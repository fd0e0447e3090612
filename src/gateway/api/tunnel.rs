//! `GET /workers/tunnel`: accepts a sidecar's tunnel, and answers the calls that come through it.
//! [`crate::protocol::control::tunnel`] describes the messages.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::{Request, State},
    response::Response,
};
use bytes::Bytes;
use http::{HeaderMap, Method};
use serde::Serialize;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::sidecars::{MAX_JOIN, check_can_join, decode};
use crate::{
    gateway::{
        Gateway,
        workers::{Sidecars, WorkerHandle},
    },
    http::{
        client::CallError,
        request::bearer,
        upgrade::{OnUpgrade, Upgraded},
    },
    protocol::{
        control::{
            JoinResponse, MAX_REPORT_BYTES, ReportResponse,
            tunnel::{
                NEXT_CALL_PATH, REJOIN_HEADER, TunnelAnswer, TunnelCall, WANTED_GATEWAY_HEADER,
            },
        },
        error::{ApiError, Cause},
    },
    transport::{
        InferenceRequest,
        tunnel::{Tunnel, TunnelGuard, TunnelSocket, accept_handshake},
    },
};

/// How long a sidecar has to join once its tunnel is open.
const JOIN_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the last answer gets to reach a sidecar before its tunnel is given up.
const LAST_ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// The body of a tunnel's first poll. In a later one, it tells the sidecar to dial again.
const NO_ANSWER: Bytes = Bytes::new();

pub async fn open(
    State(gateway): State<Arc<Gateway>>,
    request: Request,
) -> Result<Response, ApiError> {
    let token = bearer(request.headers());
    let sidecars = &gateway.sidecars;
    let known = rejoining_worker(sidecars, request.headers());
    if known.is_none() {
        sidecars.authorize(&gateway.endpoints.snapshot(), token)?;
    }
    if let Some(wanted) = request.headers().get(WANTED_GATEWAY_HEADER)
        && sidecars
            .configs
            .own_url()
            .is_none_or(|own| own.as_str() != wanted)
    {
        return Err(Cause::Conflict.because("this is not the gateway that the sidecar asked for"));
    }
    let mut response = accept_handshake(&request)?;
    let token = token.map(String::from);
    let on_upgrade = OnUpgrade::new(move |connection| async move {
        // A sidecar that has failed to join logs why, and dials again.
        let _ = timeout(JOIN_TIMEOUT, take_join(gateway, connection, token, known)).await;
    });
    response.extensions_mut().insert(on_upgrade);
    Ok(response)
}

/// Returns the worker whose id and report secret the call has, if it has them.
fn rejoining_worker(sidecars: &Sidecars, headers: &HeaderMap) -> Option<Arc<WorkerHandle>> {
    let (id, secret) = headers.get(REJOIN_HEADER)?.to_str().ok()?.split_once(' ')?;
    sidecars.authenticate(id, Some(secret)).ok()
}

/// Lets the sidecar join, and starts the task that answers its reports. From then on the limit on
/// workers bounds the tunnel, and no longer the limit on connections.
async fn take_join(
    gateway: Arc<Gateway>,
    connection: Upgraded,
    token: Option<String>,
    known: Option<Arc<WorkerHandle>>,
) -> Result<(), CallError> {
    let tunnel = Tunnel::open(TunnelSocket::accepted(connection.stream).await).await?;
    let call = next_call(&tunnel, NO_ANSWER, MAX_JOIN).await?;
    let joined = decode(&call).and_then(|call: TunnelCall| {
        let TunnelCall::Join(request) = call else {
            return Err(Cause::UnknownWorker.because("a tunnel's first call has to be a join"));
        };
        check_can_join(&gateway, Some(request.protocol))?;
        let snapshot = gateway.endpoints.snapshot();
        let sidecars = &gateway.sidecars;
        sidecars.join_through(tunnel.clone(), &snapshot, request, token.as_deref(), known)
    });
    match joined {
        Ok((worker, guard, response)) => {
            let joined = JoinedTunnel {
                gateway,
                worker,
                tunnel,
                guard,
                listener_closed: connection.listener_closed,
            };
            tokio::spawn(joined.run(response));
        }
        Err(error) => send_last_answer(&tunnel, encode::<JoinResponse>(Err(error))).await,
    }
    Ok(())
}

/// A tunnel through which a sidecar has joined.
struct JoinedTunnel {
    gateway: Arc<Gateway>,
    worker: Arc<WorkerHandle>,
    tunnel: Tunnel,
    guard: TunnelGuard,
    listener_closed: CancellationToken,
}

impl JoinedTunnel {
    /// Answers reports for as long as this process takes them. The tunnel then stays in use for
    /// requests until it breaks or is displaced, or its worker is removed.
    async fn run(self, response: JoinResponse) {
        let displaced = &self.guard.displaced;
        let last_answer = tokio::select! {
            ended = self.answer_reports(encode(Ok(response))) => match ended {
                Ok(last_answer) => last_answer,
                Err(error) => {
                    let worker = &self.worker.spec.id;
                    return tracing::info!(%worker, "a tunnel has closed: {error}");
                }
            },
            () = self.listener_closed.cancelled() => NO_ANSWER,
            () = displaced.cancelled() => NO_ANSWER,
        };
        send_last_answer(&self.tunnel, last_answer).await;
        // The sidecar now dials whichever process has the address. One that has handed over keeps
        // this tunnel for the requests that are still in its queue.
        tokio::select! {
            () = self.tunnel.closed() => {}
            () = self.worker.removed.cancelled() => {}
            () = displaced.cancelled() => {}
        }
    }

    /// Answers reports until the worker is removed, and returns the answer that is still to be sent.
    async fn answer_reports(&self, mut answer: Bytes) -> Result<Bytes, CallError> {
        let removed = &self.worker.removed;
        while !removed.is_cancelled() {
            let polling = next_call(&self.tunnel, answer, MAX_REPORT_BYTES);
            answer = match removed.run_until_cancelled(polling).await {
                Some(call) => encode(self.answer_report(&call?)),
                None => NO_ANSWER,
            };
        }
        Ok(answer)
    }

    fn answer_report(&self, call: &[u8]) -> Result<ReportResponse, ApiError> {
        match decode(call)? {
            TunnelCall::Report(report) => self.gateway.sidecars.report(&self.worker, report),
            TunnelCall::Join(_) => Err(Cause::Conflict.because("a tunnel takes only one join")),
        }
    }
}

/// Delivers the answer to the sidecar's last call, and waits for its next call.
async fn next_call(tunnel: &Tunnel, answer: Bytes, max_bytes: usize) -> Result<Bytes, CallError> {
    let request = InferenceRequest {
        method: Method::POST,
        path: NEXT_CALL_PATH,
        headers: HeaderMap::new(),
        body: vec![answer],
        over_websocket: false,
    };
    let mut reply = tunnel.send(request).await?.require_success().await?;
    let call = reply.read_to_end(max_bytes).await?;
    call.ok_or(CallError::Unreadable)
}

async fn send_last_answer(tunnel: &Tunnel, answer: Bytes) {
    // Any further call is ignored.
    let max_bytes = 0;
    let _ = timeout(LAST_ANSWER_TIMEOUT, next_call(tunnel, answer, max_bytes)).await;
}

fn encode<T: Serialize>(result: Result<T, ApiError>) -> Bytes {
    // These types always serialize, and a sidecar would take an empty answer for an error.
    let json = serde_json::to_vec(&TunnelAnswer::from(result));
    json.unwrap_or_default().into()
}
