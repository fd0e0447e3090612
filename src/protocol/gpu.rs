//! What a worker says about its GPUs.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::schema::Count;
use crate::text::excerpt;

/// The most GPUs that are listed for one worker.
pub const MAX_GPUS: usize = 64;
pub const MAX_NAME_CHARS: usize = 80;

/// One GPU of a worker.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Gpu)]
pub struct GpuInfo {
    /// The model's name, such as `NVIDIA H100 80GB HBM3`.
    pub name: String,
    /// The total memory in MiB. It is `null` for a GPU that shares the machine's memory.
    #[serde(default)]
    #[schema(required, value_type = Option<Count>)]
    pub memory_mib: Option<u64>,
}

/// Cuts a list down to a size that any real machine's has, so that it cannot bloat the status.
pub fn bounded(gpus: &[GpuInfo]) -> Arc<[GpuInfo]> {
    let shortened = gpus.iter().take(MAX_GPUS).map(|gpu| GpuInfo {
        name: excerpt(&gpu.name, MAX_NAME_CHARS),
        memory_mib: gpu.memory_mib,
    });
    shortened.collect()
}
