"""Injects random faults into a pool under load, and checks the pool after each.

No ticket may be used twice, and no answer may be silently cut or reach the wrong
caller. A proxied request has to succeed unless its own gateway is hit. The gateways'
counts of open requests have to return to zero, no process may be orphaned, and the pool
has to serve again. Each request has to be billed once, with the engine's own counts.

The drills need Linux and libfaketime, and PostgreSQL for two gateways. The seed fixes
the faults, but not their timing.
"""

import argparse
import itertools
import multiprocessing
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from clocks import LIBFAKETIME
from faults import FAULTS, shuffled_names
from harness.postgres import INITDB
from harness.programs import USHER
from harness.tables import print_heading, print_row
from replies import Verdict
from rounds import Job, Results, run_job


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tests/drills", description=__doc__)
    parser.add_argument(
        "--rounds",
        type=int,
        default=len(FAULTS),
        help="the number of faults to inject. The default, also with --only, is"
        f" {len(FAULTS)}, which is one for each kind of fault",
    )
    parser.add_argument(
        "--seed", type=int, default=random.randrange(10**6), help="random by default"
    )
    parser.add_argument(
        "--pools",
        type=int,
        default=2,
        help="the number of pools that share the rounds, and run at once (default 2)",
    )
    parser.add_argument(
        "--gateways",
        type=int,
        choices=[1, 2],
        default=2,
        help="1 on SQLite, or 2 on PostgreSQL (the default)",
    )
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="only faults with this in their name"
    )
    options = parser.parse_args()
    if options.pools < 1 or options.rounds < 1:
        parser.error("--pools and --rounds are at least 1")
    if not Path(USHER).is_file():
        parser.error(f"there is no {USHER}; run `cargo build --release`, or set USHER")
    if not LIBFAKETIME:
        parser.error("install Debian's libfaketime")
    if options.gateways > 1 and not INITDB:
        parser.error("install Debian's postgresql, or give --gateways 1")
    if not any(options.only in name for name in FAULTS):
        parser.error(f"--only fits none of: {', '.join(FAULTS)}")
    return options


def print_summary(all_results: list[Results]) -> None:
    durations = defaultdict(list)
    counts: Counter[tuple[str, Verdict]] = Counter()
    for results in all_results:
        counts += results.counts
        for name, round_seconds in results.durations:
            durations[name].append(round_seconds)
    print()
    print_heading("fault", "rounds", "mean seconds", "longest")
    for name, seconds in sorted(durations.items()):
        mean = statistics.fmean(seconds)
        print_row(name, len(seconds), f"{mean:.1f}", f"{max(seconds):.1f}")
    print()
    print_heading("requests", *(verdict.value for verdict in Verdict))
    for kind in sorted({kind for kind, _ in counts}):
        print_row(kind, *(counts[kind, verdict] for verdict in Verdict))
    repeated = sum(results.repeated_requests for results in all_results)
    print(f"\n{repeated} proxied requests were resumed or run again\n")
    books = sum((results.books for results in all_results), Counter[str]())
    print_heading("the books", "count")
    for name, count in sorted(books.items()):
        print_row(name, count)
    print()


def main() -> None:
    options = parse_options()
    start = time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="usher-drills-"))
    print(f"seed {options.seed}, logs in {folder}", flush=True)
    names = itertools.islice(shuffled_names(options.seed, options.only), options.rounds)
    rounds = list(enumerate(names, start=1))
    jobs = [
        Job(
            folder / f"pool-{index + 1}",
            seed=f"{options.seed} {index}",
            gateways=options.gateways,
            rounds=rounds[index :: options.pools],
        )
        for index in range(min(options.pools, options.rounds))
    ]
    # A forked process would try the same ports as its siblings.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(jobs), context) as processes:
        all_results = list(processes.map(run_job, jobs))
    print_summary(all_results)
    if violations := [
        results.violation for results in all_results if results.violation
    ]:
        sys.exit(f"VIOLATION with --seed {options.seed}\n" + "\n".join(violations))
    shutil.rmtree(folder)
    print(
        f"no violation in {options.rounds} rounds with --seed {options.seed},"
        f" in {time.monotonic() - start:.0f} s"
    )


if __name__ == "__main__":
    main()
