//! RunPod's REST API (version 2) for renting containers, which it calls pods.
//!
//! RunPod names no single hosts. It offers a type of GPU in two *tiers*, its own secure data centres
//! and the community's machines, each at one price. So an offer here is a tier and a data centre.

use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use http::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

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
    provider::{LOG_TAIL_LINES, MAX_LOG_REPLY_BYTES},
    scaling::ListedState,
    text::suggest,
};

const MAX_VARIABLES: usize = 50;
const SECURE: &str = "SECURE";
const COMMUNITY: &str = "COMMUNITY";
/// The stream of a pod's log stays open, so it is taken to be complete after this much silence.
const LOG_SILENCE: Duration = Duration::from_secs(1);
/// A pod that keeps printing is never silent, so its log is read for no longer than this.
const MAX_LOG_TIME: Duration = Duration::from_secs(3);

pub(super) struct RunpodApi;

#[derive(Deserialize)]
struct RunpodCatalog {
    gpus: Vec<RunpodGpu>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RunpodGpu {
    id: String,
    name: String,
    /// The GPU's memory in GB.
    memory: Option<f64>,
    /// Whether the secure tier has this GPU.
    secure: Option<bool>,
    /// Whether the community tier has this GPU.
    community: Option<bool>,
    /// The dollars per hour for one GPU, by tier.
    price: Value,
    availability: Option<String>,
    data_centers: Option<Vec<RunpodDataCenter>>,
}

#[derive(Deserialize)]
struct RunpodDataCenter {
    id: String,
    availability: Option<String>,
}

#[derive(Deserialize)]
struct RunpodPage {
    pods: Vec<RunpodPod>,
    #[serde(default)]
    pagination: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RunpodPod {
    id: String,
    name: Option<String>,
    status: Option<String>,
    cost: Option<f64>,
    cloud: Option<String>,
    data_center_id: Option<String>,
}

impl CloudApi for RunpodApi {
    fn profile(&self) -> &'static CloudProfile {
        &CloudProfile {
            name: "RunPod",
            limit: published_limit,
            id_variable: "RUNPOD_POD_ID",
            key_variable: "RUNPOD_API_KEY",
        }
    }

    fn check_size(&self, container: &RentedContainer) -> Result<(), String> {
        match container.env.len().saturating_sub(MAX_VARIABLES) {
            0 => Ok(()),
            excess => Err(format!(
                "RunPod allows {MAX_VARIABLES} variables, usher's own included; \
                 remove {excess} from env"
            )),
        }
    }

