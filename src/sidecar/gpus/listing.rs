//! Reads the list of GPUs that `nvidia-smi` prints, with the fields index, UUID, memory and name.

use crate::protocol::gpu::{GpuInfo, MAX_GPUS, MAX_NAME_CHARS};

/// Returns the GPUs in `nvidia-smi`'s output that `visible`, a value of `CUDA_VISIBLE_DEVICES`,
/// selects.
pub fn parse(output: &str, visible: Option<&str>) -> Vec<GpuInfo> {
    let listed: Vec<_> = output.lines().filter_map(ListedGpu::parse).collect();
    let selected = match visible {
        Some(visible) => select(&listed, visible),
        None => listed.iter().collect(),
    };
    let infos = selected.into_iter().map(|gpu| gpu.info.clone());
    infos.take(MAX_GPUS).collect()
}

/// Picks GPUs as CUDA does: in the order given, and up to the first entry that names none. A part
/// of a GPU (`MIG-…`) is not in the list, and so also ends it.
fn select<'a>(listed: &'a [ListedGpu<'a>], visible: &str) -> Vec<&'a ListedGpu<'a>> {
    let mut selected: Vec<&ListedGpu> = Vec::new();
    for entry in visible.split(',') {
        let mut matches = listed.iter().filter(|gpu| gpu.is_named_by(entry.trim()));
        let (Some(gpu), None) = (matches.next(), matches.next()) else {
            break;
        };
        if selected.iter().all(|earlier| earlier.index != gpu.index) {
            selected.push(gpu);
        }
    }
    selected
}

/// One line of `nvidia-smi`'s output.
struct ListedGpu<'a> {
    index: u32,
    uuid: &'a str,
    info: GpuInfo,
}

impl<'a> ListedGpu<'a> {
    /// Returns `None` for a line that describes no GPU, such as an error message.
    fn parse(line: &'a str) -> Option<Self> {
        let mut fields = line.splitn(4, ',').map(str::trim);
        let index = fields.next()?.parse().ok()?;
        let uuid = fields.next()?;
        // A GPU with no memory of its own has `[N/A]` here.
        let memory_mib = fields.next()?.parse().ok();
        let printable = fields.next()?.chars().filter(|c| !c.is_control());
        let name: String = printable.take(MAX_NAME_CHARS).collect();
        (!name.is_empty()).then_some(Self {
            index,
            uuid,
            info: GpuInfo { name, memory_mib },
        })
    }

    /// Tells whether `entry` is this GPU's index, or the start of its UUID. CUDA numbers GPUs as
    /// `nvidia-smi` does if they are all of one model, or if `CUDA_DEVICE_ORDER` is `PCI_BUS_ID`.
    fn is_named_by(&self, entry: &str) -> bool {
        entry.parse() == Ok(self.index)
            || (entry.starts_with("GPU-") && self.uuid.starts_with(entry))
    }
}
