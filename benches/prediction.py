"""How close `usher plan` comes to three minutes of a real gateway that starts simulated engines.

python3 benches/prediction.py AzureLLMInferenceTrace_conv.csv
"""

import json
import subprocess
import sys
import tempfile
from datetime import datetime, timedelta
from itertools import product
from pathlib import Path

from common import USHER, call, free_address, heading, row, running, seconds_until

SECONDS = 180
SLO = "ttft=2s"


def write_wave(trace: Path, first_row: int, path: Path) -> None:
    """A stretch of the trace whose pace rises from 0.4 to 1.6 and falls again."""
    rows = [line.split(",") for line in trace.read_text().splitlines()[1 + first_row :]]
    times = [datetime.fromisoformat(row[0][:26]) for row in rows]
    lines, at = ["TIMESTAMP,ContextTokens,GeneratedTokens"], 0.0
    for before, time, (_, prompt, output) in zip([times[0], *times], times, rows, strict=False):
        at += (time - before).total_seconds() / (1.6 - 1.2 * abs(2 * at / SECONDS - 1))
        if at >= SECONDS:
            break
        lines.append(f"{times[0] + timedelta(seconds=at):%Y-%m-%d %H:%M:%S.%f},{prompt},{output}")
    path.write_text("\n".join(lines))


def compare(trace: Path, first_row: int, min_workers: int, target_util: float, folder: str) -> None:
    listen, admin = free_address(), free_address()
    write_wave(trace, first_row, Path(folder, "wave.csv"))
    Path(folder, "usher.toml").write_text(f"""
        listen = "{listen}"
        admin_listen = "{admin}"
        keys = [{{ name = "app", secret = "key" }}]
        [[endpoints]]
        name = "llm"
        scaling = {{ min_workers = {min_workers}, target_util = {target_util}, scale_down_after = "30s" }}
        [[endpoints.groups]]
        name = "sim"
        provider = "process"
        command = ["{USHER}", "engine", "--listen", "{{port}}", "--startup", "10s"]
        start_time = "10.3s"
        slots = 16
        price = 2
        max_workers = 12
    """)
    shared = ["--dataset", "wave.csv", "--slo", SLO, "--json"]
    subprocess.run([USHER, "plan", *shared, "plan.json"], cwd=folder, check=True, capture_output=True)
    plan = json.loads(Path(folder, "plan.json").read_text())["scenarios"][0]

    def group(field: str) -> float:
        return float(call(f"http://{admin}/api/status")["endpoints"][0]["scaling"]["groups"][0][field])

    def ready() -> int:
        return sum(it["state"] == "ready" for it in call(f"http://{admin}/api/status")["endpoints"][0]["workers"])

    with running(USHER, "serve", folder=folder) as gateway:
        try:
            seconds_until(lambda: ready() == min_workers, pause=0.1)
            before = group("dollars_spent")
            target = ["--url", listen, "--backend", "openai", "--model", "llm", "--api-key", "key"]
            subprocess.run([USHER, "load", *target, *shared, "load.json"], cwd=folder, check=True, capture_output=True)
            dollars, starts = group("dollars_spent") - before, group("launched") - min_workers
        finally:
            gateway.terminate()
            gateway.wait()
    real = json.loads(Path(folder, "load.json").read_text())["stages"][0]
    row(
        f"{target_util}, from {min_workers}, {plan['requests']} requests",
        f"{plan['dollars']:.3f} / {dollars:.3f} ({plan['dollars'] / dollars - 1:+.1%})",
        f"{100 * plan['slo_attainment']:.1f} / {100 * real['slo_attainment']:.1f}",
        f"{plan['cold_starts']} / {starts:.0f}",
    )


if __name__ == "__main__":
    heading("target_util, workers", "dollars, planned / real", f"{SLO}, %", "starts")
    for target_util, (first_row, min_workers) in product([0.6, 0.9], [(2000, 0), (8000, 2), (14000, 1)]):
        with tempfile.TemporaryDirectory() as folder:
            compare(Path(sys.argv[1]), first_row, min_workers, target_util, folder)
