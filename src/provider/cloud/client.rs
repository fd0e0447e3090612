//! Makes one account's calls to a cloud: with its key, at its pace, and again after a 429. It also
//! words a failed call for an operator.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use http::{StatusCode, header::RETRY_AFTER};
use parking_lot::Mutex;
use reqwest::Response;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{
    call::{CloudCall, CloudProfile, CloudReply},
    pacer::{CallKind, CallLimit, CallPacer, LONGEST_WAIT},
};
use crate::{
    config::CloudAccount,
    http::client::{Client, read_limited, root_cause},
    text::{MASK, excerpt},
};

/// The time limit of one request, with its reply.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// How often a call is made while the cloud answers 429.
const MAX_TRIES: u32 = 6;
/// The pause after the first 429 that names none. It grows by this much with each further one.
const DEFAULT_PAUSE: Duration = Duration::from_secs(1);
/// This holds RunPod's largest page, which has 1,000 pods with their scripts.
const MAX_REPLY_BYTES: usize = 32 << 20;
/// How much of a cloud's own explanation of an error is shown.
const MAX_EXPLANATION_CHARS: usize = 200;
/// Why an order that was withdrawn has not been sent.
pub(super) const WITHDRAWN: &str = "the gateway is stopping, or no longer leads";

pub(super) struct CloudClient {
    pub cloud: &'static CloudProfile,
    pub account: CloudAccount,
    pub http: Client,
    /// The pacer that all groups with this account share.
    pub pacer: Arc<Mutex<CallPacer>>,
}

/// Why a call has no reply, in a sentence for an operator.
pub(super) enum NoReply {
    /// The cloud has not acted on the call.
    NotTaken(String),
    /// The cloud may have acted on the call.
    Lost(String),
}

impl From<NoReply> for String {
    fn from(error: NoReply) -> Self {
        let (NoReply::NotTaken(why) | NoReply::Lost(why)) = error;
        why
    }
}

impl CloudClient {
    /// Returns the limit on one kind of call: the cloud's own, unless the account has a `call_gap`.
    pub fn limit(&self, kind: CallKind) -> CallLimit {
        let published = (self.cloud.limit)(kind);
        match self.account.call_gap {
            Some(gap) => CallLimit {
                gap,
                burst: 1,
                ..published
            },
            None => published,
        }
    }

    /// Makes a call, and reads its successful reply with `read`.
    pub async fn fetch<T>(
        &self,
        call: &CloudCall,
        read: impl FnOnce(&CloudReply) -> Option<T>,
    ) -> Result<T, String> {
        let reply = self.call(call, None).await?;
        let value = reply.status.is_success().then(|| read(&reply)).flatten();
        value.ok_or_else(|| self.explain(&reply))
    }

    /// Makes a call, and returns its reply of any status but 429. Once `withdrawn` is cancelled, a
    /// call that has not been sent is given up.
    pub async fn call(
        &self,
        call: &CloudCall,
        withdrawn: Option<&CancellationToken>,
    ) -> Result<CloudReply, NoReply> {
        let response = self.send(call, withdrawn).await?;
        let status = response.status();
        let body = read_limited(response, MAX_REPLY_BYTES).await;
        let body = body.map_err(|error| self.no_reply(&error))?;
        Ok(CloudReply { status, body })
    }

    /// Does as [`Self::call`], but leaves the reply's body unread.
    pub async fn send(
        &self,
        call: &CloudCall,
        withdrawn: Option<&CancellationToken>,
    ) -> Result<Response, NoReply> {
        let name = self.cloud.name;
        let Some(key) = &self.account.api_key else {
            let why = format!("the config no longer has an api_key for {name}");
            return Err(NoReply::NotTaken(why));
        };
        let withdrawn = withdrawn.cloned().unwrap_or_default();
        for tries in 1..=MAX_TRIES {
            let turn = withdrawn.run_until_cancelled(self.wait_for_turn(call.kind));
            turn.await
                .ok_or_else(|| NoReply::NotTaken(WITHDRAWN.into()))??;

            let url = self.account.api_url.join(&call.path);
            let mut request = self.http.request(call.method.clone(), url);
            if let Some(body) = &call.body {
                request = request.json(body);
            }
            let request = request.bearer_auth(key.expose()).timeout(REQUEST_TIMEOUT);
            let response = request.send().await;
            let response = response.map_err(|error| self.no_reply(&error))?;
            if response.status() != StatusCode::TOO_MANY_REQUESTS {
                return Ok(response);
            }
            let pause = requested_pause(response).await;
            let pause = pause.unwrap_or(DEFAULT_PAUSE * tries);
            self.pacer.lock().pause(call.kind, pause, Instant::now());
        }
        Err(NoReply::NotTaken(format!(
            "{name} keeps answering that there are too many calls; raise call_gap"
        )))
    }

    /// Says in one sentence why a reply is not the one that was hoped for.
    pub fn explain(&self, reply: &CloudReply) -> String {
        let name = self.cloud.name;
        if reply.is_wrong_key() {
            return format!("{name} does not accept the API key; check the group's api_key");
        }
        if reply.is_out_of_credit() {
            return format!("the balance of the {name} account is too low; add credit there");
        }
        let status = reply.status.as_u16();
        let fields = ["detail", "msg", "error"];
        let Some(mut said) = fields.iter().find_map(|name| reply.field(name)) else {
            if reply.status.is_server_error() {
                return format!("{name} has a fault of its own (HTTP {status})");
            }
            return format!("{name} gave an unexpected answer (HTTP {status}); check api_url");
        };
        if let Some(key) = &self.account.api_key {
            said = said.replace(key.expose(), MASK);
        }
        let said = excerpt(&said, MAX_EXPLANATION_CHARS);
        if reply.status == StatusCode::FORBIDDEN {
            return format!("{name} does not allow this with the group's api_key: {said}");
        }
        format!("{name} answered: {said} (HTTP {status})")
    }

    async fn wait_for_turn(&self, kind: CallKind) -> Result<(), NoReply> {
        let pause_left = || self.pacer.lock().pause_left(kind, Instant::now());
        // Another call may get a 429 while this one waits. The caller's timeout ends the loop.
        loop {
            let pause = pause_left();
            if pause > LONGEST_WAIT {
                return Err(NoReply::NotTaken(format!(
                    "the account has used up a quota of calls at {}; usher asks again in {} s",
                    self.cloud.name,
                    pause.as_secs()
                )));
            }
            sleep(pause).await;
            let wait = self.pacer.lock().book(self.limit(kind), Instant::now());
            sleep(wait).await;
            if pause_left().is_zero() {
                return Ok(());
            }
        }
    }

    fn no_reply(&self, error: &reqwest::Error) -> NoReply {
        let name = self.cloud.name;
        let cause = root_cause(error);
        if error.is_connect() {
            let url = &self.account.api_url;
            NoReply::NotTaken(format!("{name} cannot be reached at {url}: {cause}"))
        } else {
            NoReply::Lost(format!("{name} did not answer: {cause}"))
        }
    }
}

/// Returns the pause that a 429 asks for, if it names one.
async fn requested_pause(response: Response) -> Option<Duration> {
    let header = response.headers().get(RETRY_AFTER);
    let seconds = header.and_then(|value| value.to_str().ok()?.trim().parse().ok());
    if let Some(seconds) = seconds {
        return Duration::try_from_secs_f64(seconds).ok();
    }
    // Vast's quota of searches lasts until midnight.
    let body = read_limited(response, MAX_REPLY_BYTES).await.ok()?;
    memchr::memmem::find(&body, b"quota_exceeded").map(|_| Duration::MAX)
}
