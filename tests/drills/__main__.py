"""Injects random faults into a pool under load, and checks the pool after each.

No ticket may be used twice, and no answer may be silently cut or reach the wrong
caller. The gateways' counts of open requests have to return to zero, no process may be
orphaned, and the pool has to serve again.

The drills need Linux and libfaketime, and PostgreSQL for two gateways. The seed fixes
the faults, but not their timing.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from checks import Checks, Violation, require, require_eventually
from clocks import LIBFAKETIME
from faults import FAULTS, Faults
from harness.postgres import INITDB
from harness.programs import USHER
from harness.tables import print_heading, print_row
from harness.testbed import Testbed
from pool import Pool
from replies import Verdict
from traffic import Traffic

# Traffic flows for this long before each fault, so that the fault hits open requests.
WARM_UP_SECONDS = 0.5
# This many tickets from just before a fault are replayed after the recovery.
REPLAYED_TICKETS = 20

# The seconds that each round took, by the name of its fault.
Durations = dict[str, list[float]]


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
    if not Path(USHER).is_file():
        parser.error(f"there is no {USHER}; run `cargo build --release`, or set USHER")
    if not LIBFAKETIME:
        parser.error("install Debian's libfaketime")
    if options.gateways > 1 and not INITDB:
        parser.error("install Debian's postgresql, or give --gateways 1")
    if not any(options.only in name for name in FAULTS):
        parser.error(f"--only fits none of: {', '.join(FAULTS)}")
    return options


def run_rounds(
    pool: Pool, traffic: Traffic, options: argparse.Namespace, durations: Durations
) -> None:
    """Runs the rounds and stops the pool. Each round adds its time to `durations`."""
    checks = Checks(pool, traffic)
    faults = Faults(pool, options.seed)
    checks.require_recovery()
    names = itertools.islice(faults.shuffled_names(options.only), options.rounds)
    for number, name in enumerate(names, start=1):
        start = time.monotonic()
        # The time is in UTC, as in usher's logs.
        time_of_day = time.strftime("%T", time.gmtime())
        print(f"{number:3} {time_of_day} {name}: ", end="", flush=True)
        with traffic.flowing():
            time.sleep(WARM_UP_SECONDS)
            spent_before_fault = traffic.spent_tickets.copy()
            description = FAULTS[name](faults)
            print(description, end="", flush=True)
            checks.require_recovery()
        traffic.replay_each(list(spent_before_fault)[-REPLAYED_TICKETS:])
        checks.require_clean_rest()
        seconds = time.monotonic() - start
        durations[name].append(seconds)
        print(f" ({seconds:.1f} s)", flush=True)

    for server in pool.servers.values():
        server.process.terminate()
    require_eventually(checks.survivors)
    require(checks.safety_violations)


def print_summary(traffic: Traffic, durations: Durations) -> None:
    print()
    print_heading("fault", "rounds", "mean seconds", "longest")
    for name, seconds in sorted(durations.items()):
        mean = statistics.fmean(seconds)
        print_row(name, len(seconds), f"{mean:.1f}", f"{max(seconds):.1f}")
    print()
    print_heading("requests", *(verdict.value for verdict in Verdict))
    for kind in sorted({kind for kind, _ in traffic.counts}):
        print_row(kind, *(traffic.counts[kind, verdict] for verdict in Verdict))
    print()


def main() -> None:
    options = parse_options()
    start = time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="usher-drills-"))
    print(f"seed {options.seed}, logs in {folder}", flush=True)
    durations: Durations = defaultdict(list)
    # Only PATH is passed on, since USHER_STATE or a proxy would lead out of this run.
    with Testbed(folder, env={"PATH": os.environ["PATH"]}) as testbed:
        pool = Pool(testbed)
        pool.start(options.gateways)
        traffic = Traffic(pool, options.seed)
        try:
            run_rounds(pool, traffic, options, durations)
        except Violation as violation:
            with contextlib.suppress(OSError):
                statuses = json.dumps(pool.statuses(), indent=2)
                (folder / "status.json").write_text(statuses)
            sys.exit(
                f"\nVIOLATION with --seed {options.seed};"
                f" the logs are kept in {folder}\n{violation}"
            )
        finally:
            print_summary(traffic, durations)
    shutil.rmtree(folder)
    print(
        f"no violation in {options.rounds} rounds with --seed {options.seed},"
        f" in {time.monotonic() - start:.0f} s"
    )


if __name__ == "__main__":
    main()