    fn search<'a>(
        &self,
        client: &'a CloudClient,
        wanted: &'a WantedMachine,
    ) -> BoxFuture<'a, Result<Vec<CloudOffer>, String>> {
        Box::pin(async move {
            let tiers: &[_] = if wanted.rental.secure {
                &[SECURE]
            } else {
                &[SECURE, COMMUNITY]
            };
            let mut offers = Vec::new();
            for tier in tiers {
                let call = search_call(wanted, tier);
                let catalog: RunpodCatalog = client.fetch(&call, CloudReply::json).await?;
                offers.extend(catalog.offers(wanted, tier));
                if let Some(why) = catalog.misspelling(&wanted.rental.gpu)
                    && offers.is_empty()
                    && Some(tier) == tiers.last()
                {
                    return Err(why);
                }
            }
            Ok(offers)
        })
    }

    fn create_call(
        &self,
        offer: &CloudOffer,
        wanted: &WantedMachine,
        container: &RentedContainer,
    ) -> CloudCall {
        let command = json!({"entrypoint": ["/bin/sh", "-c"], "cmd": [container.script]});
        let mut body = json!({
            "name": container.launch,
            "image": container.image,
            "cloud": if offer.is_secure { SECURE } else { COMMUNITY },
            "gpu": {"id": offer.id, "count": wanted.gpu_count},
            "disk": wanted.rental.disk,
            "env": container.env,
            // Only this form of `args` replaces the image's entry point.
            "args": command.to_string(),
        });
        if let Some(cuda) = wanted.rental.cuda {
            body["gpu"]["minCudaVersion"] = json!(cuda.to_string());
        }
        if let Some(data_center) = &offer.data_center {
            body["dataCenterIds"] = json!([data_center]);
        }
        CloudCall {
            kind: CallKind::Create,
            method: Method::POST,
            path: "/v2/pods".into(),
            body: Some(body),
        }
    }

    fn read_create_reply(&self, reply: &CloudReply) -> CreateOutcome {
        match (reply.status, reply.json::<RunpodPod>()) {
            (status, Some(pod)) if status.is_success() => CreateOutcome::Created {
                id: pod.id,
                price: checked_price(pod.cost),
            },
            // A 400 is a lack of capacity or a bad request, and a 403 a pool that is closed.
            (StatusCode::BAD_REQUEST | StatusCode::FORBIDDEN, _) => CreateOutcome::OfferGone,
            _ if reply.is_refusal() => CreateOutcome::Rejected,
            _ => CreateOutcome::Unknown,
        }
    }

    fn list_call(&self, cursor: Option<&str>) -> CloudCall {
        let path = match cursor {
            Some(cursor) => with_query("/v2/pods", &[("cursor", cursor.into())]),
            None => "/v2/pods".into(),
        };
        get(CallKind::List, path)
    }

    fn read_page(&self, reply: &CloudReply) -> Option<MachinePage> {
        let RunpodPage { pods, pagination } = reply.json()?;
        let next = match pagination["hasNextPage"].as_bool() {
            Some(true) => Some(pagination["nextCursor"].as_str()?.to_owned()),
            _ => None,
        };
        let machines = pods.into_iter().filter_map(|pod| {
            let state = match pod.status.as_deref().unwrap_or_default() {
                "TERMINATED" => return None,
                "EXITED" => ListedState::Exited,
                "ERROR" => ListedState::Failed("RunPod cannot run its container".into()),
                _ => ListedState::Running,
            };
            let tier = pod.cloud.as_deref().unwrap_or(SECURE);
            let machine = RentedMachine {
                id: pod.id,
                state,
                price: checked_price(pod.cost),
                host: host_name(tier, pod.data_center_id.as_deref()),
            };
            Some((pod.name?.parse().ok()?, machine))
        });
        Some(MachinePage {
            machines: machines.collect(),
            next,
        })
    }

    fn machine_path(&self, machine_id: &str) -> String {
        format!("/v2/pods/{machine_id}")
    }

    fn logs<'a>(
        &self,
        client: &'a CloudClient,
        machine_id: &'a str,
    ) -> BoxFuture<'a, Option<String>> {
        let path = format!("/v2/pods/{machine_id}/logs?tail={LOG_TAIL_LINES}");
        Box::pin(async move {
            let mut response = client.send(&get(CallKind::Logs, path), None).await.ok()?;
            let mut events = Vec::new();
            let started = Instant::now();
            while started.elapsed() < MAX_LOG_TIME {
                match timeout(LOG_SILENCE, response.chunk()).await {
                    Ok(Ok(Some(chunk))) if events.len() < MAX_LOG_REPLY_BYTES => {
                        events.extend(chunk)
                    }
                    _ => break,
                }
            }
            Some(log_lines(&String::from_utf8_lossy(&events)))
        })
    }
}

impl RunpodGpu {
    /// Tells whether a group's `gpu` is this one's id or its short name.
    fn is_called(&self, gpu: &str) -> bool {
        let gpu = gpu.replace('_', " ");
        self.id.eq_ignore_ascii_case(&gpu) || self.name.eq_ignore_ascii_case(&gpu)
    }
}

