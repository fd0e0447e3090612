"""What a request, a streamed chunk and an open stream cost usher, beside nginx and two LLM routers.

    python3 benches/cost.py [--rounds N] [--only NAME…] [--jobs JOB,…]

It builds usher unless USHER names a binary, and installs what is missing: nginx and wrk from Debian, and the routers
from PyPI. They take turns before the same four engines, which do next to nothing.
"""

import argparse
import contextlib
import json
import os
import random
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import peers
from common import (
    ROOT,
    USHER,
    call,
    cpu_seconds,
    family,
    free_address,
    heading,
    resident_megabytes,
    row,
    running,
    timed_engine,
)
from peers import KEY, MODEL, Router

ENGINES, WARM_UP, SECONDS = 4, 2, 3
BEFORE_SIDECARS, SIDECARS = "usher, before sidecars", "those sidecars"
LLM_ROUTERS = ["vllm-router", "smg"]

# The peers are at their cheapest: round-robin, no key, no limit and no line of log. usher is as it ships.
ROUTERS: dict[str, Router] = {
    "nginx": peers.nginx(),
    "vllm-router": peers.vllm_router("round_robin", "--log-level", "warning"),
    "smg": peers.smg("round_robin", "--log-level", "warn", "--max-concurrent-requests", "0"),
    "usher": peers.usher,
    BEFORE_SIDECARS: lambda address, _, folder: [*peers.usher(address, [], folder), "--join-token", KEY],
}

Figures = dict[str, float]


@dataclass
class Bench:
    address: str
    engines: list[str]
    folder: Path
    processes: dict[str, list[int]]
    """What is measured, by the name of its row."""

    def read(self, figure: Callable[[int], float]) -> Figures:
        return {name: sum(map(figure, pids)) for name, pids in self.processes.items()}

    def recorded(self, count: str) -> int:
        return sum(call(f"http://{engine}/record")[count] for engine in self.engines)

    @contextlib.contextmanager
    def load(self, connections: int, size: int, stream: bool, seconds: int) -> Iterator[None]:
        """Each prompt starts with a number of its own, so no two share a prefix."""
        head, tail = chat(size, stream).split("NUMBER")
        (self.folder / "load.lua").write_text(f"""
            local headers, count = {{["Content-Type"] = "application/json", Authorization = "Bearer {KEY}"}}, 0
            function request()
                count = count + 1
                return wrk.format("POST", "/v1/chat/completions", headers, [=[{head}]=] .. count .. [=[{tail}]=])
            end
            {"function delay() return math.random(0, 1000) end" if stream else ""}""")
        flags = f"-t1 -c{connections} -d{seconds}s --timeout 300s -s load.lua http://{self.address}"
        with running("wrk", *flags.split(), folder=str(self.folder), log=self.folder / "wrk") as wrk:
            yield
            wrk.wait(60)
        if trouble := re.findall("(?:Non-2xx|Socket errors).*", (self.folder / "wrk").read_text()):
            print(f"{', '.join(self.processes)}: not every request succeeded: {trouble}", flush=True)

    def microseconds_for_each(self, count: str, connections: int, size: int, stream: bool) -> Figures:
        with self.load(connections, size, stream, WARM_UP + SECONDS + 1):
            time.sleep(WARM_UP)
            counted, before = self.recorded(count), self.read(cpu_seconds)
            time.sleep(SECONDS)
            counted, after = self.recorded(count) - counted, self.read(cpu_seconds)
        return {name: (after[name] - before[name]) * 1e6 / counted for name in after}

    def microseconds_for_a_chunk(self) -> Figures:
        return self.microseconds_for_each("tokens", 256, 1 << 10, True)

    def megabytes_with(self, streams: int) -> Figures:
        with self.load(streams, 1024, True, 14):
            time.sleep(12)
            if (reached := self.recorded("requests")) < streams:
                print(f"{', '.join(self.processes)}: only {reached} streams have reached an engine", flush=True)
            return self.read(resident_megabytes)

    def megabytes_idle(self) -> Figures:
        return {name: total / len(self.processes[name]) for name, total in self.read(resident_megabytes).items()}


