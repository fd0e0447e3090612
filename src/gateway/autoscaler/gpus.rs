//! Hands out the GPUs that the config lists for each group (a kind of worker to start), so that no
//! two launches get the same one. A launch is one worker that the scaler has ordered.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;

use crate::{config::Group, protocol::ids::LaunchId, scaling::GpuRoom};

/// The GPUs that are in use, by their names in the config, so an index and a UUID count as two. All
/// endpoints share one allocator, because their groups may list the same GPUs.
#[derive(Default)]
pub struct GpuAllocator(Mutex<State>);

#[derive(Default)]
struct State {
    in_use: HashMap<String, Holder>,
    /// The endpoints that are replacing or stopping a worker, and so will soon free GPUs.
    freeing: HashSet<Arc<str>>,
}

/// The launch that uses a GPU.
struct Holder {
    launch: LaunchId,
    endpoint: Arc<str>,
}

impl GpuAllocator {
    /// Returns how many more workers of one of an endpoint's groups its free GPUs can serve. A group
    /// that lists no GPUs has no such limit.
    pub fn room_for(&self, group: &Group, endpoint: &str) -> GpuRoom {
        if group.gpus.is_empty() {
            return GpuRoom::UNLIMITED;
        }
        let state = self.0.lock();
        let holders = || group.gpus.iter().filter_map(|gpu| state.in_use.get(gpu));
        let free = group.gpus.len() - holders().count();
        GpuRoom {
            workers: free as u32 / group.gpus_per_worker,
            may_grow: holders().any(|holder| {
                *holder.endpoint != *endpoint && state.freeing.contains(&holder.endpoint)
            }),
        }
    }

    /// Records whether an endpoint will soon free GPUs, which other endpoints can then wait for.
    pub fn set_will_free(&self, endpoint: &Arc<str>, will_free: bool) {
        let freeing = &mut self.0.lock().freeing;
        if will_free {
            freeing.insert(endpoint.clone());
        } else {
            freeing.remove(endpoint);
        }
    }

    /// Returns the GPUs of one launch.
    pub fn held_by(&self, launch: &LaunchId) -> Vec<String> {
        let in_use = &self.0.lock().in_use;
        let held = in_use.iter().filter(|(_, holder)| holder.launch == *launch);
        held.map(|(gpu, _)| gpu.clone()).collect()
    }

    /// Takes the GPUs for one worker of a group, or returns `None` if too few are free. A group
    /// that lists no GPUs gets an empty list.
    pub fn allocate(
        &self,
        group: &Group,
        launch: &LaunchId,
        endpoint: &Arc<str>,
    ) -> Option<Vec<String>> {
        let wanted = group.gpus.len().min(group.gpus_per_worker as usize);
        let in_use = &mut self.0.lock().in_use;
        let free = group.gpus.iter().filter(|gpu| !in_use.contains_key(*gpu));
        let gpus: Vec<_> = free.take(wanted).cloned().collect();
        if gpus.len() < wanted {
            return None;
        }
        mark_in_use(in_use, &gpus, launch, endpoint);
        Some(gpus)
    }

    /// Records the GPUs of a launch that is already running.
    pub fn adopt(&self, gpus: &[String], launch: &LaunchId, endpoint: &Arc<str>) {
        mark_in_use(&mut self.0.lock().in_use, gpus, launch, endpoint);
    }

    /// Frees the GPUs of one launch.
    pub fn free(&self, launch: &LaunchId) {
        self.0
            .lock()
            .in_use
            .retain(|_, holder| holder.launch != *launch);
    }

    /// Frees the GPUs of all launches of an endpoint, when its scaler is set up anew. The caller
    /// then passes each of the endpoint's recorded launches to [`Self::adopt`].
    pub fn free_endpoint(&self, endpoint: &str) {
        self.0
            .lock()
            .in_use
            .retain(|_, holder| *holder.endpoint != *endpoint);
    }
}

fn mark_in_use(
    in_use: &mut HashMap<String, Holder>,
    gpus: &[String],
    launch: &LaunchId,
    endpoint: &Arc<str>,
) {
    for gpu in gpus {
        let holder = Holder {
            launch: launch.clone(),
            endpoint: endpoint.clone(),
        };
        in_use.insert(gpu.clone(), holder);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::ProviderConfig;

    #[test]
    fn a_gpu_goes_to_one_launch_at_a_time_across_endpoints() {
        let mut group = Group::new("pair".into(), ProviderConfig::Process, 4);
        group.gpus = ["0", "1", "2"].map(String::from).into();
        group.gpus_per_worker = 2;
        let [first, second] = ["first", "second"].map(|id| id.parse::<LaunchId>().unwrap());
        let gpus = GpuAllocator::default();

        assert_eq!(
            gpus.allocate(&group, &first, &"chat".into()).unwrap(),
            ["0", "1"]
        );
        assert_eq!(gpus.room_for(&group, "code").workers, 0);
        assert!(!gpus.room_for(&group, "code").may_grow);
        gpus.set_will_free(&"chat".into(), true);
        assert!(gpus.room_for(&group, "code").may_grow && !gpus.room_for(&group, "chat").may_grow);
        assert_eq!(gpus.allocate(&group, &second, &"code".into()), None);

        gpus.free(&first);
        assert_eq!(
            gpus.allocate(&group, &second, &"code".into()).unwrap(),
            ["0", "1"]
        );
    }
}