impl RunpodCatalog {
    fn offers(&self, wanted: &WantedMachine, tier: &str) -> Vec<CloudOffer> {
        let is_in_stock = |availability: &Option<String>| availability.as_deref() != Some("NONE");
        let least_memory = f64::from(wanted.rental.gpu_memory.unwrap_or(0));
        let is_secure = tier == SECURE;
        let mut offers = Vec::new();
        for gpu in &self.gpus {
            let is_in_tier = if is_secure { gpu.secure } else { gpu.community };
            let fits = gpu.is_called(&wanted.rental.gpu)
                && gpu.memory.unwrap_or_default() >= least_memory
                && is_in_tier != Some(false)
                && is_in_stock(&gpu.availability);
            let each = gpu.price[tier.to_lowercase()].as_f64();
            let price = checked_price(each.map(|each| each * f64::from(wanted.gpu_count)));
            let Some(price) = price.filter(|_| fits) else {
                continue;
            };
            let centers = gpu.data_centers.iter().flatten();
            let centers = centers.filter(|center| is_in_stock(&center.availability));
            let mut places: Vec<_> = centers.map(|center| Some(center.id.clone())).collect();
            if places.is_empty() {
                places.push(None);
            }
            offers.extend(places.into_iter().map(|data_center| CloudOffer {
                id: gpu.id.clone(),
                price,
                gpus: format!("{} x {}", wanted.gpu_count, gpu.name),
                host: host_name(tier, data_center.as_deref()),
                is_secure,
                data_center,
                is_repeatable: true,
            }));
        }
        offers
    }

    /// Says that the catalogue has no GPU of this name, if that is so.
    fn misspelling(&self, gpu: &str) -> Option<String> {
        let names: Vec<_> = self.gpus.iter().map(|known| &*known.name).collect();
        let is_known = self.gpus.iter().any(|known| known.is_called(gpu));
        (!is_known && !names.is_empty()).then(|| {
            let fix = suggest(gpu, &names);
            format!("RunPod has no offer of a GPU called `{gpu}`; {fix}")
        })
    }
}

fn published_limit(_: CallKind) -> CallLimit {
    // This makes at most 58 calls in a minute and 2,890 in an hour, of the 60 and 3,000 allowed.
    CallLimit {
        counts: None,
        gap: Duration::from_millis(1250),
        burst: 10,
    }
}

fn search_call(wanted: &WantedMachine, tier: &str) -> CloudCall {
    let mut query = vec![
        ("include", "AVAILABILITY".into()),
        ("product", "POD".into()),
        ("count", wanted.gpu_count.to_string()),
        ("cloud", tier.into()),
    ];
    let cuda = wanted.rental.cuda;
    query.extend(cuda.map(|cuda| ("minCudaVersion", cuda.to_string())));
    get(CallKind::Search, with_query("/v2/catalog/gpus", &query))
}

fn get(kind: CallKind, path: String) -> CloudCall {
    CloudCall {
        kind,
        method: Method::GET,
        path,
        body: None,
    }
}

fn host_name(tier: &str, data_center: Option<&str>) -> String {
    let place = data_center.unwrap_or("any data centre");
    format!("{} cloud, {place}", tier.to_lowercase())
}

/// Returns the lines of a log that was sent as server-sent events.
fn log_lines(events: &str) -> String {
    let lines = events.lines().filter_map(|line| {
        let event: Value = serde_json::from_str(line.strip_prefix("data:")?).ok()?;
        Some(format!("{}\n", event["line"].as_str()?))
    });
    lines.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::provider::cloud::tests::wanted;

    #[test]
    fn an_offer_is_a_tier_and_a_data_centre_with_stock_at_the_price_of_all_its_gpus() {
        let gpus = json!([
            {"id": "NVIDIA L4", "name": "L4", "price": {"secure": 0.1}},
            {"id": "NVIDIA GeForce RTX 4090", "name": "RTX 4090", "community": false,
             "price": {"secure": 0.7, "community": 0.3}, "availability": "LOW",
             "dataCenters": [{"id": "A", "availability": "NONE"}, {"id": "B"}]},
        ]);
        let catalog: RunpodCatalog = serde_json::from_value(json!({"gpus": gpus})).unwrap();
        let [offer] = &catalog.offers(&wanted(), SECURE)[..] else {
            panic!("one offer fits");
        };
        assert_eq!((offer.price, &*offer.host), (1.4, "secure cloud, B"));
        assert_eq!(catalog.offers(&wanted(), COMMUNITY), []);
        assert_eq!(catalog.misspelling("rtx_4090"), None);
        assert!(catalog.misspelling("RTX4090").unwrap().contains("RTX 4090"));
    }
}
