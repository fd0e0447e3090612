"""`usher load`'s peak memory with a huge dataset, a million requests and 10,000 open streams. The engine is simulated.

cargo build --release && python3 benches/load_memory.py
"""

import json
import os
import random
import tempfile
import time
from pathlib import Path

from common import USHER, call, free_address, heading, row, running, seconds_until

INSTANT = "--step 0ms --per-request 0ms --per-prefill-token 0ms --slots 100000 --cache-tokens 0"


def write_sharegpt(path: Path, size: int) -> None:
    """Like the real file: one indented array of conversations, with turns of very unequal length."""
    rng, text = random.Random(1), 'some "quoted" words, a café and a line end\n' * 2000
    with path.open("w") as file:
        file.write("[\n")
        while file.tell() < size:
            turns = [
                {"from": ["human", "gpt"][turn % 2], "value": text[: int(rng.lognormvariate(6.3, 1.2))]}
                for turn in range(rng.randint(1, 12))
            ]
            file.write(json.dumps({"id": "x", "conversations": turns}, indent=2) + ",\n")
        file.write('{"id": "last", "conversations": []}\n]\n')


def measure(name: str, engine_flags: str, load_flags: str, folder: str) -> None:
    address = free_address()
    with running(USHER, "engine", "--listen", address, *engine_flags.split()):
        seconds_until(lambda: call(f"http://{address}/health"))
        start = time.monotonic()
        command = f"load --url {address} --json result.json --html result.html {load_flags}"
        with running(USHER, *command.split(), folder=folder) as tester:
            usage = os.wait4(tester.pid, 0)[2]
        seconds, record = time.monotonic() - start, call(f"http://{address}/sim/stats")
    row(
        name,
        f"{record['completed']:,}",
        f"{record['peak_open']:,}",
        f"{seconds:.0f} s",
        f"{usage.ru_maxrss * 1024 / 1e6:.0f} MB",
    )


def main() -> None:
    heading("run", "requests", "most open", "time", "peak memory")
    with tempfile.TemporaryDirectory() as folder:
        write_sharegpt(Path(folder, "sharegpt.json"), 700_000_000)
        measure("a 700 MB ShareGPT file", INSTANT, "--dataset sharegpt.json --duration 2s --max-tokens 4", folder)
        streams = "--concurrency 10000 --requests 10000 --stagger 0.5ms --input-tokens 4 --max-tokens 30"
        measure("10,000 open streams", INSTANT.replace("--step 0ms", "--step 500ms"), streams, folder)
        million = "--requests 1000000 --concurrency 256 --input-tokens 8 --max-tokens 2 --per-request /dev/null"
        measure("a million requests", INSTANT, million, folder)


if __name__ == "__main__":
    main()
