//! What has to be known about a cloud in order to rent from it: which calls to make, and how to read
//! their replies. `vast.rs` and `runpod.rs` each implement [`CloudApi`].

use std::collections::BTreeMap;

use futures_util::future::BoxFuture;

use super::{
    call::{CloudCall, CloudProfile, CloudReply},
    client::CloudClient,
};
use crate::{config::RentalSettings, protocol::ids::LaunchId, scaling::ListedState};

/// One cloud's API.
pub(super) trait CloudApi: Sync {
    fn profile(&self) -> &'static CloudProfile;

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

/// Returns a cloud's figure as a price, or `None` if it cannot be one. It is rounded to a hundredth
/// of a cent, because RunPod's 32-bit 0.34 would otherwise be above a limit of 0.34.
pub(super) fn checked_price(dollars: Option<f64>) -> Option<f64> {
    let rounded = (dollars? * 1e4).round() / 1e4;
    (rounded > 0.0 && crate::config::values::is_price(rounded)).then_some(rounded)
}
