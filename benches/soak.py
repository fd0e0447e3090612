"""Steady load while workers come and go: whether memory, descriptors, threads, tasks and metric series level off.

cargo build --release && python3 benches/soak.py [MINUTES]

The run (20 minutes) repeats one cycle of 30 s. Its first half is for bounded buffers to fill, and a figure is level if
the last quarter is no higher than the third, but for some slack. Memory is compared by its mean. Counts swing with the
load, so they are compared by their lowest, which a leak lifts. Once all is at rest, they have to be back at the start.
"""

import contextlib
import json
import os
import re
import secrets
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from common import Process, call, descriptors, family, resident_megabytes, seconds_until
from scene import COMPLETIONS, KEY, Scene, Table, bare_worker

CYCLE = 30
# The workers that stay are the faster, so they get most prompts. One that leaves takes its share of the prefix index.
STAYING = "--api openai --step 20ms --tokens-per-event 4"
VISITING = "--api openai --step 30ms --tokens-per-event 4"
LOADS = [
    # Long prompts fill the prefix index, in some 9,000 requests.
    ("proxy", "--rate 40 --input-tokens 3000 --max-tokens 8"),
    ("tickets", "--rate 10 --input-tokens 50 --max-tokens 8"),
    ("tickets", "--rate 2 --input-tokens 50 --max-tokens 8 --no-stream --ticket-form flat"),
    # Most of these leave in mid-stream. A tester with no success at all would give up.
    ("proxy", "--rate 2 --input-tokens 50 --max-tokens lognormal:4,1.2 --timeout 300ms"),
    ("tickets", "--rate 2 --input-tokens 50 --max-tokens lognormal:4,1.2 --timeout 300ms"),
]
Sample = dict[str, float]


class Soak:
    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.bare, self.visitor = scene.engine(STAYING), scene.engine(VISITING)
        self.gateway = scene.gateway(self.config([self.bare])).process
        scene.callback(stop_with_launches, self.gateway)
        failing = scene.engine(STAYING + ' --faults {"fail_every":50}')
        self.sidecar = scene.sidecar(failing, "--slots 16").process
        self.spares = [scene.engine(VISITING) for _ in range(2)]
        scene.await_workers(2)

    def config(self, engines: list[str]) -> str:
        command = [*self.scene.usher, "engine", "--listen", "127.0.0.1:{port}", "--tokens-per-event", "8"]
        return "".join(bare_worker(engine, "slots = 16") for engine in engines) + (
            "[[endpoints]]\nname = 'elastic'\n"
            "[endpoints.scaling]\nidle_after = '5s'\nscale_down_after = '5s'\nbenchmark = false\n"
            "[[endpoints.groups]]\nname = 'local'\nprovider = 'process'\nprice = 1\nslots = 4\nmax_workers = 2\n"
            f"command = {json.dumps(command)}\n"
        )

    def reload(self, *visitors: str) -> None:
        self.scene.configure(self.config([self.bare, *visitors]))
        self.gateway.send_signal(signal.SIGHUP)

    def cycle(self) -> Iterator[int]:
        """Yields the second of the cycle at which to go on."""
        with contextlib.ExitStack() as guests:
            self.scene.load("proxy", "--rate 55 --duration 15s --input-tokens 20 --max-tokens 4", "elastic", guests)
            leaver = self.scene.sidecar(self.spares[0], "--slots 16", guests).process
            yield 3
            victim = self.scene.sidecar(self.spares[1], "--slots 16 --relay", guests).process
            yield 6
            self.reload(self.visitor)
            yield 12
            leaver.terminate()
            call(f"http://{self.visitor}/sim/faults", {"cut_after": 4})
            yield 15
            call(f"http://{self.visitor}/sim/faults", {})
            yield 20
            victim.kill()
            yield 23
            self.reload()
            yield CYCLE

    def make_mistakes(self) -> None:
        """With names that are new each time, so that a label or a table which keeps them would grow."""
        name = secrets.token_hex(8)
        for path, body, key in [
            (COMPLETIONS, {"model": name, "prompt": "x"}, KEY),
            (COMPLETIONS, {"model": "llm", "prompt": "x"}, name),
            (COMPLETIONS, {"model": "llm", "prompt": 0}, KEY),
            ("/route/", {"endpoint": name}, KEY),
            ("/route/", [], KEY),
            # A ticket that is never used.
            ("/route/", {"endpoint": "llm", "prefix": name}, KEY),
            (f"/{name}", {}, KEY),
        ]:
            with contextlib.suppress(OSError):
                call(f"http://{self.scene.address}{path}", body, key)

    def sample(self) -> Sample:
        metrics, sample = self.scene.metrics(), {}
        for name, process in [("gateway", self.gateway), ("sidecar", self.sidecar)]:
            sample[f"{name}: MB"] = resident_megabytes(process.pid)
            sample[f"{name}: descriptors"] = descriptors(process.pid)
            sample[f"{name}: threads"] = len(os.listdir(f"/proc/{process.pid}/task"))
        sample["gateway: metric series"] = len(metrics)
        if "usher_tasks" in metrics:
            sample["gateway: tasks"] = metrics["usher_tasks"]
        return sample

    def run(self, cycles: int) -> list[Sample]:
        samples: list[Sample] = []
        with contextlib.ExitStack() as testers:
            duration = f"--duration {(cycles + 1) * CYCLE}s"
            loads = [self.scene.load(door, f"{flags} {duration}", owner=testers) for door, flags in LOADS]
            start = time.monotonic()
            for second in (number * CYCLE + second for number in range(cycles) for second in self.cycle()):
                while len(samples) < second:
                    time.sleep(max(0, start + len(samples) + 1 - time.monotonic()))
                    samples.append(self.sample())
                    self.make_mistakes()
                if any(load.poll() is not None for load in loads):
                    raise RuntimeError("a load has ended early")
        return samples

    def leftovers(self) -> int:
        """Open requests, departed workers, and series that name one."""
        workers, series = self.scene.workers(), "".join(self.scene.metrics())
        named = set(re.findall(r'worker="(.*?)"', series)) - {worker["id"] for worker in workers}
        return int(sum(worker["in_flight"] for worker in workers)) + abs(len(workers) - 2) + len(named)


