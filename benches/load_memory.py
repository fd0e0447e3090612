"""Measures the peak memory of `usher load` in three extreme runs.

    cargo build --release && python3 benches/load_memory.py

The runs have a huge dataset, 10,000 open streams, and a million requests. The engine is
simulated.
"""

import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from harness.client import call
from harness.tables import print_heading, print_row
from harness.testbed import Testbed

# With these flags the engine queues no request, and prefills in no time. Its
# `--per-request` is a delay, whereas that of `usher load` names a report file.
ENGINE_FLAGS = (
    "--per-request 0ms --per-prefill-token 0ms --slots 100000 --cache-tokens 0"
)
DATASET_BYTES = 700_000_000


def write_sharegpt(path: Path, size: int) -> None:
    """Writes about `size` bytes in the shape of the real ShareGPT dataset.

    That is one indented array of conversations, whose turns differ greatly in length.
    """
    rng = random.Random(1)
    text = 'some "quoted" words, a café and a line end\n' * 2000
    with path.open("w") as file:
        file.write("[\n")
        while file.tell() < size:
            turns = []
            for turn in range(rng.randint(1, 12)):
                speaker = "gpt" if turn % 2 else "human"
                length = int(rng.lognormvariate(6.3, 1.2))
                turns.append({"from": speaker, "value": text[:length]})
            conversation = {"id": "x", "conversations": turns}
            file.write(json.dumps(conversation, indent=2) + ",\n")
        file.write('{"id": "last", "conversations": []}\n]\n')


def measure(name: str, load_flags: str, token_interval: str = "0ms") -> None:
    """Runs `usher load` against a new engine, and prints a row."""
    with Testbed() as testbed:
        engine = testbed.start_engine("--step", token_interval, *ENGINE_FLAGS.split())
        start = time.monotonic()
        reports = ["--json", "result.json", "--html", "result.html"]
        load = testbed.start_load("--url", engine.url, *reports, *load_flags.split())
        _, _, usage = os.wait4(load.pid, 0)
        seconds = time.monotonic() - start
        engine_stats = call(f"{engine.url}/sim/stats")
    print_row(
        name,
        f"{engine_stats['completed']:,}",
        f"{engine_stats['peak_open']:,}",
        f"{seconds:.0f} s",
        f"{usage.ru_maxrss * 1024 / 1e6:.0f} MB",
    )


def main() -> None:
    print_heading("run", "requests", "most open", "time", "peak memory")
    with tempfile.TemporaryDirectory() as folder:
        dataset = Path(folder, "sharegpt.json")
        write_sharegpt(dataset, DATASET_BYTES)
        measure(
            "a 700 MB ShareGPT file",
            f"--dataset {dataset} --duration 2s --max-tokens 4",
        )
    measure(
        "10,000 open streams",
        "--concurrency 10000 --requests 10000 --stagger 0.5ms"
        " --input-tokens 4 --max-tokens 30",
        token_interval="500ms",
    )
    measure(
        "a million requests",
        "--requests 1000000 --concurrency 256"
        " --input-tokens 8 --max-tokens 2 --per-request /dev/null",
    )


if __name__ == "__main__":
    main()
