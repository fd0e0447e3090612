"""Kills a real engine at random points of a greedy answer, and compares the result.

    cargo build --release && eval "$(.ci/tools)"
    python3 benches/resume.py CASE [KILLS]

A CASE is a name in CASES. Two engines of one kind serve a gateway, and the OpenAI SDK
reads a chat through it. The engine that is writing is killed, or in some cases its
sidecar. It is started again before the next answer, which takes vLLM half a minute.
"""

import random
import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/engines"))

import cut_answers
from apis import CHAT
from clients import Client
from harness.gateway import API_KEY, ENDPOINT
from harness.tables import print_heading, print_row
from harness.testbed import Testbed, bare_engine_table
from harness.wait import eventually
from servers import LlamaCpp, Sglang, Vllm

# With this, vLLM runs the real model, and not the tests' cheap stand-in for it.
REAL_MODEL = ["--additional-config", '{"forward": "transformers"}']
# The kill has to land before the engine has written its last token.
TOKENS_AFTER_LAST_KILL = 10


@dataclass
class Case:
    engine: Any
    flags: list[object] = field(default_factory=list)
    kills_sidecar: bool = False
    prompt: str = cut_answers.STORY_PROMPT
    limit: int = 80
    # The first event after which a kill may come.
    first_event: int = 2


CASES = {
    "vllm": Case(Vllm, [*REAL_MODEL]),
    # The stand-in takes 20 ms for a step, which is about what a GPU takes.
    "vllm-stand-in": Case(Vllm),
    "vllm-sidecar": Case(Vllm, [*REAL_MODEL], kills_sidecar=True),
    # vLLM cannot go on in the middle of its reasoning, so these kills come after that.
    "vllm-reasoning": Case(
        Vllm,
        [*REAL_MODEL, *cut_answers.VLLM_THINKING_FLAGS],
        kills_sidecar=True,
        prompt=cut_answers.THINKING_PROMPT,
        limit=50,
        first_event=20,
    ),
    "sglang": Case(Sglang),
    "sglang-sidecar": Case(Sglang, kills_sidecar=True),
    "llama-cpp": Case(LlamaCpp),
}


class Pair:
    """A gateway with two workers, either of which can be killed and started again."""

    def __init__(self, testbed: Testbed, case: Case) -> None:
        engines = [case.engine(testbed, *case.flags).start() for _ in range(2)]
        for engine in engines:
            engine.wait_until_ready()
        bare = [] if case.kills_sidecar else engines
        testbed.write_config("".join(bare_engine_table(engine.url) for engine in bare))
        self.gateway = testbed.start_gateway("--config", "usher.toml")
        self.client = Client(self.gateway.url, API_KEY, ENDPOINT)
        workers = bare or [
            testbed.start_sidecar(self.gateway.url, engine.url) for engine in engines
        ]
        self.workers = {worker.url: worker for worker in workers}

    def kill_serving_worker(self) -> None:
        ready = [one for one in self.gateway.workers() if one["state"] == "ready"]
        [url] = [worker["url"] for worker in ready if worker["in_flight"]]
        self.workers[url].process.kill_group()

    def wait_until_whole(self) -> None:
        """Starts a killed worker again, and waits until both are ready and idle."""

        def idle_workers() -> int:
            workers = self.gateway.workers()
            return sum(
                one["state"] == "ready" and not one["in_flight"] for one in workers
            )

        for worker in self.workers.values():
            if worker.process.poll() is not None:
                eventually(
                    lambda: self.gateway.worker_values("state").count("ready") == 1
                )
                worker.start()
        eventually(lambda: idle_workers() == 2, 300, interval=0.2)

    def billed(self) -> list[int]:
        rows = self.gateway.admin("/api/usage")
        columns = ["requests", "prompt_tokens", "completion_tokens"]
        return [sum(row[column] for row in rows) for column in columns]


def main() -> None:
    name = sys.argv[1]
    case = CASES[name]
    kills = int(sys.argv[2]) if len(sys.argv) > 2 else 20
    with Testbed() as testbed:
        pair = Pair(testbed, case)

        def read(**options: object) -> Any:
            pair.wait_until_whole()
            return cut_answers.read_answer(
                pair.client, CHAT, case.limit, prompt=case.prompt, **options
            )

        uncut = read()
        assert bool(uncut.reasoning) == (case.prompt == cut_answers.THINKING_PROMPT)
        points = range(case.first_event, len(uncut.documents) - TOKENS_AFTER_LAST_KILL)
        answers = [
            read(fault=pair.kill_serving_worker, after_events=point)
            for point in random.Random(1).sample(points, kills)
        ]
        for answer in answers:
            cut_answers.assert_is_one_stream(CHAT, answer)
        eventually(lambda: pair.billed()[0] > kills)
        expected_bill = [(kills + 1) * count for count in [1, *uncut.tokens]]
        pauses = [answer.pause * 1000 for answer in answers]

        print_heading(
            "case",
            "kills",
            "outcomes",
            "same text",
            "same usage",
            "bill",
            "median pause ms",
            "longest",
        )
        print_row(
            name,
            kills,
            cut_answers.resumes(pair.gateway),
            sum(
                (one.reasoning, one.text) == (uncut.reasoning, uncut.text)
                for one in answers
            ),
            sum(answer.tokens == uncut.tokens for answer in answers),
            "exact" if pair.billed() == expected_bill else pair.billed(),
            f"{statistics.median(pauses):.0f}",
            f"{max(pauses):.0f}",
        )


if __name__ == "__main__":
    main()
