"""Reads the file in which the engines record each request that they begin and end.

A nonce is the unique word that identifies a request, and a run is one engine's work on
it. echo_engine.py describes the lines.
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Run:
    # The engine, as KIND:PORT.
    engine: str
    prompt_tokens: int
    output_tokens: int = 0
    # The monotonic time of the end. A run has none if its engine was killed.
    ended_at: float | None = None


class EngineRecord:
    def __init__(self, path: Path) -> None:
        self.file = path.open()
        # The runs of each request, by its nonce.
        self.runs: dict[str, list[Run]] = defaultdict(list)
        # The runs that have not ended, by the engine's id for them.
        self.open_runs: dict[str, Run] = {}
        self.new_nonces: set[str] = set()

    def read(self) -> None:
        """Reads the lines that the engines have added since the last call."""
        for line in self.file.readlines():
            match line.split():
                case ["begin", run_id, nonce, engine, prompt_tokens]:
                    self.open_runs[run_id] = Run(engine, int(prompt_tokens))
                    self.runs[nonce].append(self.open_runs[run_id])
                    self.new_nonces.add(nonce)
                case ["end", run_id, output_tokens, ended_at]:
                    run = self.open_runs.pop(run_id)
                    run.output_tokens = int(output_tokens)
                    run.ended_at = float(ended_at)
                case _:
                    raise ValueError(f"the engines' record has the line {line!r}")

    def engines_of(self, nonce: str) -> list[str]:
        """Returns the engines that have begun a request so far, as KIND:PORT."""
        self.read()
        return [run.engine for run in self.runs[nonce]]

    def is_new(self, nonce: str) -> bool:
        """Returns whether a run of this request was read since `mark_all_old`."""
        return nonce in self.new_nonces

    def mark_all_old(self) -> None:
        self.new_nonces.clear()
