"""Measures usher's CPU for a request and for a streamed chunk, and its memory.

    python3 benches/cost.py
    python3 benches/cost.py --against OTHER_USHER --cpu-only --rounds 5

The first form compares usher with nginx and two LLM routers. The second compares two
usher binaries. usher is measured twice: in front of bare engines, which have no
sidecar, and in front of sidecars. The routers take turns in front of four engines that
do next to nothing. A chunk is one token, and each figure is the median over the rounds.

The script builds usher unless USHER names a binary. It installs what is missing: nginx
and wrk from Debian, and the LLM routers from PyPI.
"""

import argparse
import contextlib
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

import peers
from harness.client import call
from harness.gateway import API_KEY, JOIN_TOKEN
from harness.ports import free_address
from harness.processes import Server
from harness.procfs import cpu_seconds, process_tree, resident_megabytes
from harness.programs import REPOSITORY, USHER, timed_engine
from harness.tables import print_heading, print_row
from harness.testbed import Testbed
from harness.wait import eventually
from peers import MODEL, Router

KIB = 1024
ENGINE_COUNT = 4
WARM_UP_SECONDS = 2
MEASURED_SECONDS = 3
# The time for thousands of streams to open, before memory is read.
STREAM_OPENING_SECONDS = 12
# The JSON around a prompt takes about this many of a request's bytes.
JSON_OVERHEAD_BYTES = 140
# A sidecar logs this once the gateway sends it requests.
READY = "in the pool and ready"

# The names of usher's rows in the table: the gateway in front of bare engines, the
# gateway in front of sidecars, and those four sidecars together (one, when idle).
BARE = "usher"
WITH_SIDECARS = "usher, before sidecars"
SIDECARS = "those sidecars"
# The rows of the binary given with --against start with this.
OTHER = "other: "

# One figure for each row of the table, by the row's name.
Figures = dict[str, float]
# Every round's figure, by the row's name and then the job's name.
Samples = dict[str, dict[str, list[float]]]


@dataclass
class Setup:
    """A router to measure."""

    router: Router
    # If this is set, the engines join through sidecars that run this binary.
    sidecar_binary: str | None = None
    # The name of the row for those sidecars.
    sidecar_row: str = SIDECARS
    sidecar_flags: tuple[str, ...] = ()


def usher_setups(binary: str, prefix: str = "") -> dict[str, Setup]:
    joinable = peers.usher("--join-token", JOIN_TOKEN, binary=binary)
    return {
        prefix + BARE: Setup(peers.usher(binary=binary)),
        prefix + WITH_SIDECARS: Setup(joinable, binary, prefix + SIDECARS),
    }


# The other routers run at their cheapest: round-robin, with no key, no limit and no
# log line for a request. usher runs with its defaults.
SETUPS = {
    "nginx": Setup(peers.nginx()),
    "vllm-router": Setup(peers.vllm_router("round_robin", "--log-level", "warning")),
    "smg": Setup(
        peers.smg(
            "round_robin", "--log-level", "warn", "--max-concurrent-requests", "0"
        )
    ),
    **usher_setups(USHER),
}


@dataclass
class Run:
    """A router that is serving, with its engines."""

    testbed: Testbed
    router: Server
    engines: list[str]
    # The ids of the processes to measure, by the name of their row.
    pids: dict[str, list[int]]

    def read(self, figure_of: Callable[[int], float]) -> Figures:
        """Returns a figure such as CPU time, summed over each row's processes."""
        return {row: sum(map(figure_of, pids)) for row, pids in self.pids.items()}

    def engine_total(self, counter: str) -> int:
        """Returns the "requests" or "tokens" that the engines have counted so far."""
        return sum(call(f"http://{engine}/record")[counter] for engine in self.engines)

    def warn(self, problem: str) -> None:
        print(f"{', '.join(self.pids)}: {problem}", flush=True)

    @contextlib.contextmanager
    def under_load(
        self, connections: int, size: int, stream: bool, seconds: int
    ) -> Iterator[None]:
        """Runs wrk for `seconds`, with requests of about `size` bytes."""
        (self.testbed.folder / "load.lua").write_text(wrk_script(size, stream))
        flags = f"-t1 -c{connections} -d{seconds}s --timeout 300s -s load.lua"
        with self.testbed.start("wrk", *flags.split(), self.router.url) as wrk:
            yield
            wrk.wait(60)
        if errors := re.findall("(?:Non-2xx|Socket errors).*", wrk.log.read_text()):
            self.warn(f"not every request succeeded: {errors}")

    def microseconds_for_each(
        self, counter: str, connections: int, size: int, stream: bool
    ) -> Figures:
        """Returns the CPU time under load, divided by an engine counter's rise."""
        seconds = WARM_UP_SECONDS + MEASURED_SECONDS + 1
        with self.under_load(connections, size, stream, seconds):
            time.sleep(WARM_UP_SECONDS)
            count_before = self.engine_total(counter)
            cpu_before = self.read(cpu_seconds)
            time.sleep(MEASURED_SECONDS)
            count = self.engine_total(counter) - count_before
            cpu_after = self.read(cpu_seconds)
        return {
            row: (cpu_after[row] - cpu_before[row]) * 1e6 / count for row in self.pids
        }

    def microseconds_for_a_request(self, size: int) -> Figures:
        return self.microseconds_for_each(
            "requests", connections=32, size=size, stream=False
        )

    def microseconds_for_a_chunk(self) -> Figures:
        return self.microseconds_for_each(
            "tokens", connections=256, size=KIB, stream=True
        )

    def megabytes_with_streams(self, streams: int) -> Figures:
        seconds = STREAM_OPENING_SECONDS + 2
        with self.under_load(streams, size=KIB, stream=True, seconds=seconds):
            time.sleep(STREAM_OPENING_SECONDS)
            reached = self.engine_total("requests")
            if reached < streams:
                self.warn(f"only {reached} streams have reached an engine")
            return self.read(resident_megabytes)

    def megabytes_idle(self) -> Figures:
        """Returns the mean memory of one process of each row."""
        totals = self.read(resident_megabytes)
        return {row: total / len(self.pids[row]) for row, total in totals.items()}


