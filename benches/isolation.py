"""Has one API key behave badly, and measures what that costs a second key.

    cargo build --release && python3 benches/isolation.py [--only TEXT]

Each way of behaving badly gets a new pool: a gateway and four simulated engines of four
slots, of which two are bare and two have a sidecar. Neither key has any limit. The good
key has a caller for each slot, which asks the proxy for 20 tokens again and again, on a
new connection each time. The bad key begins after two seconds.

The baseline is the same run without the bad key. The good key then fills the pool, so
its whole answers a second are the pool's throughput, and half of that is its fair
share. Beside the bad key it has to get at least 80% of that share, counted over the
same span, and every one of its requests has to succeed. A run takes under five minutes.
"""

import argparse
import contextlib
import http.client
import itertools
import multiprocessing
import os
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from bad_key import (
    CHAT,
    KEY_NAME,
    MAX_CONNECTIONS,
    OUTPUT_TOKENS,
    WAYS,
    BadKey,
    chat_body,
)
from harness import paced_engine
from harness.gateway import API_KEY, Gateway
from harness.paced_engine import SLOTS, TOKEN, TOKEN_SECONDS
from harness.ports import free_address, port_of
from harness.processes import Server
from harness.procfs import cpu_seconds, peak_resident_megabytes
from harness.tables import TargetTable
from harness.testbed import Testbed, bare_engine_table, wait_until_healthy

BARE_ENGINES = 2
SIDECARS = 2
GOOD_CALLERS = (BARE_ENGINES + SIDECARS) * SLOTS
# The requests a second that the engines could serve if no slot were ever empty.
CAPACITY = GOOD_CALLERS / (OUTPUT_TOKENS * TOKEN_SECONDS)
# Every fourth good request has this much white space in its body, which makes it an
# upload of some size without making its prompt longer.
PADDING_BYTES = 100_000

# The good key runs alone at first. The count begins once the bad key has got going.
ALONE_SECONDS = 2
ONSET_SECONDS = 4
COUNTED_SECONDS = 20
# A good request is lost if it gets nothing for this long.
TIMEOUT_SECONDS = 20
# The number of pools that run at once.
POOLS = 3

MIN_SHARE_OF_FAIR_SHARE = 0.8
# Below this share of CAPACITY, the baseline measures a busy machine and not the pool.
MIN_BASELINE_SHARE = 0.85


@dataclass
class Result:
    # The monotonic end and the length in seconds of each whole answer.
    answers: list[tuple[float, float]] = field(default_factory=list)
    # The good key's lost requests, by what became of them.
    lost: Counter[str] = field(default_factory=Counter)
    answers_per_second: float = 0
    bad_counts: Counter[str] = field(default_factory=Counter)
    peak_megabytes: float = 0
    # The cores that the gateway used, and the share of the whole machine that was idle.
    gateway_cores: float = 0
    idle_share: float = 0


def start_pool(testbed: Testbed) -> Gateway:
    engines = []
    for _ in range(BARE_ENGINES + SIDECARS):
        address = free_address()
        command = [sys.executable, "-IS", paced_engine.__file__, port_of(address)]
        engines.append(Server(testbed, "engine", address, command).start())
    for engine in engines:
        wait_until_healthy(engine)
    tables = [
        bare_engine_table(engine.url, f"slots = {SLOTS}")
        for engine in engines[:BARE_ENGINES]
    ]
    limits = f"limits = {{ connections = {MAX_CONNECTIONS} }}"
    testbed.write_config("".join(tables), top=limits, more_keys=[KEY_NAME])
    gateway = testbed.start_gateway()
    for engine in engines[BARE_ENGINES:]:
        testbed.start_sidecar(gateway.url, engine.url, "--slots", SLOTS)
    gateway.wait_for_workers(len(engines))
    return gateway


def ask(address: str, number: int) -> str:
    """Sends one of the good key's requests, and returns any problem with it."""
    body = chat_body(stream=number % 2 == 0)
    if number % 4 == 0:
        body += b" " * PADDING_BYTES
    connection = http.client.HTTPConnection(address, timeout=TIMEOUT_SECONDS)
    try:
        with contextlib.closing(connection):
            connection.request(
                "POST", CHAT, body, {"authorization": f"Bearer {API_KEY}"}
            )
            response = connection.getresponse()
            answer = response.read().decode()
    except (OSError, http.client.HTTPException) as error:
        return type(error).__name__
    if response.status != 200:
        return str(response.status)
    # The engine gives its text in two fields, for chats and for completions.
    return "" if answer.count(TOKEN) == 2 * OUTPUT_TOKENS else "cut"


