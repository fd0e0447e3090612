"""Random faults under load. After each: no ticket used twice, no answer silently cut or given to the wrong caller, the
ledger at zero, no orphan process, and the pool serves again.

It needs Linux, libfaketime, and for two gateways PostgreSQL. The seed fixes the faults, but not their timing.
"""

import argparse
import contextlib
import itertools
import json
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from checks import Checks, Violation, eventually
from common import heading, row
from database import INITDB, postgres
from faults import DECK, Faults
from processes import FAKETIME
from replies import Verdict
from rig import PROGRAM, Rig
from traffic import Traffic

WARM_UP = 0.5


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benches/drills", description=__doc__)
    parser.add_argument("--rounds", type=int, default=len(DECK), help="by default, one for each fault")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="random by default")
    parser.add_argument("--gateways", type=int, choices=[1, 2], default=2, help="1 on SQLite, or 2 (default)")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the faults with this in their name")
    chosen = parser.parse_args()
    if not Path(PROGRAM).is_file():
        parser.error(f"there is no {PROGRAM}; build it with `cargo build --release`, or set USHER")
    if not FAKETIME:
        parser.error("install Debian's libfaketime")
    if chosen.gateways > 1 and not INITDB:
        parser.error("install Debian's postgresql, or give --gateways 1")
    if not any(chosen.only in name for name in DECK):
        parser.error(f"--only fits none of: {', '.join(DECK)}")
    return chosen


def drill(rig: Rig, traffic: Traffic, chosen: argparse.Namespace, seconds: dict[str, list[float]]) -> None:
    checks, faults = Checks(rig, traffic), Faults(rig, chosen.seed)
    checks.recover()
    for number, name in enumerate(itertools.islice(faults.deal(chosen.only), chosen.rounds), 1):
        began = time.monotonic()
        print(f"{number:3} {time.strftime('%T', time.gmtime())} {name}: ", end="", flush=True)
        with traffic.flowing():
            time.sleep(WARM_UP)
            spent_before = traffic.spent.copy()
            print(DECK[name](faults), end="", flush=True)
            checks.recover()
        traffic.replay_each(list(spent_before)[-20:])
        checks.settle()
        seconds[name].append(time.monotonic() - began)
        print(f" ({seconds[name][-1]:.1f} s)", flush=True)
    for service in rig.services.values():
        service.process.terminate()
    eventually(checks.survivors)
    eventually(checks.misdeeds, patience=0)


def summarize(traffic: Traffic, seconds: dict[str, list[float]]) -> None:
    print()
    heading("fault", "rounds", "mean seconds", "longest")
    for name, times in sorted(seconds.items()):
        row(name, len(times), f"{sum(times) / len(times):.1f}", f"{max(times):.1f}")
    print()
    heading("requests", *(verdict.value for verdict in Verdict))
    for kind in sorted({kind for kind, _ in traffic.tally}):
        row(kind, *(traffic.tally[kind, verdict] for verdict in Verdict))
    print()


def main() -> None:
    chosen, began = options(), time.monotonic()
    # So that the processes are stopped then too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    rig = Rig(Path(tempfile.mkdtemp(prefix="usher-drills-")))
    traffic, seconds = Traffic(rig, chosen.seed), defaultdict[str, list[float]](list)
    print(f"seed {chosen.seed}, logs in {rig.folder}", flush=True)
    with contextlib.ExitStack() as stack:
        state = "usher.db"
        if chosen.gateways > 1:
            state, rig.wires["database"] = stack.enter_context(postgres())
        stack.callback(rig.stop)
        rig.start(chosen.gateways, state)
        try:
            drill(rig, traffic, chosen, seconds)
        except Violation as violation:
            with contextlib.suppress(OSError):
                (rig.folder / "status.json").write_text(json.dumps(rig.statuses(), indent=2))
            sys.exit(f"\nVIOLATION with --seed {chosen.seed}; the logs are kept in {rig.folder}\n{violation}")
        finally:
            summarize(traffic, seconds)
    shutil.rmtree(rig.folder)
    print(f"no violation in {chosen.rounds} rounds with --seed {chosen.seed}, in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
