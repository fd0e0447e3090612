#!/usr/bin/env python3
"""Kills a gateway again and again while it rents from a mock cloud that misbehaves.

Each round has a new gateway and a new mock. The demand changes, calls to the cloud
fail, and the gateway gets SIGKILL at random moments and during creates and destroys.
The mock then has to show that the machines never cost more than `max_price_per_hour`,
and that none is left once the gateway has no launches. A round is shorter than
`orphan_timeout`, so a worker that ends its own bill cannot hide an orphan.

The seed fixes the dice, but not the timing. A round that fails keeps its logs.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import runpod_spec
from runpod import RunPod
from trial_round import BUDGET, Outcome, run_round
from vast import Vast

CLOUDS = {kind.name: kind for kind in (Vast, RunPod)}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cloud", choices=CLOUDS, help="by default, each of them")
    parser.add_argument("--rounds", type=int, default=1, help="for each cloud")
    parser.add_argument("--seed", type=int, default=1, help="of the first round")
    parser.add_argument("--jobs", type=int, default=4, help="rounds to run at once")
    return parser.parse_args()


def run_and_report(cloud: str, seed: int) -> Outcome:
    folder = Path(tempfile.mkdtemp(prefix=f"usher-trial-{cloud}-{seed}-"))
    start = time.monotonic()
    outcome = run_round(CLOUDS[cloud], seed, folder)
    verdict = "passed"
    if outcome.problems:
        verdict = f"FAILED: {'; '.join(outcome.problems)}. The logs are in {folder}"
    else:
        shutil.rmtree(folder)
    seconds = time.monotonic() - start
    print(f"--cloud {cloud} --seed {seed} ({seconds:.0f} s): {verdict}", flush=True)
    return outcome


def print_summary(cloud: str, outcomes: list[Outcome]) -> None:
    passed = sum(not outcome.problems for outcome in outcomes)
    peak = max(outcome.peak_price for outcome in outcomes)
    print(f"\n{cloud}: {passed} of {len(outcomes)} rounds passed")
    print(f"  the highest price was ${peak:.3f} an hour, of ${BUDGET} allowed")
    counts = sum((outcome.counts for outcome in outcomes), Counter[str]())
    for name, count in sorted(counts.items()):
        print(f"  {count:6} {name}")


def main() -> int:
    options = parse_options()
    clouds = [options.cloud] if options.cloud else list(CLOUDS)
    if "runpod" in clouds and not runpod_spec.SPEC_FILE.exists():
        print(f"SKIPPED the validation of RunPod's calls: {runpod_spec.MISSING_SPEC}")
    seeds = range(options.seed, options.seed + options.rounds)
    pool = ThreadPoolExecutor(options.jobs)
    try:
        rounds = [
            (cloud, pool.submit(run_and_report, cloud, seed))
            for seed in seeds
            for cloud in clouds
        ]
        results = [(cloud, future.result()) for cloud, future in rounds]
    finally:
        # After Ctrl-C, the rounds under way still finish and end their processes.
        pool.shutdown(cancel_futures=True)
    for cloud in clouds:
        print_summary(cloud, [outcome for name, outcome in results if name == cloud])
    return int(any(outcome.problems for _, outcome in results))


if __name__ == "__main__":
    sys.exit(main())
