"""Looks for leaks, under steady load and while workers come and go.

    cargo build --release && python3 tests/soak.py [MINUTES]

The run takes 20 minutes by default, and repeats one cycle of 30 s. It samples memory,
file descriptors, threads, async tasks and metric series once a second.

The first half of the run lets bounded buffers fill. A figure then counts as level if
the last quarter is no higher than the third, apart from some slack. Memory is compared
by its mean. Counts swing with the load, so they are compared by their minimum, which a
leak would lift. Once everything is at rest, descriptors, threads and tasks have to be
back where they started, again with some slack. The keys' usage has to be right too, as
soak_books.py describes.
"""

import contextlib
import re
import secrets
import signal
import statistics
import sys
import time
from collections.abc import Iterator

from harness.client import call
from harness.gateway import API_KEY, secret_of
from harness.processes import Process, Server
from harness.procfs import descriptor_count, resident_megabytes, thread_count
from harness.tables import TargetTable
from harness.testbed import Testbed, bare_engine_table, simulated_engine_command
from harness.wait import comes_true
from soak_books import SoakBooks, work_of

DEFAULT_MINUTES = 20
CYCLE_SECONDS = 30
# One bare engine (an engine with no sidecar) and one sidecar stay for the whole run.
PERMANENT_WORKERS = 2
# A step is the simulated engine's time for each token. The permanent workers are faster
# than the temporary ones, so that they get most prompts. Otherwise the gateway's record
# of cached prompts would not fill, since a worker that leaves takes its part with it.
PERMANENT_STEP_MS = 20
PERMANENT_STEP = f"{PERMANENT_STEP_MS}ms"
TEMPORARY_STEP = "30ms"
ENGINE_FLAGS = """
    --api openai --tokens-per-event 4
    --per-request 0 --per-prefill-token 0 --cache-tokens 0
""".split()

# Most of these clients leave in mid-stream. A few finish, because `usher load` gives up
# if no request succeeds.
IMPATIENT = "--rate 2 --input-tokens 50 --max-tokens lognormal:4,1.2 --timeout 300ms"
# The flags of each load, by the name of its API key.
PROXY_LOADS = {
    # These long prompts fill the record of cached prompts in about 9,000 requests.
    "proxy": "--rate 40 --input-tokens 3000 --max-tokens 8",
    "proxy-impatient": IMPATIENT,
}
TICKET_LOADS = {
    "tickets": "--rate 10 --input-tokens 50 --max-tokens 8",
    "tickets-plain": (
        "--rate 2 --input-tokens 50 --max-tokens 8 --no-stream --ticket-form flat"
    ),
    "tickets-impatient": IMPATIENT,
}
# This burst makes the endpoint `elastic` launch workers, which it then retires. Its
# timeout makes it end within its cycle.
ELASTIC_LOAD = "--rate 55 --duration 15s --timeout 14s --input-tokens 20 --max-tokens 4"
# Each kind of bad request is sent this many times a second, so that the gateway's
# 10,000 records of errors are full within the first half of the run.
REFUSED_ROUNDS = 5
# At rest, a count may be this far above its value at the start.
SLACK_AT_REST = 3

# The figures at one moment, by name.
Sample = dict[str, float]


