//! What has to be known about a cloud in order to rent from it: which calls to make, and how to read
//! their replies. `vast.rs` and `runpod.rs` each implement [`CloudApi`].
//!
//! A reply may hold secrets, such as a machine's environment. So only single fields are taken from
//! it, and it is never logged.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{
    client::CloudClient,
    pacer::{CallKind, CallLimit},
};
use crate::{config::RentalSettings, protocol::ids::LaunchId, scaling::ListedState};

/// One cloud's API.
pub(super) trait CloudApi: Sync {
    /// Returns the cloud's name for messages.
    fn name(&self) -> &'static str;

    /// Returns the cloud's published limit on calls of one kind.
    fn limit(&self, kind: CallKind) -> CallLimit;

    /// Returns the names of the two variables in which the cloud tells a container its own id, and a
    /// key that can remove only that container.
    fn own_id_and_key_variables(&self) -> (&'static str, &'static str);

    /// Fails if the cloud would refuse the container for its size.
    fn check_size(&self, container: &RentedContainer) -> Result<(), String>;

    /// Searches for machines of any price.
    fn search<'a>(
        &self,
        client: &'a CloudClient,
        wanted: &'a WantedMachine,
    ) -> BoxFuture<'a, Result<Vec<CloudOffer>, String>>;

    fn create_call(
        &self,
        offer: &CloudOffer,
        wanted: &WantedMachine,
        container: &RentedContainer,
    ) -> CloudCall;

    fn read_create_reply(&self, reply: &CloudReply) -> CreateOutcome;

    /// Returns the call for the page at `cursor`, or for the first page.
    fn list_call(&self, cursor: Option<&str>) -> CloudCall;

    fn read_page(&self, reply: &CloudReply) -> Option<MachinePage>;

    /// Returns the path at which `DELETE` removes a machine.
    fn machine_path(&self, machine_id: &str) -> String;

    /// Fetches the last lines that a machine's container has printed.
    fn logs<'a>(
        &self,
        client: &'a CloudClient,
        machine_id: &'a str,
    ) -> BoxFuture<'a, Option<String>>;
}

/// One call to a cloud.
pub(super) struct CloudCall {
    pub kind: CallKind,
    pub method: Method,
    /// The path from the API's root, with any query.
    pub path: String,
    pub body: Option<Value>,
}

/// A cloud's answer to a call.
pub(super) struct CloudReply {
    pub status: StatusCode,
    pub body: Bytes,
}

/// The kind of machine that a group of workers needs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct WantedMachine {
    pub rental: RentalSettings,
    pub gpu_count: u32,
}

/// A machine, or at RunPod a kind of machine, that can be rented.
#[derive(Debug, Clone, PartialEq)]
pub struct CloudOffer {
    /// What the cloud calls the offer in an order.
    pub(super) id: String,
    /// Dollars per hour for the whole machine.
    pub price: f64,
    /// The offer's GPUs, as in "2 x RTX 4090".
    pub gpus: String,
    /// Names the host, or the data centre where the cloud names no hosts.
    pub host: String,
    /// Whether the host is in one of the cloud's vetted data centres.
    pub(super) is_secure: bool,
    /// The data centre to ask for, where the cloud lets its customers choose.
    pub(super) data_center: Option<String>,
    /// Whether the offer stands for many machines, and so remains after one is rented.
    pub(super) is_repeatable: bool,
}

/// What a rented machine is to run.
pub(super) struct RentedContainer {
    /// The id of the launch (the order for one worker), by which the machine is found again.
    pub launch: LaunchId,
    pub image: String,
    /// The shell script that takes the place of the image's entry point.
    pub script: String,
    pub env: BTreeMap<String, String>,
}

/// What has come of an order for a machine.
#[derive(Debug, PartialEq)]
pub(super) enum CreateOutcome {
    /// The machine exists. Some clouds name its price.
    Created { id: String, price: Option<f64> },
    /// The order has failed, but has left a machine that must be removed.
    LeftBehind { id: String },
    /// Nothing was made, and another offer may work.
    OfferGone,
    /// Nothing was made, and no other offer would work.
    Rejected,
    /// A machine may or may not have been made.
    Unknown,
}

/// A machine that exists at a cloud.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct RentedMachine {
    pub id: String,
    pub state: ListedState,
    /// Dollars per hour, if the cloud names them.
    pub price: Option<f64>,
    /// The host, named as in [`CloudOffer::host`].
    pub host: String,
}

/// One page of an account's machines.
pub(super) struct MachinePage {
    /// The machines whose names can be launch ids.
    pub machines: Vec<(LaunchId, RentedMachine)>,
    /// Where the next page starts, if there is one.
    pub next: Option<String>,
}

impl CloudReply {
    /// Parses the body. The parser's error is dropped, since it may quote the body.
    pub fn json<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&self.body).ok()
    }

    /// Returns a text field at the top of the body.
    pub fn field(&self, name: &str) -> Option<String> {
        Some(self.json::<Value>()?.get(name)?.as_str()?.to_owned())
    }

    /// Tells whether the cloud does not accept the API key. Vast may say so with a 404.
    pub fn is_wrong_key(&self) -> bool {
        self.status == StatusCode::UNAUTHORIZED
            || self.field("error").as_deref() == Some("auth_error")
    }

    pub fn is_out_of_credit(&self) -> bool {
        self.status == StatusCode::PAYMENT_REQUIRED
            || self.field("error").as_deref() == Some("insufficient_credit")
    }

    /// Tells whether the status shows that the cloud has not acted on the call.
    pub fn is_refusal(&self) -> bool {
        let is_refused = self.status.is_client_error() || self.status.is_redirection();
        is_refused && self.status != StatusCode::REQUEST_TIMEOUT
    }

    /// Tells whether the reply to a removal shows that the machine is gone, or already was.
    pub fn shows_machine_gone(&self) -> bool {
        let body: Value = self.json().unwrap_or_default();
        let was_gone = self.status == StatusCode::NOT_FOUND || body["error"] == "no_such_instance";
        (self.status.is_success() && body["success"] != false) || (was_gone && !self.is_wrong_key())
    }

    #[cfg(test)]
    pub fn of(status: u16, body: &Value) -> Self {
        Self {
            status: StatusCode::from_u16(status).unwrap(),
            body: body.to_string().into(),
        }
    }
}

/// Returns a cloud's figure as a price, or `None` if it cannot be one. It is rounded to a hundredth
/// of a cent, because RunPod's 32-bit 0.34 would otherwise be above a limit of 0.34.
pub(super) fn checked_price(dollars: Option<f64>) -> Option<f64> {
    let rounded = (dollars? * 1e4).round() / 1e4;
    (rounded > 0.0 && crate::config::values::is_price(rounded)).then_some(rounded)
}

/// Returns `path` with a query of these names and values.
pub(super) fn with_query(path: &str, query: &[(&str, String)]) -> String {
    let mut encoded = url::form_urlencoded::Serializer::new(String::new());
    format!("{path}?{}", encoded.extend_pairs(query).finish())
}
