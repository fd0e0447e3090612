"""Compares the accuracy and CPU cost of `usher load` with GuideLLM's and AIPerf's.

    cargo build --release && python3 benches/load.py [STREAMS,…] [TESTER,…]

Each load tester runs against benches/timed_engine.rs, which records the true times.
TTFT is the time to the first token, and TPOT the time per output token after that. The
other two testers are installed from PyPI.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from harness.client import call
from harness.ports import free_address
from harness.processes import Process, ProcessSet
from harness.procfs import cpu_seconds, process_tree
from harness.programs import USHER, pypi_program, timed_engine
from harness.tables import print_heading, print_row
from harness.testbed import first_stage
from harness.wait import eventually

# GuideLLM and AIPerf need a tokenizer to make prompts. It is all that they download.
TOKENIZER = os.environ.get("TOKENIZER", "HuggingFaceTB/SmolLM2-135M-Instruct")
RUN_SECONDS = 14
# A stream takes 2.1 s, so streams whose starts are spread over 2 s stay spread.
RAMP_SECONDS = 2
# CPU is sampled in the steady part of a run, without a tester's start-up and report.
SETTLE_SECONDS = 5
SAMPLE_SECONDS = 7


@dataclass
class Result:
    """The medians that a tester reports."""

    ttft_ms: float
    tpot_ms: float
    remark: str = ""


@dataclass
class Tester:
    command: list[str]
    # Reads the result from the folder in which the command ran.
    read_result: Callable[[Path], Result]


def usher(url: str, streams: int) -> Tester:
    def read_result(folder: Path) -> Result:
        stage = first_stage(folder / "result.json")
        remark = "valid" if stage["valid"] else "says it is invalid"
        return Result(stage["median_ttft_ms"], stage["median_tpot_ms"], remark)

    flags = f"""
        load --url {url} --backend openai-chat --concurrency {streams}
        --stagger {RAMP_SECONDS / streams} --duration {RUN_SECONDS}s
        --max-tokens 200 --json result.json
    """
    return Tester([USHER, *flags.split()], read_result)


def guidellm(url: str, streams: int) -> Tester:
    def read_result(folder: Path) -> Result:
        report = json.loads((folder / "result.json").read_text())
        metrics = report["benchmarks"][0]["metrics"]
        return Result(
            metrics["time_to_first_token_ms"]["successful"]["median"],
            metrics["inter_token_latency_ms"]["successful"]["median"],
        )

    flags = f"""
        run --backend kind=openai_http,target={url},model=simulated --disable-console
        --profile kind=concurrent,streams={streams},rampup_duration={RAMP_SECONDS}
        --constraint kind=max_duration,seconds={RUN_SECONDS}
        --tokenizer kind=huggingface_auto,model={TOKENIZER}
        --data kind=synthetic_text,prompt_tokens=64,output_tokens=200
        --output kind=json,path=result.json
    """
    return Tester([pypi_program("guidellm", "0.8.1"), *flags.split()], read_result)


def aiperf(url: str, streams: int) -> Tester:
    def read_result(folder: Path) -> Result:
        metrics = json.loads((folder / "profile_export_aiperf.json").read_text())
        return Result(
            metrics["time_to_first_token"]["p50"], metrics["inter_token_latency"]["p50"]
        )

    flags = f"""
        profile --url {url} --model simulated --endpoint-type chat --streaming
        --tokenizer {TOKENIZER} --concurrency {streams}
        --concurrency-ramp-duration {RAMP_SECONDS} --benchmark-duration {RUN_SECONDS}
        --isl 64 --osl 200 --use-server-token-count
        --no-gpu-telemetry --no-server-metrics --ui none --artifact-dir .
    """
    return Tester([pypi_program("aiperf", "0.13.0"), *flags.split()], read_result)


TESTERS = {"usher": usher, "guidellm": guidellm, "aiperf": aiperf}


def sample_steady_part(tester: Process, record_url: str) -> tuple[float, int]:
    """Returns the tester's CPU seconds and the engine's tokens over one sample."""

    def cpu_so_far() -> float:
        return sum(map(cpu_seconds, process_tree(tester.pid)))

    def tokens_so_far() -> int:
        return int(call(record_url)["tokens"])

    eventually(lambda: tester.poll() is not None or tokens_so_far(), interval=0.1)
    time.sleep(SETTLE_SECONDS)
    cpu_before = cpu_so_far()
    tokens_before = tokens_so_far()
    time.sleep(SAMPLE_SECONDS)
    return cpu_so_far() - cpu_before, tokens_so_far() - tokens_before


def measure(name: str, streams: int) -> None:
    """Runs one tester with this many open streams, and prints its row."""
    address = free_address()
    record_url = f"http://{address}/record"
    tester = TESTERS[name](f"http://{address}", streams)
    with ProcessSet() as processes:
        processes.start(timed_engine(), address)
        eventually(lambda: call(record_url))
        process = processes.start(*tester.command)
        try:
            cpu, tokens = sample_steady_part(process, record_url)
            process.wait(300)
            result = tester.read_result(processes.folder)
        except (OSError, KeyError, subprocess.TimeoutExpired):
            print(process.log.read_text()[-2000:], file=sys.stderr)
            print_row(streams, name, "gave no result")
            return
        truth = call(record_url)
    print_row(
        streams,
        name,
        f"{result.ttft_ms:.1f} ms ({result.ttft_ms - truth['ttft_ms']:+.1f})",
        f"{result.tpot_ms:.3f} ms ({result.tpot_ms / truth['tpot_ms'] - 1:+.2%})",
        f"{tokens / SAMPLE_SECONDS:,.0f}",
        f"{cpu / tokens * 1e6:.1f} µs",
        result.remark,
    )


def main() -> None:
    stream_counts = sys.argv[1] if len(sys.argv) > 1 else "16,256,1024"
    chosen = sys.argv[2].split(",") if len(sys.argv) > 2 else list(TESTERS)
    print("In brackets: against the engine's own record.\n")
    figures = ["median TTFT", "median TPOT", "tokens/s", "CPU a token"]
    print_heading("streams", "tester", *figures, "")
    for streams in stream_counts.split(","):
        for name in TESTERS:
            if name in chosen:
                measure(name, int(streams))


if __name__ == "__main__":
    main()
