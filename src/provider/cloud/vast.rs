//! Vast.ai's API for renting containers. The calls are written as Vast's own SDK sends them.

use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    api::{
        CloudApi, CloudOffer, CreateOutcome, MachinePage, RentedContainer, RentedMachine,
        WantedMachine, checked_price,
    },
    call::{CloudCall, CloudProfile, CloudReply, with_query},
    client::CloudClient,
    pacer::{CallKind, CallLimit},
};
use crate::{
    config::Architecture,
    http::client::read_limited,
    provider::{LOG_TAIL_LINES, MAX_LOG_REPLY_BYTES, failure_log::end_of_log},
    scaling::ListedState,
};

/// Vast allows 4,048 characters for the entry point and its arguments, of which the script is one.
const MAX_SCRIPT_BYTES: usize = 4000;
const MAX_ENV_BYTES: usize = 32_000;
/// How many of the cheapest offers a search asks for.
const SEARCH_LIMIT: u32 = 64;
/// The most instances that Vast puts on a page.
const PAGE_SIZE: u32 = 25;
/// A log is uploaded some time after it was asked for, so it is polled this often and at this gap.
const LOG_POLLS: u32 = 30;
const LOG_POLL_GAP: Duration = Duration::from_millis(300);

pub(super) struct VastApi;

#[derive(Deserialize)]
struct VastOffers {
    offers: Vec<VastOffer>,
}

#[derive(Deserialize)]
struct VastOffer {
    id: u64,
    machine_id: Option<u64>,
    dph_total: Option<f64>,
}

#[derive(Deserialize)]
struct VastPage {
    instances: Vec<VastInstance>,
    next_token: Option<String>,
}

#[derive(Deserialize)]
struct VastInstance {
    id: u64,
    label: Option<String>,
    machine_id: Option<u64>,
    dph_total: Option<f64>,
    actual_status: Option<String>,
    intended_status: Option<String>,
    status_msg: Option<String>,
}

impl CloudApi for VastApi {
    fn profile(&self) -> &'static CloudProfile {
        &CloudProfile {
            name: "Vast",
            limit: published_limit,
            id_variable: "CONTAINER_ID",
            key_variable: "CONTAINER_API_KEY",
        }
    }

    fn check_size(&self, container: &RentedContainer) -> Result<(), String> {
        let excess = container.script.len().saturating_sub(MAX_SCRIPT_BYTES);
        if excess > 0 {
            return Err(format!(
                "its command is {excess} bytes too long for Vast; move long values to env"
            ));
        }
        if json!(container.env).to_string().len() > MAX_ENV_BYTES {
            return Err("its env is larger than the 32 KB that Vast allows; shorten it".into());
        }
        Ok(())
    }

    fn search<'a>(
        &self,
        client: &'a CloudClient,
        wanted: &'a WantedMachine,
    ) -> BoxFuture<'a, Result<Vec<CloudOffer>, String>> {
        Box::pin(async move {
            let read = |reply: &CloudReply| read_offers(reply, wanted);
            client.fetch(&search_call(wanted), read).await
        })
    }

    fn create_call(
        &self,
        offer: &CloudOffer,
        wanted: &WantedMachine,
        container: &RentedContainer,
    ) -> CloudCall {
        CloudCall {
            kind: CallKind::Create,
            method: Method::PUT,
            path: format!("/api/v0/asks/{}/", offer.id),
            body: Some(json!({
                "client_id": "me",
                "label": container.launch,
                "image": container.image,
                "disk": wanted.rental.disk,
                "env": container.env,
                "runtype": "args",
                "onstart": "/bin/sh",
                "args": ["-c", container.script],
                // Otherwise an offer that was just taken would leave a stopped instance.
                "cancel_unavail": true,
            })),
        }
    }

    fn read_create_reply(&self, reply: &CloudReply) -> CreateOutcome {
        let body: Value = reply.json().unwrap_or_default();
        let has_failed = body["success"] == false;
        if let Some(id) = body["new_contract"].as_u64() {
            let id = id.to_string();
            if has_failed || !reply.status.is_success() {
                return CreateOutcome::LeftBehind { id };
            }
            return CreateOutcome::Created { id, price: None };
        }
        if !(reply.is_refusal() || has_failed && reply.status.is_success()) {
            return CreateOutcome::Unknown;
        }
        let says_so = |field| {
            reply
                .field(field)
                .is_some_and(|text| text.contains("no_such_ask"))
        };
        if reply.status == StatusCode::GONE || says_so("error") || says_so("msg") {
            CreateOutcome::OfferGone
        } else {
            CreateOutcome::Rejected
        }
    }

    fn list_call(&self, cursor: Option<&str>) -> CloudCall {
        let mut query = vec![
            ("select_filters", "{}".into()),
            ("order_by", json!([{"col": "id", "dir": "asc"}]).to_string()),
            ("limit", PAGE_SIZE.to_string()),
        ];
        query.extend(cursor.map(|cursor| ("after_token", cursor.into())));
        CloudCall {
            kind: CallKind::List,
            method: Method::GET,
            path: with_query("/api/v1/instances/", &query),
            body: None,
        }
    }

    fn read_page(&self, reply: &CloudReply) -> Option<MachinePage> {
        let page: VastPage = reply.json()?;
        let machines = page.instances.iter().filter_map(|instance| {
            let machine = RentedMachine {
                id: instance.id.to_string(),
                state: instance.state(),
                price: checked_price(instance.dph_total),
                host: host_name(instance.machine_id),
            };
            Some((instance.label.as_ref()?.trim().parse().ok()?, machine))
        });
        Some(MachinePage {
            machines: machines.collect(),
            next: page.next_token.filter(|token| !token.is_empty()),
        })
    }

    fn machine_path(&self, machine_id: &str) -> String {
        format!("/api/v0/instances/{machine_id}/")
    }

    fn logs<'a>(
        &self,
        client: &'a CloudClient,
        machine_id: &'a str,
    ) -> BoxFuture<'a, Option<String>> {
        Box::pin(fetch_logs(client, machine_id))
    }
}

