//! Keeps looking for the engines that one `[[endpoints.discover]]` table describes.

use std::time::Duration;

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::every;
use crate::{
    config::{AllowList, BareWorker, Discovery},
    provider::PodDiscovery,
};

const LOOK_EVERY: Duration = Duration::from_secs(2);

/// It ends when it is dropped.
pub struct Search {
    pub settings: Discovery,
    /// While the cluster does not answer, the engines that it last listed stay.
    pub found: watch::Receiver<Vec<BareWorker>>,
    _task: AbortOnDropHandle<()>,
}

impl Search {
    /// `so_far` stands until the first answer.
    pub fn start(settings: &Discovery, allowed: &AllowList, so_far: Vec<BareWorker>) -> Self {
        let (finder, allowed, endpoint) = (
            PodDiscovery::new(settings),
            allowed.clone(),
            settings.endpoint.clone(),
        );
        let (sender, found) = watch::channel(so_far);
        let task = tokio::spawn(async move {
            let (mut ticks, mut last_complaint) = (every(LOOK_EVERY), None);
            loop {
                ticks.tick().await;
                let complaint = match finder.find().await {
                    Ok(mut engines) => {
                        let mut refusal = None;
                        let check = |engine: &BareWorker| allowed.check_url(&engine.engine.url);
                        engines.retain(|engine| {
                            check(engine).map_err(|why| refusal = Some(why)).is_ok()
                        });
                        sender
                            .send_if_modified(|known| std::mem::replace(known, engines) != *known);
                        refusal
                    }
                    Err(why) => Some(why),
                };
                if let Some(why) = complaint.as_ref().filter(|_| complaint != last_complaint) {
                    tracing::warn!(endpoint = &*endpoint, "cannot discover engines: {why}");
                }
                last_complaint = complaint;
            }
        });
        Self {
            settings: settings.clone(),
            found,
            _task: AbortOnDropHandle::new(task),
        }
    }
}