@dataclass
class Job:
    """One column of the table."""

    unit: str
    # The arguments of benches/timed_engine.rs: the milliseconds between tokens, and
    # `in-steps` if all streams get their tokens together.
    engine_arguments: str
    measure: Callable[[Run], Figures]


CPU_JOBS = {
    "1 KB request": Job("µs", "", lambda run: run.microseconds_for_a_request(KIB)),
    "32 KB request": Job(
        "µs", "", lambda run: run.microseconds_for_a_request(32 * KIB)
    ),
    "chunk, in batches": Job("µs", "25 in-steps", Run.microseconds_for_a_chunk),
    "chunk, scattered": Job("µs", "25", Run.microseconds_for_a_chunk),
}
JOBS = {
    **CPU_JOBS,
    "5,000 streams": Job("MB", "1000", lambda run: run.megabytes_with_streams(5000)),
    "idle": Job("MB", "", Run.megabytes_idle),
}


def chat_body(size: int, stream: bool) -> str:
    """Returns a chat request of about `size` bytes, whose prompt starts with NUMBER.

    The prompt is like real prose in JSON, with an escape every 80 bytes or so.
    """
    plain = "the worker answers a request of tokens, while each gateway".split() * 2
    vocabulary = [*plain, "ends.\n"] * 4 + ['"this"']
    words = random.Random(1).choices(vocabulary, k=size)
    text = " ".join(words)[: size - JSON_OVERHEAD_BYTES]
    messages = [{"role": "user", "content": f"NUMBER {text}"}]
    body = {"model": MODEL, "messages": messages, "max_tokens": 200, "stream": stream}
    return json.dumps(body)


def wrk_script(size: int, stream: bool) -> str:
    """Returns wrk's Lua script. It numbers the prompts, so no two share a prefix."""
    before_number, after_number = chat_body(size, stream).split("NUMBER")
    script = f"""
        local headers = {{
            ["Content-Type"] = "application/json",
            Authorization = "Bearer {API_KEY}",
        }}
        local count = 0
        function request()
            count = count + 1
            local body = [=[{before_number}]=] .. count .. [=[{after_number}]=]
            return wrk.format("POST", "/v1/chat/completions", headers, body)
        end
    """
    if stream:
        # A random pause before each request keeps the streams out of step.
        script += "function delay() return math.random(0, 1000) end"
    return script


def measure(name: str, setup: Setup, job: Job) -> Figures:
    """Starts new engines and a new router, and returns one job's figures for them."""
    engines = [free_address() for _ in range(ENGINE_COUNT)]
    with Testbed() as testbed:
        for engine in engines:
            testbed.start(timed_engine(), engine, *job.engine_arguments.split())
        bare_engines = [] if setup.sidecar_binary else engines
        router = peers.start(setup.router, bare_engines, testbed)
        sidecars = []
        if setup.sidecar_binary:
            for engine in engines:
                sidecar = testbed.start_sidecar(
                    router.url,
                    engine,
                    *setup.sidecar_flags,
                    binary=setup.sidecar_binary,
                    endpoint=MODEL,
                )
                sidecars.append(sidecar)
        peers.wait_until_serving(router)
        # One engine serves by now. The pause lets the router find the others too.
        time.sleep(1)
        pids = {name: process_tree(router.process.pid)}
        if sidecars:
            # A sidecar that started before the gateway joins only at its second try.
            eventually(lambda: all(READY in each.log.read_text() for each in sidecars))
            pids[setup.sidecar_row] = [sidecar.process.pid for sidecar in sidecars]
        return job.measure(Run(testbed, router, engines, pids))