class Soak:
    def __init__(self, testbed: Testbed) -> None:
        self.testbed = testbed
        self.books = SoakBooks(testbed.folder, PERMANENT_STEP_MS)
        self.engines: list[Server] = []
        self.loads: list[Process] = []
        self.permanent_bare_engine = self.start_engine(PERMANENT_STEP)
        self.temporary_bare_engine = self.start_engine(TEMPORARY_STEP)
        self.write_config([self.permanent_bare_engine])
        self.gateway = testbed.start_gateway()
        failing = self.start_engine(PERMANENT_STEP, "--faults", '{"fail_every":50}')
        self.permanent_sidecar = self.start_sidecar(failing)
        # Each cycle puts a new sidecar in front of each of these engines.
        self.engine_of_leaving_sidecar = self.start_engine(TEMPORARY_STEP)
        self.engine_of_killed_sidecar = self.start_engine(TEMPORARY_STEP)
        self.gateway.wait_for_workers(PERMANENT_WORKERS)

    def start_engine(self, step: str, *flags: str) -> Server:
        self.engines.append(
            self.testbed.start_engine(*ENGINE_FLAGS, "--step", step, *flags)
        )
        return self.engines[-1]

    def start_sidecar(self, engine: Server, *flags: str) -> Server:
        gateway_url = self.gateway.url
        return self.testbed.start_sidecar(gateway_url, engine.url, "--slots=16", *flags)

    def start_load(self, key: str, target: list[str], flags: str) -> Process:
        record = f"--per-request={self.books.new_file(key)}"
        load = self.testbed.start_load(*target, "--threads=1", record, *flags.split())
        self.loads.append(load)
        return load

    def write_config(self, bare_engines: list[Server]) -> None:
        tables = [
            bare_engine_table(engine.url, "slots = 16") for engine in bare_engines
        ]
        rest = f"""
            {"".join(tables)}
            [[endpoints]]
            name = "elastic"
            [endpoints.scaling]
            idle_after = "5s"
            scale_down_after = "5s"
            benchmark = false
            [[endpoints.groups]]
            name = "local"
            provider = "process"
            command = {simulated_engine_command("--tokens-per-event", "8")}
            price = 1
            slots = 4
            max_workers = 2
        """
        keys = [*PROXY_LOADS, *TICKET_LOADS, "elastic"]
        self.testbed.write_config(rest, more_keys=keys)

    def reload(self, bare_engines: list[Server]) -> None:
        self.write_config(bare_engines)
        self.gateway.process.send_signal(signal.SIGHUP)

    def cycle(self) -> Iterator[int]:
        """Plays one cycle. Each `yield` waits until that second of the cycle."""
        faults_url = f"{self.temporary_bare_engine.url}/sim/faults"
        target = self.gateway.proxy_flags("elastic", secret_of("elastic"))
        self.start_load("elastic", target, ELASTIC_LOAD)
        leaving_sidecar = self.start_sidecar(self.engine_of_leaving_sidecar)
        yield 3
        killed_sidecar = self.start_sidecar(self.engine_of_killed_sidecar, "--relay")
        yield 6
        self.reload([self.permanent_bare_engine, self.temporary_bare_engine])
        yield 12
        leaving_sidecar.process.terminate()
        # For 3 s, this engine breaks its streams off.
        call(faults_url, {"cut_after": 4})
        yield 15
        call(faults_url, {})
        yield 19
        # Requests take under 0.5 s, so these include all that ended in the last 0.5 s.
        earlier_work = work_of(self.engine_of_killed_sidecar)
        yield 20
        killed_sidecar.process.kill_group()
        self.books.unreported += work_of(self.engine_of_killed_sidecar) - earlier_work
        yield 23
        self.reload([self.permanent_bare_engine])
        yield CYCLE_SECONDS
        leaving_sidecar.process.kill_group()

    def send_bad_requests(self) -> None:
        """Sends requests that are refused, and one whose ticket is never used.

        The name is new each time, so that a label or table that kept names would grow.
        """
        name = secrets.token_hex(8)
        refused: list[tuple[str, object, str]] = [
            ("/v1/completions", {"model": name, "prompt": "x"}, API_KEY),
            ("/v1/completions", {"model": "llm", "prompt": "x"}, name),
            ("/v1/completions", {"model": "llm", "prompt": 0}, API_KEY),
            ("/route/", {"endpoint": name}, API_KEY),
            ("/route/", [], API_KEY),
            (f"/{name}", {}, API_KEY),
        ]
        unused = ("/route/", {"endpoint": "llm", "prefix": name}, API_KEY)
        for path, body, key in [*refused * REFUSED_ROUNDS, unused]:
            with contextlib.suppress(OSError):
                call(self.gateway.url + path, body, key)

    def sample(self) -> Sample:
        metrics = self.gateway.metrics()
        sample: Sample = {
            "gateway: metric series": len(metrics),
            "gateway: tasks": metrics["usher_tasks"],
        }
        for server in [self.gateway, self.permanent_sidecar]:
            pid = server.process.pid
            sample[f"{server.name}: MB"] = resident_megabytes(pid)
            sample[f"{server.name}: descriptors"] = descriptor_count(pid)
            sample[f"{server.name}: threads"] = thread_count(pid)
        return sample

    def run(self, cycles: int) -> list[Sample]:
        """Runs the cycles under load, and returns a sample for each second."""
        duration = f" --duration {(cycles + 1) * CYCLE_SECONDS}s"
        loads = []
        for key, flags in PROXY_LOADS.items():
            target = self.gateway.proxy_flags(key=secret_of(key))
            loads.append(self.start_load(key, target, flags + duration))
        for key, flags in TICKET_LOADS.items():
            target = self.gateway.ticket_flags(key=secret_of(key))
            loads.append(self.start_load(key, target, flags + duration))

        samples: list[Sample] = []
        start = time.monotonic()
        for cycle_number in range(cycles):
            for second in self.cycle():
                while len(samples) < cycle_number * CYCLE_SECONDS + second:
                    next_sample_at = start + len(samples) + 1
                    time.sleep(max(0, next_sample_at - time.monotonic()))
                    samples.append(self.sample())
                    self.send_bad_requests()
                if any(load.poll() is not None for load in loads):
                    raise RuntimeError("a load has ended early")
        # A load that is interrupted finishes its requests, and writes its results.
        for load in loads:
            load.send_signal(signal.SIGINT)
        for load in self.loads:
            load.wait(90)
        return samples

    def count_leftovers(self) -> int:
        """Counts open requests, workers that should be gone, and their series."""
        workers = self.gateway.workers()
        open_requests = int(sum(worker["in_flight"] for worker in workers))
        extra_workers = abs(len(workers) - PERMANENT_WORKERS)
        in_metrics = set(re.findall(r'worker="(.*?)"', "".join(self.gateway.metrics())))
        only_in_metrics = in_metrics - {worker["id"] for worker in workers}
        return open_requests + extra_workers + len(only_in_metrics)