def call_steadily(
    address: str, first: int, stop: threading.Event, result: Result
) -> None:
    # The callers begin in turn, so that their answers do not all end at once.
    stop.wait(first / CAPACITY)
    for number in itertools.count(first):
        if stop.is_set():
            return
        start = time.monotonic()
        if problem := ask(address, number):
            result.lost[problem] += 1
            stop.wait(0.2)
        else:
            end = time.monotonic()
            result.answers.append((end, end - start))


def idle_seconds() -> float:
    """Returns how long the machine's average core has been idle since it started."""
    return float(Path("/proc/uptime").read_text().split()[1]) / (os.cpu_count() or 1)


def run(way: str | None) -> Result:
    """Runs one way of behaving badly, or the baseline."""
    result = Result()
    stop = threading.Event()
    with Testbed() as testbed, ThreadPoolExecutor(GOOD_CALLERS) as threads:
        gateway = start_pool(testbed)
        callers = [
            threads.submit(call_steadily, gateway.address, index, stop, result)
            for index in range(GOOD_CALLERS)
        ]
        with contextlib.ExitStack() as stack:
            stack.callback(stop.set)
            time.sleep(ALONE_SECONDS)
            if way:
                bad_key = stack.enter_context(BadKey(gateway.address, WAYS[way]))
                result.bad_counts = bad_key.counts
            time.sleep(ONSET_SECONDS)
            start = time.monotonic()
            cpu_before, idle_before = cpu_seconds(gateway.process.pid), idle_seconds()
            time.sleep(COUNTED_SECONDS)
            cpu_used = cpu_seconds(gateway.process.pid) - cpu_before
            result.gateway_cores = cpu_used / COUNTED_SECONDS
            result.idle_share = (idle_seconds() - idle_before) / COUNTED_SECONDS
            stop.set()
        for caller in callers:
            caller.result()
        result.peak_megabytes = peak_resident_megabytes(gateway.process.pid)
    counted = [end for end, _ in result.answers if 0 <= end - start < COUNTED_SECONDS]
    result.answers_per_second = len(counted) / COUNTED_SECONDS
    return result


def describe(counts: Counter[str]) -> str:
    return (
        ", ".join(f"{name}: {count}" for name, count in sorted(counts.items())) or "0"
    )


def print_result(
    table: TargetTable,
    name: str,
    result: Result,
    fair_share: float,
    misses: dict[str, bool],
) -> None:
    longest = max((seconds for _, seconds in result.answers), default=0)
    table.print_row(
        name,
        describe(result.bad_counts),
        f"{result.answers_per_second:.1f}",
        f"{result.answers_per_second / fair_share:.0%}",
        describe(result.lost),
        f"{longest:.1f} s",
        f"{result.peak_megabytes:.0f} MB, {result.gateway_cores:.2f} cores",
        f"{result.idle_share:.0%}",
        misses={"lost requests": bool(result.lost), **misses},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="only ways with this in their name"
    )
    only = parser.parse_args().only
    ways = [way for way in WAYS if only in way]
    if not ways:
        parser.error(f"--only fits none of: {', '.join(WAYS)}")

    # The baseline runs alone, so that no other pool can lower it.
    baseline = run(None)
    fair_share = baseline.answers_per_second / 2
    if not fair_share:
        sys.exit(f"the baseline got no answer: {describe(baseline.lost)}")
    table = TargetTable(
        *["the bad key", "its connections, and answers by status"],
        *["good answers a second", "of the fair share", "good requests lost"],
        *["slowest good answer", "the gateway's peak memory, and CPU", "machine idle"],
    )
    is_slow = baseline.answers_per_second < MIN_BASELINE_SHARE * CAPACITY
    print_result(table, "absent", baseline, fair_share, {"a busy machine": is_slow})
    # A forked process would try the same ports as its siblings.
    with ProcessPoolExecutor(POOLS, multiprocessing.get_context("spawn")) as processes:
        for way, result in zip(ways, processes.map(run, ways), strict=True):
            is_short = result.answers_per_second < MIN_SHARE_OF_FAIR_SHARE * fair_share
            print_result(table, way, result, fair_share, {"share": is_short})
    if table.has_missed:
        sys.exit(1)


if __name__ == "__main__":
    main()
