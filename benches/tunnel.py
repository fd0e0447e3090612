"""Measures what distance and a tunnel cost: requests a second, and CPU for a chunk.

    python3 benches/tunnel.py                      # both tables, in about four minutes
    python3 benches/tunnel.py distance
    python3 benches/tunnel.py cpu --rounds 5

`distance` keeps one worker of 8 slots busy through the proxy. A forwarder delays all
bytes between the gateway and the sidecar, though not TCP's handshake. `cpu` measures
the gateway and four sidecars together as benches/cost.py does, with 1,000 streams open.
Direct sidecars and tunnels take turns, and each figure is the median over the rounds.

The script builds usher unless USHER names a binary, and installs wrk if it is missing.
It exits with an error if a row misses its target.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

import cost
import peers
from harness.forwarder import Forwarder
from harness.gateway import JOIN_TOKEN, QUICK_START_FLAGS, Gateway
from harness.ports import free_address
from harness.procfs import peer_ports
from harness.programs import USHER
from harness.tables import TargetTable
from harness.testbed import Testbed
from harness.wait import eventually

SLOTS = 8
STEP_SECONDS = 0.02
# These are enough callers that the gateway's queue is never empty.
CALLERS = 6 * SLOTS
FAR_SECONDS = 0.15
MEASURED_SECONDS = 15
# The target for requests of 1 s, of which a worker nearby serves 8 a second.
LEAST_FAR_RATE = 7

STREAMS = 1000
# At this pace the streams bring 10,000 chunks a second, which leaves two cores some
# idle time. On a busy machine chunks pile up, and each one then looks cheaper.
TOKEN_MILLISECONDS = 100
MOST_CPU_RATIO = 1.3

DIRECT = "direct"
TUNNEL = "tunnel"


def start_worker_at_a_distance(testbed: Testbed, way: str, delay: float) -> Gateway:
    """Returns a gateway whose one worker is `delay` seconds away in each direction."""

    def delayed_url(address: str) -> str:
        return testbed.enter_context(Forwarder(address, delay_seconds=delay)).url

    gateway_address, sidecar_address = free_address(), free_address()
    gateway_url = delayed_url(gateway_address)
    # A sidecar goes to the address that its gateway advertises.
    gateway = testbed.start_gateway(
        *QUICK_START_FLAGS, "--advertise", gateway_url, address=gateway_address
    )
    timing = f"--step {STEP_SECONDS}s --per-request 0 --per-prefill-token 0"
    engine = testbed.start_engine("--slots", SLOTS, *timing.split())
    if way == TUNNEL:
        flags = ["--tunnel"]
    else:
        flags = ["--advertise", delayed_url(sidecar_address)]
    sidecar = testbed.new_sidecar(
        gateway_url, engine.url, "--slots", SLOTS, *flags, address=sidecar_address
    ).start()
    gateway.wait_for_workers(1)
    if gateway.port in peer_ports(sidecar.process.pid):
        raise RuntimeError("the sidecar has found a way around the delay")
    return gateway


def requests_a_second(way: str, delay: float, request_seconds: float) -> float:
    """Returns the steady rate of whole answers, which leaves out the start and end."""
    with Testbed() as testbed:
        gateway = start_worker_at_a_distance(testbed, way, delay)
        tokens = round(request_seconds / STEP_SECONDS)
        flags = f"--concurrency {CALLERS} --duration 10m --max-tokens {tokens}"
        testbed.start_load(*gateway.proxy_flags(), *flags.split())

        def completed() -> float:
            return gateway.metric_sum("usher_requests_total", 'outcome="completed"')

        eventually(lambda: completed() >= 3 * SLOTS)
        count_before = completed()
        time.sleep(MEASURED_SECONDS)
        return (completed() - count_before) / MEASURED_SECONDS


def compare_distances() -> bool:
    """Prints the table of request rates, and returns whether it met its targets."""
    table = TargetTable("worker", "each way", "1 s requests", "0.1 s requests")
    for way in [DIRECT, TUNNEL]:
        for delay in [0, FAR_SECONDS]:
            long, short = (requests_a_second(way, delay, s) for s in [1, 0.1])
            misses = {f"{LEAST_FAR_RATE} a second": long < LEAST_FAR_RATE}
            cells = [f"{delay * 1e3:.0f} ms", f"{long:.1f}/s", f"{short:.1f}/s"]
            table.print_row(way, *cells, misses=misses if delay else {})
    return not table.has_missed


def microseconds_for_a_chunk(run: cost.Run) -> cost.Figures:
    figures = run.microseconds_for_each("tokens", STREAMS, cost.KIB, stream=True)
    # No stream ends within a measurement, so each request is one that was open.
    if (opened := run.engine_total("requests")) < STREAMS:
        raise RuntimeError(f"only {opened} streams have reached an engine")
    return figures


def compare_cpu(rounds: int) -> bool:
    """Prints the table of CPU for a chunk, and returns whether it met its target."""
    gateway = peers.usher("--join-token", JOIN_TOKEN)
    setups = {
        way: cost.Setup(gateway, USHER, f"{way} sidecars", flags)
        for way, flags in [(DIRECT, ()), (TUNNEL, ("--tunnel",))]
    }
    jobs = {
        name: cost.Job("µs", f"{TOKEN_MILLISECONDS} {pace}", microseconds_for_a_chunk)
        for name, pace in [("in batches", "in-steps"), ("scattered", "")]
    }
    samples = cost.measure_in_turns(setups, jobs, rounds)

    columns = [f"{way}: gateway + sidecars, µs" for way in setups]
    table = TargetTable("chunks", *columns, "tunnel ÷ direct")
    for job in jobs:
        cells, totals = [], []
        for way, setup in setups.items():
            parts = [samples[row][job] for row in [way, setup.sidecar_row]]
            cells.append(" + ".join(f"{statistics.median(p):.1f}" for p in parts))
            totals.append([sum(pair) for pair in zip(*parts, strict=True)])
        ratios = [tunnel / direct for direct, tunnel in zip(*totals, strict=True)]
        misses = {f"{MOST_CPU_RATIO}×": statistics.median(ratios) > MOST_CPU_RATIO}
        table.print_row(job, *cells, cost.median_and_range(ratios), misses=misses)
    return not table.has_missed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("only", nargs="?", choices=["distance", "cpu"])
    parser.add_argument("--rounds", type=int, default=3, help="for `cpu`; 3 by default")
    options = parser.parse_args()
    cost.install_and_build(needs_nginx=False)

    verdicts = []
    if options.only != "cpu":
        verdicts.append(compare_distances())
        print()
    if options.only != "distance":
        verdicts.append(compare_cpu(options.rounds))
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
