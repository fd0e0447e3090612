"""How true `usher load`'s timings are, and what they cost, beside GuideLLM and AIPerf from PyPI.

cargo build --release && python3 benches/load.py [STREAMS,…] [TESTER,…]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import (
    USHER,
    call,
    cpu_seconds,
    family,
    free_address,
    heading,
    installed,
    row,
    running,
    seconds_until,
    timed_engine,
)

# The peers need one to make their prompts. It is the only thing that they may download.
TOKENIZER = os.environ.get("TOKENIZER", "HuggingFaceTB/SmolLM2-135M-Instruct")
SECONDS = 14
# A stream takes 2.1 s, so starts that are spread over 2 s stay spread.
SPREAD = 2
# CPU is sampled in the steady part, which leaves out each tester's start-up and its report.
SETTLE, WINDOW = 5, 7

# Median TTFT and TPOT in ms, and a remark.
Figures = tuple[float, float, str]
Tester = tuple[list[str], Callable[[Path], Figures]]


def usher(url: str, streams: int) -> Tester:
    def read(folder: Path) -> Figures:
        stage = json.loads((folder / "result.json").read_text())["stages"][0]
        return stage["median_ttft_ms"], stage["median_tpot_ms"], "valid" if stage["valid"] else "says it is invalid"

    flags = f"--backend openai-chat --concurrency {streams} --stagger {SPREAD / streams} --duration {SECONDS}s"
    return [USHER, *f"load --url {url} {flags} --max-tokens 200 --json result.json".split()], read


def guidellm(url: str, streams: int) -> Tester:
    def read(folder: Path) -> Figures:
        metrics = json.loads((folder / "result.json").read_text())["benchmarks"][0]["metrics"]
        ttft, tpot = (
            metrics[name]["successful"]["median"] for name in ["time_to_first_token_ms", "inter_token_latency_ms"]
        )
        return ttft, tpot, ""

    flags = f"""run --backend kind=openai_http,target={url},model=simulated --disable-console
        --profile kind=concurrent,streams={streams},rampup_duration={SPREAD}
        --constraint kind=max_duration,seconds={SECONDS} --tokenizer kind=huggingface_auto,model={TOKENIZER}
        --data kind=synthetic_text,prompt_tokens=64,output_tokens=200 --output kind=json,path=result.json"""
    return [installed("guidellm", "0.8.1"), *flags.split()], read


def aiperf(url: str, streams: int) -> Tester:
    def read(folder: Path) -> Figures:
        metrics = json.loads((folder / "profile_export_aiperf.json").read_text())
        return metrics["time_to_first_token"]["p50"], metrics["inter_token_latency"]["p50"], ""

    flags = f"""profile --url {url} --model simulated --endpoint-type chat --streaming --tokenizer {TOKENIZER}
        --concurrency {streams} --concurrency-ramp-duration {SPREAD} --benchmark-duration {SECONDS} --isl 64 --osl 200
        --use-server-token-count --no-gpu-telemetry --no-server-metrics --ui none --artifact-dir ."""
    return [installed("aiperf", "0.13.0"), *flags.split()], read


def measure(tester: Callable[[str, int], Tester], streams: int) -> None:
    address = free_address()
    url = f"http://{address}"
    command, read = tester(url, streams)
    with tempfile.TemporaryDirectory() as folder, running(timed_engine(), address):
        seconds_until(lambda: call(f"{url}/record"))
        log = Path(folder, "log")
        with running(*command, folder=folder, log=log) as process:
            try:
                seconds_until(lambda: process.poll() is not None or call(f"{url}/record")["tokens"], pause=0.1)
                samples = []
                for pause in [SETTLE, WINDOW]:
                    time.sleep(pause)
                    samples.append((sum(map(cpu_seconds, family(process.pid))), call(f"{url}/record")["tokens"]))
                process.wait(300)
                ttft, tpot, remark = read(Path(folder))
            except (OSError, KeyError, subprocess.TimeoutExpired):
                print(log.read_text()[-2000:], file=sys.stderr)
                return row(streams, tester.__name__, "gave no result")
        truth = call(f"{url}/record")
    cpu, tokens = (after - before for before, after in zip(*samples, strict=True))
    row(
        streams,
        tester.__name__,
        f"{ttft:.1f} ms ({ttft - truth['ttft_ms']:+.1f})",
        f"{tpot:.3f} ms ({tpot / truth['tpot_ms'] - 1:+.2%})",
        f"{tokens / WINDOW:,.0f}",
        f"{cpu / tokens * 1e6:.1f} µs",
        remark,
    )


def main() -> None:
    levels, names = (sys.argv[1:] + ["16,256,1024", "usher,guidellm,aiperf"][len(sys.argv) - 1 :])[:2]
    print("In brackets: against the engine's own record.\n")
    heading("streams", "tester", "median TTFT", "median TPOT", "tokens/s", "CPU a token", "")
    for streams in levels.split(","):
        for tester in [usher, guidellm, aiperf]:
            if tester.__name__ in names.split(","):
                measure(tester, int(streams))


if __name__ == "__main__":
    main()