def stop_with_launches(gateway: Process) -> None:
    """Launched workers outlive a gateway that is killed."""
    gateway.terminate()
    try:
        gateway.wait(30)
    except subprocess.TimeoutExpired:
        for pid in family(gateway.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def judge(table: Table, name: str, samples: list[Sample], before: Sample, after: Sample) -> None:
    if name not in before:
        return table.row(name, *["–"] * 7, misses={})
    values, size = [sample[name] for sample in samples], len(samples) // 4
    quarters = [values[index * size : (index + 1) * size] for index in range(4)]
    is_memory = name.endswith("MB")
    levels = [statistics.fmean(quarter) if is_memory else min(quarter) for quarter in quarters]
    slack = 0.02 * levels[2] + 0.5 if is_memory else 3 if "series" in name else 0.1 * levels[2] + 2
    misses = {"rising": levels[3] > levels[2] + slack}
    # The allocator keeps pages, and a counter that has been used keeps its series.
    if not is_memory and "series" not in name:
        misses["not given back"] = after[name] > before[name] + 3
    figures = [before[name], *levels, max(values), after[name]]
    table.row(name, *(f"{figure:.{int(is_memory)}f}" for figure in figures), misses=misses)


def main() -> None:
    cycles = max(4, round(float(sys.argv[1] if sys.argv[1:] else 20) * 60 / CYCLE))
    with Scene() as scene:
        soak = Soak(scene)
        time.sleep(2)
        before, samples = soak.sample(), soak.run(cycles)
        # The gateway forgets a killed sidecar after a minute.
        with contextlib.suppress(TimeoutError):
            seconds_until(lambda: soak.leftovers() == 0, 90, 1)
        after = soak.sample()

        table = Table("figure", "at the start", *(f"quarter {n}" for n in range(1, 5)), "highest", "at rest afterwards")
        for name in sorted({*before, "gateway: tasks"}):
            judge(table, name, samples, before, after)
        print()
        work = Table("what", "count")
        for name, metric, label in [
            ("requests completed", "usher_requests_total", '"completed"'),
            ("cancelled", "usher_requests_total", '"cancelled"'),
            ("failed at a worker", "usher_requests_total", '"failed"'),
            ("retried", "usher_retries_total", '"made"'),
            ("workers launched", "usher_group_launches_total", ""),
        ]:
            count = scene.metric(metric, label)
            work.row(name, f"{count:,.0f}", misses={"too few to show anything": count < cycles / 2})
        left = soak.leftovers()
        work.row("open requests, departed workers and their series, at rest", left, misses={"left over": left > 0})
    sys.exit(table.missed or work.missed)


if __name__ == "__main__":
    main()
