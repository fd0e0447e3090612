//! Finds the names and the memory of the GPUs that a worker's engine can use, by asking NVIDIA's
//! `nvidia-smi`. They are only shown to people, so any failure gives an empty list.

mod listing;

use std::{process::Stdio, time::Duration};

use tokio::{io::AsyncReadExt, process::Command, time::timeout};

use self::listing::parse;
use crate::protocol::gpu::GpuInfo;

/// The name comes last, since it alone may hold a comma.
const QUERY: [&str; 2] = [
    "--query-gpu=index,uuid,memory.total,name",
    "--format=csv,noheader,nounits",
];
/// `nvidia-smi` takes seconds if it has to load the driver, and hangs if a GPU is broken.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_OUTPUT_BYTES: u64 = 64 << 10;

/// Returns the GPUs that `CUDA_VISIBLE_DEVICES` selects, or all of them if it is not set.
pub async fn detect() -> Vec<GpuInfo> {
    let mut command = Command::new("nvidia-smi");
    command.args(QUERY);
    let output = read_output(command, TIMEOUT).await.unwrap_or_default();
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
    parse(&output, visible.as_deref())
}

/// Returns the start of what a command prints. Its exit status is ignored, since `nvidia-smi` fails
/// if one GPU is broken, but still lists the others.
async fn read_output(mut command: Command, time_limit: Duration) -> Option<String> {
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .ok()?;
    let mut stdout = child.stdout.take()?.take(MAX_OUTPUT_BYTES);
    let mut output = Vec::new();
    let read = timeout(time_limit, stdout.read_to_end(&mut output)).await;
    read.ok()?.ok()?;
    Some(String::from_utf8_lossy(&output).into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{
        protocol::gpu::{MAX_GPUS, MAX_NAME_CHARS},
        testing::seeded,
    };

    const OUTPUT: &str = "0, GPU-8932f937, 81559, NVIDIA H100 80GB HBM3\r\n\
        Unable to determine the device handle for GPU1: 0000:41:00.0: Unknown Error\n\
        2, GPU-89aa0c11, [N/A], NVIDIA GB10\n";

    fn gpu(name: &str, memory_mib: Option<u64>) -> GpuInfo {
        let name = name.into();
        GpuInfo { name, memory_mib }
    }

    fn shell(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        command
    }

    #[test]
    fn gpus_are_selected_by_index_or_uuid_up_to_the_first_invalid_entry() {
        let h100 = gpu("NVIDIA H100 80GB HBM3", Some(81559));
        let gb10 = gpu("NVIDIA GB10", None);
        assert_eq!(parse(OUTPUT, None), [h100.clone(), gb10.clone()]);
        assert_eq!(parse(OUTPUT, Some("2, 0")), [gb10.clone(), h100]);
        for visible in ["GPU-89aa0c11", "GPU-89a", "2,-1,0", "2,2"] {
            assert_eq!(parse(OUTPUT, Some(visible)), std::slice::from_ref(&gb10));
        }
        for visible in ["", "-1", "7,0", "GPU-89", "MIG-8932f937", "NoDevFiles"] {
            assert_eq!(parse(OUTPUT, Some(visible)), [], "{visible}");
        }
    }

    #[tokio::test]
    async fn a_program_that_is_missing_hangs_or_never_stops_printing_does_no_harm() {
        let missing = Command::new("/no/such/nvidia-smi");
        assert_eq!(read_output(missing, TIMEOUT).await, None);
        let hanging = shell("exec sleep 600");
        assert_eq!(read_output(hanging, Duration::from_millis(10)).await, None);

        let endless = shell("exec yes '0, GPU-1, 1024, A'");
        let output = read_output(endless, TIMEOUT).await.unwrap();
        assert_eq!(output.len() as u64, MAX_OUTPUT_BYTES);
        assert_eq!(parse(&output, None).len(), MAX_GPUS);
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn listed_gpus_are_read_back(
            gpus in prop::collection::vec(("[A-Z][A-Za-z0-9 ,-]{0,30}[0-9]", any::<Option<u64>>()), 1..9),
            choice: prop::sample::Index,
        ) {
            let mut output = String::new();
            for (index, (name, memory)) in gpus.iter().enumerate() {
                let memory = memory.map_or("[N/A]".into(), |mib| mib.to_string());
                output += &format!("{index}, GPU-{index}f, {memory}, {name}\n");
            }
            let expected: Vec<_> = gpus.iter().map(|(name, memory)| gpu(name, *memory)).collect();
            prop_assert_eq!(&parse(&output, None), &expected);
            let index = choice.index(gpus.len());
            for visible in [index.to_string(), format!("GPU-{index}")] {
                prop_assert_eq!(parse(&output, Some(&visible)), &expected[index..=index]);
            }
        }

        #[test]
        fn any_output_gives_a_bounded_list_of_printable_names(
            output in "(([0-9]{1,2},.{0,4},.{0,4},)?(?s:.){0,100}\n){0,100}",
            visible in prop::option::of("[0-9GPU, -]{0,12}"),
        ) {
            let gpus = parse(&output, visible.as_deref());
            prop_assert!(gpus.len() <= MAX_GPUS);
            for GpuInfo { name, .. } in gpus {
                prop_assert!((1..=MAX_NAME_CHARS).contains(&name.chars().count()));
                prop_assert!(!name.contains(char::is_control));
            }
        }
    }
}