def judge_figure(
    table: TargetTable, name: str, values: list[float], before: float, after: float
) -> None:
    """Prints a figure's row. `before` and `after` are its values at rest."""
    size = len(values) // 4
    quarters = [values[index * size : (index + 1) * size] for index in range(4)]
    is_memory = name.endswith("MB")
    level_of = statistics.fmean if is_memory else min
    levels = [level_of(quarter) for quarter in quarters]
    _, _, third, last = levels

    # The allocator keeps its pages, and a counter that has been used keeps its series.
    # So only the other figures have to come back down. More slack in a threshold would
    # give fewer false alarms, and hide slower leaks.
    if is_memory:
        misses = {"rising": last > 1.02 * third + 0.5}
    elif "series" in name:
        misses = {"rising": last > third + 3}
    else:
        misses = {
            "rising": last > 1.1 * third + 2,
            "not given back": after > before + SLACK_AT_REST,
        }
    decimals = 1 if is_memory else 0
    figures = [before, *levels, max(values), after]
    cells = [f"{figure:.{decimals}f}" for figure in figures]
    table.print_row(name, *cells, misses=misses)


def judge_work(soak: Soak, cycles: int) -> TargetTable:
    """Prints whether each kind of event happened often enough for a leak to show."""
    table = TargetTable("what", "count")
    for name, metric, label in [
        ("requests completed", "usher_requests_total", '"completed"'),
        ("cancelled", "usher_requests_total", '"cancelled"'),
        ("failed at a worker", "usher_requests_total", '"failed"'),
        ("retried", "usher_retries_total", '"made"'),
        ("workers launched", "usher_group_launches_total", ""),
    ]:
        count = soak.gateway.metric_sum(metric, label)
        misses = {"too few to show anything": count < cycles / 2}
        table.print_row(name, f"{count:,.0f}", misses=misses)
    leftovers = soak.count_leftovers()
    table.print_row(
        "open requests, departed workers and their series, at rest",
        leftovers,
        misses={"left over": leftovers > 0},
    )
    return table


def main() -> None:
    minutes = float(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_MINUTES
    # Each quarter of the run needs at least one whole cycle.
    cycles = max(4, round(minutes * 60 / CYCLE_SECONDS))
    with Testbed() as testbed:
        soak = Soak(testbed)
        time.sleep(2)
        before = soak.sample()
        samples = soak.run(cycles)
        # The gateway forgets a killed sidecar only after a minute.
        comes_true(lambda: soak.count_leftovers() == 0, timeout=90, interval=1)
        after = soak.sample()

        quarters = [f"quarter {number}" for number in range(1, 5)]
        figures = TargetTable(
            "figure", "at the start", *quarters, "highest", "at rest afterwards"
        )
        for name in sorted(before):
            values = [sample[name] for sample in samples]
            judge_figure(figures, name, values, before[name], after[name])
        print()
        work = judge_work(soak, cycles)
        print()
        books = soak.books.judge(soak.gateway, soak.engines)
    if figures.has_missed or work.has_missed or books.has_missed:
        sys.exit(1)


if __name__ == "__main__":
    main()