def measure_in_turns(
    setups: dict[str, Setup], jobs: dict[str, Job], rounds: int
) -> Samples:
    samples: Samples = defaultdict(lambda: defaultdict(list))
    order = list(setups)
    for _ in range(rounds):
        for job in jobs:
            for name in order:
                for row, figure in measure(name, setups[name], jobs[job]).items():
                    samples[row][job].append(figure)
                    progress = f"{row}, {job}: {figure:.1f} {jobs[job].unit}"
                    print(progress, file=sys.stderr)
        # The order alternates, so that a machine that drifts favours no router.
        order.reverse()
    return samples


def print_ratios_to_peers(samples: Samples, jobs: list[str]) -> None:
    for label, others in [
        ("nginx", ["nginx"]),
        ("the better LLM router", ["vllm-router", "smg"]),
    ]:
        if not all(row in samples for row in [BARE, *others]):
            continue
        cells = []
        for job in jobs:
            best = min(statistics.median(samples[row][job]) for row in others)
            cells.append(f"{statistics.median(samples[BARE][job]) / best:.2f}")
        print_row(f"usher ÷ {label}", *cells)


def median_and_range(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"


def print_ratios_to_other_binary(samples: Samples, jobs: list[str]) -> None:
    """Prints the median and the range of the ratios, taken within each round."""
    for row in [BARE, WITH_SIDECARS, SIDECARS]:
        if OTHER + row not in samples:
            continue
        cells = []
        for job in jobs:
            pairs = zip(samples[row][job], samples[OTHER + row][job], strict=True)
            cells.append(median_and_range([own / other for own, other in pairs]))
        print_row(f"{row} ÷ other", *cells)


def install_and_build(needs_nginx: bool) -> None:
    packages = ["wrk", "nginx"] if needs_nginx else ["wrk"]
    if missing := [package for package in packages if not shutil.which(package)]:
        install = "apt-get install -qq -y --no-install-recommends".split()
        subprocess.run([*install, *missing], check=True)
    if "USHER" not in os.environ:
        build = "cargo build --release --locked".split()
        subprocess.run(build, cwd=REPOSITORY, check=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3, help="3 by default")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=SETUPS,
        metavar="NAME",
        help=f"measure only these routers, out of: {'; '.join(SETUPS)}",
    )
    parser.add_argument(
        "--jobs",
        default="",
        metavar="START,…",
        help=f"run only the jobs whose names start so, out of: {'; '.join(JOBS)}",
    )
    parser.add_argument(
        "--cpu-only", action="store_true", help="run only the requests and the chunks"
    )
    parser.add_argument(
        "--against",
        type=os.path.abspath,
        metavar="PATH",
        help="compare with this usher binary, in place of the other routers",
    )
    options = parser.parse_args()
    if options.against and not os.access(options.against, os.X_OK):
        parser.error(f"--against: {options.against} is not a program")
    if options.against and not set(options.only or []) <= {BARE, WITH_SIDECARS}:
        parser.error(f"with --against, --only takes '{BARE}' or '{WITH_SIDECARS}'")
    return options


def choose_setups(only: list[str] | None, against: str | None) -> dict[str, Setup]:
    if not against:
        return {name: SETUPS[name] for name in SETUPS if not only or name in only}
    others = usher_setups(against, OTHER)
    setups = {}
    # The two binaries of a comparison run one right after the other.
    for name in only or [BARE, WITH_SIDECARS]:
        setups[name] = SETUPS[name]
        setups[OTHER + name] = others[OTHER + name]
    return setups


def main() -> None:
    options = parse_options()
    setups = choose_setups(options.only, options.against)
    offered_jobs = CPU_JOBS if options.cpu_only else JOBS
    job_starts = tuple(options.jobs.split(","))
    jobs = [job for job in offered_jobs if job.startswith(job_starts)]
    install_and_build(needs_nginx="nginx" in setups)

    samples = measure_in_turns(setups, {job: JOBS[job] for job in jobs}, options.rounds)

    print_heading("", *(f"{job}, {JOBS[job].unit}" for job in jobs))
    for row, by_job in samples.items():
        print_row(row, *(f"{statistics.median(by_job[job]):.1f}" for job in jobs))
    print_ratios_to_peers(samples, jobs)
    print_ratios_to_other_binary(samples, jobs)


if __name__ == "__main__":
    main()
