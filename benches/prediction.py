"""Compares what `usher plan` predicts with three minutes of a real gateway.

    python3 benches/prediction.py AzureLLMInferenceTrace_conv.csv

The gateway launches simulated engines, and `usher load` replays a part of the trace,
which is a recording of real requests. Each cell has the planned figure, then the real.
"""

import json
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from harness.programs import USHER
from harness.tables import print_heading, print_row
from harness.testbed import Testbed, simulated_engine_command
from harness.wait import eventually

RUN_SECONDS = 180
SLO = "ttft=2s"
# The trace is replayed at the lowest speed at both ends of a run, and at the highest
# in the middle, so that the pool has to grow and to shrink.
LOWEST_SPEED = 0.4
HIGHEST_SPEED = 1.6
# The trace's timestamps have seven decimals, and Python reads six.
TIMESTAMP_LENGTH = 26


def write_wave(trace: Path, first_row: int, path: Path) -> None:
    """Writes a part of the trace, retimed so that its rate rises and falls again."""
    rows = [line.split(",") for line in trace.read_text().splitlines()[1 + first_row :]]
    first_time = datetime.fromisoformat(rows[0][0][:TIMESTAMP_LENGTH])
    previous_time = first_time
    elapsed = 0.0
    lines = ["TIMESTAMP,ContextTokens,GeneratedTokens"]
    for timestamp, prompt_tokens, output_tokens in rows:
        time = datetime.fromisoformat(timestamp[:TIMESTAMP_LENGTH])
        distance_from_middle = abs(2 * elapsed / RUN_SECONDS - 1)
        speed = HIGHEST_SPEED - (HIGHEST_SPEED - LOWEST_SPEED) * distance_from_middle
        elapsed += (time - previous_time).total_seconds() / speed
        previous_time = time
        if elapsed >= RUN_SECONDS:
            break
        new_time = first_time + timedelta(seconds=elapsed)
        lines.append(f"{new_time:%Y-%m-%d %H:%M:%S.%f},{prompt_tokens},{output_tokens}")
    path.write_text("\n".join(lines))


def compare(trace: Path, first_row: int, min_workers: int, target_util: float) -> None:
    """Plans one scenario, runs it for real, and prints both outcomes in a row."""
    with Testbed() as testbed:
        write_wave(trace, first_row, testbed.folder / "wave.csv")
        tables = f"""
            [endpoints.scaling]
            min_workers = {min_workers}
            target_util = {target_util}
            scale_down_after = "30s"
            [[endpoints.groups]]
            name = "sim"
            provider = "process"
            command = {simulated_engine_command("--startup", "10s")}
            start_time = "10.3s"
            slots = 16
            price = 2
            max_workers = 12
        """
        testbed.write_config(tables, first_endpoint='name = "llm"')
        workload = ["--dataset", "wave.csv", "--slo", SLO]
        command = [USHER, "plan", *workload, "--json", "plan.json"]
        subprocess.run(command, cwd=testbed.folder, check=True, capture_output=True)
        plan = json.loads((testbed.folder / "plan.json").read_text())["scenarios"][0]

        gateway = testbed.start_gateway()
        gateway.wait_for_workers(min_workers)
        group_before = eventually(gateway.scaling)["groups"][0]
        real = testbed.run_load(*gateway.proxy_flags(), *workload)
        group_after = gateway.scaling()["groups"][0]
    dollars = group_after["dollars_spent"] - group_before["dollars_spent"]
    starts = group_after["launched"] - min_workers
    print_row(
        f"{target_util}, from {min_workers}, {plan['requests']} requests",
        f"{plan['dollars']:.3f} / {dollars:.3f} ({plan['dollars'] / dollars - 1:+.1%})",
        f"{100 * plan['slo_attainment']:.1f} / {100 * real['slo_attainment']:.1f}",
        f"{plan['cold_starts']} / {starts}",
    )


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    trace = Path(sys.argv[1])
    print_heading(
        "target_util, workers", "dollars, planned / real", f"{SLO}, %", "starts"
    )
    for target_util in [0.6, 0.9]:
        compare(trace, first_row=2000, min_workers=0, target_util=target_util)
        compare(trace, first_row=8000, min_workers=2, target_util=target_util)
        compare(trace, first_row=14000, min_workers=1, target_util=target_util)


if __name__ == "__main__":
    main()
