//! The transport to a hosted API. It sends nothing while the API has asked for a pause, answers
//! probes by itself, and keeps the API's key and the account's details from clients.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::{BoxFuture, ready};
use http::{
    HeaderMap, HeaderValue, Method, StatusCode,
    header::{CONNECTION, CONTENT_TYPE},
};
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};

use crate::{
    config::{EngineSettings, Fallback},
    dialect::responses::RESPONSES_PATH,
    gateway::endpoints::{Endpoint, HostedState},
    http::client::CallError,
    protocol::secret::Secret,
    transport::{Connector, HttpTransport, InferenceRequest, Probe, Transport, Upstream},
};

/// How long an API that refuses the key or the account is left alone.
const PAUSE_WITHOUT_ACCESS: Duration = Duration::from_secs(30);

pub(super) struct HostedTransport {
    inner: HttpTransport,
    /// Whether the URL has a path of its own, which takes the place of `/v1`.
    has_base_path: bool,
    key: Option<Secret>,
    /// The pool in which this API is the only worker.
    pool: Arc<Endpoint>,
}

impl HostedTransport {
    pub fn new(connector: Connector, settings: &EngineSettings, pool: Arc<Endpoint>) -> Self {
        let (_, base_path) = settings.url.authority_and_path();
        Self {
            inner: HttpTransport::new(connector, settings.url.clone()),
            has_base_path: !base_path.is_empty(),
            key: settings.key.clone(),
            pool,
        }
    }

    fn state(&self) -> &HostedState {
        &self.pool.hosted
    }

    fn has_cap(&self) -> bool {
        let settings = self.pool.settings();
        let api = settings.hosted.as_ref().and_then(Fallback::hosted);
        api.is_some_and(|api| api.dollars_per_day.is_some())
    }

    async fn send_unless_paused(
        &self,
        mut request: InferenceRequest<'_>,
    ) -> Result<Upstream, CallError> {
        if self.state().pause_left(Instant::now()).is_some() {
            return Err(busy());
        }
        let may_name_stored_response = request.path.starts_with(RESPONSES_PATH);
        if self.has_base_path {
            request.path = request.path.strip_prefix("/v1").unwrap_or(request.path);
        }
        if request.method == Method::POST {
            self.state().count_request();
        }
        // A request on a kept connection may be sent twice, and a cap has reserved for one.
        if self.has_cap() {
            let close = HeaderValue::from_static("close");
            request.headers.insert(CONNECTION, close);
        }
        let mut upstream = self.inner.send(request).await.inspect_err(|error| {
            let problem = format!("the API did not answer ({error})");
            self.state().record_problem(problem, Instant::now());
        })?;
        if upstream.status != StatusCode::NOT_FOUND || !may_name_stored_response {
            self.judge(&upstream)?;
        }
        // The other headers may name the account, show its limits or set its cookies.
        let content_type = upstream.headers.remove(CONTENT_TYPE);
        upstream.headers = content_type
            .map(|value| (CONTENT_TYPE, value))
            .into_iter()
            .collect();
        if let Some(key) = &self.key {
            upstream.mask(key);
        }
        Ok(upstream)
    }

    /// Records what a reply says about the API, and turns an answer that is meant for the operator
    /// into an error of usher's own.
    fn judge(&self, upstream: &Upstream) -> Result<(), CallError> {
        let now = Instant::now();
        let status = upstream.status;
        let asked_pause = retry_after(&upstream.headers, Timestamp::now());
        let problem = match status.as_u16() {
            429 | 503 | 529 if status == StatusCode::TOO_MANY_REQUESTS || asked_pause.is_some() => {
                let reason = format!("the API answered {status}, and gets no requests for a while");
                self.state().pause(asked_pause, &reason, now);
                return Err(busy());
            }
            401 | 402 => {
                let reason =
                    format!("the API answered {status}; check engine_key, and its account");
                self.state().pause(Some(PAUSE_WITHOUT_ACCESS), &reason, now);
                reason
            }
            300..=399 | 404 | 405 => {
                let problem = format!(
                    "the API answered {status}; if it has the request's route, check its `url` and \
                     `model`"
                );
                self.state().record_problem(problem.clone(), now);
                problem
            }
            403 | 500.. => {
                self.state()
                    .record_problem(format!("the API answered {status}"), now);
                return Ok(());
            }
            _ => {
                self.state().record_answer();
                return Ok(());
            }
        };
        Err(CallError::Refused {
            status: StatusCode::BAD_GATEWAY,
            code: None,
            message: format!("the fallback cannot serve: {problem}"),
        })
    }
}

impl Transport for HostedTransport {
    fn send<'a>(
        &'a self,
        request: InferenceRequest<'a>,
    ) -> BoxFuture<'a, Result<Upstream, CallError>> {
        Box::pin(self.send_unless_paused(request))
    }

    fn probe<'a>(&'a self, _probe: Probe<'a>) -> BoxFuture<'a, Result<Bytes, CallError>> {
        Box::pin(ready(Ok(Bytes::new())))
    }

    fn probes_reach_routes(&self) -> bool {
        false
    }
}

fn busy() -> CallError {
    CallError::Refused {
        status: StatusCode::TOO_MANY_REQUESTS,
        code: None,
        message: "the fallback takes no requests at the moment; try again later".into(),
    }
}

/// Reads the pause that a reply asks for: in OpenAI's milliseconds, in seconds, or as a date.
fn retry_after(headers: &HeaderMap, now: Timestamp) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let in_millis = || Some(text("retry-after-ms")?.parse::<f64>().ok()? / 1000.0);
    let in_seconds = || text("retry-after")?.parse().ok();
    let until_date = || {
        let date = DateTimeParser::new()
            .parse_timestamp(text("retry-after")?)
            .ok()?;
        Some(date.duration_since(now).as_secs_f64())
    };
    let seconds = in_millis().or_else(in_seconds).or_else(until_date)?;
    Duration::try_from_secs_f64(seconds).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_is_read_in_each_form() {
        let now = "2027-01-04T09:30:00Z".parse().unwrap();
        for (name, value, millis) in [
            ("retry-after", "7", Some(7000)),
            ("retry-after", "Mon, 04 Jan 2027 09:31:00 GMT", Some(60_000)),
            ("retry-after-ms", "250", Some(250)),
            ("retry-after", "-1", None),
            ("retry-after", "soon", None),
        ] {
            let headers = [(name.parse().unwrap(), value.parse().unwrap())];
            let pause = retry_after(&headers.into_iter().collect(), now);
            assert_eq!(pause, millis.map(Duration::from_millis), "{value}");
        }
    }
}