impl VastInstance {
    fn state(&self) -> ListedState {
        let message = self.status_msg.as_deref().unwrap_or_default();
        let is_meant_to_stop = self.intended_status.as_deref() == Some("stopped");
        let why = match self.actual_status.as_deref().unwrap_or_default() {
            "offline" => "its host at Vast has gone offline",
            "created" if message.contains("OCI") => "its host at Vast cannot start containers",
            status if status == "stopped" || is_meant_to_stop => {
                "Vast has stopped it; the rental may have ended, or the balance may be empty"
            }
            "exited" | "unknown" => return ListedState::Exited,
            _ => return ListedState::Running,
        };
        ListedState::Failed(why.into())
    }
}

fn published_limit(kind: CallKind) -> CallLimit {
    // These are Vast's least gaps plus 0.1 s, since calls do not all take equally long to arrive.
    let milliseconds = match kind {
        CallKind::Search => 6100,
        CallKind::Create => 4600,
        CallKind::Destroy => 3100,
        CallKind::List | CallKind::Logs => 1100,
    };
    CallLimit {
        counts: Some(kind),
        gap: Duration::from_millis(milliseconds),
        burst: 1,
    }
}

fn search_call(wanted: &WantedMachine) -> CloudCall {
    let rental = &wanted.rental;
    let arch = match rental.arch {
        Architecture::X86_64 => "amd64",
        Architecture::Aarch64 => "arm64",
    };
    let mut body = json!({
        "verified": {"eq": true},
        "external": {"eq": false},
        "rentable": {"eq": true},
        "rented": {"eq": false},
        // Vast's own command line takes `RTX_4090` for `RTX 4090`.
        "gpu_name": {"eq": rental.gpu.replace('_', " ")},
        "num_gpus": {"eq": wanted.gpu_count},
        "cpu_arch": {"eq": arch},
        "disk_space": {"gte": rental.disk},
        "order": [["dph_total", "asc"]],
        "type": "on-demand",
        "limit": SEARCH_LIMIT,
        // With this, an offer's price includes its disk.
        "allocated_storage": rental.disk,
    });
    if let Some(gigabytes) = rental.gpu_memory {
        body["gpu_ram"] = json!({"gte": u64::from(gigabytes) * 1000});
    }
    if let Some(cuda) = rental.cuda {
        body["cuda_max_good"] = json!({"gte": cuda.to_string().parse::<f64>().ok()});
    }
    if rental.secure {
        body["datacenter"] = json!({"eq": true});
    }
    CloudCall {
        kind: CallKind::Search,
        method: Method::POST,
        path: "/api/v0/bundles/".into(),
        body: Some(body),
    }
}

fn read_offers(reply: &CloudReply, wanted: &WantedMachine) -> Option<Vec<CloudOffer>> {
    let VastOffers { offers } = reply.json()?;
    let offers = offers.into_iter().filter_map(|offer| {
        Some(CloudOffer {
            id: offer.id.to_string(),
            price: checked_price(offer.dph_total)?,
            gpus: format!("{} x {}", wanted.gpu_count, wanted.rental.gpu),
            host: host_name(offer.machine_id),
            is_secure: wanted.rental.secure,
            data_center: None,
            is_repeatable: false,
        })
    });
    Some(offers.collect())
}

fn host_name(machine_id: Option<u64>) -> String {
    format!("machine {}", machine_id.unwrap_or_default())
}

async fn fetch_logs(client: &CloudClient, machine_id: &str) -> Option<String> {
    let call = CloudCall {
        kind: CallKind::Logs,
        method: Method::PUT,
        path: format!("/api/v0/instances/request_logs/{machine_id}/"),
        body: Some(json!({"tail": LOG_TAIL_LINES.to_string()})),
    };
    let url = client.fetch(&call, |reply| reply.field("result_url"));
    let url = url.await.ok()?;
    if client.account.api_url.is_tls() && !url.starts_with("https://") {
        return None;
    }
    for _ in 0..LOG_POLLS {
        sleep(LOG_POLL_GAP).await;
        // The log is on another server, which must not get the key.
        let response = client.http.get(url.clone()).send().await.ok()?;
        if response.status() == StatusCode::OK {
            let log = read_limited(response, MAX_LOG_REPLY_BYTES).await.ok()?;
            return Some(end_of_log(&log));
        }
    }
    None
}