@dataclass
class Job:
    unit: str
    pace: str
    """The engines' arguments."""
    measure: Callable[[Bench], Figures]


JOBS = {
    "1 KB request": Job("µs", "", lambda bench: bench.microseconds_for_each("requests", 32, 1 << 10, False)),
    "32 KB request": Job("µs", "", lambda bench: bench.microseconds_for_each("requests", 32, 32 << 10, False)),
    "chunk, in batches": Job("µs", "25 in-steps", Bench.microseconds_for_a_chunk),
    "chunk, scattered": Job("µs", "25", Bench.microseconds_for_a_chunk),
    "5,000 streams": Job("MB", "1000", partial(Bench.megabytes_with, streams=5000)),
    "idle": Job("MB", "", Bench.megabytes_idle),
}


def chat(size: int, stream: bool) -> str:
    """Prose as JSON has it, with an escape every eighty bytes or so."""
    words = ["the", "worker", "answers", "a", "request", "of", "tokens,", "while", "each", "gateway"] * 2
    text = " ".join(random.Random(1).choices([*words, "ends.\n"] * 4 + ['"this"'], k=size))[: size - 140]
    messages = [{"role": "user", "content": f"NUMBER {text}"}]
    return json.dumps({"model": MODEL, "messages": messages, "max_tokens": 200, "stream": stream})


def measure(name: str, job: Job) -> Figures:
    engines = [free_address() for _ in range(ENGINES)]
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        for engine in engines:
            stack.enter_context(running(timed_engine(), engine, *job.pace.split()))
        address, pid = peers.start(ROUTERS[name], engines, Path(scratch), stack)
        processes = {}
        if name == BEFORE_SIDECARS:
            flags = f"worker --gateway {address} --endpoint {MODEL} --join-token {KEY} --listen 127.0.0.1:0".split()
            sidecars = (running(USHER, *flags, "--engine", at, log=Path(scratch, at)) for at in engines)
            processes[SIDECARS] = [stack.enter_context(sidecar).pid for sidecar in sidecars]
        try:
            peers.until_serving(address)
        except TimeoutError:
            sys.exit(f"{name} does not serve. Its log ends:\n{Path(scratch, 'log').read_text()[-2000:]}")
        time.sleep(1)  # For the other engines to be found too.
        return job.measure(Bench(address, engines, Path(scratch), {name: family(pid), **processes}))


def prepare() -> None:
    if missing := [package for package in ["nginx", "wrk"] if not shutil.which(package)]:
        subprocess.run(["apt-get", "install", "-qq", "-y", "--no-install-recommends", *missing], check=True)
    if "USHER" not in os.environ:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=ROUTERS, metavar="NAME")
    parser.add_argument("--jobs", default="", help="the starts of the columns' names")
    options = parser.parse_args()
    names = [name for name in ROUTERS if not options.only or name in options.only]
    jobs = [job for job in JOBS if job.startswith(tuple(options.jobs.split(",")))]
    prepare()

    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for job, name in [(job, name) for _ in range(options.rounds) for job in jobs for name in names]:
        for measured, figure in measure(name, JOBS[job]).items():
            samples[measured][job].append(figure)
            print(f"{measured}, {job}: {figure:.1f} {JOBS[job].unit}", file=sys.stderr)
    medians = {name: [statistics.median(figures[job]) for job in jobs] for name, figures in samples.items()}

    heading("", *(f"{job}, {JOBS[job].unit}" for job in jobs))
    for name, figures in medians.items():
        row(name, *(f"{figure:.1f}" for figure in figures))
    for label, others in [("nginx", ["nginx"]), ("the better LLM router", LLM_ROUTERS)]:
        if all(name in medians for name in ["usher", *others]):
            best = [min(figures) for figures in zip(*(medians[name] for name in others), strict=True)]
            row(f"usher ÷ {label}", *(f"{own / other:.2f}" for own, other in zip(medians["usher"], best, strict=True)))


if __name__ == "__main__":
    main()
